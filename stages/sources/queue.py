"""What the source ops of all queues share, and the source op of a priority queue."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.extension import (
    Chunk,
    ChunkStream,
    Entry,
    Nondeterminism,
    Options,
    PipelineError,
    PriorityQueue,
    QueueClosed,
    SampleCopier,
    SourceLog,
    StageContext,
    StreamProperties,
    StreamSourceOp,
    Trait,
    estimate_nbytes,
    make_key_range,
    make_offset_state_fn,
)

# A larger copy is made on a thread, because the source may run on the consumer's event loop.
_MAX_LOOP_COPY_BYTES = 2 * 1024 * 1024


class QueueOp[Queue](StreamSourceOp):
    """Dequeues items only on demand, so that a later item with a higher priority is delivered first."""

    kind = "source"
    label = "queue"
    traits = Trait.PROPAGATES_EXECUTOR
    nondeterminism = Nondeterminism.CONTENT

    def __init__(self, queue: Queue, options: Options) -> None:
        if options.has_error_or_rate_options:
            raise ValueError(
                "a queue calls no code, so timeout, retries, rate and on_error belong on a later stage"
            )
        self._queue = queue
        self.options = options

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(self.name).with_nondeterminism(self.nondeterminism)
        properties = replace(properties, is_latency_sensitive=True, tracks_delivery=True)
        return properties.as_unresumable(f"{self.name} gives items that can't be read again")

    def get_identity(self) -> object:
        return [self._queue]

    def make_log(self, context: StageContext) -> SourceLog:
        """Return the log of the entries that one pass takes."""
        raise NotImplementedError

    async def take_entries(self, context: StageContext) -> list[Entry[Any]]:
        """Wait for an entry, and remove at most the demanded number. Raise `QueueClosed` after the last."""
        raise NotImplementedError

    async def read_stream(self, context: StageContext) -> ChunkStream:
        from anyio.lowlevel import checkpoint_if_cancelled  # anyio is slow to import

        delivery_tracker = context.request.delivery_tracker
        assert delivery_tracker is not None
        source_number = context.stage_id.source_number
        log = self.make_log(context)
        delivery_tracker.add_source(source_number, log)
        position = 0
        with suppress(QueueClosed):
            while not delivery_tracker.is_closed:
                await checkpoint_if_cancelled()  # a cancelled epoch must not dequeue another item
                entries = await self.take_entries(context)
                log.entries.update(enumerate(entries, position))
                if delivery_tracker.is_closed:
                    break
                items = [item for _, _, item in entries]
                nbytes = estimate_nbytes(items)
                # `log` returns undelivered items to the queue. It holds copies, as a later stage may mutate them.
                if nbytes <= _MAX_LOOP_COPY_BYTES:
                    copies = _copy_entries(entries)
                else:
                    copies = await context.run_blocking(partial(_copy_entries, entries))
                if not delivery_tracker.try_replace_entries(log, enumerate(copies, position)):
                    break
                keys = make_key_range(source_number, position, position + len(items))
                get_state_at = make_offset_state_fn(context.state_key, log, position)
                position += len(items)
                yield Chunk(keys, items, get_state_at, nbytes)
        if delivery_tracker.is_closed:
            delivery_tracker.close()
            # At a normal end, `batch` would pass on its last items, which are back in the queue.
            raise PipelineError("this iteration has ended")


def _copy_entries(entries: list[Entry[Any]]) -> list[Entry[Any]]:
    copy_sample = SampleCopier().copy_sample
    return [(priority, number, copy_sample(item)) for priority, number, item in entries]


class PriorityQueueOp(QueueOp[PriorityQueue[Any]]):
    def make_log(self, context: StageContext) -> SourceLog:
        return SourceLog(partial(self._queue.restore_entries, context.request.delivery_tracker))

    async def take_entries(self, context: StageContext) -> list[Entry[Any]]:
        return await self._queue.take_entries(
            context.request.delivery_tracker, context.request.demand.sample_count
        )
