"""`flat_map`, and the op that replaces each item with its parts: a list's elements, or a batch's rows."""

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import iadd
from typing import Any, NamedTuple, Unpack

import numpy as np

from pipeline.extension import (
    BatchOp,
    BoolArray,
    Chunk,
    ChunkStream,
    Demand,
    HashArray,
    IntArray,
    Length,
    Nondeterminism,
    Op,
    OpenStream,
    OptionKeywords,
    Options,
    PartTracker,
    PlanContext,
    PrefetchOp,
    RowKernel,
    SampleContext,
    SampleCopier,
    Samples,
    SkipTrait,
    SourceOp,
    Stage,
    StageContext,
    State,
    StateFn,
    StreamOp,
    StreamProperties,
    Trait,
    copy_sample,
    find_placeholders,
    hash_keys,
    keep_infinite_length,
    make_frontier_entry,
    remove_rows,
    salt_keys,
    stable_name,
    take_samples,
)
from stages.stage_function import stage_function
from stages.transforms.chunk_mapping import map_until_error
from stages.transforms.function_op import FunctionOp
from stages.transforms.part_log import PartLog


@stage_function
def flat_map[A, B](
    fn: Callable[[A], Iterable[B] | AsyncIterable[B] | Awaitable[Iterable[B]]],
    **options: Unpack[OptionKeywords],
) -> Stage[A, B]:
    """Replace each sample with the items of `fn(sample)`.

    The output has no random access and no known length.

    Args:
        fn: A function, generator, `async def` or async generator of one sample. Its result is a finite
            iterable other than a mapping, and is read to the end before any item is yielded.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `fn` is not callable.
        ValueError: An option has an invalid value.

    Example:
        >>> import stages as st
        >>> (st.source(["a b", "c"]) | st.flat_map(str.split)).peek(3)
        ['a', 'b', 'c']
    """
    collect_op = _CollectPartsOp("flat_map", fn, Options(**options))
    return Stage(collect_op, FlattenOp("flat_map", _get_parts, is_numbered=False))


@stable_name("stages.flattening", "_as_it_is")
def _get_parts(parts: list[object]) -> list[object]:
    return parts


def _collect_parts(parts: object) -> list[object]:
    if type(parts) is list:
        return parts
    if isinstance(parts, Mapping) or not isinstance(parts, Iterable):
        raise TypeError(f"expected an iterable of samples, not {type(copy_sample(parts)).__name__}")
    # Each part is copied as it is produced, because a generator may refill one array.
    return list(map(SampleCopier().copy_sample, parts))


class _CollectPartsOp(FunctionOp):
    """Replaces each sample with the list of the items that the user's function produces."""

    def make_kernel(self, context: SampleContext) -> RowKernel:
        function = self.function

        async def collect_parts_async(sample: object) -> list[object]:
            parts = function(sample)
            if isinstance(parts, Awaitable):
                parts = await parts
            if isinstance(parts, AsyncIterable):
                return [copy_sample(part) async for part in parts]
            return _collect_parts(parts)

        if self.is_async:
            return RowKernel(collect_parts_async)
        return RowKernel(lambda sample: _collect_parts(function(sample)))


class ChunkParts(NamedTuple):
    samples: Samples
    part_counts: list[int]  # for each item that was split
    error: BaseException | None = None  # of the next item


class FlattenOp(StreamOp):
    """Replaces each item with the parts that `split_item` returns.

    Its checkpoint state maps each partly delivered item, by the hash of its key (source, position, salt), to
    the number of parts delivered.
    """

    traits = Trait.PROPAGATES_EXECUTOR | Trait.COMMUTES_WITH_SHARD

    def __init__(
        self, kind: str, split_item: Callable[[Any], list[object]], *, is_numbered: bool = True
    ) -> None:
        self.kind = kind
        self._split_item = split_item
        self._follows_batch = False
        self._keeps_row_order = False
        if not is_numbered:
            self.traits |= Trait.SHARES_STAGE_NUMBER

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.REMOVES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT

    def get_identity(self) -> object:
        return [self.kind, self._split_item, Trait.SHARES_STAGE_NUMBER not in self.traits]

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        op = copy.copy(self)
        op._follows_batch = _may_yield_batches(earlier_ops)
        previous_op = next(each for each in reversed(earlier_ops) if not isinstance(each, PrefetchOp))
        # A function between the two stages may reorder or replace the rows.
        op._keeps_row_order = isinstance(previous_op, BatchOp) and previous_op.collate is None
        return (op,)

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(self.name).with_replay(self.name, Nondeterminism.ORDER)
        return properties.with_item_template("a part of {}")

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return keep_infinite_length(upstream)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        part_log = self._make_part_log(context)
        if needed_outputs is None or part_log is None:
            return None
        return part_log.find_needed_inputs(needed_outputs)

    def _make_part_log(self, context: StageContext) -> PartLog | None:
        """Return None for `unbatch`, or if no buffer follows."""
        if context.request.needed_outputs is None or self._split_item is not _get_parts:
            return None
        return PartLog(context)

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        # `demand` is the number of parts that the next stage can use now. One input item may provide them all.
        return super().open_stream(lambda request: upstream(replace(request, demand=Demand())), context)

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        part_log = self._make_part_log(context)
        flattener = _Flattener(context.state_key, context.get_saved_state({}), part_log)
        part_tracker = PartTracker(
            context.state_key, splits_batches=self._follows_batch, keeps_row_order=self._keeps_row_order
        )
        async for chunk in chunks:
            if context.request.skips.has_placeholders:
                if part_log:
                    chunk = part_log.expand_elided_inputs(chunk)
                chunk = remove_rows(chunk, find_placeholders(chunk.samples))
            samples, part_counts, error = self.split_chunk(chunk, context)
            if part_counts:
                parts = flattener.flatten_chunk(chunk, samples, part_counts)
                if context.input_properties.tracks_delivery:
                    parts = parts.with_state_fn(part_tracker.record_parts(chunk, part_counts))
                yield parts
            if error:
                raise error

    def split_chunk(self, chunk: Chunk, context: StageContext) -> ChunkParts:
        """Return the parts of the items of `chunk`, up to the first item that cannot be split."""
        part_lists = chunk.samples
        error = None
        if self._split_item is not _get_parts:
            part_lists, error = map_until_error(self._split_item, chunk, context)
        return ChunkParts(reduce(iadd, part_lists, []), list(map(len, part_lists)), error)


