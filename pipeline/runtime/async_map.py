"""The scheduler of a sample stage whose function is a coroutine function."""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import count, repeat
from time import monotonic

from pipeline.data.chunk import Chunk, ChunkStream, concat_chunks
from pipeline.data.keys import POSITION, IntArray, hash_keys
from pipeline.metrics.epoch import Activity
from pipeline.ops.context import Demand
from pipeline.planning.nodes import AsyncMapNode
from pipeline.runtime.call_results import CallResults
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.coroutine_pool import CoroutinePool
from pipeline.runtime.sample_store import SampleStore
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.timing import wait_to_coalesce

_MIN_READ_AHEAD_SAMPLES = 16
_MAX_READ_AHEAD_SAMPLES = 4096

# A chunk and, with `ordered=False`, its samples' ordinals (arrival numbers).
type TrackedChunk = tuple[Chunk, IntArray | None]


class AsyncMapScheduler(Scheduler[TrackedChunk]):
    """Admits single samples to a `CoroutinePool`, so that one slow call occupies only one worker."""

    def __init__(self, context: RuntimeContext, node: AsyncMapNode) -> None:
        super().__init__([context])
        self._context = context
        self._upstream = node.upstream
        store = SampleStore(node.collating_op, context.epoch.resources.instance_copier)
        self._results = CallResults(store, self._output_changed, is_ordered=self._tracker is None)
        self._pool = CoroutinePool(context, self._results, self._output_changed)
        self._input_demand = Demand()
        self._input_chunks: deque[Chunk] = deque()  # if ordered: the keys and states of the admitted calls
        self._admitted_count = 0  # not yet emitted
        self._last_output_time = 0.0

    async def _start_work(self) -> None:
        self._pool.start_watchdog()

    def _count_free_slots(self) -> int:
        concurrency = self._pool.concurrency
        if not self._allows_read_ahead:
            requested_count = self._request.demand.sample_count if self._is_output_requested else 0
            return concurrency - 1 + requested_count - self._admitted_count
        # Finished samples may wait behind a slow one, and fast ones are emitted together.
        grown_count = min(_MAX_READ_AHEAD_SAMPLES, _MIN_READ_AHEAD_SAMPLES + self._results.popped_count // 4)
        count_limit = max(4 * concurrency, grown_count)
        sample_bytes = self._results.mean_sample_bytes
        memory_limit = max(concurrency, self._context.max_buffer_bytes // max(sample_bytes, 1))
        return min(count_limit, memory_limit) - self._admitted_count

    def _has_capacity(self) -> bool:
        return self._count_free_slots() > 0

    def _update_input_demand(self) -> None:
        self._input_demand.sample_count = max(self._count_free_slots(), 1)

    async def _open_inputs(self) -> AsyncGenerator[TrackedChunk]:
        """Yield the input in parts that fit the free slots."""
        self._update_input_demand()
        request = replace(self._request, demand=self._input_demand)
        async with aclosing(self._context.open_upstream(self._upstream, request)) as chunks:
            async for chunk in chunks:
                chunk, ordinals = self._track_inputs(chunk)
                start = 0
                while start < len(chunk):
                    stop = start + self._input_demand.sample_count
                    yield chunk.slice(start, stop), None if ordinals is None else ordinals[start:stop]
                    start = stop
                    self._update_input_demand()

    def _admit_input(self, item: TrackedChunk) -> None:
        chunk, ordinals = item
        samples = chunk.keys[:, POSITION].tolist() if chunk.items is None else chunk.samples
        seeds = hash_keys(chunk.keys, self._context.seed).tolist()
        if ordinals is None:
            call_ordinals = count(self._results.popped_count + self._admitted_count)
            self._input_chunks.append(chunk.without_items())
        else:
            call_ordinals = ordinals.tolist()
        self._admitted_count += len(chunk)
        self._pool.submit_calls(zip(call_ordinals, samples, seeds, repeat(0), repeat(chunk.keys), count()))

    def _is_empty(self) -> bool:
        return not self._admitted_count

    def _has_finished_call(self) -> bool:
        return self._results.ready_count > self._results.popped_count

    def _has_output(self) -> bool:
        return self._has_finished_call() or self._pool.error is not None

    async def _wait_for_output(self) -> bool:
        if self._allows_read_ahead and not (self._is_input_finished and self._is_empty()):
            await wait_to_coalesce(self._last_output_time, self._is_chunk_complete, self._pool.drained)
        return await super()._wait_for_output()

    def _is_chunk_complete(self) -> bool:
        return self._has_output() and not self._pool.is_busy

    def _emit_output(self) -> ChunkStream:
        self._is_output_requested = False
        self._last_output_time = monotonic()
        if self._pool.error and not self._has_finished_call():
            raise self._pool.error
        call_count = self._results.ready_count - self._results.popped_count
        if not self._allows_read_ahead:
            call_count = min(call_count, self._request.demand.sample_count)
        inputs = self._pop_inputs(call_count)
        result = self._results.pop_result(call_count)
        self._admitted_count -= call_count
        self._capacity_changed.notify()
        self._context.metrics.output_count += len(result.items)
        self._is_output_finished = result.ends_stream
        return self._error_policy.emit_samples(inputs, result)

    def _pop_inputs(self, call_count: int) -> Chunk:
        """Remove and return the keys and states of the next `call_count` finished calls."""
        if self._tracker:
            keys, get_state_at = self._tracker.release(self._results.pop_ordinals(call_count))
            return Chunk(keys, None, get_state_at)
        parts = []
        remaining_count = call_count
        while remaining_count:
            chunk = self._input_chunks.popleft()
            if remaining_count < len(chunk):
                self._input_chunks.appendleft(chunk.slice(remaining_count))
                chunk = chunk.slice(0, remaining_count)
            parts.append(chunk)
            remaining_count -= len(chunk)
        return concat_chunks(parts)

    async def _get_activity(self) -> Activity | None:
        return self._pool.get_oldest_activity()

    def _cancel_work(self) -> None:
        self._pool.close()
