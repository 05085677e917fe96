"""The state of a running task, which its per-sample calls and its result builder share."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from pipeline.data.slab_pool import Arena, SlabPool
from pipeline.metrics.counters import TaskMetrics
from pipeline.planning.steps import FusedStages
from pipeline.tasks.row_loop import RowCursor
from pipeline.tasks.task import SampleFailure, Task, TaskResult, UnrecoverableError

_CANCELLATION_POLL_SECONDS = 0.05


class TaskResources(Protocol):
    """The memory, open iterators and random generators of the thread or process that runs a task."""

    @property
    def slab_pool(self) -> SlabPool: ...

    @property
    def is_remote(self) -> bool: ...

    def get_stream_state(self, stages: FusedStages, task: Task) -> dict[str, Any]:
        """Return a dict that lasts for one pass over an iterator source."""

    def reseed_generators(self, seed: int) -> None:
        """Seed the global random generators, if they belong to the loader and not to the user's own code."""


class TaskState:
    def __init__(self, stages: FusedStages, task: Task, resources: TaskResources) -> None:
        self.stages = stages
        self.task = task
        self.arena = Arena(resources.slab_pool)
        self.cursor = RowCursor()
        self.attempt = 0  # of the current call, or LIST_ATTEMPT
        self.call_sample_count = 1  # the number of samples that the current call is for
        self.resources = resources
        self.result = TaskResult()
        self.metrics = TaskMetrics.start_task(len(stages.steps))
        self.is_cancelled = False
        self.is_cancelled_remotely: Callable[[], bool] = lambda: False  # by the process that sent the task
        self.inputs: list[Any] = []
        self._input_iterator: Iterator[Any] = iter(())

    def discard_inputs(self) -> None:
        deque(self._input_iterator, maxlen=0)

    def sleep_unless_cancelled(self, seconds: float) -> None:
        """Sleep for `seconds`. Raise `UnrecoverableError`, which ends the task, if it is cancelled."""
        end_time = time.monotonic() + seconds
        while not (self.is_cancelled or self.is_cancelled_remotely()):
            remaining_seconds = end_time - time.monotonic()
            if remaining_seconds <= 0:
                return
            time.sleep(min(remaining_seconds, _CANCELLATION_POLL_SECONDS))
        raise UnrecoverableError(RuntimeError("the task was cancelled"))

    def record_failure(self, failure: SampleFailure, *, is_fatal: bool = False) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(failure.error, KeyboardInterrupt) and is_main_thread and not self.resources.is_remote:
            raise failure.error  # a real Ctrl-C, in `peek`
        options = self.stages.steps[failure.stage_index].op.options
        self.result.record_failure(failure, is_fatal=is_fatal or not options.skips_failures)