def _may_yield_batches(ops: Sequence[Op]) -> bool:
    """Return whether an output of `ops` may combine several items of their source."""
    for op in reversed(ops):
        if isinstance(op, SourceOp) or op.kind == "unbatch":
            return False
        if SkipTrait.COMBINES_SAMPLES in op.get_skip_traits():
            return True
    return False


class _Flattener:
    """Concatenates the parts of items. After a resume, it omits the parts delivered before the checkpoint."""

    def __init__(self, state_key: str, resumed_counts: dict[str, int], part_log: PartLog | None) -> None:
        self._part_log = part_log
        self._state_key = state_key
        self._resumed_counts = resumed_counts  # for the items that have not been read again yet

    def flatten_chunk(self, chunk: Chunk, parts: Samples, counts: list[int]) -> Chunk:
        """Return a chunk of `parts`, in which item `i` of `chunk` has the next `counts[i]` parts."""
        item_count = len(counts)
        key_hashes = hash_keys(chunk.keys[:item_count])
        resumed_counts = self._resumed_counts
        part_counts = np.array(counts, np.int64)
        item_starts = part_counts.cumsum() - part_counts
        item_indices = np.repeat(np.arange(item_count), part_counts)
        part_indices = np.arange(len(item_indices)) - item_starts.take(item_indices)
        if resumed_counts:
            # A copy, because the state functions of earlier chunks refer to the original.
            self._resumed_counts = dict(resumed_counts)
            skip_counts = [self._resumed_counts.pop(str(key_hash), 0) for key_hash in key_hashes.tolist()]
            rows = np.flatnonzero(part_indices >= np.take(skip_counts, item_indices))
            item_indices = item_indices[rows]
            part_indices = part_indices[rows]
            parts = take_samples(parts, rows)
        keys = salt_keys(chunk.keys.take(item_indices, 0), part_indices)
        get_state_at: StateFn = _FlattenStateFn(
            self._state_key, chunk.get_state_at, resumed_counts, key_hashes, item_indices, part_indices
        )
        if self._part_log:
            get_state_at = self._part_log.record_parts(get_state_at, item_count, item_indices)
        return Chunk(keys, parts, get_state_at, chunk.nbytes)


@dataclass(slots=True)
class _FlattenStateFn:
    state_key: str
    get_input_state_at: StateFn
    resumed_counts: dict[str, int]
    key_hashes: HashArray  # of each input item
    item_indices: IntArray  # for each output, the input item that it is a part of
    part_indices: IntArray  # for each output, its index within that item

    def __call__(self, offset: int) -> State:
        if offset < len(self.item_indices):
            item_index = int(self.item_indices[offset])
            part_index = int(self.part_indices[offset])
        else:
            item_index = int(self.item_indices[-1]) + 1
            part_index = 0
        delivered_counts = dict(self.resumed_counts)
        if delivered_counts:
            for key_hash in self.key_hashes[:item_index].tolist():
                delivered_counts.pop(str(key_hash), None)
        state = self.get_input_state_at(item_index)
        if part_index:
            delivered_counts[str(self.key_hashes[item_index])] = part_index
            # The state rereads this item. The frontier entry records how far the input had been read.
            state = state | make_frontier_entry(
                self.state_key, partial(self.get_input_state_at, item_index + 1)
            )
        if delivered_counts:
            return state | {self.state_key: delivered_counts}
        return state
