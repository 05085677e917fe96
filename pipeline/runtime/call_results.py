"""The outcomes of an async sample function's calls, from the user's event loop to the engine's thread."""

from collections import deque
from typing import Any, NamedTuple

from pipeline.runtime.sample_store import SampleStore
from pipeline.tasks.task import SampleFailure, TaskResult
from pipeline.util.notifier import Notifier


class Rejection(NamedTuple):
    """The outcome of a call without an output. `error` is None if a filter has dropped the sample."""

    error: BaseException | None = None
    sample: Any = None


class CallResults:
    """Outcomes in input order if `is_ordered`, and else in completion order. `ready` is notified of new ones.

    Each call has an ordinal (arrival number). If `is_ordered`, the ordinals are consecutive from 0.
    """

    def __init__(self, store: SampleStore, ready: Notifier, *, is_ordered: bool) -> None:
        self.ready_count = 0  # of the outcomes that can be popped, or have been
        self.popped_count = 0
        self._ready = ready
        self._is_ordered = is_ordered
        self._store = store
        self._popped_bytes = 0
        self._ordinals: deque[int] = deque()  # unused if `is_ordered`
        self._rejections: deque[tuple[int, Rejection]] = deque()  # each with its index among the outcomes
        self._early_outcomes: dict[int, Any] = {}  # by ordinal, while an earlier call is unfinished

    @property
    def mean_sample_bytes(self) -> int:
        return self._store.copier.nbytes // max(self.ready_count + len(self._early_outcomes), 1)

    def add_outcome(self, ordinal: int, outcome: Any, is_copy: bool = False) -> None:
        """Add a call's output or `Rejection`. Copy it unless `is_copy`, and add nothing if copying raises."""
        index = self.ready_count
        if self._is_ordered and ordinal != index:
            self._early_outcomes[ordinal] = outcome if is_copy else self._store.copier.copy_sample(outcome)
            return
        while True:
            if type(outcome) is Rejection:
                self._rejections.append((index, outcome))
            else:
                self._store.append(outcome, is_copy)
            index += 1
            if index not in self._early_outcomes:
                break
            outcome = self._early_outcomes.pop(index)
            is_copy = True
        if not self._is_ordered:
            self._ordinals.append(ordinal)
        self.ready_count = index  # last, because the engine's thread reads it
        if self._ready.waiters:
            self._ready.notify()

    def pop_ordinals(self, count: int) -> list[int]:
        """Remove and return the ordinals of the next `count` outcomes. Requires `is_ordered=False`."""
        return [self._ordinals.popleft() for _ in range(count)]

    def pop_result(self, count: int) -> TaskResult:
        """Remove the next `count` outcomes, and return those up to the first that ends the stream."""
        start = self.popped_count
        self.popped_count += count
        result = TaskResult(input_count=count)
        rejected_count = 0
        while self._rejections and self._rejections[0][0] < self.popped_count and not result.ends_stream:
            index, (error, sample) = self._rejections.popleft()
            rejected_count += 1
            if error is None:
                result.dropped_indices.append(index - start)
            else:
                result.record_failure(SampleFailure(0, index - start, error, sample), is_fatal=False)
            if result.ends_stream:
                result.input_count = index - start + 1
        result.items = self._store.pop_samples(result.input_count - rejected_count)
        total_bytes = self._store.copier.nbytes
        result.nbytes = total_bytes - self._popped_bytes
        self._popped_bytes = total_bytes
        return result
