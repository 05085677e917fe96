"""Sending parts of a stream through concurrent branches, each of which yields one output for each input."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import IntArray
from pipeline.data.state import offset_state_fn
from pipeline.ops.context import Demand, OpenStream, StageContext
from pipeline.runtime.channel import Channel, forward_stream
from pipeline.runtime.merge import MergeInput, count_available_choices, interleave_chunks, open_merge_inputs
from pipeline.util.notifier import Notifier

# Samples that may wait for their branches, so that a slow branch does not leave the others idle.
_MAX_PENDING_SAMPLES = 1024


class FanOut[R]:
    """Splits each chunk among `branches`, by default the op's nested pipelines (`Op.inputs`).

    `split_chunk` returns routing information and one part for each branch. `read_routes` yields that
    information again, in order, for the stage to reassemble the branches' outputs.
    """

    def __init__(
        self,
        context: StageContext,
        split_chunk: Callable[[Chunk], tuple[R, list[Chunk]]],
        branches: Sequence[OpenStream] = (),
    ) -> None:
        self._context = context
        self._split_chunk = split_chunk
        self._branches = branches or context.input_streams
        self._channels = [Channel(0, 0) for _ in self._branches]
        self._pending: deque[tuple[R, Chunk]] = deque()
        self._changed = Notifier()
        self._is_requested = False
        self._is_finished = False
        self._error: Exception | None = None

    @contextmanager
    def distribute_chunks(self, chunks: ChunkStream) -> Iterator[list[MergeInput]]:
        """Read and close `chunks` in a background task, and yield the output of each branch."""
        context = self._context
        streams = []
        for open_branch, channel in zip(self._branches, self._channels, strict=True):
            # Only requested samples reach a branch, so it may process all that it has.
            demand = Demand(_MAX_PENDING_SAMPLES)
            request = replace(context.request, state={}, demand=demand, needed_outputs=None)
            streams.append(open_branch(replace(request, feed=channel.read_chunks())))
        with (
            open_merge_inputs(context, streams) as outputs,
            context.run_in_background(self._forward_chunks, chunks),
        ):
            yield outputs

    async def read_routes(self) -> AsyncGenerator[tuple[R, Chunk]]:
        """Yield the routing information of each chunk, with its keys and states."""
        while True:
            self._is_requested = True
            self._changed.notify()
            await self._changed.wait_until(lambda: self._pending or self._is_finished)
            self._is_requested = False
            if not self._pending:
                break
            yield self._pending[0]
            self._pending.popleft()
        error = self._error
        self._error = None
        if error:
            raise error

    async def _forward_chunks(self, chunks: ChunkStream) -> None:
        self._error = await forward_stream(chunks, self._send_chunk, self._has_capacity, self._changed)
        for channel in self._channels:
            channel.close()
        self._is_finished = True
        self._changed.notify()

    def _send_chunk(self, chunk: Chunk) -> None:
        route, parts = self._split_chunk(chunk)
        for channel, part in zip(self._channels, parts, strict=True):
            if len(part):
                channel.put(part)
        self._pending.append((route, chunk.without_items()))
        self._changed.notify()

    def _has_capacity(self) -> bool:
        if not self._context.allows_read_ahead:
            return self._is_requested and not self._pending
        chunks = [chunk for _, chunk in self._pending]
        if not chunks:
            return True
        if sum(chunk.nbytes for chunk in chunks) >= self._context.max_buffer_bytes:
            return False
        return len(chunks) < 2 or sum(map(len, chunks)) < _MAX_PENDING_SAMPLES


async def route_samples(
    chunks: ChunkStream, context: StageContext, choose_inputs: Callable[[Chunk], tuple[IntArray, Chunk]]
) -> ChunkStream:
    """Send each sample through one of the op's inputs, and yield the results in the original order.

    `choose_inputs` returns each sample's input index, and the chunk to send.
    """
    input_count = len(context.input_streams)

    def split_chunk(chunk: Chunk) -> tuple[IntArray, list[Chunk]]:
        choices, chunk = choose_inputs(chunk)
        return choices, [chunk.take(np.flatnonzero(choices == index)) for index in range(input_count)]

    fan_out = FanOut(context, split_chunk)
    with fan_out.distribute_chunks(chunks) as outputs:
        async with aclosing(fan_out.read_routes()) as routes:
            async for choices, chunk in routes:
                offset = 0
                while offset < len(choices):
                    await outputs[choices[offset]].wait_for_sample()
                    stop = offset + count_available_choices(outputs, choices[offset:])
                    get_state_at = offset_state_fn(chunk.get_state_at, offset)
                    yield interleave_chunks(outputs, choices[offset:stop], get_state_at).with_state_fn(
                        get_state_at
                    )
                    offset = stop
