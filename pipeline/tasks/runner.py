"""Running one task: a chunk of samples through fused stages. This is the only code that an executor runs."""

import time
from collections.abc import Generator
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from pipeline.data.columns import Columns
from pipeline.data.copying import InstanceCopyFunction, task_instance_copier
from pipeline.data.keys import hash_keys
from pipeline.data.source_rows import SourceRows
from pipeline.metrics.counters import TaskMetrics
from pipeline.ops.kernels import RowFunction
from pipeline.planning.steps import FusedStages
from pipeline.tasks.accounting import TIMED_SAMPLE_COUNT, attribute_task_time
from pipeline.tasks.call_binder import CallBinder
from pipeline.tasks.chunk_pass import run_chunk_kernels
from pipeline.tasks.result_builder import ResultBuilder
from pipeline.tasks.row_loop import RowCall, RowCursor, RowLoops, TimeLimit
from pipeline.tasks.task import SampleFailure, Task, TaskResult
from pipeline.tasks.task_state import TaskResources, TaskState
from pipeline.util.file_log import record_opened_files

_loops_by_segment: WeakKeyDictionary[FusedStages, RowLoops] = WeakKeyDictionary()


class TaskEnvironment(TaskResources, Protocol):
    """What a task needs from the thread or process that runs it."""

    def start_task(self, runner: TaskRunner) -> None: ...

    def get_instance_copier(self, stages: FusedStages) -> InstanceCopyFunction | None: ...

    def detect_global_draws(self, runner: TaskRunner) -> bool:
        """Return whether the finished task used a global random generator, if its `SeedingMode` checks that."""

    def wrap_call(self, runner: TaskRunner, stage_index: int, function: RowFunction) -> RowFunction:
        """Return `function` with the stage's timeout and seeding."""


