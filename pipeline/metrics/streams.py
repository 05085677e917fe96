"""Wrappers that measure a stream. They keep no reference to a chunk, which would pin its pooled memory."""

from collections.abc import Callable, Generator
from contextlib import aclosing, suppress
from time import thread_time
from typing import Any

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.metrics.counters import StageMetrics
from pipeline.metrics.epoch import EpochMetrics


async def measure_input(chunks: ChunkStream, metrics: StageMetrics) -> ChunkStream:
    """Yield `chunks`, counting them and the time spent waiting for them as a stage's input."""

    async def read_chunk() -> Chunk:
        metrics.input_wait_time.start()
        try:
            chunk = await anext(chunks)
        finally:
            metrics.input_wait_time.stop()
        metrics.input_count += len(chunk)
        return chunk

    async with aclosing(chunks):
        with suppress(StopAsyncIteration):
            while True:
                yield await read_chunk()


async def measure_output(chunks: ChunkStream, metrics: StageMetrics, epoch: EpochMetrics) -> ChunkStream:
    """Yield `chunks`, counting them and their CPU time on the engine's thread as a stage's output."""
    async with aclosing(chunks):
        with suppress(StopAsyncIteration):
            while True:
                yield await _MeasuredRead(chunks, metrics, epoch)


class _MeasuredRead:
    """Awaits the next chunk, and measures the CPU time of each coroutine step, excluding upstream stages."""

    def __init__(self, chunks: ChunkStream, metrics: StageMetrics, epoch: EpochMetrics) -> None:
        self._coroutine = anext(chunks).__await__()
        self._metrics = metrics
        self._epoch = epoch

    def __await__(self) -> Generator[Any, Any, Chunk]:
        resume: Callable[[Any], Any] = self._coroutine.send
        argument = None
        while True:
            outer_seconds = self._epoch.nested_cpu_seconds
            self._epoch.nested_cpu_seconds = 0.0
            start_time = thread_time()
            try:
                loop_request = resume(argument)
            except StopIteration as stop:
                chunk: Chunk = stop.value
                break
            finally:
                argument = None  # an exception here would form a cycle with this frame
                self._record_step(thread_time() - start_time, outer_seconds)
            try:
                argument = yield loop_request
                resume = self._coroutine.send
            except BaseException as error:
                argument = error
                resume = self._coroutine.throw
        self._metrics.record_chunk(len(chunk))
        return chunk

    def _record_step(self, seconds: float, outer_seconds: float) -> None:
        own_seconds = seconds - self._epoch.nested_cpu_seconds
        self._metrics.busy_seconds += own_seconds
        self._metrics.cpu_seconds += own_seconds
        self._epoch.nested_cpu_seconds = outer_seconds + seconds
