"""Making the `Task` messages that one stream of a segment (fused stages) sends to its executor."""

import sys
from itertools import count
from math import inf

from pipeline.data.chunk import Chunk
from pipeline.data.placeholder import has_placeholders
from pipeline.executors.base import Executor
from pipeline.ops.context import StreamRequest
from pipeline.planning.steps import FusedStages
from pipeline.runtime.pending_task import PendingTask
from pipeline.runtime.task_limits import TaskLimits
from pipeline.runtime.task_sizer import TaskSizer
from pipeline.tasks.task import MAX_TASK_SECONDS, Task, TaskResult

# A task as large as a batch stops early at this multiple of its estimated time or size.
_MAX_ESTIMATE_MULTIPLE = 3
# Reading the clock costs a hundredth of a call that takes this long.
_MIN_TIMED_CALL_SECONDS = 10e-6
# A task's outputs have this fraction of a batch as spare rows on each side.
_SPARE_ROW_FRACTION = 0.25
_MAX_STACKED_SAMPLE_BYTES = 2048
_MIN_STACKED_SAMPLE_COUNT = 128

_stream_ids = count()


class TaskFactory:
    def __init__(
        self,
        stages: FusedStages,
        request: StreamRequest,
        seeds: tuple[int, ...],
        limits: TaskLimits,
        executor: Executor,
        sizer: TaskSizer,
    ) -> None:
        self._stages = stages
        self._request = request
        self._seeds = seeds
        self._limits = limits
        self._executor = executor
        self._sizer = sizer
        self._stream_id = next(_stream_ids)
        self._stacks_outputs = bool(stages.stacker)

    def make_plain_task(self, chunk: Chunk, ends: list[int] | None) -> Task:
        """Return a task with the usual limits, which does not stack its outputs."""
        request = self._request
        has_fast_calls = 0 < self._sizer.sample_seconds < _MIN_TIMED_CALL_SECONDS * len(self._seeds)
        return Task(
            keys=chunk.keys,
            items=chunk.items,
            ends=ends,
            seeds=self._seeds,
            epoch=request.epoch,
            max_bytes=self._limits.max_task_bytes,
            stream_id=self._stream_id,
            partition_index=request.ranks.rank if request.ranks else 0,
            file_log=request.file_log,
            times_every_call=not has_fast_calls,
            has_placeholders=request.skips.has_placeholders and has_placeholders(chunk.items),
        )

    def make_task(self, pending: PendingTask) -> Task:
        task = self.make_plain_task(pending.chunk, pending.ends)
        task.seeding_mode = pending.seeding_mode
        task.stacks_outputs = self._should_stack(pending) and not task.has_placeholders
        if pending.is_piece or self._limits.next_batch_size:
            self._increase_limits(task)
        if self._executor.shares_memory:
            task.spare_row_count = int(_SPARE_ROW_FRACTION * self._limits.next_batch_size)
        return task

    def record_result(self, pending: PendingTask, result: TaskResult) -> None:
        if pending.is_stacked and isinstance(result.items, list) and result.items:
            self._stacks_outputs = False  # these samples have no arrays, or differ in layout

    def _should_stack(self, pending: PendingTask) -> bool:
        if not self._stacks_outputs:
            return False
        if self._executor.is_remote and self._stages.next_batch_size:
            return True
        # A merge copies stacked rows once more, and a stack has a fixed cost for each field.
        is_small = 0 < self._sizer.sample_bytes <= _MAX_STACKED_SAMPLE_BYTES
        return is_small and len(pending.chunk) >= _MIN_STACKED_SAMPLE_COUNT

    def _increase_limits(self, task: Task) -> None:
        """Let a task that was sized by the batch exceed the usual time and memory of a task."""
        allowed_count = _MAX_ESTIMATE_MULTIPLE * len(task.keys)
        task.max_seconds = max(MAX_TASK_SECONDS, allowed_count * self._sizer.sample_seconds)
        task.max_bytes = max(task.max_bytes, int(allowed_count * self._sizer.sample_bytes))
        if self._stages.batch_op:
            task.max_bytes = sys.maxsize  # all of a batch must be in memory at once
        if not self._sizer.sample_seconds:
            task.max_seconds = inf  # its remaining inputs would be queued behind whole batches
