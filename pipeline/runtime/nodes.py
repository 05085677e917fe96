"""Opening each kind of plan node as a stream."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.data.chunk import ChunkStream
from pipeline.data.delivery_tracker import renumber_samples
from pipeline.data.keys import POSITION, Keys
from pipeline.metrics.streams import measure_output
from pipeline.ops.base import Trait
from pipeline.ops.context import Demand, StreamRequest
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.iterator_source import IteratorSourceOp, IteratorTaskOp
from pipeline.ops.kinds import OrderOp, StreamOp
from pipeline.planning.nodes import (
    AsyncMapNode,
    FeedNode,
    GeneratorNode,
    IndexNode,
    IteratorSourceNode,
    KeyFeedNode,
    Node,
    PrefetchNode,
    SegmentNode,
    StreamNode,
    get_node_steps,
    get_upstream_node,
)
from pipeline.planning.replay import DISCARD_KEY
from pipeline.runtime.async_map import AsyncMapScheduler
from pipeline.runtime.batch_replacement import ReplacingBatchScheduler
from pipeline.runtime.channel import open_channel
from pipeline.runtime.context import EpochRuntime, RuntimeContext
from pipeline.runtime.elision import mask_upstream
from pipeline.runtime.generator_stage import run_generator
from pipeline.runtime.index import read_index, read_key_feed
from pipeline.runtime.iterator_source import read_iterator_positions, read_iterator_samples
from pipeline.runtime.merge_input_scheduler import MergeInputScheduler, is_builtin_merge_input
from pipeline.runtime.partitions import interleave_partitions
from pipeline.runtime.replacement import Replacer, needs_replacer, replace_in_stream
from pipeline.runtime.skip_tracker import remove_placeholders
from pipeline.runtime.task_scheduler import TaskScheduler


def open_node(epoch: EpochRuntime, node: Node, request: StreamRequest) -> ChunkStream:
    """Return the output of `node`. Nothing runs until its first chunk is requested."""
    if node is epoch.plan.partition_root and request.ranks is None:
        return interleave_partitions(epoch, node, request)
    if DISCARD_KEY in request.state and not _runs_last(node):
        state = dict(request.state)
        item_count = state.pop(DISCARD_KEY)
        return _discard_items(open_node(epoch, node, replace(request, state=state)), item_count)
    if request.selected_keys is not None and get_upstream_node(node) is None:
        return _select_samples(
            open_node(epoch, node, replace(request, selected_keys=None)), request.selected_keys
        )
    last_steps = epoch.plan.skip_routes.last_steps.intersection(get_node_steps(node))
    # Removing the placeholders of skipped samples shifts the positions that the mask refers to.
    if last_steps or not isinstance(node, SegmentNode | AsyncMapNode | PrefetchNode | StreamNode):
        request = request.with_needed_outputs(None)
    if needs_replacer(node, request):
        chunks = _open_with_replacements(epoch, node, request)
    else:
        chunks = _open_outputs(epoch, node, request)
    if not last_steps:
        return chunks
    return remove_placeholders(chunks, {str(step.id) for step in last_steps}, request.skips)


def _open_with_replacements(epoch: EpochRuntime, node: Node, request: StreamRequest) -> ChunkStream:
    if isinstance(node, SegmentNode) and node.stages.batch_op:
        return ReplacingBatchScheduler(epoch, node, request).stream_outputs()
    return replace_in_stream(_open_outputs(epoch, node, request), Replacer(epoch, node, request))


def _open_outputs(epoch: EpochRuntime, node: Node, request: StreamRequest) -> ChunkStream:
    match node:
        case IndexNode():
            return read_index(node, epoch.make_context(node.source, request))
        case KeyFeedNode():
            return read_key_feed(epoch.make_context(node.source, request))
        case FeedNode():
            assert request.feed is not None
            return request.feed
        case SegmentNode() if is_builtin_merge_input(node, request):
            return MergeInputScheduler(epoch, node, request).stream_outputs()
        case SegmentNode():
            return TaskScheduler(epoch, node, request).stream_outputs()
    context = epoch.make_context(node.step, request)
    op = node.step.op
    match node:
        case IteratorSourceNode() if isinstance(op, IteratorTaskOp):
            return read_iterator_positions(op, context)
        case IteratorSourceNode():
            assert isinstance(op, IteratorSourceOp)
            return _run_stream_stage(partial(read_iterator_samples, op, node.collating_op), context)
        case GeneratorNode():
            assert isinstance(op, GeneratorOp)
            upstream = partial(context.open_upstream, node.upstream)
            return _run_stream_stage(partial(run_generator, op, node.collating_op, upstream), context)
        case AsyncMapNode():
            return AsyncMapScheduler(context, node).stream_outputs()
        case PrefetchNode():
            return _read_prefetched(node, context)
        case StreamNode():
            return _run_stream_stage(partial(_open_stream_op, node), context)


def _runs_last(node: Node) -> bool:
    """Return whether `node` must see only delivered items, as `lockstep` does, which counts them across ranks."""
    return isinstance(node, StreamNode) and Trait.RUNS_LAST in node.step.op.traits


async def _discard_items(chunks: ChunkStream, item_count: int) -> ChunkStream:
    async with aclosing(chunks):
        async for chunk in chunks:
            if item_count >= len(chunk):
                item_count -= len(chunk)
                continue
            chunk = chunk.slice(item_count)
            item_count = 0
            yield chunk


async def _select_samples(chunks: ChunkStream, keys: Keys) -> ChunkStream:
    async with aclosing(chunks):
        async for chunk in chunks:
            rows = np.flatnonzero(np.isin(chunk.keys[:, POSITION], keys[:, POSITION]))
            if len(rows):
                yield chunk.take(rows)


def _open_stream_op(node: StreamNode, context: RuntimeContext) -> ChunkStream:
    def open_upstream(request: StreamRequest) -> ChunkStream:
        assert node.upstream is not None, "a source has no upstream"
        return context.open_upstream(node.upstream, request)

    if node.step.is_pushed_down:
        return open_upstream(context.request)
    op = node.step.op
    assert isinstance(op, StreamOp)
    upstream = mask_upstream(open_upstream, node.step, context)
    chunks = op.open_stream(upstream, context)
    # Such a stage may read several streams in turn, and its states describe only the current one.
    if node.step.output_properties.tracks_delivery and (op.inputs or isinstance(op, OrderOp)):
        return renumber_samples(chunks, context.state_key)
    return chunks


async def _run_stream_stage(
    open_stream: Callable[[RuntimeContext], ChunkStream], context: RuntimeContext
) -> ChunkStream:
    """Yield the output of a stage on the engine's thread, measured, and split by `Demand` if needed."""
    with context.wrap_errors():
        async with aclosing(
            measure_output(open_stream(context), context.metrics, context.epoch.metrics)
        ) as chunks:
            async for chunk in chunks:
                for part in context.split_by_demand(chunk):
                    yield part


def open_prefetch_input(node: PrefetchNode, context: RuntimeContext) -> ChunkStream:
    """Return the stream that fills the channel of a `prefetch`."""
    if node.capacity == 0:
        request = replace(context.request, is_lazy=True)
    else:
        request = replace(context.request, is_lazy=context.is_preview, demand=Demand())
    return context.open_upstream(node.upstream, request)


async def _read_prefetched(node: PrefetchNode, context: RuntimeContext) -> ChunkStream:
    capacity = 0 if context.is_preview else node.capacity
    with open_channel(open_prefetch_input(node, context), context, capacity, counts_chunks=False) as channel:
        channel.occupancy = context.metrics.occupancy
        while chunk := await channel.get():
            yield chunk
