"""`chain` and `zip`: merges that have random access if all their inputs do."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.extension import (
    POSITION,
    Bitmap,
    Chunk,
    ChunkStream,
    FanOut,
    IntArray,
    Length,
    MergeInput,
    Op,
    OpenStream,
    Pipeline,
    Placeholder,
    PlanContext,
    SampleOp,
    ShardingSource,
    ShardOp,
    Signature,
    SkipTrait,
    SourceHints,
    SourceOp,
    StageContext,
    State,
    StreamProperties,
    Trait,
    count_selectable_samples,
    offset_state_fn,
    open_merge_inputs,
    route_samples,
    with_entries,
    with_positions,
)
from stages.stage_function import stage_function
from stages.transforms.merge_op import (
    IndexedMergeOp,
    StreamMergeOp,
    are_all_indexed,
    make_indexed_merge,
    validate_pipelines,
)
from stages.transforms.zipped_columns import zip_samples


@stage_function
def chain[T](*pipelines: Pipeline[T]) -> Pipeline[T]:
    """Concatenate `pipelines`. The result is indexed if all of them are.

    Args:
        *pipelines: One or more pipelines, in the order in which they are read.

    Raises:
        TypeError: An argument is not a pipeline.
        ValueError: No pipeline is given.

    Example:
        >>> import stages as st
        >>> st.chain(st.source([1, 2]), st.source([3])).peek(3)
        [1, 2, 3]
    """
    inputs = validate_pipelines("chain", pipelines)
    if are_all_indexed(inputs):
        return Pipeline(_IndexedChainOp(inputs))
    return Pipeline(_StreamChainOp(inputs))


@stage_function
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Yield tuples with one sample from each of `pipelines`. The result is indexed if all of them are.

    If a stage of one pipeline skips a sample because of `on_error`, the whole tuple is skipped. With
    `on_error="replace"` the whole tuple is replaced, which requires that all of `pipelines` are indexed.

    Args:
        *pipelines: One or more pipelines of equal length.

    Raises:
        TypeError: An argument is not a pipeline.
        ValueError: No pipeline is given.
        StageError: During iteration, if the lengths differ, or if `shard` gives each rank a range of
            records in only some of `pipelines`.

    Example:
        >>> import stages as st
        >>> st.zip(st.source([1, 2]), st.source(["a", "b"])).peek(2)
        [(1, 'a'), (2, 'b')]
    """
    inputs = validate_pipelines("zip", pipelines)
    if are_all_indexed(inputs):
        return Pipeline(_IndexedZipOp(inputs))
    return Pipeline(_StreamZipOp(inputs))


class _StreamChainOp(StreamMergeOp):
    """Its state is the index of the current input."""

    kind = "chain"
    traits = Trait.KEEPS_COLUMNS

    def make_indexed(self, later_ops: Sequence[Op], consumer: Op) -> tuple[Op, ...]:
        return make_indexed_merge(self, _IndexedChainOp, later_ops, consumer)

    def count_selectable_samples(self) -> int | None:
        counts = list(map(count_selectable_samples, self.inputs))
        if None in counts:
            return None
        return sum(filter(None, counts))

    def select_samples(self, mask: Bitmap, selection: Signature) -> SourceOp:
        inputs = []
        start = 0
        for source, *later_ops in self.inputs:
            assert isinstance(source, SourceOp)
            stop = start + (source.count_selectable_samples() or 0)
            input_selection = selection | {"range": [start, stop, len(mask)]}
            inputs.append((source.select_samples(mask.slice(start, stop), input_selection), *later_ops))
            start = stop
        return _StreamChainOp(tuple(inputs))

    async def read_stream(self, context: StageContext) -> ChunkStream:
        input_streams = context.input_streams
        mask = context.request.needed_outputs
        for input_index in range(context.get_saved_state(), len(input_streams)):
            entries = {context.state_key: input_index}
            request = replace(context.request, needed_outputs=mask).enter_pass(context.state_key, input_index)
            async with aclosing(input_streams[input_index](request)) as chunks:
                async for chunk in chunks:
                    if mask is not None:
                        mask = mask[len(chunk) :]
                    yield chunk.with_state_fn(with_entries(entries, chunk.get_state_at))


class _IndexedChainOp(IndexedMergeOp):
    kind = "chain"
    traits = IndexedMergeOp.traits | Trait.KEEPS_COLUMNS

    def get_length(self, context: PlanContext) -> Length:
        return Length.total(self.get_input_lengths(context))

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        input_starts = np.cumsum([0, *self.get_input_sizes(context)])

        def choose_inputs(chunk: Chunk) -> tuple[IntArray, Chunk]:
            positions = chunk.keys[:, POSITION]
            input_indices = input_starts.searchsorted(positions, "right") - 1
            keys = with_positions(chunk.keys, positions - input_starts[input_indices])
            return input_indices, Chunk(keys, chunk.items, chunk.get_state_at)

        return route_samples(upstream(context.request), context, choose_inputs)


