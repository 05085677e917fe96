"""`reorder`: yielding samples by priority within a sliding window."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from heapq import heappop, heappush, heappushpop
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, Unpack

import numpy as np

from pipeline.extension import (
    BaseOptionKeywords,
    Buffer,
    BufferingOp,
    Chunk,
    ChunkStream,
    ColumnOutput,
    Demand,
    IntArray,
    Length,
    Nondeterminism,
    Notifier,
    OpenStream,
    Options,
    PlanContext,
    Samples,
    Signature,
    StageContext,
    StreamProperties,
    Trait,
    TypePreservingStage,
    forward_stream,
    validate_bool,
    validate_int,
    yield_to_loop,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import TagOp
from stages.transforms.tagged_pool import TaggedBuffer, TaggedPool

# A priority, the input index that breaks ties, and the sample's index in the pool.
type _HeapEntry = tuple[object, int, int]


@stage_function
def reorder(
    priority: Callable[[Any], object],
    window: int,
    ordered: bool = True,
    **options: Unpack[BaseOptionKeywords],
) -> TypePreservingStage:
    """Buffer `window` samples, and always yield the one with the smallest `priority(sample)`.

    Samples with equal priorities keep their input order.

    Args:
        priority: A function that returns a sortable value for a sample. None and NaN are errors.
        window: The maximum number of samples that are compared.
        ordered: Wait until the window is full, so that the output is deterministic. If False, choose
            among the samples that are ready when one is requested.
        **options: The shared stage options, which apply to the calls of `priority`.

    Raises:
        TypeError: `priority` is not callable, `window` is not an int, or `ordered` is not a bool.
        ValueError: `window` is less than 1, or an option has an invalid value.

    Example:
        >>> import stages as st
        >>> (st.source(["ccc", "bb", "dddd", "a"]) | st.reorder(len, window=2)).peek(4)
        ['bb', 'ccc', 'a', 'dddd']
    """
    op_type = _ReorderOp if validate_bool("ordered", ordered) else _EagerReorderOp
    reorder_op = op_type(validate_int("window", window, 1))
    return TypePreservingStage(_PriorityTagOp("reorder", priority, Options(**options)), reorder_op)


class _PriorityTagOp(TagOp):
    def make_tag(self, value: Any) -> object:
        if type(value) is int:
            return value
        priority = value
        if isinstance(value, np.number | np.ndarray):
            priority = value.item()
        if priority is None or not priority <= priority:  # NaN fails this comparison
            raise ValueError(f"a priority must be a sortable value, not {value!r}")
        return priority


class _ReorderOp(BufferingOp):
    kind = "reorder"
    traits = Trait.SHARES_STAGE_NUMBER | Trait.KEEPS_COLUMNS

    def __init__(self, window: int) -> None:
        self._window = window

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def get_signature(self, context: PlanContext) -> Signature:
        return {"window": self._window}

    def get_identity(self) -> object:
        return [self._window]

    def make_buffer(self, context: StageContext) -> Buffer:
        return _HeapBuffer(self._window)


class _HeapBuffer(TaggedBuffer):
    def __init__(self, window: int) -> None:
        super().__init__()
        self._window = window
        self._heap: list[_HeapEntry] = []

    def add_samples(self, ordinals: IntArray, samples: Samples) -> ColumnOutput:
        heap = self._heap
        entries = _store_samples(self.pool, ordinals, samples)
        # The sample that completes the window releases one immediately.
        for entry in islice(entries, min(self._window - 1 - len(heap), len(ordinals))):
            heappush(heap, entry)
        return _pop_samples(self.pool, map(heappushpop, repeat(heap), entries))

    def drain(self) -> ColumnOutput:
        return _pop_samples(self.pool, sorted(self._heap))


class _EagerReorderOp(_ReorderOp):
    """Does not wait for the window to fill."""

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(self.name).with_replay(self.name, Nondeterminism.ORDER)
        return replace(properties.with_nondeterminism(Nondeterminism.ORDER), is_latency_sensitive=True)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"window": self._window, "waits": False}

    async def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        window = _EagerWindow(self, self._window, context)
        with context.run_in_background(window.fill_from, upstream):
            while await window.wait_for_sample():
                yield window.take_samples(context.request.demand.sample_count)


class _EagerWindow:
    """A bounded heap that a background task fills while the stage takes samples from it."""

    def __init__(self, op: BufferingOp, capacity: int, context: StageContext) -> None:
        self._op = op
        self._context = context
        self._capacity = capacity
        self._tracker = context.make_reorder_tracker()
        self._heap: list[_HeapEntry] = []
        self._pool = TaggedPool()
        self._backlog: Iterator[_HeapEntry] = iter(())  # the part of a chunk that did not fit in the heap
        self._backlog_count = 0
        # A latency-sensitive upstream, such as a queue, must keep its samples until the heap has room.
        self._reads_ahead = not (context.request.is_lazy or context.input_properties.is_latency_sensitive)
        self._sample_bytes = 0
        self._changed = Notifier()
        self._is_finished = False
        self._error: Exception | None = None

    async def fill_from(self, upstream: OpenStream) -> None:
        chunks = self._read_chunks(upstream)
        self._error = await forward_stream(chunks, self._add_chunk, self._has_capacity, self._changed)
        self._is_finished = True
        self._changed.notify()

    async def wait_for_sample(self) -> bool:
        """Wait until a sample is available. Return False at the end, or raise the upstream's error."""
        await yield_to_loop()  # lets the background task add samples that are ready
        await self._changed.wait_until(lambda: self._heap or self._is_finished)
        if self._error:
            raise self._error
        return bool(self._heap)

    def take_samples(self, requested_count: int) -> Chunk:
        """Remove and return up to `requested_count` samples, smallest priority first.

        Return more if no later input can change their order: all that the backlog displaces, or all at the end.
        """
        heap = self._heap
        entries = []
        if self._backlog_count:
            # This equals `heapreplace` for each backlog entry, but doesn't sift one that is the next output.
            entries.append(heappop(heap))
            entries += map(heappushpop, repeat(heap), islice(self._backlog, self._backlog_count - 1))
            heappush(heap, next(self._backlog))
            self._backlog_count = 0
        if self._is_finished:
            requested_count = len(entries) + len(heap)
        entries += [heappop(heap) for _ in range(min(requested_count - len(entries), len(heap)))]
        if self._has_capacity():
            self._changed.notify()
        output = _pop_samples(self._pool, entries)
        keys, get_state_at = self._tracker.release(output.ordinals)
        return Chunk(keys, output.items, get_state_at, self._sample_bytes * len(keys))

    async def _read_chunks(self, upstream: OpenStream) -> ChunkStream:
        """Yield the chunks of `upstream`, each time requesting as many samples as the heap has room for."""
        demand = Demand(self._capacity)
        async with aclosing(upstream(replace(self._context.request, demand=demand))) as chunks:
            async for chunk in chunks:
                yield chunk
                demand.sample_count = max(self._capacity - len(self._heap), 1)

    def _add_chunk(self, chunk: Chunk) -> None:
        self._sample_bytes = chunk.estimate_nbytes(1)
        chunk, ordinals = self._op.admit_chunk(chunk, self._tracker, self._context)
        assert chunk.items is not None
        self._backlog = _store_samples(self._pool, ordinals, chunk.items)
        pushed_count = min(self._capacity - len(self._heap), len(ordinals))
        self._backlog_count = len(ordinals) - pushed_count
        for entry in islice(self._backlog, pushed_count):
            heappush(self._heap, entry)
        self._changed.notify()

    def _has_capacity(self) -> bool:
        return len(self._heap) < self._capacity or (self._reads_ahead and not self._backlog_count)


def _store_samples(pool: TaggedPool, ordinals: IntArray, tagged_samples: Samples) -> Iterator[_HeapEntry]:
    """Put `tagged_samples` in `pool`, and return their heap entries."""
    priorities, indices = pool.put_samples(ordinals, tagged_samples)
    return zip(priorities, ordinals.tolist(), indices, strict=True)


def _pop_samples(pool: TaggedPool, entries: Iterable[_HeapEntry]) -> ColumnOutput:
    return pool.pop_samples(list(map(itemgetter(2), entries)))
