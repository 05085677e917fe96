"""Dividing a stream into groups, such as batches and the lists of `map_batches`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from time import monotonic

from pipeline.data.chunk import Chunk, ChunkStream, GroupedChunk, concat_chunks
from pipeline.ops.context import Demand, OpenStream, StageContext
from pipeline.runtime.channel import Channel, get_read_ahead_capacity, open_channel


async def group_chunks(
    upstream: OpenStream, context: StageContext, size: int, max_wait: float | None = None
) -> AsyncGenerator[GroupedChunk]:
    """Yield groups of `size` samples, and a short one at the end or after a sample waits `max_wait` seconds."""
    grouper = _Grouper(size, max_wait, context.request.demand)
    chunks = upstream(replace(context.request, demand=grouper.demand))
    if max_wait is None:
        async with aclosing(chunks):
            while await grouper.read_from_stream(chunks):
                if grouper.completed:
                    yield grouper.completed.pop()
    else:
        # A wait on the generator itself could not time out without ending the generator.
        # Only the channel's reader may close `chunks`, because it may be in the middle of a read.
        with open_channel(chunks, context, get_read_ahead_capacity(context)) as channel:
            while await grouper.read_from_channel(channel):
                if grouper.completed:
                    yield grouper.completed.pop()
    grouper.flush()
    if grouper.completed:
        yield grouper.completed.pop()


class _Grouper:
    def __init__(self, size: int, max_wait: float | None, output_demand: Demand) -> None:
        self._size = size
        self._max_wait = max_wait
        self._output_demand = output_demand
        self.demand = Demand(size * output_demand.sample_count)
        self.completed: list[GroupedChunk] = []
        self._parts: list[Chunk] = []  # the samples of the incomplete group
        self._pending_count = 0
        self._deadline: float | None = None  # a value of `monotonic`

    async def read_from_stream(self, chunks: ChunkStream) -> bool:
        """Add the next chunk. Return False at the end."""
        self._update_demand()
        return self._add_chunk(await anext(chunks, None))

    async def read_from_channel(self, channel: Channel) -> bool:
        """Add the next chunk, or flush if the deadline passes first. Return False at the end."""
        self._update_demand()
        await channel.wait_readable(self._deadline)
        if channel.is_readable():
            return self._add_chunk(channel.get_nowait())
        self.flush()
        return True

    def flush(self) -> None:
        """Complete the current group, however short it is."""
        if self._pending_count:
            self._complete_groups([self._pending_count])

    def _update_demand(self) -> None:
        self.demand.sample_count = self._size * self._output_demand.sample_count - self._pending_count

    def _add_chunk(self, chunk: Chunk | None) -> bool:
        if chunk is None:
            return False
        total_count = self._pending_count + len(chunk)
        remainder = total_count % self._size
        if total_count >= self._size:
            used_count = len(chunk) - remainder
            self._parts.append(chunk.slice(0, used_count))
            self._complete_groups(list(range(self._size, total_count + 1, self._size)))
            chunk = chunk.slice(used_count)
        if remainder:
            if not self._parts and self._max_wait is not None:
                self._deadline = monotonic() + self._max_wait
            self._parts.append(chunk)
        self._pending_count = remainder
        return True

    def _complete_groups(self, ends: list[int]) -> None:
        self.completed.append(GroupedChunk(concat_chunks(self._parts), ends))
        self._parts = []
        self._pending_count = 0
        self._deadline = None
