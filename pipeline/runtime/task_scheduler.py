"""The scheduler of a segment (fused stages): it starts tasks, bounds those in flight, and emits their results."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from math import inf
from time import perf_counter, sleep

from pipeline.data.chunk import Chunk, ChunkStream, GroupedChunk, concat_chunks
from pipeline.executors.base import Executor
from pipeline.metrics.counters import StageMetrics
from pipeline.metrics.epoch import Activity
from pipeline.metrics.streams import measure_input
from pipeline.ops.base import Trait
from pipeline.ops.context import Demand, StreamRequest
from pipeline.ops.kinds import GroupingOp
from pipeline.planning.nodes import SegmentNode
from pipeline.planning.steps import FusedStages
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.pending_task import PendingTask
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.task_factory import TaskFactory
from pipeline.runtime.task_limits import TaskLimits, choose_task_limits
from pipeline.runtime.task_queue import TaskQueue
from pipeline.runtime.task_splitter import TaskSplitter, runs_serially
from pipeline.tasks.accounting import add_task_metrics
from pipeline.tasks.task import SeedingMode, Task, TaskResult
from pipeline.util.errors import PipelineError, make_stage_error

# Built-in stages that take less than this run on the engine's thread: a thread switch would cost as much.
_MAX_SHORT_TASK_SECONDS = 0.001
# A serial task whose outputs are not requested yet leaves the GIL to the later stages for this long.
SERIAL_TASK_DELAY_SECONDS = 0.002
# The consumer's loop releases the GIL for this long, so that a stage's idle thread starts its task before the
# loop's other tasks run, and a model that releases the GIL overlaps with them.
_GIL_RELEASE_SECONDS = 50e-6


class TaskScheduler(Scheduler[Chunk | GroupedChunk]):
    def __init__(self, epoch: EpochRuntime, segment: SegmentNode, request: StreamRequest) -> None:
        super().__init__([epoch.make_context(step, request) for step in segment.stages.steps])
        self._segment = segment
        self._stages = segment.stages
        self._batch_op = segment.stages.batch_op
        self._grouping_step = segment.stages.grouping_step
        # A replacement joins another stream's batch.
        if self._batch_op and request.replacement_source is not None:
            self._batch_op = None
            self._grouping_step = None
        self._executor = epoch.resources.get_executor(segment)
        self._sizer = epoch.resources.task_sizers[segment]
        self._draw_monitor = epoch.resources.draw_monitors[segment]

        rate_limiters = (context.get_rate_limiter() for context in self._contexts)
        self._rate_limiter = next(filter(None, rate_limiters), None)
        self._advance_timer: asyncio.TimerHandle | None = None

        self._metrics = [context.metrics for context in self._contexts]
        self._queue = TaskQueue()
        self._tasks = self._queue.tasks
        self._demand = request.demand
        self._started_input_count = 0
        self._is_closed = False
        self._last_finish_time = -inf
        self._batch_parts: list[Chunk] = []  # the samples of a batch that was divided among tasks
        # A resumed pass computes its first group again, although part of it has been delivered.
        self._replayed_count = 0
        if self._grouping_step and not self._batch_op:
            self._replayed_count = self._contexts[0].get_saved_state()

    async def _start_work(self) -> None:
        await self._executor.wait_until_ready()  # the limits below depend on the executor's capacity
        self._limits = self._choose_limits()
        self._splitter = TaskSplitter(
            self._queue, self._limits, self._segment, self._executor, self._sizer, self._epoch
        )
        seeds = tuple(context.seed for context in self._contexts)
        self._factory = TaskFactory(
            self._stages, self._request, seeds, self._limits, self._executor, self._sizer
        )
        for metrics in self._metrics:
            metrics.executor_name = self._executor.name
            metrics.parallelism = self._limits.parallelism

    def _choose_limits(self) -> TaskLimits:
        return choose_task_limits(self._segment, self._contexts[-1], self._executor)

    # Admission

    def _open_inputs(self) -> AsyncGenerator[Chunk | GroupedChunk]:
        # Only the wait is measured here. The samples are counted as tasks finish.
        wait_metrics = StageMetrics(input_wait_time=self._metrics[0].input_wait_time)

        def open_upstream(request: StreamRequest) -> ChunkStream:
            return measure_input(
                self._epoch.open_node(self._epoch, self._segment.upstream, request), wait_metrics
            )

        request = self._request
        if self._limits.max_lazy_input_count > 1:
            request = replace(request, demand=Demand())
        step = self._grouping_step
        if step and isinstance(step.op, GroupingOp):
            return step.op.group_inputs(open_upstream, self._epoch.make_context(step, request))
        return open_upstream(request)

    def _has_capacity(self) -> bool:
        if not self._allows_read_ahead:
            input_count = sum(task.is_last_part for task in self._tasks)
            return input_count + (not self._is_output_requested) < self._limits.max_lazy_input_count
        queued = self._queue.list_queued_tasks()
        if not queued:
            return True
        if not self._splitter.needs_more_inputs(queued):
            return False
        return sum(task.chunk.nbytes for task in queued) < self._limits.max_task_bytes

    def _admit_input(self, item: Chunk | GroupedChunk) -> None:
        self._queue_input(item)
        if self._epoch.stage_portal:
            self._run_callback(self._advance)
        else:  # deferred, so that the end of the input is seen first if it follows at once
            asyncio.get_running_loop().call_soon(self._advance)

    def _queue_input(self, item: Chunk | GroupedChunk) -> None:
        if isinstance(item, GroupedChunk):
            task = PendingTask(self._elider.elide_chunk(item.chunk), item.ends)
        else:
            chunk, ordinals = self._track_inputs(item)
            task = PendingTask(chunk, ordinals=ordinals)
        if len(task.chunk):
            self._tasks.append(task)

    # Starting tasks

    def _advance(self) -> None:
        # Starting a task may insert another after it, which this loop then reaches.
        for index, task in enumerate(self._tasks):
            if self._is_closed or self._queue.running_count >= self._limits.max_running_count:
                break
            if task.future is not None:
                continue
            if runs_serially(self._segment, self._executor) and not self._may_start_serial_task(index):
                break
            if not self._admit_expected_inputs(index):
                break
            # The first task is exempt, because all others wait for it.
            if (index > 0 and self._is_at_capacity()) or not self._acquire_rate_permit():
                break
            self._resize_task(index)
            self._start_task(task)
        # Waking a task that would only wait again costs an iteration of the event loop.
        if self._output_changed.waiters and self._is_readable():
            self._output_changed.notify()
        if self._capacity_changed.waiters and self._has_capacity():
            self._capacity_changed.notify()

    def _admit_expected_inputs(self, index: int) -> bool:
        """Cut the task at `index` at `Demand.expected_total`, and return whether it may start."""
        task = self._tasks[index]
        expected_count = self._demand.expected_total - self._started_input_count
        if expected_count > 0:
            if not task.ends and not task.is_piece:
                self._queue.split_task(index, expected_count)
            return True
        if index > 0 or not self._is_output_requested:
            return False
        self._demand = Demand()  # the estimate was too low, so read-ahead resumes
        return True

    def _may_start_serial_task(self, index: int) -> bool:
        """Return whether the previous task has finished, and later stages have had time for its outputs."""
        if self._queue.running_count:
            return False
        delay_seconds = self._last_finish_time + SERIAL_TASK_DELAY_SECONDS - perf_counter()
        if delay_seconds <= 0 or (index == 0 and self._is_output_requested):
            return True
        self._advance_later(delay_seconds)
        return False

    def _advance_later(self, delay_seconds: float) -> None:
        self._cancel_advance_timer()
        self._advance_timer = asyncio.get_running_loop().call_later(
            delay_seconds, self._run_callback, self._advance
        )

    def _cancel_advance_timer(self) -> None:
        if self._advance_timer:
            self._advance_timer.cancel()

    def _is_at_capacity(self) -> bool:
        if self._queue.started_count >= self._limits.max_started_count:
            return True
        if self._limits.next_batch_size and not self._sizer.sample_seconds:
            # The size of later tasks needs an estimate.
            return self._queue.started_count >= self._limits.worker_count
        if self._queue.reserved_bytes < self._epoch.max_buffer_bytes:
            return False
        if self._epoch.has_memory_limit:
            return True
        # The default limit still allows a task for each worker, and two while the next stage is waiting.
        if self._is_output_requested and not self._has_output():
            return self._queue.started_count >= 2 * self._limits.worker_count
        return self._queue.started_count >= self._limits.worker_count

    def _acquire_rate_permit(self) -> bool:
        """Return whether a task may start now. If not, arrange to try again."""
        if self._rate_limiter is None:
            return True
        delay_seconds = self._rate_limiter.try_acquire()
        if not delay_seconds:
            return True
        self._advance_later(delay_seconds)
        return False

    def _resize_task(self, index: int) -> None:
        self._splitter.resize_task(index, self._is_input_finished)

    def _prepare_task(self, task: PendingTask) -> Task:
        """Record the start of `task`, and return the message for the executor."""
        estimated_bytes = int(self._sizer.sample_bytes * len(task.chunk)) + task.chunk.nbytes
        self._queue.record_start(task, estimated_bytes)
        self._started_input_count += len(task.chunk)
        task.start_time = perf_counter()
        task.seeding_mode = self._draw_monitor.choose_mode(self._stages, self._request)
        message = self._factory.make_task(task)
        task.is_stacked = message.stacks_outputs
        return message

    def _submit_task(self, task: PendingTask) -> asyncio.Future[TaskResult]:
        message = self._prepare_task(task)
        if self._is_short_task(task):
            task.future = self._executor.submit_short_task(self._stages, message)
        else:
            task.future = self._executor.submit(self._stages, message)
            if self._epoch.stage_portal and self._queue.running_count == 1:
                sleep(_GIL_RELEASE_SECONDS)
        return task.future

    def _start_task(self, task: PendingTask) -> None:
        self._cancel_advance_timer()
        future = self._submit_task(task)
        if self._epoch.stage_portal and future.done() and not future.exception():
            self._record_outcome(task, future.result())
        else:
            future.add_done_callback(partial(self._run_callback, self._finish_task, task))

    def _is_short_task(self, task: PendingTask) -> bool:
        if self._stages.is_offloadable or self._stages.calls_user_code:
            return False
        return 0 < self._sizer.sample_seconds * len(task.chunk) < _MAX_SHORT_TASK_SECONDS

    # Finishing tasks

    def _finish_task(self, task: PendingTask, future: asyncio.Future[TaskResult]) -> None:
        error = None if future.cancelled() else future.exception()
        if self._is_closed:
            return
        self._last_finish_time = perf_counter()
        for stage_index in self._executor.pop_crashed_stage_indices(future):
            self._metrics[stage_index].restart_count += 1
        self._record_outcome(task, future.result() if error is None else error)
        self._advance()

    def _record_outcome(self, task: PendingTask, outcome: TaskResult | BaseException) -> None:
        self._queue.record_finish(task)
        if isinstance(outcome, TaskResult):
            self._store_result(task, outcome)
        elif isinstance(outcome, PipelineError):
            task.result = outcome
        else:
            self._queue.bisect_failed_task(task, outcome, self._stages)

    def _store_result(self, task: PendingTask, result: TaskResult) -> None:
        self._log_opened_files(result)
        if result.has_global_draws and self._request.make_draw_error:
            task.result = self._make_draw_error(self._request.make_draw_error)
            return
        self._draw_monitor.record_result(result)
        if result.has_global_draws and task.seeding_mode is SeedingMode.VERIFY:
            self._queue.requeue_task(task)
            return
        task.result = result
        self._sizer.record_result(result)
        add_task_metrics(self._metrics, self._stages, result, has_batches=bool(task.ends))
        tracer = self._epoch.metrics.get_tracer()
        if tracer and result.metrics:
            tracer.record_task(
                [step.op.name for step in self._stages.steps], result.metrics, result.input_count
            )
        self._factory.record_result(task, result)
        if not result.ends_stream and 0 < result.input_count < len(task.chunk):
            self._started_input_count -= len(task.chunk) - result.input_count
            self._queue.queue_remaining_inputs(task, result.input_count, self._limits.worker_count)
        self._queue.reserve_bytes(task, result.nbytes + task.chunk.nbytes)

    def _make_draw_error(self, make_cause: Callable[[str], Exception]) -> PipelineError:
        """Return the error for a forbidden use of random numbers. That is detected per task, and not per stage."""
        contexts = [context for context in self._contexts if Trait.CALLS_USER_CODE in context.step.op.traits]
        names = " or ".join(context.step.op.name for context in contexts)
        return make_stage_error(names, "", make_cause(names))

    def _log_opened_files(self, result: TaskResult) -> None:
        if self._request.file_log and result.opened_files:
            self._request.file_log.add_records(result.opened_files)

    def _cancel_work(self) -> None:
        self._is_closed = True
        self._cancel_advance_timer()
        self._queue.cancel_tasks()

    async def _get_activity(self) -> Activity | None:
        task = next((task for task in self._tasks if task.future and not task.future.done()), None)
        if task is None or task.future is None:
            return None
        stage_index, sample_index = await self._executor.get_current_sample(task.future) or (-1, -1)
        return self._make_activity(task, stage_index, sample_index)

    def _make_activity(self, task: PendingTask, stage_index: int, sample_index: int) -> Activity:
        keys = task.chunk.keys
        context = self._contexts[stage_index]
        description = context.format_item(keys[max(sample_index, 0)])
        if sample_index < 0 and len(keys) > 1:
            description += f" or one of the next {len(keys) - 1}"
        return context.make_activity(task.start_time, description)

    # Emitting results

    def _is_empty(self) -> bool:
        return not self._tasks

    def _has_output(self) -> bool:
        return self._find_finished_task() is not None

    def _find_finished_task(self) -> PendingTask | None:
        for task in self._tasks:
            if task.result is not None:
                return task
            if not self._tracker:  # the outputs keep their order
                break
        return None

    async def _wait_for_output(self) -> bool:
        finished_count = sum(task.result is not None for task in self._tasks)
        self._metrics[-1].occupancy.record(finished_count / self._limits.max_started_count)
        return await super()._wait_for_output()

    def _emit_output(self) -> ChunkStream:
        task = self._pop_finished_task()
        result = task.get_result()
        self._is_output_finished = result.ends_stream
        inputs = task.chunk
        if self._tracker and task.ordinals is not None:
            _, get_state_at = self._tracker.release(task.ordinals)
            inputs = inputs.with_state_fn(get_state_at)
        if self._batch_op and task.ends:
            return self._emit_batches(inputs, task.ends, result)
        if self._batch_op:
            return self._emit_split_batch(inputs, result, is_last_part=task.is_last_part)
        skipped_count = min(self._replayed_count, result.input_count - result.has_fatal_failure)
        if skipped_count:
            self._replayed_count -= skipped_count
            return self._error_policy.emit_samples(
                inputs.slice(skipped_count), result.skip_inputs(skipped_count)
            )
        return self._error_policy.emit_samples(inputs, result)

    def _emit_batches(self, inputs: Chunk, ends: list[int], result: TaskResult) -> ChunkStream:
        return self._error_policy.emit_batches(inputs, ends, result)

    def _pop_finished_task(self) -> PendingTask:
        task = self._find_finished_task()
        assert task is not None
        self._queue.remove_task(task)
        self._is_output_requested = False
        self._advance()
        return task

    async def _emit_split_batch(
        self, inputs: Chunk, result: TaskResult, *, is_last_part: bool
    ) -> ChunkStream:
        """Collect the samples of one part of a batch, and yield the batch after its last part."""
        self._batch_parts += [chunk async for chunk in self._emit_batch_part(inputs, result)]
        if not is_last_part:
            return
        samples = concat_chunks(self._batch_parts)
        self._batch_parts = []
        ends = [len(samples)]
        batch_result = await self._collate_samples(samples, ends)
        async with aclosing(self._error_policy.emit_batches(samples, ends, batch_result)) as batches:
            async for chunk in batches:
                yield chunk

    def _emit_batch_part(self, inputs: Chunk, result: TaskResult) -> ChunkStream:
        return self._error_policy.emit_samples(inputs, result)

    async def _collate_samples(self, samples: Chunk, ends: list[int]) -> TaskResult:
        batch_stage = FusedStages(self._stages.number, self._stages.steps[-1:])
        executor = self._epoch.resources.get_collation_executor(self._segment)
        result = await self._run_collation(
            executor, batch_stage, self._factory.make_plain_task(samples, ends)
        )
        for failure in result.failures:
            failure.stage_index = len(self._stages.sample_ops)
        assert result.metrics is not None
        self._metrics[-1].output_count += len(result.items)
        self._metrics[-1].busy_seconds += result.metrics.wall_seconds
        self._metrics[-1].latencies.record(result.metrics.wall_seconds)
        return result

    async def _run_collation(self, executor: Executor, stages: FusedStages, task: Task) -> TaskResult:
        return await executor.submit(stages, task)
