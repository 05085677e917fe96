"""`take` and `skip`: a prefix or a suffix of each epoch."""

from dataclasses import replace

from pipeline.extension import (
    BoolArray,
    ChunkStream,
    KeyOrder,
    Length,
    NonDecreasingInt,
    OrderOp,
    PlanContext,
    Signature,
    SourceHints,
    StageContext,
    StreamProperties,
    Trait,
    TypePreservingStage,
    validate_int,
    with_counter,
    with_entries,
)
from stages.stage_function import stage_function


@stage_function
def take(n: int) -> TypePreservingStage:
    """Yield only the first `n` items of each epoch.

    A checkpoint can be loaded with a larger `n` than it was saved with.

    Args:
        n: The maximum number of items: samples, or batches after `batch`.

    Raises:
        TypeError: `n` is not an int.
        ValueError: `n` is negative.

    Example:
        >>> import stages as st
        >>> (st.source(range(10)) | st.take(3)).peek(10)
        [0, 1, 2]
    """
    return TypePreservingStage(_TakeOp(validate_int("n", n)))


@stage_function
def skip(n: int) -> TypePreservingStage:
    """Discard the first `n` items of each epoch. An indexed pipeline does not load them.

    Args:
        n: The number of items to discard: samples, or batches after `batch`.

    Raises:
        TypeError: `n` is not an int.
        ValueError: `n` is negative.

    Example:
        >>> import stages as st
        >>> (st.source(range(5)) | st.skip(3)).peek(5)
        [3, 4]
    """
    return TypePreservingStage(_SkipOp(validate_int("n", n)))


class _SliceOp(OrderOp):
    # If the source shuffled its files, the slice would contain different records in each epoch.
    traits = OrderOp.traits | Trait.NEEDS_STABLE_ORDER | Trait.KEEPS_COLUMNS

    def __init__(self, item_count: int) -> None:
        self._item_count = item_count

    def count_outputs(self, input_count: int) -> int:
        raise NotImplementedError

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        if upstream.allows_hoisting:
            return upstream
        return upstream.as_order_dependent()

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if upstream is None:
            return None
        return upstream.map_sizes(self.count_outputs)

    def get_identity(self) -> object:
        return [self._item_count]


class _TakeOp(_SliceOp):
    kind = "take"
    traits = _SliceOp.traits | Trait.RANK_INDEPENDENT

    def count_outputs(self, input_count: int) -> int:
        return min(input_count, self._item_count)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"n": NonDecreasingInt(self._item_count)}

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        return replace(hints, max_output_count=self._item_count)

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        return KeyOrder(order.length.map_sizes(self.count_outputs), order.resolve_keys)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        return needed_outputs

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        output_count: int = context.get_saved_state()
        # No chunk is requested after the last item, so an error beyond it is not raised.
        while output_count < self._item_count:
            chunk = await anext(chunks, None)
            if chunk is None:
                return
            chunk = chunk.slice(0, self._item_count - output_count)
            yield chunk.with_state_fn(with_counter(context.state_key, output_count, chunk.get_state_at))
            output_count += len(chunk)


class _SkipOp(_SliceOp):
    kind = "skip"

    def count_outputs(self, input_count: int) -> int:
        return max(input_count - self._item_count, 0)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"n": self._item_count}

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        length = order.length.map_sizes(self.count_outputs)
        return order.reindex(length, lambda positions: positions + self._item_count)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        if needed_outputs is not None and context.get_saved_state() < self._item_count:
            return needed_outputs[:0]  # the mask starts after the items that remain to be skipped
        return needed_outputs

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        remaining_count: int = self._item_count - context.get_saved_state()
        entries = {context.state_key: self._item_count}
        async for chunk in chunks:
            skipped_count = min(remaining_count, len(chunk))
            remaining_count -= skipped_count
            if skipped_count < len(chunk):
                chunk = chunk.slice(skipped_count)
                yield chunk.with_state_fn(with_entries(entries, chunk.get_state_at))