class TaskRunner(TaskState):
    """One execution of a task.

    Samples pass through the stages one at a time, and each is copied or collated before the next is
    made. User code may refill the array that it returned, and the copy finds it in the CPU's cache.
    """

    def __init__(self, stages: FusedStages, task: Task, environment: TaskEnvironment) -> None:
        super().__init__(stages, task, environment)
        self._environment = environment
        self._calls: list[RowCall] = []
        self._call_stage_indices: list[int] = []

    @property
    def sample_index(self) -> int:
        """The index of the current input. Any thread may read it."""
        return self.cursor.sample_index

    @property
    def stage_index(self) -> int:
        """The index of the current stage. Any thread may read it."""
        call_index = self.cursor.call_index
        if call_index is None:
            return len(self.stages.steps) - 1
        return self._call_stage_indices[call_index]

    def cancel(self) -> None:
        """Stop after the current sample. Any thread may call this."""
        self.is_cancelled = True
        self.discard_inputs()

    def make_sample_context(self, stage_index: int) -> TaskSampleContext:
        return TaskSampleContext(self.task, stage_index, self.cursor)

    def run(self) -> TaskResult:
        file_log = self.task.file_log
        if file_log is None:
            return self._run_stages()
        with record_opened_files(file_log):
            result = self._run_stages()
        result.opened_files = file_log.take_unsent_records(self.task.stream_id)
        return result

    def _run_stages(self) -> TaskResult:
        self.metrics = TaskMetrics.start_task(len(self.stages.steps))
        cpu_start_time = time.thread_time()
        self._environment.start_task(self)
        try:
            with task_instance_copier.set(self._environment.get_instance_copier(self.stages)):
                self._compute_outputs()
            self.result.has_global_draws = self._environment.detect_global_draws(self)
            self.metrics.wall_seconds = time.perf_counter() - self.metrics.start_time
            self.metrics.cpu_seconds = time.thread_time() - cpu_start_time
            self._record_drops_and_times()
        finally:
            self._calls = []  # they refer to this runner, and the cycle would pin its slabs
        return self.result

    def _compute_outputs(self) -> None:
        ops = [] if self.task.collates_only else self.stages.sample_ops
        kernels = [op.make_kernel(self.make_sample_context(index)) for index, op in enumerate(ops)]
        chunk_pass = run_chunk_kernels(
            kernels, self.task, self.metrics, has_source=bool(self.stages.source_op)
        )
        first_row_stage = chunk_pass.stage_count
        is_stored = any(op.result_ownership.may_be_stored for op in ops[:first_row_stage])
        is_stored |= isinstance(self.task.items, SourceRows)
        binder = CallBinder(self, partial(self._environment.wrap_call, self))
        builder = ResultBuilder(self, binder)
        if first_row_stage == len(ops) and builder.emit_without_rows(chunk_pass.samples, is_stored):
            chunk_pass.record_drops(self.result, self.metrics)
            self.result.is_columnar = isinstance(self.task.items, Columns)
            self.result.is_vectorized = isinstance(self.result.items, Columns)
            return

        self.inputs = chunk_pass.make_rows()
        self._input_iterator = iter(self.inputs)
        if self.is_cancelled:
            self.discard_inputs()
        self._calls.extend(chunk_pass.iter_filter_calls(self.cursor))
        self._calls.extend(binder.bind_calls(kernels, first_row_stage, is_stored))
        self._call_stage_indices = [call.stage_index for call in self._calls]
        self._run_row_calls(builder)

    def _run_row_calls(self, builder: ResultBuilder) -> None:
        time_limit = TimeLimit(self.metrics.start_time + self.task.max_seconds, builder.try_stop)
        if self.task.stacks_outputs:
            with closing(self._iter_row_outputs(time_limit)) as outputs:
                builder.stack_outputs(outputs, time_limit)
        elif not self._batch_ends:
            items: list[Any] = []
            with closing(self._iter_row_outputs(time_limit, scalar_outputs=items)) as outputs:
                builder.collect_outputs(outputs, items, time_limit)
        elif self._calls:
            with closing(self._iter_row_outputs()) as outputs:
                builder.collate_outputs(outputs, self._batch_ends)
        else:
            builder.collate_outputs(self._input_iterator, self._batch_ends)

    @property
    def _batch_ends(self) -> list[int] | None:
        """Where the batches end, if this task collates."""
        return self.task.ends if self.stages.batch_op else None

    def _iter_row_outputs(
        self, time_limit: TimeLimit | None = None, scalar_outputs: list[Any] | None = None
    ) -> Generator[Any]:
        loops = _loops_by_segment.get(self.stages) or _loops_by_segment.setdefault(self.stages, RowLoops())
        timed_count = None if self.task.times_every_call else TIMED_SAMPLE_COUNT
        return loops.iter_outputs(
            self._input_iterator,
            self._calls,
            self.cursor,
            self._handle_failure,
            timed_count,
            time_limit,
            scalar_outputs,
        )

    def _handle_failure(self, error: BaseException, sample: Any) -> bool:
        self.record_failure(SampleFailure(self.stage_index, self.sample_index, error, sample))
        # After a failure under `on_error="replace"`, the batch can't be completed in this task.
        return self.result.ends_stream or bool(self._batch_ends)

    def _record_drops_and_times(self) -> None:
        result = self.result
        metrics = self.metrics
        drop_lists = [call.dropped_indices for call in self._calls if call.dropped_indices]
        if len(drop_lists) == 1 and not result.dropped_indices:
            result.dropped_indices = drop_lists[0]
        elif drop_lists:
            result.dropped_indices = sorted(chain(result.dropped_indices, *drop_lists))
        for failure in result.failures:
            metrics.dropped_counts[failure.stage_index] += 1
        for call in self._calls:
            metrics.dropped_counts[call.stage_index] += len(call.dropped_indices)
        scale = 1.0 if self.task.times_every_call else max(result.input_count / TIMED_SAMPLE_COUNT, 1.0)
        attribute_task_time(metrics, self._calls, scale, collates=bool(self._batch_ends))
        result.metrics = metrics


class TaskSampleContext:
    """The `SampleContext` of one stage of a running task."""

    def __init__(self, task: Task, stage_index: int, cursor: RowCursor) -> None:
        self._task = task
        self._stage_index = stage_index
        self._cursor = cursor

    def get_seed(self) -> int:
        return self._seeds[self._cursor.sample_index]

    @cached_property
    def _seeds(self) -> list[int]:
        seeds: list[int] = hash_keys(self._task.keys, self._task.seeds[self._stage_index]).tolist()
        return seeds
