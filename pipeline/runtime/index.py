"""The streams of sample keys (source, position, salt) that tell a random-access source what to load."""

from collections.abc import Iterator
from contextlib import aclosing

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import POSITION, SOURCE, Keys, make_key_range
from pipeline.data.permutation import KeyOrder
from pipeline.data.placeholder import is_elided
from pipeline.data.state import with_counter, with_entries
from pipeline.ops.kinds import SourceOp
from pipeline.planning.context import build_local_order, get_history_key
from pipeline.planning.nodes import IndexNode
from pipeline.runtime.context import RuntimeContext

# Blocks of keys start small, so that the first batch does not wait for a large one.
_FIRST_BLOCK_SIZE = 2048
_MAX_BLOCK_SIZE = 32768


async def read_index(index: IndexNode, context: RuntimeContext) -> ChunkStream:
    """Yield the keys of the epoch, or only those at the positions that an enclosing merge sends as `feed`."""
    request = context.request
    if request.replacement_source is None:  # otherwise the epoch has started already
        _start_source_epoch(context)
    if request.feed is not None and request.replacement_source == context.stage_id:
        async with aclosing(request.feed) as chunks:
            async for chunk in chunks:
                yield chunk
        return
    order = build_local_order(context.plan, index, request)
    if request.feed is not None:
        async with aclosing(request.feed) as chunks:
            async for chunk in chunks:
                keys = chunk.keys.copy()
                keys[:, SOURCE] = context.stage_id.source_number
                keys = order.resolve_keys(keys)
                yield Chunk(keys, _list_positions(keys, chunk), chunk.get_state_at)
        return
    history = {key: entry for key, entry in request.state.items() if key == get_history_key(index)}
    for chunk in iter_key_chunks(order, context):
        if history:
            chunk = chunk.with_state_fn(with_entries(history, chunk.get_state_at))
        yield chunk


async def read_key_feed(context: RuntimeContext) -> ChunkStream:
    """Yield the keys that missed a cache, for the stages before that cache to load."""
    assert context.request.feed is not None
    async with aclosing(context.request.feed) as chunks:
        has_started = False
        async for chunk in chunks:
            if not has_started:
                # Deferred, so that this call follows the one in the `read_index` that the cache reads.
                _start_source_epoch(context)
                has_started = True
            yield chunk


def iter_key_chunks(order: KeyOrder, context: RuntimeContext) -> Iterator[Chunk]:
    """Yield the keys of `order`, from the saved position on."""
    position = context.get_saved_state()
    block_size = context.request.demand.expected_total
    if block_size > _MAX_BLOCK_SIZE:
        block_size = _FIRST_BLOCK_SIZE
    while position < order.length.local:
        stop = min(position + block_size, order.length.local)
        keys = order.resolve_keys(make_key_range(context.stage_id.source_number, position, stop))
        yield from context.split_by_demand(Chunk(keys, None, with_counter(context.state_key, position)))
        position = stop
        block_size = min(4 * block_size, _MAX_BLOCK_SIZE)


def _list_positions(keys: Keys, requested: Chunk) -> list[object] | None:
    """Return the positions of `keys` with the placeholders of the elided samples in `requested`, if it has any."""
    if requested.items is None:
        return None
    pairs = zip(requested.items, keys[:, POSITION].tolist(), strict=True)
    return [item if is_elided(item) else position for item, position in pairs]


def _start_source_epoch(context: RuntimeContext) -> None:
    assert isinstance(context.step.op, SourceOp)
    with context.wrap_errors():
        context.step.op.start_epoch(context.request.epoch)
