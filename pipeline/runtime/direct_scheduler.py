"""A scheduler that needs no event loop, because it runs each task itself when its consumer's channel has capacity."""

from dataclasses import replace

from pipeline.executors.base import Executor
from pipeline.executors.thread import ThreadExecutor
from pipeline.metrics.epoch import Activity
from pipeline.planning.nodes import SegmentNode
from pipeline.planning.steps import FusedStages
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.epoch_job import EpochJob
from pipeline.runtime.serial_scheduler import SerialScheduler
from pipeline.runtime.task_limits import TaskLimits
from pipeline.runtime.task_scheduler import SERIAL_TASK_DELAY_SECONDS
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import Task, TaskResult

# For the tasks after an epoch's first. Each costs about 0.5 ms, including the consumer's share.
_STEADY_TASK_SECONDS = 0.02


class DirectScheduler(SerialScheduler):
    """Its stream never suspends, provided that its upstream does not and no stage has a rate or skips failures."""

    def __init__(self, epoch: EpochRuntime, segment: SegmentNode, job: EpochJob) -> None:
        super().__init__(epoch, segment, job.request)
        self._job = job
        self._runner: TaskRunner | None = None

    def cancel_task(self) -> None:
        """Stop the running task after its current sample. Any thread may call this once the job is stopped."""
        if runner := self._runner:
            runner.cancel()

    async def _wait_for_output(self) -> bool:
        while await self._fill_queue():
            if self._queue.has_started_task:
                self._job.channel.block_until_writable(SERIAL_TASK_DELAY_SECONDS)
            self._run_first_task()
            if self._job.is_stopped:
                return False
            if self._has_output():  # otherwise the task was bisected
                return True
        return False

    def _cancel_work(self) -> None:
        self._tasks.clear()

    def _choose_limits(self) -> TaskLimits:
        return replace(super()._choose_limits(), steady_task_seconds=_STEADY_TASK_SECONDS)

    async def _fill_queue(self) -> bool:
        """Read inputs until there are enough for a task. Return False at their end, or raise their error."""
        size = self._sizer.choose_size(self._limits.max_task_bytes, _STEADY_TASK_SECONDS)
        while not self._is_input_finished and self._queue.count_inputs() < size:
            try:
                self._queue_input(await anext(self._inputs))
            except StopAsyncIteration:
                self._is_input_finished = True
            except Exception as error:
                self._is_input_finished = True
                self._input_error = error
            else:
                self._queue.join_last_tasks(size)
        if not self._tasks:
            self._raise_input_error()
        return bool(self._tasks)

    def _run_first_task(self) -> None:
        task = self._tasks[0]
        self._resize_task(0)
        message = self._prepare_task(task)
        outcome: TaskResult | Exception
        try:
            outcome = self._run_task(self._executor, self._stages, message)
        except Exception as error:
            outcome = error
        if not self._job.is_stopped:
            self._record_outcome(task, outcome)

    def _run_task(self, executor: Executor, stages: FusedStages, task: Task) -> TaskResult:
        assert isinstance(executor, ThreadExecutor)
        self._runner, run = executor.bind_task(stages, task)
        try:
            # Checked after the binding, which would otherwise join the epoch that follows a stopped one.
            return TaskResult() if self._job.is_stopped else run()
        finally:
            self._runner = None

    async def _run_collation(self, executor: Executor, stages: FusedStages, task: Task) -> TaskResult:
        return self._run_task(executor, stages, task)

    async def _get_activity(self) -> Activity | None:
        tasks = self._tasks[:1]
        runner = self._runner
        if runner is None or not tasks:
            return None
        return self._make_activity(tasks[0], runner.stage_index, runner.sample_index)
