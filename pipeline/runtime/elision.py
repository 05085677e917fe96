"""Eliding samples on resume: a buffer rereads its input, but needs only the samples that it held.

The buffer sends a mask upstream, as `StreamRequest.needed_outputs`. Each stage that can translate it to its own
input passes it on, and a stage with user code puts a `Placeholder` in the position of each unneeded input. So
keys, positions and states are the same as if every sample had been computed.
"""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.columns import take_samples
from pipeline.data.drop_log import DropLog, decode_flags
from pipeline.data.keys import POSITION, BoolArray
from pipeline.data.placeholder import DROPPED_SAMPLE, ELIDED_SAMPLE
from pipeline.ops.base import Op, Trait
from pipeline.ops.context import OpenStream, StageContext, StreamRequest
from pipeline.ops.iterator_source import IteratorTaskOp
from pipeline.ops.kinds import GroupingOp, IndexedSourceOp, SampleOp, StreamOp
from pipeline.planning.steps import Step, iter_steps


class InputElider:
    """Replaces the unneeded inputs of `steps`: fused sample stages, or an indexed merge."""

    def __init__(self, steps: Sequence[Step], request: StreamRequest) -> None:
        self.needed_inputs: BoolArray | None = None  # the mask for the upstream
        self.drop_log: DropLog | None = None
        self._journal = request.skips
        self._ops = [step.op for step in steps]
        self._is_costly = False
        self._has_output: BoolArray | None = None  # for each input, if `steps` may drop some
        self._input_count = 0
        needed_outputs = request.needed_outputs
        if needed_outputs is None or not all(map(_accepts_mask, self._ops)):
            return
        self._is_costly = any(_is_costly(step.op) for step in iter_steps(tuple(steps)))
        dropping_ids = [
            str(step.id) for step in steps if isinstance(step.op, SampleOp) and step.op.may_drop_samples
        ]
        if not dropping_ids:
            self.needed_inputs = needed_outputs
        elif self._is_costly:
            entry_key = f"{'+'.join(dropping_ids)}:kept"
            self.drop_log = DropLog(entry_key)
            self._has_output = np.zeros(0, bool)
            if entry_key in request.state:
                self._has_output = decode_flags(request.state[entry_key])
            self.needed_inputs = _find_needed_inputs(self._has_output, needed_outputs)
        first_op = self._ops[0]
        if isinstance(first_op, GroupingOp) and (list_size := first_op.get_list_size()):
            self._widen_to_lists(list_size, request.state.get(str(steps[0].id), 0))

    def _widen_to_lists(self, list_size: int, delivered_count: int) -> None:
        """Mark all inputs of each list that has a needed one. The first list has `delivered_count` outputs to omit."""
        if self.needed_inputs is None or not len(self.needed_inputs):
            return
        is_needed = np.pad(self.needed_inputs, (delivered_count, 0))
        is_needed = np.pad(is_needed, (0, -len(is_needed) % list_size), constant_values=True)
        self.needed_inputs = is_needed.reshape(-1, list_size).any(axis=1).repeat(list_size)
        if self._has_output is not None:
            self._has_output = np.pad(self._has_output, (delivered_count, 0), constant_values=True)

    def elide_chunk(self, chunk: Chunk) -> Chunk:
        """Return the next chunk of the input, with placeholders for the samples that are not needed."""
        rows = slice(self._input_count, self._input_count + len(chunk))
        self._input_count = rows.stop
        if self.needed_inputs is None or rows.start >= len(self.needed_inputs) or not self._is_costly:
            return chunk
        is_needed = np.ones(len(chunk), bool)
        mask = self.needed_inputs[rows]
        is_needed[: len(mask)] = mask
        items = np.full(len(chunk), ELIDED_SAMPLE, object)
        if self._has_output is not None:
            items[np.flatnonzero(~self._has_output[rows])] = DROPPED_SAMPLE
            self._keep_file_failures(chunk, is_needed)
        needed_rows = np.flatnonzero(is_needed)
        if chunk.items is None:
            items[needed_rows] = chunk.keys[needed_rows, POSITION].tolist()
        elif len(needed_rows):
            items[needed_rows] = np.fromiter(take_samples(chunk.items, needed_rows), object, len(needed_rows))
        self._journal.has_placeholders = True
        return Chunk(chunk.keys, items.tolist(), chunk.get_state_at, chunk.nbytes)

    async def elide_stream(self, chunks: ChunkStream) -> ChunkStream:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield self.elide_chunk(chunk)

    def _keep_file_failures(self, chunk: Chunk, is_needed: BoolArray) -> None:
        """Mark each input that stands for the unreadable rest of a file. Hiding a new one would shift positions."""
        positions = chunk.keys[:, POSITION].tolist()
        for op in self._ops:
            if isinstance(op, SampleOp) and op.options.drops_failures:
                is_needed |= ~np.fromiter(map(op.is_single_sample, positions), bool, len(positions))


def mask_upstream(upstream: OpenStream, step: Step, context: StageContext) -> OpenStream:
    """Return `upstream`, which the `StreamOp` of `step` reads, with its unneeded samples elided where possible."""
    assert isinstance(step.op, StreamOp)
    needed_outputs = context.request.needed_outputs
    if isinstance(step.op, IndexedSourceOp) and needed_outputs is not None:
        # An indexed merge reads keys, and sends the placeholders among them on to its inputs.
        elider = InputElider([step], context.request)
        return lambda request: elider.elide_stream(upstream(replace(request, needed_outputs=None)))
    needed_inputs = step.op.find_needed_inputs(needed_outputs, context)
    if needed_inputs is None or not len(needed_inputs):
        return lambda request: upstream(replace(request, needed_outputs=needed_inputs))
    input_count = 0

    def count_inputs(chunk: Chunk) -> Chunk:
        nonlocal input_count
        input_count += len(chunk)
        return chunk

    async def open_pass(request: StreamRequest) -> ChunkStream:
        # No variable holds a chunk, which would keep its pooled memory in use.
        async with aclosing(upstream(replace(request, needed_outputs=needed_inputs[input_count:]))) as chunks:
            with suppress(StopAsyncIteration):
                while True:
                    yield count_inputs(await anext(chunks))

    return open_pass


def _accepts_mask(op: Op) -> bool:
    if isinstance(op, GroupingOp):
        return op.get_list_size() is not None
    return not isinstance(op, IteratorTaskOp)


def _is_costly(op: Op) -> bool:
    """Return whether `op` is worth bypassing. Other built-in stages are faster on whole columns than on a few rows."""
    if isinstance(op, SampleOp) and op.is_async:
        return True
    return bool(op.traits & (Trait.CALLS_USER_CODE | Trait.PREFERS_PROCESSES))


def _find_needed_inputs(has_output: BoolArray, needed_outputs: BoolArray) -> BoolArray:
    needed_inputs = has_output.copy()
    input_indices = np.flatnonzero(has_output)[: len(needed_outputs)]
    needed_inputs[input_indices] = needed_outputs[: len(input_indices)]
    return needed_inputs
