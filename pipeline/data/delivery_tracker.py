"""Tracking which items of a queue have reached the consumer, so that the others can be put back.

A pipeline with a queue source has no checkpoints, so its states carry `Offset` values instead. The
source numbers its items in a `SourceLog`. A stage whose outputs don't correspond to consecutive inputs
numbers its outputs in an `OutputLog`, which maps each one to its inputs. A `Span` is a range of numbers in
one log. The offsets before and after a sample delimit the spans that it was made from. Acknowledging a span
marks it as delivered, and propagates to the source.

The consumer's thread, the engine's thread and the user's event loop share these objects. Except in a
`GeneratorLog` and in `try_acknowledge` they need no lock: each update is one dict or set operation, and
acknowledging twice has no further effect.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import POSITION, SOURCE, IntArray, Keys
from pipeline.data.reorder_tracker import ReorderTracker
from pipeline.data.state import State, StateFn

type Log = SourceLog | OutputLog | GeneratorLog


class Offset(NamedTuple):
    """A state's entry: the number of samples of `log` that precede a point in the stream."""

    log: Log
    sample_count: int


class Span(NamedTuple):
    log: Log
    numbers: range


def make_offset_state_fn(state_key: str, log: Log, start: int) -> StateFn:
    """Return the state function of the samples of `log` from number `start` on."""
    return lambda offset: {state_key: Offset(log, start + offset)}


def find_spans(before: State, after: State) -> list[Span]:
    """Return the spans that were consumed between two states of one stream."""
    spans = []
    for state_key, end in after.items():
        if isinstance(end, Offset):
            previous = before.get(state_key)
            start = previous.sample_count if previous and previous.log is end.log else 0
            spans.append(Span(end.log, range(start, end.sample_count)))
    return spans


def find_sample_spans(chunk: Chunk, index: int) -> list[Span]:
    """Return the spans that the sample at `index` was made from."""
    return find_spans(chunk.get_state_at(index), chunk.get_state_at(index + 1))


def acknowledge_spans(spans: Iterable[Span], *, has_failed: bool = False) -> None:
    """Mark `spans` as delivered. With `has_failed`, an item is acknowledged even if it has pending parts."""
    for log, numbers in spans:
        log.acknowledge_samples(numbers, has_failed=has_failed)


def acknowledge_dropped(chunk: Chunk, indices: Iterable[int]) -> None:
    """Acknowledge the samples at `indices`, which a stage has filtered out or skipped."""
    for index in indices:
        acknowledge_spans(find_sample_spans(chunk, index))


class SpanReader:
    """Divides a stream into consecutive spans, which include what earlier stages have discarded."""

    def __init__(self) -> None:
        self._state: State = {}

    def advance_to(self, state: State) -> list[Span]:
        """Return the spans between the previous call's `state` and this one."""
        spans = find_spans(self._state, state)
        self._state = state
        return spans


class SourceLog:
    """The unacknowledged entries of a queue by position. `restore_entries` puts entries back.

    `on_acknowledge` is called with the number of newly acknowledged entries, on any thread.
    """

    def __init__(
        self,
        restore_entries: Callable[[list[Any]], None],
        on_acknowledge: Callable[[int], None] | None = None,
    ) -> None:
        self.entries: dict[int, Any] = {}
        self._restore_entries = restore_entries
        self._on_acknowledge = on_acknowledge

    def acknowledge_samples(self, numbers: range, *, has_failed: bool) -> None:
        entry_count = 0
        for number in numbers:
            if self.entries.pop(number, None) is not None:
                entry_count += 1
        if entry_count and self._on_acknowledge:
            self._on_acknowledge(entry_count)

    def restore_unacknowledged(self) -> None:
        entries = []
        with suppress(KeyError):
            while True:
                entries.append(self.entries.popitem()[1])
        self._restore_entries(entries)


