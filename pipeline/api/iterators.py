"""Delivering an epoch's items to the consumer, and tracking how many it has received."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic, perf_counter
from typing import Any, Self

from pipeline.data.delivery_tracker import DeliveryTracker
from pipeline.data.state import StateFn
from pipeline.metrics.epoch import EpochMetrics
from pipeline.planning.checkpoint import ResumePosition
from pipeline.runtime.channel import Channel
from pipeline.runtime.engine import Engine
from pipeline.runtime.epoch_job import EpochJob
from pipeline.runtime.portal import LoopPortal
from pipeline.runtime.timing import YIELD_INTERVAL_SECONDS
from pipeline.util.errors import PipelineError
from pipeline.util.notifier import get_asyncio_loop, yield_to_loop

# Columns become Python objects in slices of this size, which stay in the CPU cache until they are freed.
_MAX_CONVERTED_BYTES = 2**19

type StartEpoch = Callable[[EpochCursor, LoopPortal | None], None]


class EpochCursor:
    """The consumer's position in one epoch."""

    def __init__(self, start: ResumePosition) -> None:
        self.start = start
        self.has_iterator = False
        self.is_read = False  # an item has been requested, so the epoch counts even if it is abandoned
        self.is_complete = False
        self.is_repeated = False  # a further iterator starts this epoch again, and not the next one
        self.delivery_tracker: DeliveryTracker | None = None
        self.metrics = EpochMetrics()
        self.end_callbacks: list[Callable[[], object]] = []
        self.delivery_hooks: list[Callable[[Any], None]] = []
        # The rest of the current chunk, in reverse. Popping leaves no reference to a delivered batch.
        self.undelivered: list[Any] = []
        self._get_state_at: StateFn | None = None
        self._chunk_size = 0
        self._chunk_start = start.delivered_count
        self._running: tuple[Engine, EpochJob] | None = None
        self._stop_reason: str | None = None
        self._has_failed = False

    @property
    def delivered_count(self) -> int:
        return self._chunk_start + self._chunk_size - len(self.undelivered)

    @property
    def has_started(self) -> bool:
        return bool(self._running or self._stop_reason or self.is_complete or self._has_failed)

    @property
    def is_running(self) -> bool:
        if self._running is None or self.is_complete or self._has_failed:
            return False
        engine, _ = self._running
        return not engine.is_forked_copy

    @property
    def outlives_iterator(self) -> bool:
        """Whether the next iterator continues this epoch, because the epoch holds items from a queue source."""
        return self.delivery_tracker is not None and self.is_running

    @property
    def runs_on_another_loop(self) -> bool:
        """Whether the epoch's stages run on a consumer's event loop, and the caller does not."""
        portal = self._running and self._running[1].stage_portal
        return portal is not None and portal.loop is not get_asyncio_loop() and self.is_running

    def get_position(self, lookahead_count: int = 0) -> ResumePosition:
        """Return the position after the delivered items, less the last `lookahead_count` (0 or 1)."""
        if self._get_state_at is None:
            return self.start
        offset = max(self._chunk_size - len(self.undelivered) - lookahead_count, 0)
        return replace(
            self.start, delivered_count=self._chunk_start + offset, state=self._get_state_at(offset)
        )

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`. No item may have been requested yet."""
        self.start = ResumePosition(epoch, 0, {})
        self._chunk_start = 0

    def attach_job(self, engine: Engine, job: EpochJob) -> None:
        self._running = (engine, job)
        self.metrics = job.metrics

    def run_delivery_hooks(self, item: object) -> None:
        for hook in self.delivery_hooks:
            hook(item)

    def stop_epoch(self, reason: str) -> None:
        """Stop the engine's job. A later read raises `PipelineError(reason)`."""
        self._chunk_size -= len(self.undelivered)
        self.undelivered.clear()
        self._stop_reason = self._stop_reason or reason
        running = self._running
        self._running = None
        if running:
            engine, job = running
            engine.stop_epoch(job)
        if self.is_read:
            self._record_end()

    def get_channel(self) -> Channel | None:
        """Return the channel to wait on, or None once the epoch is over."""
        if self.is_complete or self._has_failed:
            return None
        if self._running is None:
            raise PipelineError(self._stop_reason)
        engine, job = self._running
        if engine.is_forked_copy:
            raise PipelineError("this iteration began before the process forked: start a new one")
        self.acknowledge_delivery()
        return job.channel

    @contextmanager
    def mark_waiting(self) -> Iterator[None]:
        """Measure the consumer's wait, during which inline stages may use the global random generators."""
        if self._running is None:
            raise PipelineError(self._stop_reason)
        engine, _ = self._running
        with self.metrics.measure_consumer_wait(), engine.consumer_state.mark_waiting():
            yield

    def read_chunk(self, channel: Channel) -> bool:
        """Move the next chunk of a readable `channel` to `undelivered`. Return False at the end of the epoch."""
        if self._stop_reason:
            raise PipelineError(self._stop_reason)
        if self.undelivered or not channel.is_readable():  # another task that shares the iterator was first
            return True
        try:
            chunk = channel.get_nowait(_MAX_CONVERTED_BYTES)
        except BaseException as error:
            self._has_failed = True
            if self.delivery_tracker:
                self.delivery_tracker.acknowledge_error(error)
            self._record_end()
            raise
        if chunk is not None and self.metrics.first_batch_time:
            self.metrics.record_delivery()
        self.metrics.first_batch_time = self.metrics.first_batch_time or perf_counter()
        if chunk is None:
            self._record_end()
            self.is_complete = not self._has_failed
            return False
        items = chunk.samples
        self._chunk_start += self._chunk_size
        self._chunk_size = len(items)
        self._get_state_at = chunk.get_state_at
        self.undelivered += reversed(items)
        items.clear()  # the stage that made the chunk may still refer to it
        return True

    def acknowledge_delivery(self) -> None:
        """Acknowledge the queue items that have been delivered. `asyncio.Queue.join` waits for this."""
        if self.delivery_tracker:
            self.delivery_tracker.acknowledge_delivery(self.get_position().state)

    def close_delivery_tracker(self) -> None:
        """Put the queue items that have not been delivered back."""
        if self.delivery_tracker and not self.delivery_tracker.is_closed:
            self.acknowledge_delivery()
            self.delivery_tracker.close()

    def _record_end(self) -> None:
        self.close_delivery_tracker()
        self.metrics.end_time = self.metrics.end_time or perf_counter()
        while self.end_callbacks:
            callback = self.end_callbacks.pop()
            callback()


class _EpochIteratorBase:
    def __init__(self, loader: object, cursor: EpochCursor, start_epoch: StartEpoch) -> None:
        self._loader = loader  # this may be the only reference that keeps the loader open
        self._cursor = cursor
        self._undelivered = cursor.undelivered
        self._start_epoch = start_epoch

    def __del__(self) -> None:
        if self._cursor.outlives_iterator:
            self._cursor.acknowledge_delivery()
        else:
            self._cursor.stop_epoch("this iteration has ended")


class EpochIterator[T](_EpochIteratorBase):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        cursor = self._cursor
        while not self._undelivered:
            if not cursor.has_started:
                self._start_epoch(cursor, None)
            channel = cursor.get_channel()
            if channel is None:
                raise StopIteration
            if not channel.is_readable():
                channel.request_chunk()
                with cursor.mark_waiting():
                    channel.readable.block_until(channel.is_readable)
            if not cursor.read_chunk(channel):
                raise StopIteration
        item: T = self._undelivered.pop()
        if cursor.delivery_hooks:
            cursor.run_delivery_hooks(item)
        return item


class AsyncEpochIterator[T](_EpochIteratorBase):
    def __init__(
        self, loader: object, claim_cursor: Callable[[], EpochCursor], start_epoch: StartEpoch
    ) -> None:
        super().__init__(loader, claim_cursor(), start_epoch)
        self._claim_cursor = claim_cursor
        self._yield_time = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        # Items that are always ready must not starve the loop's other tasks or delay a cancellation.
        if monotonic() > self._yield_time:
            await yield_to_loop()
            self._yield_time = monotonic() + YIELD_INTERVAL_SECONDS
        cursor = self._cursor
        while not self._undelivered:
            if cursor.runs_on_another_loop:  # which may have ended, so continue as a new iterator would
                cursor = self._cursor = self._claim_cursor()
                self._undelivered = cursor.undelivered
            if not cursor.has_started:
                self._start_epoch(cursor, LoopPortal())
            channel = cursor.get_channel()
            if channel is None:
                raise StopAsyncIteration
            if not channel.is_readable():
                with cursor.mark_waiting():
                    await self._wait_readable(channel)
            if not cursor.read_chunk(channel):
                raise StopAsyncIteration
        item: T = self._undelivered.pop()
        if cursor.delivery_hooks:
            cursor.run_delivery_hooks(item)
        return item

    async def _wait_readable(self, channel: Channel) -> None:
        channel.request_chunk()
        if not channel.is_readable():
            await channel.readable.wait_until(channel.is_readable)
            self._yield_time = monotonic() + YIELD_INTERVAL_SECONDS  # the loop's other tasks have just run
