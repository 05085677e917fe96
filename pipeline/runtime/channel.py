"""Background reading with backpressure, and the bounded channel that is built on it."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from math import ceil
from time import monotonic

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.columns import Columns
from pipeline.metrics.counters import Gauge
from pipeline.ops.context import Demand, StageContext, StreamSink
from pipeline.util.notifier import Notifier, get_asyncio_loop


async def forward_stream[T](
    stream: AsyncGenerator[T],
    consume: Callable[[T], object],
    has_capacity: Callable[[], bool],
    capacity_changed: Notifier,
) -> Exception | None:
    """Pass each item of `stream` to `consume`, requesting the next only once `has_capacity()` is true.

    Close the stream at its end, and return its error if it had one.
    """
    try:
        async with aclosing(stream):
            with suppress(StopAsyncIteration):
                while True:
                    await capacity_changed.wait_until(has_capacity)
                    consume(await anext(stream))
    except Exception as error:
        return error
    return None


class Channel:
    """A bounded queue of chunks, from the loader's background event loop to a consumer on any thread or loop.

    It has capacity while it holds fewer than `capacity` items (chunks, with `counts_chunks`) and fewer than
    `max_bytes` bytes. With a capacity of 0 it has capacity only while the consumer is waiting.
    """

    def __init__(self, capacity: int, max_bytes: int, *, counts_chunks: bool = False) -> None:
        self.capacity = capacity
        self.max_bytes = max_bytes
        self.counts_chunks = counts_chunks
        self.chunks: deque[Chunk] = deque()
        self.readable = Notifier()
        self.occupancy = Gauge()
        self.demand = Demand()
        self._writable = Notifier()
        self._is_requested = False
        self._is_closed = False
        self._error: BaseException | None = None
        # Each side writes only its own totals, so neither needs a lock.
        self._put_count = 0
        self._put_bytes = 0
        self._taken_count = 0
        self._taken_bytes = 0

    async def fill_from(self, chunks: ChunkStream) -> None:
        """Move `chunks` into the channel, and then close it with their error, if any."""
        self.close(await forward_stream(chunks, self.put, self._has_capacity, self._writable))

    def make_sink(self) -> StreamSink[Chunk]:
        return StreamSink(self.put, self._has_capacity, self._writable, self.close)

    def put(self, chunk: Chunk) -> None:
        """Add `chunk`, whether or not there is capacity."""
        self._put_count += len(chunk)
        self._put_bytes += chunk.nbytes
        self.chunks.append(chunk)
        self.readable.notify()

    def close(self, error: BaseException | None = None) -> None:
        """End the stream. The consumer gets `error` after the buffered chunks."""
        if not self._is_closed:
            self._error = error
            self._is_closed = True
            self.readable.notify()
            self._writable.notify()

    def block_until_writable(self, delay_seconds: float) -> None:
        """Block until the channel has capacity or is closed, and for `delay_seconds` unless the consumer waits."""
        deadline = monotonic() + delay_seconds
        self._writable.block_until(
            lambda: self._is_closed or self._is_consumer_waiting() or monotonic() >= deadline, delay_seconds
        )
        self._writable.block_until(lambda: self._is_closed or self._has_capacity())

    def is_readable(self) -> bool:
        return bool(self.chunks) or self._is_closed

    def request_chunk(self) -> None:
        """Tell the producer that the consumer is waiting."""
        self._is_requested = True
        self._writable.notify()

    def set_expected_total(self, sample_count: int) -> None:
        """Let the producer read ahead until it has put `sample_count` samples in all."""
        self.demand.expected_total = sample_count
        self._writable.notify()

    def get_nowait(self, max_column_bytes: int | None = None) -> Chunk | None:
        """Return the next chunk, return None at the end, or raise the stream's error. Needs `is_readable()`.

        Of a chunk of `Columns`, return only the first samples, with about `max_column_bytes`.
        """
        consumer_waited = self._is_requested
        self._is_requested = False
        if self.chunks:
            return self._pop_chunk(consumer_waited, max_column_bytes)
        if self._error is None:
            return None
        try:
            raise self._error
        finally:
            self._error = None  # its traceback will refer to the consumer, and so to the loader

    async def wait_readable(self, deadline: float | None = None) -> None:
        """Request a chunk if there is none, and wait for it, at most until `monotonic()` reaches `deadline`."""
        if self.is_readable():
            return
        self.request_chunk()
        if deadline is None:
            await self.readable.wait_until(self.is_readable)
            return
        # A timer and a flag cost much less than a cancellation.
        is_expired = False

        def expire() -> None:
            nonlocal is_expired
            is_expired = True
            self.readable.notify()

        loop = get_asyncio_loop()  # the fork server imports this module, and must not import asyncio
        assert loop is not None
        timer = loop.call_later(deadline - monotonic(), expire)
        try:
            await self.readable.wait_until(lambda: is_expired or self.is_readable())
        finally:
            timer.cancel()

    async def get(self) -> Chunk | None:
        await self.wait_readable()
        return self.get_nowait()

    async def read_chunks(self) -> ChunkStream:
        while chunk := await self.get():
            yield chunk

    def _pop_chunk(self, consumer_waited: bool, max_column_bytes: int | None) -> Chunk:
        if self.capacity:
            self.occupancy.record(0.0 if consumer_waited else self._get_size() / self.capacity)
        chunk = self.chunks.popleft()
        if max_column_bytes and chunk.nbytes > max_column_bytes and isinstance(chunk.items, Columns):
            chunk = self._put_back_tail(chunk, ceil(len(chunk) * max_column_bytes / chunk.nbytes))
        self._taken_count += len(chunk)
        self._taken_bytes += chunk.nbytes
        if self.capacity:
            self._writable.notify()
        return chunk

    def _is_consumer_waiting(self) -> bool:
        return self._is_requested and not self.chunks

    def _put_back_tail(self, chunk: Chunk, head_length: int) -> Chunk:
        """Return the first `head_length` samples of `chunk`, and make the others the next chunk."""
        head = chunk.slice(0, head_length)
        if head_length < len(chunk):
            self.chunks.appendleft(replace(chunk.slice(head_length), nbytes=chunk.nbytes - head.nbytes))
        return head

    def _has_capacity(self) -> bool:
        if self._is_consumer_waiting():
            return True
        if self._put_count >= self.demand.expected_total:
            return False
        if not self.chunks:
            return self.capacity > 0
        return self._get_size() < self.capacity and self._put_bytes - self._taken_bytes < self.max_bytes

    def _get_size(self) -> int:
        if self.counts_chunks:
            return len(self.chunks)
        return self._put_count - self._taken_count


@contextmanager
def open_channel(
    chunks: ChunkStream, context: StageContext, capacity: int, *, counts_chunks: bool = True
) -> Iterator[Channel]:
    """Yield a channel that a background task fills from `chunks`."""
    channel = Channel(capacity, context.max_buffer_bytes, counts_chunks=counts_chunks)
    with context.forward_in_background(chunks, channel.make_sink()):
        yield channel


def get_read_ahead_capacity(context: StageContext) -> int:
    """Return the capacity, in chunks, of a channel from the upstream of the stage."""
    return int(context.allows_read_ahead)