@dataclass(slots=True)
class _Origin:
    """The inputs that some outputs were made from, and those outputs that are unacknowledged."""

    spans: list[Span]
    pending_numbers: set[int]
    is_batch: bool  # the input is a batch, so one failed output must not acknowledge all of its items


class OutputLog:
    """The origin of each unacknowledged output of one stage."""

    def __init__(self) -> None:
        self.output_count = 0
        self._origins: dict[int, _Origin] = {}

    def append_outputs(self, spans: list[Span], output_count: int, *, is_batch: bool = False) -> None:
        """Add `output_count` outputs. `spans` are acknowledged once all of them are."""
        numbers = range(self.output_count, self.output_count + output_count)
        self._origins.update(dict.fromkeys(numbers, _Origin(spans, set(numbers), is_batch)))
        self.output_count += output_count
        if not output_count:
            acknowledge_spans(spans)

    def acknowledge_samples(self, numbers: range, *, has_failed: bool) -> None:
        for number in numbers:
            origin = self._origins.pop(number, None)
            if origin is None:
                continue
            if has_failed and origin.is_batch:
                continue
            origin.pending_numbers.discard(number)
            if has_failed or not origin.pending_numbers:
                acknowledge_spans(origin.spans, has_failed=has_failed)


class GeneratorLog:
    """The unacknowledged outputs of a generator, each with the inputs to acknowledge after it."""

    def __init__(self) -> None:
        self.output_count = 0
        self._waiting_inputs: dict[int, list[tuple[list[Span], range]]] = {}
        self._lock = threading.RLock()  # reentrant, because a finalizer may close the loader

    def append_output(self) -> None:
        with self._lock:
            self._waiting_inputs[self.output_count] = []
            self.output_count += 1

    def add_input(self, spans: list[Span], first_number: int) -> None:
        """Acknowledge `spans` once the existing outputs from `first_number` on are acknowledged."""
        with self._lock:
            self._wait_for_outputs(spans, range(first_number, self.output_count))

    def acknowledge_samples(self, numbers: range, *, has_failed: bool) -> None:
        with self._lock:
            for number in numbers:
                for spans, output_numbers in self._waiting_inputs.pop(number, ()):
                    self._wait_for_outputs(spans, output_numbers, has_failed=has_failed)

    def _wait_for_outputs(self, spans: list[Span], numbers: range, *, has_failed: bool = False) -> None:
        candidates = reversed(self._waiting_inputs) if len(numbers) > 1 else iter(numbers)
        for number in candidates:
            if number in numbers and number in self._waiting_inputs:
                self._waiting_inputs[number].append((spans, numbers))
                return
        acknowledge_spans(spans, has_failed=has_failed)


class PartTracker:
    """Computes the states of a stage that divides each input into parts, such as `flat_map` or `unbatch`.

    With `splits_batches`, the inputs are batches. If `keeps_row_order` is also set, and a batch has one
    part for each sample it was made from, each part is acknowledged separately.
    """

    def __init__(self, state_key: str, *, splits_batches: bool, keeps_row_order: bool = False) -> None:
        self._state_key = state_key
        self._splits_batches = splits_batches
        self._keeps_row_order = keeps_row_order
        self._reader = SpanReader()
        self._log = OutputLog()

    def record_parts(self, inputs: Chunk, part_counts: Iterable[int]) -> StateFn:
        """Return the state function of the parts of the first samples of `inputs`."""
        get_state_at = make_offset_state_fn(self._state_key, self._log, self._log.output_count)
        for index, part_count in enumerate(part_counts):
            spans = self._reader.advance_to(inputs.get_state_at(index + 1))
            sample_count = sum(len(span.numbers) for span in spans)
            if self._keeps_row_order and sample_count == part_count:
                self._append_rows(spans)
            else:
                self._log.append_outputs(spans, part_count, is_batch=self._splits_batches)
        return get_state_at

    def _append_rows(self, spans: list[Span]) -> None:
        for log, numbers in spans:
            for number in numbers:
                self._log.append_outputs([Span(log, range(number, number + 1))], 1)


