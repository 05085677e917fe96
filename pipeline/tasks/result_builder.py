"""Storing the outputs of a task in its result: as rows, as columns or as batches."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from pipeline.data.columns import Columns, Samples
from pipeline.data.copying import Ownership, SampleCopier, copy_sample, estimate_nbytes
from pipeline.data.source_rows import protect_samples
from pipeline.ops.kernels import ResultOwnership
from pipeline.ops.kinds import BatchOp, RowError
from pipeline.tasks.call_binder import CallBinder
from pipeline.tasks.row_loop import TimeLimit
from pipeline.tasks.task import MAX_TASK_SECONDS, SampleFailure
from pipeline.tasks.task_state import TaskState

# An iterator's samples should not wait for later ones, which may take any time to arrive.
_MAX_SEQUENTIAL_TASK_SECONDS = 0.01
_REFERENCE_BYTES = 32
_FLAT_SAMPLE_BYTES = 128  # an upper estimate: 16 fields, each an 8-byte number or reference


class ResultBuilder:
    """Fills the `result` of one task."""

    def __init__(self, state: TaskState, binder: CallBinder) -> None:
        self._state = state
        self._binder = binder
        self._stages = state.stages
        self._task = state.task
        self._cursor = state.cursor
        self._arena = state.arena
        self._result = state.result

    def emit_without_rows(self, samples: Samples, is_stored: bool) -> bool:
        """Make the result from `samples` as a whole, and return whether that was possible."""
        result = self._result
        batch_op = self._stages.batch_op
        if self._task.ends and batch_op and batch_op.accepts_columns and isinstance(samples, Columns):
            try:
                batches = batch_op.collate_columns(samples, self._task.ends, self._arena.empty)
            except RowError as error:
                self._collate_until_error(samples, self._task.ends, error)
                return True
            if batches is None:
                return False
            result.items = batches
            result.nbytes = max(self._arena.nbytes, estimate_nbytes(batches))  # a batch may be a view
        elif self._task.ends and batch_op and isinstance(samples, list):
            if not self._collate_list(batch_op, samples, self._task.ends):
                return False
        elif not self._task.ends and (items := self._isolate_samples(samples, is_stored)) is not None:
            result.items = items
            result.nbytes = estimate_nbytes(items)
        else:
            return False
        result.input_count = len(samples)
        return True

    def _collate_list(self, op: BatchOp, samples: list[Any], ends: list[int]) -> bool:
        """Make all batches at once, and return whether that was possible within the task's size limit."""
        batches = op.collate_list(samples, ends)
        if batches is None:
            return False
        ownerships = [sample_op.result_ownership for sample_op in self._stages.sample_ops]
        if ownerships == [ResultOwnership.STORED] and not self._state.resources.is_remote:
            nbytes = _FLAT_SAMPLE_BYTES * len(samples)  # the texts are the source's, and take no more memory
        else:
            nbytes = sum(map(estimate_nbytes, batches))
        if nbytes > self._task.max_bytes:
            return False
        self._result.items = batches
        self._result.nbytes = nbytes
        return True

    def _isolate_samples(self, samples: Samples, is_stored: bool) -> Samples | None:
        """Return `samples`, protected if they are a source's own data, or None if that needs the row loop."""
        if not is_stored:
            return samples
        may_be_reused = any(op.result_ownership.may_be_reused for op in self._stages.sample_ops)
        if may_be_reused or self._task.stacks_outputs:  # stacking copies them anyway
            return None
        return protect_samples(samples, self._task.max_bytes)

    def _collate_until_error(self, columns: Columns, ends: list[int], error: RowError) -> None:
        """Make the batches before `error.row`, which starts a batch, and then record `error`."""
        if error.row:
            self.collate_outputs(iter(columns[: error.row]), ends[: bisect_right(ends, error.row)])
        if self._result.input_count == error.row:
            [sample] = columns[error.row : error.row + 1]
            stage_index = len(self._stages.sample_ops)
            self._state.record_failure(
                SampleFailure(stage_index, error.row, error.__cause__ or error, sample)
            )

    def collect_outputs(self, outputs: Iterator[Any], items: list[Any], time_limit: TimeLimit) -> None:
        """Append each output to `items`, copied if it is shared, until the task is over its size or time limit."""
        # The source copier doesn't count the bytes of a task that stacks, so a second copy measures them.
        needs_copy = self._binder.output_ownership is not Ownership.EXCLUSIVE or self._task.stacks_outputs
        copier = self._binder.source_copier
        if needs_copy:
            copier = SampleCopier(self._arena.empty if self._state.resources.slab_pool.shared else None)
        if self._stages.is_sequential:
            time_limit.deadline = self._state.metrics.start_time + _MAX_SEQUENTIAL_TASK_SECONDS
        max_bytes = self._task.max_bytes
        for sample in outputs:
            try:
                items.append(copier.copy_sample(sample) if needs_copy else sample)
            except Exception as error:
                last_stage_index = len(self._stages.sample_ops) - 1
                self._state.record_failure(
                    SampleFailure(last_stage_index, self._cursor.sample_index, error), is_fatal=True
                )
                break
            if copier.nbytes > max_bytes:
                self.try_stop()
        self._result.items = items
        self._result.input_count = self._cursor.sample_index + 1
        if needs_copy:
            self._result.nbytes = copier.nbytes + _REFERENCE_BYTES * len(items)
        else:
            self._result.nbytes = estimate_nbytes(items)

    def stack_outputs(self, outputs: Iterator[Any], time_limit: TimeLimit) -> None:
        """Store the outputs by column, or as rows if they differ in layout."""
        assert self._stages.stacker is not None
        stacked, rejected = self._stages.stacker(
            outputs,
            len(self._state.inputs),
            self._task.max_bytes,
            self._task.spare_row_count,
            self._arena.empty,
        )
        if not rejected:
            self.try_stop()
        rows: list[Any] = []
        self.collect_outputs(chain(rejected, outputs), rows, time_limit)
        if stacked:
            self._result.items = [*stacked, *rows] if rows else stacked
            self._result.nbytes += estimate_nbytes(stacked)

    def try_stop(self) -> None:
        """End the task after the current sample, unless that would divide a batch or other group."""
        input_count = self._cursor.sample_index + 1
        ends = self._task.ends
        if input_count >= self._binder.computed_count and (not ends or input_count in ends):
            self._state.discard_inputs()

    def collate_outputs(self, outputs: Iterator[Any], ends: list[int]) -> None:
        """Make batches until the task is over its size or time limit."""
        op = self._stages.batch_op
        assert op is not None
        result = self._result
        stage_index = len(self._stages.sample_ops)
        collate: Callable[[Any], Any] | None = None
        if op.collate:
            collate = self._binder.add_timeout_and_retries(stage_index, op.collate)
        copier = SampleCopier(self._arena.empty)
        deadline = self._state.metrics.start_time + MAX_TASK_SECONDS
        batches: list[Any] = []
        result.items = batches
        collate_input = None
        try:
            made_batches = op.make_batches(outputs, ends, self._arena.empty, self._binder.output_ownership)
            for end, batch in zip(ends, made_batches, strict=False):
                if collate:
                    self._cursor.call_index = None
                    collate_input = batch
                    sample_index = self._cursor.sample_index
                    self._cursor.sample_index = end - 1  # the batch's last sample decides the seed
                    batch = copier.copy_sample(collate(batch))
                    self._cursor.sample_index = sample_index
                batches.append(batch)
                result.input_count = end
                result.nbytes = max(self._arena.nbytes, result.nbytes + estimate_nbytes(batch))
                is_over_limit = result.nbytes > self._task.max_bytes or time.perf_counter() > deadline
                # Samples that were made for later batches can't be made again, as the source may have state.
                if is_over_limit and self._cursor.sample_index < end:
                    break
        except RowError as error:
            result.failures.clear()  # any recorded failure belongs to a later sample
            sample = copy_sample(error.sample)  # a source may own it
            failure = SampleFailure(stage_index, error.row, error.__cause__ or error, sample)
            self._state.record_failure(failure)
        except BaseException as error:
            result.failures.clear()
            self._state.record_failure(SampleFailure(stage_index, result.input_count, error, collate_input))
