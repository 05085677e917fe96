"""A scheduler with little setup, for the inputs of a merge, of which there may be hundreds."""

from pipeline.ops.context import StreamRequest
from pipeline.planning.nodes import IndexNode, SegmentNode
from pipeline.runtime.serial_scheduler import SerialScheduler
from pipeline.tasks.task import TaskResult


def is_builtin_merge_input(segment: SegmentNode, request: StreamRequest) -> bool:
    """Return whether `segment` only gathers the samples of a built-in indexed source, for a merge to read ahead."""
    stages = segment.stages
    if not isinstance(segment.upstream, IndexNode) or len(stages.steps) > 1:
        return False
    if stages.is_offloadable or stages.calls_user_code or request.is_lazy or request.feed is not None:
        return False
    [step] = stages.steps
    options = step.op.options
    return step.id.owner is not None and options.ordered and not options.has_error_or_rate_options


class MergeInputScheduler(SerialScheduler):
    """Runs one task whenever a chunk is requested. The channel of the merge provides the read-ahead."""

    async def _wait_for_output(self) -> bool:
        while not self._tasks:
            keys = await anext(self._inputs, None)
            if keys is None:
                return False
            self._queue_input(keys)
        await self._finish_first_task()
        return True

    async def _finish_first_task(self) -> None:
        task = self._tasks[0]
        # No user code runs, so reading ahead costs a short run less than slowly growing tasks would.
        size = self._sizer.choose_size(
            self._limits.max_task_bytes, self._executor.target_task_seconds, grows_slowly=False
        )
        expected_count = self._demand.expected_total - self._started_input_count
        self._queue.split_task(0, expected_count if 0 < expected_count < size else size)
        while task.result is None:  # a task that fails as a whole is bisected
            outcome: TaskResult | Exception
            try:
                outcome = await self._submit_task(task)
            except Exception as error:
                outcome = error
            self._record_outcome(task, outcome)
