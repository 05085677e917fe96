"""The scheduler of a segment that has `on_error="replace"` and ends in `batch`."""

import asyncio
from bisect import bisect_right
from contextlib import aclosing
from dataclasses import replace

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.placeholder import find_failed_samples
from pipeline.ops.context import StreamRequest
from pipeline.planning.nodes import SegmentNode
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.pending_task import PendingTask
from pipeline.runtime.replacement import Replacer
from pipeline.runtime.task_scheduler import TaskScheduler
from pipeline.tasks.task import SampleFailure, TaskResult


class ReplacingBatchScheduler(TaskScheduler):
    """Tasks make whole batches, as they do without `on_error`.

    Only a batch with a failure is made from single samples, and collated once its replacements have loaded.
    """

    def __init__(self, epoch: EpochRuntime, segment: SegmentNode, request: StreamRequest) -> None:
        super().__init__(epoch, segment, request)
        self._replacer = Replacer(epoch, segment, request)

    async def stream_outputs(self) -> ChunkStream:
        async with aclosing(self._replacer), aclosing(super().stream_outputs()) as batches:
            async for chunk in batches:
                yield chunk
                del chunk  # it would keep its pooled memory in use during the wait

    def _resize_task(self, index: int) -> None:
        super()._resize_task(index)
        task = self._tasks[index]
        if not task.ends or not self._request.skips.has_placeholders:
            return
        failed_rows = find_failed_samples(task.chunk.items)  # in earlier segments
        if failed_rows:
            batch_start, batch_end = _find_batch(task.ends, min(failed_rows))
            self._queue.split_task(index, batch_start or batch_end)
            if not batch_start:
                task.ends = None

    def _store_result(self, task: PendingTask, result: TaskResult) -> None:
        ends = task.ends
        if not ends or not result.failures or result.has_fatal_failure:
            super()._store_result(task, result)
            return
        # The task has stopped at a failure. Its complete batches are kept.
        failure = result.failures.pop()
        assert result.metrics is not None
        result.metrics.dropped_counts[failure.stage_index] -= 1
        result.dropped_indices = []
        super()._store_result(task, result)
        if task.result is not result:  # it is invalid because of its random draws
            return
        index = self._tasks.index(task)
        if result.input_count:  # the remaining inputs are in the next task now
            index += 1
        else:
            self._queue.requeue_task(task)
        self._isolate_failure(index, replace(failure, sample_index=failure.sample_index - result.input_count))

    def _isolate_failure(self, index: int, failure: SampleFailure) -> None:
        """Divide the first batch of the queued task at `index`, so that the failed sample does not run again."""
        task = self._tasks[index]
        assert task.ends
        self._queue.split_task(index, task.ends[0])
        task.ends = None
        self._queue.split_task(index, failure.sample_index + 1)
        if failure.sample_index:
            self._queue.split_task(index, failure.sample_index)
            index += 1
        failed_task = self._tasks[index]
        failed_task.result = TaskResult(input_count=1)
        failed_task.result.record_failure(replace(failure, sample_index=0), is_fatal=False)
        failed_task.future = asyncio.get_running_loop().create_future()
        failed_task.future.set_result(failed_task.result)
        self._queue.started_count += 1

    def _emit_batches(self, inputs: Chunk, ends: list[int], result: TaskResult) -> ChunkStream:
        return super()._emit_batches(self._replacer.failure_counter.add_to_states(inputs), ends, result)

    def _emit_batch_part(self, inputs: Chunk, result: TaskResult) -> ChunkStream:
        return self._replacer.replace_failures(super()._emit_batch_part(inputs, result))

    async def _collate_samples(self, samples: Chunk, ends: list[int]) -> TaskResult:
        if self._stages.can_split_batches:
            return await super()._collate_samples(samples, ends)
        # The user's `collate` runs on the segment's executor, with the seed that it has in any other task.
        message = self._factory.make_plain_task(samples, ends)
        message.collates_only = True
        with self._contexts[-1].wrap_errors():
            result = await self._executor.submit(self._stages, message)
        self._metrics[-1].output_count += len(result.items)
        return result


def _find_batch(ends: list[int], row: int) -> tuple[int, int]:
    """Return the start and end offsets of the batch that contains `row`."""
    batch_index = bisect_right(ends, row)
    return [0, *ends][batch_index], ends[batch_index]
