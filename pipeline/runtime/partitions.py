"""Running a rank's partitions concurrently, and yielding their items in the order of the global sequence."""

from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import IntArray
from pipeline.data.state import State, StateFn
from pipeline.ops.context import Demand, StreamRequest
from pipeline.planning.checkpoint import ResumePosition
from pipeline.planning.nodes import Node
from pipeline.planning.partitions import ASSIGNMENT_KEY, Assignment, make_partition_request
from pipeline.runtime.channel import Channel
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.merge import MergeInput, interleave_chunks


@dataclass(eq=False)
class _Partition:
    merge_input: MergeInput
    global_index: int  # of its next item
    has_ended: bool = False


async def interleave_partitions(epoch: EpochRuntime, node: Node, request: StreamRequest) -> ChunkStream:
    """Yield the outputs of `node` for each partition in `request.state`. Their read-ahead shares one budget."""
    assignment: Assignment = request.state[ASSIGNMENT_KEY]
    partition_count = assignment.partition_count
    local_count = len(assignment.partition_indices)
    max_bytes = max(1, epoch.max_buffer_bytes // local_count)
    partition_epoch = replace(epoch, max_buffer_bytes=max_bytes, local_partition_count=local_count)
    allows_read_ahead = not (request.is_lazy or epoch.plan.properties.is_latency_sensitive)
    with ExitStack() as stack:
        partitions = []
        for index in assignment.partition_indices:
            start: ResumePosition | None = request.state[str(index)]
            if start is None:
                continue
            partition_request = replace(
                make_partition_request(request, index, partition_count),
                state=start.state,
                skips=start.skips,
                changes=start.changes,
                demand=Demand(),
            )
            chunks = _nest_states(epoch.open_node(partition_epoch, node, partition_request), index, start)
            # Without capacity, a partition holds one chunk: the next is requested when that is used up.
            channel = Channel(0, max_bytes)
            stack.enter_context(epoch.run_in_background(channel.fill_from, chunks))
            global_index = start.delivered_count * partition_count + index
            partitions.append(_Partition(MergeInput(channel, {}), global_index))

        while active := [partition for partition in partitions if not partition.has_ended]:
            if allows_read_ahead:
                _request_chunks(active)
            head = min(active, key=lambda partition: partition.global_index)
            if not await head.merge_input.wait_for_sample():
                head.has_ended = True
                continue
            max_count = request.demand.sample_count
            if allows_read_ahead:
                max_count = _count_items_within(head, max_bytes)
            yield _take_items(partitions, partition_count, max_count, request.state)


async def _nest_states(chunks: ChunkStream, index: int, start: ResumePosition) -> ChunkStream:
    """Yield `chunks` with states whose only entry is the position of the partition `index`."""
    delivered_count = start.delivered_count

    async def read_chunk() -> Chunk:
        nonlocal delivered_count
        chunk = await anext(chunks)
        position = replace(start, delivered_count=delivered_count)
        delivered_count += len(chunk)
        return chunk.with_state_fn(_make_state_fn(str(index), position, chunk.get_state_at))

    # No variable holds a chunk, which would keep its pooled memory in use.
    async with aclosing(chunks):
        with suppress(StopAsyncIteration):
            while True:
                yield await read_chunk()


def _make_state_fn(key: str, start: ResumePosition, get_state_at: StateFn) -> StateFn:
    return lambda offset: {
        key: replace(start, delivered_count=start.delivered_count + offset, state=get_state_at(offset))
    }


def _request_chunks(partitions: list[_Partition]) -> None:
    for partition in partitions:
        if not partition.merge_input.count_available():
            partition.merge_input.channel.request_chunk()


def _count_items_within(partition: _Partition, max_bytes: int) -> int:
    """Return how many items like those of `partition` fit in `max_bytes`, and at least 1."""
    item_bytes = partition.merge_input.peek_samples(1).nbytes
    return max(1, max_bytes // max(item_bytes, 1))


def _take_items(partitions: list[_Partition], partition_count: int, max_count: int, start: State) -> Chunk:
    """Take up to `max_count` consecutive items of the global sequence, as far as they are available."""
    stop_index = min(
        partition.global_index + partition_count * min(partition.merge_input.count_available(), max_count)
        for partition in partitions
        if not partition.has_ended
    )
    global_indices = [
        range(0) if partition.has_ended else range(partition.global_index, stop_index, partition_count)
        for partition in partitions
    ]
    choices = _sort_by_global_index(global_indices)[:max_count]
    for partition, count in zip(partitions, np.bincount(choices).tolist(), strict=False):
        partition.global_index += count * partition_count
    return interleave_chunks([partition.merge_input for partition in partitions], choices, lambda _: start)


def _sort_by_global_index(global_indices: list[range]) -> IntArray:
    """Return, for each element of all ranges in ascending order, the index of its range."""
    values = np.concatenate([np.arange(each.start, each.stop, each.step) for each in global_indices if each])
    choices: IntArray = np.repeat(np.arange(len(global_indices)), list(map(len, global_indices)))
    return choices[values.argsort()]