async def renumber_samples(chunks: ChunkStream, state_key: str) -> ChunkStream:
    """Yield `chunks` with the offsets of one log, so that a batch may span passes over different logs."""
    tracker = PartTracker(state_key, splits_batches=False)
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk.with_state_fn(tracker.record_parts(chunk, [1] * len(chunk)))


class DeliveryReorderTracker(ReorderTracker):
    """Computes the states of a stage that emits its inputs in a different order."""

    def __init__(self, state_key: str) -> None:
        super().__init__(state_key, {})
        self._state_key = state_key
        self._reader = SpanReader()
        self._output_log = OutputLog()
        self._held_spans: dict[int, list[Span]] = {}

    def admit(self, chunk: Chunk) -> tuple[Chunk, IntArray]:
        chunk, ordinals = super().admit(chunk)
        for offset, ordinal in enumerate(ordinals.tolist(), 1):
            self._held_spans[ordinal] = self._reader.advance_to(chunk.get_state_at(offset))
        return chunk, ordinals

    def release(self, ordinals: IntArray | list[int]) -> tuple[Keys, StateFn]:
        keys, _ = super().release(ordinals)
        log = self._output_log
        get_state_at = make_offset_state_fn(self._state_key, log, log.output_count)
        for ordinal in np.asarray(ordinals).tolist():
            log.append_outputs(self._held_spans.pop(ordinal), 1)
        return keys, get_state_at


class DeliveryTracker:
    """The queue items of one epoch that are neither delivered nor dropped by a stage."""

    def __init__(self) -> None:
        self.is_closed = False
        self._source_logs: list[tuple[int, SourceLog]] = []
        self._consumer_reader = SpanReader()
        self._failed_spans: WeakKeyDictionary[BaseException, Sequence[Span]] = WeakKeyDictionary()
        self._close_lock = threading.RLock()  # reentrant, because a finalizer may close the loader

    def add_source(self, source_number: int, log: SourceLog) -> None:
        self._source_logs.append((source_number, log))

    def acknowledge_delivery(self, state: State) -> None:
        """Acknowledge all that precedes the consumer's `state`."""
        acknowledge_spans(self._consumer_reader.advance_to(state))

    def try_acknowledge(self, spans: Sequence[Span]) -> bool:
        """Acknowledge `spans` and return True, or return False if `close` puts their items back."""
        with self._close_lock:
            if self.is_closed:
                return False
            acknowledge_spans(spans)
            return True

    def try_replace_entries(self, log: SourceLog, entries: Iterable[tuple[int, Any]]) -> bool:
        """Replace entries of `log` by position and return True, or return False if `close` puts them back."""
        with self._close_lock:
            if self.is_closed:
                return False
            log.entries.update(entries)
            return True

    def record_failure(self, error: BaseException, spans: Sequence[Span]) -> None:
        """Record that `error` is the failure of the items in `spans`."""
        self._failed_spans[error] = spans

    def record_failed_key(self, error: BaseException, key: IntArray) -> None:
        """Record that `error` is the failure of the queue item with the sample key `key`, if there is one."""
        position = int(key[POSITION])
        logs = [log for source_number, log in self._source_logs if source_number == key[SOURCE]]
        self.record_failure(error, [Span(log, range(position, position + 1)) for log in logs[-1:]])

    def acknowledge_error(self, error: BaseException) -> None:
        """Acknowledge the items that failed with `error`. If they were put back, they would fail again."""
        if error in self._failed_spans:
            acknowledge_spans(self._failed_spans.pop(error), has_failed=True)

    def close(self) -> None:
        """Put the unacknowledged items back. A source calls this again if it has dequeued more since."""
        with self._close_lock:
            self.is_closed = True
        for _, log in self._source_logs:
            log.restore_unacknowledged()
