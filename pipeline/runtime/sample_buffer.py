"""Collecting single samples, produced on another thread or event loop, into chunks."""

import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from typing import Any

import anyio

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import make_key_range
from pipeline.data.state import with_counter
from pipeline.metrics.epoch import Activity
from pipeline.ops.kinds import BatchOp, KeyProducerOp
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.portal import is_task_interruption
from pipeline.runtime.resources import PassSize
from pipeline.runtime.sample_store import SampleStore
from pipeline.runtime.timing import YIELD_INTERVAL_SECONDS, wait_to_coalesce
from pipeline.util.notifier import Notifier, yield_to_loop

_MIN_READ_AHEAD_SAMPLES = 16
_MAX_READ_AHEAD_SAMPLES = 8192
_MAX_READ_AHEAD_BYTES = 4 * 1024 * 1024


class SampleBuffer:
    """Bounded sample buffer. `read_chunks` yields all buffered samples, with no minimum chunk size.

    Samples are numbered from the start of the epoch. On resume, those before the saved position are discarded.
    """

    def __init__(self, context: RuntimeContext, collating_op: BatchOp | None) -> None:
        self.produced_count = 0
        self.is_finished = False
        self._context = context
        self._completed_passes = context.epoch.resources.completed_passes
        self._last_pass = self._completed_passes.get(context.stage_id, PassSize())
        self._chunk_count = 0
        self._store = SampleStore(collating_op, context.epoch.resources.instance_copier)
        self._store.expect_group(self._last_pass.sample_count // max(self._last_pass.chunk_count, 1))
        self._copier = self._store.copier
        self._resume_position: int = context.get_saved_state()
        self._read_position: int = self._resume_position
        self._read_bytes = 0
        # The producer may continue until `produced_count` or `_copier.nbytes` reaches these.
        self._count_limit = 0
        self._byte_limit = 0
        self._is_producer_idle = False
        self._error: Exception | None = None
        self._readable = Notifier()
        self._writable = Notifier()
        self._filled = Notifier()  # unlike `_readable`, it does not wake the reader for the first sample

    def has_capacity(self) -> bool:
        return self.produced_count < self._count_limit and self._copier.nbytes < self._byte_limit

    async def wait_for_capacity(self) -> None:
        self._filled.notify()
        await self._writable.wait_until(self.has_capacity)

    def fill_from(self, samples: Iterator[Any]) -> None:
        """Read `samples` on this thread, until the buffer is full or they end."""
        if not self.has_capacity():
            return
        for sample in samples:
            if not self._add_sample(sample):
                return
        self.finish()

    async def fill_from_async(
        self, open_samples: Callable[[], AsyncIterable[Any]], wrap_error: Callable[[BaseException], Exception]
    ) -> None:
        """Read samples on this loop until they end. `wrap_error` makes the stream's error from a failure."""
        metrics = self._context.metrics
        metrics.executor_name = "generator"
        await self.wait_for_capacity()
        metrics.call_time.start()
        try:
            await self._read_async_samples(open_samples())
        except BaseException as error:
            if is_task_interruption(error):
                raise
            self.finish(wrap_error(error))
        else:
            self.finish()
        finally:
            metrics.call_time.stop()

    async def _read_async_samples(self, iterable: AsyncIterable[Any]) -> None:
        samples = aiter(iterable)
        yield_time = time.monotonic() + YIELD_INTERVAL_SECONDS
        try:
            async for sample in samples:
                if not self._add_sample(sample):
                    await self.wait_idle(self.wait_for_capacity())
                elif time.monotonic() > yield_time:
                    await yield_to_loop()
                    yield_time = time.monotonic() + YIELD_INTERVAL_SECONDS
        finally:
            if hasattr(samples, "aclose"):
                with anyio.CancelScope(shield=True):
                    await samples.aclose()

    def _add_sample(self, sample: Any) -> bool:
        """Store a copy of `sample`, and return whether there is capacity for another."""
        if self.produced_count >= self._resume_position:
            self._store.append(sample)
        self.produced_count += 1  # after the append, because the reader's thread pops this many
        if self._readable.waiters and self._has_samples():
            self._readable.notify()
        return self.produced_count < self._count_limit and self._copier.nbytes < self._byte_limit

    def _is_chunk_complete(self) -> bool:
        return self.is_finished or not self.has_capacity()

    def _has_samples(self) -> bool:
        return self.produced_count > self._read_position

    async def wait_idle[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable` within `fill_from_async`, without counting the wait as the stage's busy time."""
        call_time = self._context.metrics.call_time
        call_time.stop()
        self._is_producer_idle = True
        try:
            return await awaitable
        finally:
            self._is_producer_idle = False
            call_time.start()

    def finish(self, error: Exception | None = None) -> None:
        """End the stream. The reader gets `error` after the buffered samples."""
        if not self.is_finished:
            self._error = error
            self.is_finished = True
            self._readable.notify()
            self._filled.notify()

    def stop_producer(self) -> None:
        """Make `fill_from` return after the current sample."""
        self._count_limit = 0

    def describe_next_sample(self) -> str:
        op = self._context.step.op
        assert isinstance(op, KeyProducerOp)
        return op.format_position(self.produced_count)

    async def read_chunks(self) -> ChunkStream:
        context = self._context
        last_chunk_time = 0.0
        self._grant_capacity()
        while True:
            await wait_to_coalesce(last_chunk_time, self._is_chunk_complete, self._filled)
            with context.epoch.metrics.register_stall_probe(self._get_activity):
                await self._readable.wait_until(lambda: self._has_samples() or self.is_finished)
            if not self._has_samples():
                break
            last_chunk_time = time.monotonic()
            yield self._pop_chunk()
            if not context.allows_read_ahead:
                self._grant_capacity()
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # its traceback will refer to the consumer
        read_count = self._read_position - self._resume_position
        self._completed_passes[context.stage_id] = PassSize(read_count, self._chunk_count)

    def _pop_chunk(self) -> Chunk:
        count = self.produced_count - self._read_position
        total_bytes = self._copier.nbytes
        start = self._read_position
        keys = make_key_range(self._context.stage_id.source_number, start, start + count)
        get_state_at = with_counter(self._context.state_key, start)
        chunk = Chunk(keys, self._store.pop_samples(count), get_state_at, total_bytes - self._read_bytes)
        self._chunk_count += 1
        self._read_position += count
        self._read_bytes = total_bytes
        if self._context.allows_read_ahead:
            self._grant_capacity()
        return chunk

    def _grant_capacity(self) -> None:
        context = self._context
        sample_count = context.request.demand.sample_count
        if context.allows_read_ahead:
            # Growing with the samples read so far keeps the read-ahead of a short run small.
            read_count = self._read_position - self._resume_position + self._last_pass.sample_count
            sample_count = min(_MAX_READ_AHEAD_SAMPLES, _MIN_READ_AHEAD_SAMPLES + read_count // 4)
        self._count_limit = self._read_position + sample_count
        self._byte_limit = self._read_bytes + max(
            1, min(context.max_buffer_bytes // 2, _MAX_READ_AHEAD_BYTES)
        )
        self._writable.notify()

    async def _get_activity(self) -> Activity | None:
        if not self.has_capacity() or self._is_producer_idle or self.is_finished:
            return None
        return self._context.make_activity(time.perf_counter(), self.describe_next_sample())
