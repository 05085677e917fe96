"""Cutting the queued inputs of a segment (fused stages) into tasks.

A "group" is a batch or a list for `map_batches`. A "piece" is a task with one worker's share of a batch. The
"next batch" is a `batch` stage that directly follows the segment and could not be fused, as after a filter.
"""

from bisect import bisect_right
from dataclasses import dataclass
from math import ceil

from pipeline.executors.base import Executor
from pipeline.planning.nodes import SegmentNode
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.pending_task import PendingTask
from pipeline.runtime.task_limits import TaskLimits
from pipeline.runtime.task_queue import TaskQueue
from pipeline.runtime.task_sizer import TaskSizer

# After a filter, the first pieces are sized to yield this many batches, so that they likely fill the first batch.
_FIRST_BATCH_MARGIN = 1.25
# A batch is divided among workers only if copying it costs little in comparison to making it.
_MAX_SPLIT_BYTES_PER_SECOND = 500e6
_SPLIT_SAMPLE_OVERHEAD_BYTES = 10_000  # handling a sample singly takes as long as copying this much


def runs_serially(segment: SegmentNode, executor: Executor) -> bool:
    """Return whether the threads would only compete for the GIL. An explicit `concurrency` always applies."""
    if segment.concurrency or not executor.prefers_serial_tasks:
        return False
    # A built-in source gathers whole chunks, during which it releases the GIL.
    return segment.stages.calls_user_code or not segment.stages.source_op


def _count_inputs(tasks: list[PendingTask]) -> int:
    return sum(len(task.chunk) for task in tasks)


@dataclass(frozen=True, slots=True)
class TaskSplitter:
    queue: TaskQueue
    limits: TaskLimits
    segment: SegmentNode
    executor: Executor
    sizer: TaskSizer
    epoch: EpochRuntime

    def count_batches(self, tasks: list[PendingTask]) -> int:
        """Return how many batches `tasks` are expected to yield."""
        if not self.limits.next_batch_size:
            return sum(task.group_count for task in tasks)
        return ceil(_count_inputs(tasks) * self.sizer.output_ratio / self.limits.next_batch_size)

    def resize_task(self, index: int, is_input_finished: bool) -> None:
        """Reduce the queued task at `index` to the size that should start."""
        limits = self.limits
        task = self.queue.tasks[index]
        if task.is_piece:
            return
        size = 1
        if not limits.is_rate_limited:
            size = self._choose_size(index, is_input_finished)
        if not limits.allows_read_ahead and limits.worker_count > 1:
            size = min(size, ceil(len(task.chunk) / limits.worker_count))
        if task.ends:
            self._resize_groups(index, task.ends, size, is_input_finished)
        elif limits.next_batch_size:
            self._resize_for_next_batch(index, size, is_input_finished)
        else:
            self.queue.split_task(index, size)

    def needs_more_inputs(self, queued: list[PendingTask]) -> bool:
        """Return whether `queued` is too short to tell which tasks are the last, which the workers divide."""
        limits = self.limits
        if limits.worker_count == 1:
            return False
        has_batches = self.segment.stages.batch_op or limits.next_batch_size
        if has_batches and self.count_batches(queued) <= 2 * limits.worker_count:
            return True
        if not limits.steady_task_seconds:
            return False
        size = self.sizer.choose_size(limits.max_task_bytes, limits.steady_task_seconds)
        return _count_inputs(queued) <= (size - 1) * limits.worker_count

    def _choose_size(self, index: int, is_input_finished: bool) -> int:
        """Return a sample count. The first tasks are short for latency, and the last ones for load balance."""
        limits = self.limits
        short_size = self.sizer.choose_size(limits.max_task_bytes, self.executor.target_task_seconds)
        if not limits.steady_task_seconds or not self.queue.removed_output_count:
            return short_size
        size = self.sizer.choose_size(limits.max_task_bytes, limits.steady_task_seconds)
        if is_input_finished:
            size = min(size, ceil(_count_inputs(self.queue.tasks[index:]) / limits.worker_count))
        return max(size, short_size)

    def _resize_groups(self, index: int, ends: list[int], size: int, is_input_finished: bool) -> None:
        """Keep the whole groups among the first `size` samples, or else the first group or a piece of it."""
        group_count = max(bisect_right(ends, size), 1)
        self.queue.split_task(index, ends[group_count - 1])
        if size >= ends[0] or not self._can_split_batch():
            return
        has_idle_workers = not self.queue.has_started_task or not self.limits.allows_read_ahead
        if has_idle_workers or not self.executor.is_remote:  # threads must not each read a batch ahead
            piece_count = self.limits.worker_count
        else:
            piece_count = self._count_pieces(index, ends[0], is_input_finished)
        self.queue.split_into_pieces(index, min(piece_count, ceil(ends[0] / size)))

    def _can_split_batch(self) -> bool:
        if self.limits.worker_count == 1 or not self.segment.stages.can_split_batches:
            return False
        if runs_serially(self.segment, self.executor):
            return False
        if not self.sizer.sample_seconds:
            return True
        copied_bytes = self.sizer.sample_bytes + _SPLIT_SAMPLE_OVERHEAD_BYTES
        return copied_bytes <= _MAX_SPLIT_BYTES_PER_SECOND * self.sizer.sample_seconds

    def _resize_for_next_batch(self, index: int, size: int, is_input_finished: bool) -> None:
        """Keep the inputs for a whole number of the next segment's batches, or for a piece of one."""
        queue = self.queue
        batch_size = self.limits.next_batch_size
        inputs_per_batch = round(batch_size / self.sizer.output_ratio)
        output_offset = queue.removed_output_count + sum(
            task.estimate_output_count(batch_size / inputs_per_batch) for task in queue.tasks[:index]
        )
        margin = _FIRST_BATCH_MARGIN if self.sizer.output_ratio < 1 else 1
        if output_offset < margin * batch_size and size < inputs_per_batch:
            piece_count = self._count_pieces(index, inputs_per_batch, is_input_finished)
            piece_count = max(piece_count, self.limits.worker_count)
            queue.split_task(index, max(size, ceil(inputs_per_batch / piece_count)))
            return
        # End at the nearest batch boundary, because only the rows from another task have to be copied.
        half_batch = batch_size // 2
        output_count = max(size // inputs_per_batch, 1) * batch_size
        output_count -= (round(output_offset) + half_batch) % batch_size - half_batch
        queue.split_task(index, round(output_count * inputs_per_batch / batch_size))
        if size < inputs_per_batch:
            input_count = len(queue.tasks[index].chunk)
            piece_count = self._count_pieces(index, input_count, is_input_finished)
            queue.split_into_pieces(index, min(piece_count, ceil(input_count / size)))

    def _count_pieces(self, index: int, input_count: int, is_input_finished: bool) -> int:
        """Return how many workers should share the batch at `index`, because they would otherwise idle."""
        max_piece_bytes = self.epoch.max_buffer_bytes
        if self.epoch.has_memory_limit:  # the limit must cover a task for each worker
            max_piece_bytes //= self.limits.worker_count
        piece_count = ceil(input_count * self.sizer.sample_bytes / max(max_piece_bytes, 1))
        if is_input_finished:
            remaining_batch_count = self.count_batches(self.queue.tasks[index:])
            piece_count = max(piece_count, self.limits.worker_count // remaining_batch_count)
        return piece_count
