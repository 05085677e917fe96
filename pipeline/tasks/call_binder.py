"""Turning the kernels of a task into per-sample functions, with copies, timeouts and retries."""

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pipeline.data.copying import Ownership, SampleCopier, copy_sample
from pipeline.data.keys import hash_keys, with_positions
from pipeline.data.placeholder import bypass_list_placeholders, bypass_placeholders
from pipeline.ops.base import Trait
from pipeline.ops.kernels import (
    ChunkKernel,
    IteratorKernel,
    Kernel,
    ListKernel,
    ResultOwnership,
    RowFunction,
    SelectionKernel,
)
from pipeline.ops.kinds import FilterOp
from pipeline.tasks.iterator_reader import IteratorReader
from pipeline.tasks.row_loop import RowCall
from pipeline.tasks.task import LIST_ATTEMPT, choose_retry_delay
from pipeline.tasks.task_state import TaskState

_MAX_LIST_SIZE = 256


class CallBinder:
    """Binds functions to the current sample of one task."""

    def __init__(self, state: TaskState, wrap_call: Callable[[int, RowFunction], RowFunction]) -> None:
        """`wrap_call(stage_index, function)` adds the timeout and the seeding of a stage."""
        self.source_copier = SampleCopier()
        self.output_ownership = Ownership.EXCLUSIVE
        self.computed_count = 0  # a `ListKernel` call has already computed the outputs of this many inputs
        self._state = state
        self._wrap_call = wrap_call
        self._stages = state.stages
        self._task = state.task
        self._cursor = state.cursor

    def bind_calls(self, kernels: list[Kernel], first_stage: int, is_stored: bool) -> list[RowCall]:
        """Return the calls for each sample, with a copy wherever source data would reach user code."""
        calls = []
        ownership = Ownership.SOURCE if is_stored else Ownership.EXCLUSIVE
        for stage_index in range(first_stage, len(kernels)):
            op = self._stages.sample_ops[stage_index]
            if is_stored and Trait.CALLS_USER_CODE in op.traits:
                calls.append(self._make_copy_call(stage_index))
                is_stored = False
                ownership = Ownership.EXCLUSIVE
            function = self._bind_kernel(stage_index, kernels[stage_index])
            calls.append(RowCall(stage_index, function, isinstance(op, FilterOp)))
            is_stored = is_stored or op.result_ownership.may_be_stored
            if op.result_ownership is ResultOwnership.STORED:
                ownership = max(ownership, Ownership.SOURCE)
            elif op.result_ownership is not ResultOwnership.AS_INPUT:
                ownership = Ownership.USER
        self.output_ownership = ownership
        return calls

    def _make_copy_call(self, stage_index: int) -> RowCall:
        if self._task.has_placeholders:
            return RowCall(stage_index, bypass_placeholders(self.source_copier.copy_sample))
        return RowCall(stage_index, self.source_copier.copy_sample, copier=self.source_copier)

    def _bind_kernel(self, stage_index: int, kernel: Kernel) -> RowFunction:
        """Return `kernel` as a function of the current sample."""
        match kernel:
            case ChunkKernel(fallback=fallback) | SelectionKernel(fallback=fallback):
                assert fallback is not None
                return self._bind_kernel(stage_index, fallback)
            case ListKernel():
                return self._bind_list_kernel(stage_index, kernel)
            case IteratorKernel(factory=factory):
                stream_state = self._state.resources.get_stream_state(self._stages, self._task)
                reader = IteratorReader(factory, stream_state, partial(self._reseed_at, stage_index))
                return self.add_timeout_and_retries(stage_index, reader.read_sample)
        return self._bind_row_function(stage_index, kernel.function)

    def _bind_row_function(self, stage_index: int, function: RowFunction) -> RowFunction:
        function = self.add_timeout_and_retries(stage_index, function)
        if self._task.has_placeholders:
            return bypass_placeholders(function)
        return function

    def _reseed_at(self, stage_index: int, position: int) -> None:
        keys = with_positions(self._task.keys[:1], np.array([position]))
        self._state.resources.reseed_generators(int(hash_keys(keys, self._task.seeds[stage_index])[0]))

    def _bind_list_kernel(self, stage_index: int, kernel: ListKernel) -> RowFunction:
        """Return a per-sample function that computes each group of inputs with one call of `kernel.function`.

        It uses `kernel.row_function` instead if that call fails or has crashed a worker.
        """
        row_function = self._bind_row_function(stage_index, kernel.row_function)
        list_function = self._wrap_call(stage_index, kernel.function)
        if self._task.has_placeholders:
            list_function = bypass_list_placeholders(list_function)
        input_count = len(self._state.inputs)
        ends = self._task.ends or [*range(_MAX_LIST_SIZE, input_count, _MAX_LIST_SIZE), input_count]
        outputs: deque[Any] = deque()
        group_end = 0

        def get_output(sample: Any) -> Any:
            nonlocal group_end
            if not outputs and self._cursor.sample_index >= group_end:
                group_end = ends[bisect_right(ends, self._cursor.sample_index)]
                outputs.extend(
                    self._try_list_call(stage_index, list_function, self._cursor.sample_index, group_end)
                )
            if outputs:
                return outputs.popleft()
            return row_function(sample)

        return get_output

    def _try_list_call(self, stage_index: int, function: RowFunction, start: int, stop: int) -> list[Any]:
        """Return the outputs of the inputs from `start` to `stop`, or an empty list."""
        if stop - start == 1 or (stage_index, start, LIST_ATTEMPT) in self._task.used_attempts:
            return []
        outputs: list[Any] = []
        self._state.attempt = LIST_ATTEMPT
        self._state.call_sample_count = stop - start
        start_time = time.perf_counter()
        with suppress(Exception, SystemExit):
            outputs = function(self._state.inputs[start:stop])
            self._state.metrics.busy_seconds[stage_index] += time.perf_counter() - start_time
            self.computed_count = stop
        self._state.attempt = 0
        self._state.call_sample_count = 1
        return outputs

    def add_timeout_and_retries(self, stage_index: int, function: RowFunction) -> RowFunction:
        """Return `function` with the stage's timeout and retries."""
        function = self._wrap_call(stage_index, function)
        options = self._stages.steps[stage_index].op.options
        if not options.retries and not self._task.used_attempts:
            return function
        policy = options.retry_policy

        def call_with_retries(sample: Any) -> Any:
            attempt, last_error = self._task.used_attempts.get(
                (stage_index, self._cursor.sample_index), (0, None)
            )
            while True:
                if last_error is not None:
                    delay_seconds = choose_retry_delay(policy, attempt - 1, last_error)
                    if delay_seconds is None:
                        raise last_error
                    self._state.sleep_unless_cancelled(delay_seconds)
                    self._state.metrics.retry_counts[stage_index] += 1
                self._state.attempt = attempt
                try:
                    # A failed attempt may have modified its argument.
                    return function(copy_sample(sample) if policy.allows_retry(attempt) else sample)
                except BaseException as error:
                    if self._state.is_cancelled or not policy.allows_retry(attempt):
                        raise
                    last_error = error
                attempt += 1

        return call_with_retries
