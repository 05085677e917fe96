"""Stages that buffer samples. They report which inputs they release (emit), which makes resume exact."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.columns import Columns, Samples
from pipeline.data.copying import copy_sample
from pipeline.data.keys import BoolArray, IntArray
from pipeline.data.permutation import Length, keep_infinite_length
from pipeline.data.placeholder import find_placeholders, is_elided, remove_rows
from pipeline.data.reorder_tracker import ReorderTracker, make_replay_mask
from pipeline.data.source_rows import SourceRows, get_read_only_samples
from pipeline.data.state import remap_state_fn
from pipeline.ops.base import SkipTrait, Trait
from pipeline.ops.context import PlanContext, StageContext
from pipeline.ops.kinds import BatchOp, RowError, StreamOp
from pipeline.ops.properties import StreamProperties
from pipeline.util.errors import PipelineError


class BufferOutput(NamedTuple):
    """Released items, and the ordinals (arrival numbers) of the inputs that they consist of."""

    ordinals: list[int]
    items: list[Any]
    ends: list[int] | None = None  # if each item is a list of inputs: the end offset of each in `ordinals`


class ColumnOutput(NamedTuple):
    """Released samples that may be stored by column, and their ordinals."""

    ordinals: IntArray
    items: Samples
    ends: list[int] | None = None  # if consecutive samples form one output: the end offset of each


class Buffer:
    """The samples that a stage holds during one epoch.

    A new buffer that is given only the samples that an old one held must reach the same state.
    """

    def add_samples(self, ordinals: IntArray, samples: list[Any]) -> BufferOutput | ColumnOutput:
        """Store `samples`, and return what is released as a result."""
        raise NotImplementedError

    def add_columns(self, ordinals: IntArray, columns: Columns) -> BufferOutput | ColumnOutput:
        """Like `add_samples`, for one or more samples that are stored by column."""
        return self.add_samples(ordinals, list(columns))

    def drain(self) -> BufferOutput | ColumnOutput:
        """Release all remaining samples, at the end of the input."""
        raise NotImplementedError


class BufferingOp(StreamOp):
    collating_op: BatchOp | None = None  # a batch that collates as `combine_samples` does
    copies_samples = False  # the result of `combine_samples` shares no array with its argument

    def make_buffer(self, context: StageContext) -> Buffer:
        raise NotImplementedError

    def combine_samples(self, samples: list[Any]) -> Any:
        """Return the output that consists of `samples`. Raise `RowError` for one that does not fit."""
        return samples

    def get_skip_traits(self) -> SkipTrait:
        if Trait.IGNORES_VALUES in self.traits:
            return SkipTrait.REPLAYS_INPUT | SkipTrait.PASSES_PLACEHOLDERS
        return SkipTrait.REPLAYS_INPUT | SkipTrait.REMOVES_PLACEHOLDERS

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        upstream = context.input_properties
        if upstream.nondeterminism or upstream.unresumable_reason:
            return None
        return make_replay_mask(context.get_saved_state({}))

    def admit_chunk(
        self, chunk: Chunk, tracker: ReorderTracker, context: StageContext
    ) -> tuple[Chunk, IntArray]:
        """Return the samples of `chunk` that belong in the buffer, and their ordinals.

        This omits samples that were emitted before a resume, and may omit placeholders of skipped samples.
        """
        is_replaying = tracker.is_replaying
        chunk, ordinals = tracker.admit(chunk)
        if is_replaying and isinstance(chunk.items, list) and any(map(is_elided, chunk.items)):
            raise PipelineError(
                f"{self.name} can't resume, because an earlier filter has rejected a sample that it kept before the "
                "checkpoint: make the filter deterministic, or continue with set_epoch(loader.epoch + 1)"
            )
        if not context.request.skips.has_placeholders or Trait.IGNORES_VALUES in self.traits:
            return chunk, ordinals
        rows = find_placeholders(chunk.samples)
        tracker.release(ordinals[rows])
        return remove_rows(chunk, rows), np.delete(ordinals, rows)

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream.as_streamed(self.name).with_replay(self.name)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return keep_infinite_length(upstream)

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        tracker = context.make_reorder_tracker()
        buffer = self.make_buffer(context)
        input_count = 0
        input_bytes = 0
        async for chunk in chunks:
            input_count += len(chunk)
            input_bytes += chunk.nbytes
            chunk, ordinals = self.admit_chunk(chunk, tracker, context)
            output: BufferOutput | ColumnOutput
            if not isinstance(chunk.items, Columns):
                output = buffer.add_samples(ordinals, chunk.samples)
            elif len(chunk):
                output = buffer.add_columns(ordinals, chunk.items)
            else:  # every sample was released before the resume
                continue
            for output_chunk in self._make_chunks(output, tracker, input_bytes / input_count, context):
                yield output_chunk
        sample_bytes = input_bytes / max(input_count, 1)
        for output_chunk in self._make_chunks(buffer.drain(), tracker, sample_bytes, context):
            yield output_chunk

    def _make_chunks(
        self,
        output: BufferOutput | ColumnOutput,
        tracker: ReorderTracker,
        sample_bytes: float,
        context: StageContext,
    ) -> Iterator[Chunk]:
        """Yield the items of `output` up to the first that cannot be combined, and then raise its error."""
        keys, get_state_at = tracker.release(output.ordinals)
        nbytes = int(sample_bytes * len(keys))
        if not output.ends:
            yield Chunk(keys, output.items, get_state_at, nbytes)
            return
        starts = [0, *output.ends]
        items: list[Any] = []
        error = None
        try:
            items.extend(self._combine_groups(output, starts))
        except RowError as row_error:
            key = keys[starts[len(items)] + row_error.row]
            sample = copy_sample(row_error.sample)  # a source may own it
            error = context.make_error(row_error.__cause__ or row_error, key, sample)
        groups: Samples = items
        if isinstance(output.items, SourceRows) and not self.copies_samples:
            groups = SourceRows(items)
        yield Chunk(keys[starts[: len(items)]], groups, remap_state_fn(get_state_at, output.ends), nbytes)
        if error:
            raise error

    def _combine_groups(self, output: BufferOutput | ColumnOutput, starts: list[int]) -> Iterable[Any]:
        if isinstance(output, BufferOutput):
            return map(self.combine_samples, output.items)
        if self.collating_op and isinstance(output.items, Columns):
            batches = output.items.to_batches(starts[1:], np.empty)
            if batches is not None:
                return batches
        samples = get_read_only_samples(output.items)
        return (self.combine_samples(samples[start:end]) for start, end in pairwise(starts))