class _StreamZipOp(StreamMergeOp):
    kind = "zip"
    # If each input shuffled its own files, the samples of a tuple would not correspond.
    traits = Trait.NEEDS_STABLE_ORDER | Trait.KEEPS_COLUMNS

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS | SkipTrait.ALIGNS_POSITIONS

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = super().infer_properties(upstream)
        if properties.replaced_by:
            raise ValueError(
                f'{properties.replaced_by} has on_error="replace", but zip can replace a whole tuple only if all '
                "its inputs are indexed: pass index=True to its file sources, move the stages that end random access "
                'after zip, or pass on_error="skip"'
            )
        return properties.as_order_dependent()

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        return replace(hints, is_zipped=True)

    def make_indexed(self, later_ops: Sequence[Op], consumer: Op) -> tuple[Op, ...]:
        return make_indexed_merge(self, _IndexedZipOp, later_ops, consumer)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return next(filter(None, context.infer_input_lengths()), None)

    async def read_stream(self, context: StageContext) -> ChunkStream:
        _validate_shards_align(context)
        masks = [context.request.needed_outputs] * len(self.inputs)
        with open_merge_inputs(context, masks=masks) as inputs:
            while True:
                has_sample = [await each.wait_for_sample() for each in inputs]
                if not all(has_sample):
                    break
                tuples = _take_tuples(inputs, _count_available_tuples(inputs))
                if context.request.skips.has_placeholders:
                    tuples.items = list(map(_replace_incomplete_tuple, tuples.samples))
                yield tuples
            if any(has_sample):
                raise ValueError(
                    f"the lengths differ: input {has_sample.index(False)} has ended, "
                    f"but input {has_sample.index(True)} has more samples"
                )


class _IndexedZipOp(IndexedMergeOp):
    kind = "zip"
    traits = IndexedMergeOp.traits | Trait.KEEPS_COLUMNS

    def get_length(self, context: PlanContext) -> Length:
        lengths = self.get_input_lengths(context)
        sizes = [length.local for length in lengths]
        if len(set(sizes)) > 1:
            raise ValueError(f"the lengths differ: {sizes}")
        # A sharded input's length also has the sizes on the other ranks.
        return max(lengths, key=lambda length: len(length.sizes))

    async def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        fan_out = FanOut(context, lambda chunk: (None, [chunk] * len(self.inputs)))
        with fan_out.distribute_chunks(upstream(context.request)) as inputs:
            async with aclosing(fan_out.read_routes()) as routes:
                async for _, chunk in routes:
                    offset = 0
                    while offset < len(chunk):
                        for each in inputs:
                            await each.wait_for_sample()
                        stop = min(len(chunk), offset + _count_available_tuples(inputs))
                        tuples = _take_tuples(inputs, stop - offset)
                        if context.request.skips.has_placeholders and isinstance(tuples.items, list):
                            tuples.items = list(map(_replace_incomplete_tuple, tuples.items))
                        get_state_at = offset_state_fn(chunk.get_state_at, offset)
                        yield Chunk(chunk.keys[offset:stop], tuples.items, get_state_at, tuples.nbytes)
                        offset = stop


def _validate_shards_align(context: PlanContext) -> None:
    """Raise if only some inputs of `zip` give each rank a range of records, which pairs unrelated samples."""
    has_range_shard = False
    has_other_shard = False
    for op, stage in context.list_input_stages():
        if Trait.RANDOM in op.traits and not isinstance(op, SampleOp):
            return  # an input has a random order, so the samples of a tuple are not meant to correspond
        if isinstance(op, ShardingSource) and op.shards_by_range(stage):
            has_range_shard = True
        elif ranks := stage.get_pushed_down_shard():
            has_other_shard |= ranks.world_size > 1
        elif isinstance(op, ShardOp) and not op.can_push_down(stage.input_properties):
            has_other_shard |= op.get_ranks(stage.request).world_size > 1
    if has_range_shard and has_other_shard:
        raise ValueError(
            "shard() gives each rank a range of the records of one input, and divides another "
            "input differently, so the samples of a tuple would not correspond: put one shard() after zip"
        )


def _replace_incomplete_tuple(samples: tuple[object, ...]) -> object:
    """Return `samples`, or one `Placeholder` (the marker of a skipped sample) if any of them is one."""
    placeholders = [sample for sample in samples if type(sample) is Placeholder]
    if not placeholders:
        return samples
    if failures := [failure for placeholder in placeholders for failure in placeholder.failures]:
        return Placeholder.for_failures(*failures)
    # Prefer a sample that was also skipped before the checkpoint, because the tuple was then never yielded.
    return min(placeholders, key=lambda placeholder: (placeholder.was_loaded, not placeholder.error_message))


def _count_available_tuples(inputs: list[MergeInput]) -> int:
    return min(each.count_available() for each in inputs)


def _take_tuples(inputs: list[MergeInput], tuple_count: int) -> Chunk:
    """Take `tuple_count` samples from each input, and return them as tuples with the first input's keys."""
    parts = [each.take_samples(tuple_count) for each in inputs]
    state_fns = [part.get_state_at for part in parts]

    def get_state_at(offset: int) -> State:
        state: State = {}
        for get_input_state_at in state_fns:
            state |= get_input_state_at(offset)
        return state

    tuples = zip_samples([part.items for part in parts if part.items is not None])
    return Chunk(parts[0].keys, tuples, get_state_at, sum(part.nbytes for part in parts))
