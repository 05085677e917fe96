"""The consumer loop, which iterates over a contender's epochs to time them or to record their output."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.outputs import Check, Output, read_batch

# Returns an iterator or an async iterator over the batches of one epoch.
type EpochFn = Callable[[], Any]


def measure_rate(read_epoch: Callable[[], int], min_seconds: float) -> tuple[float, int]:
    """Return samples per second and the total sample count. `read_epoch` returns one epoch's sample count."""
    # Time whole epochs, so that no read-ahead happens outside the timed interval.
    sample_count = 0
    start_time = time.perf_counter()
    while True:
        sample_count += read_epoch()
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds >= min_seconds:
            return sample_count / elapsed_seconds, sample_count


class Consumer:
    def __init__(self) -> None:
        self.async_runner = asyncio.Runner()

    def record_output(self, epoch_fn: EpochFn, check: Check) -> Output:
        output = Output()
        self._consume_epoch(epoch_fn, partial(output.add_batch, check))
        return output

    def time_epochs(self, epoch_fn: EpochFn, min_seconds: float) -> tuple[float, int]:
        return measure_rate(lambda: sum(self._consume_epoch(epoch_fn, read_batch)), min_seconds)

    def _consume_epoch[T](self, epoch_fn: EpochFn, handle_batch: Callable[[object], T]) -> list[T]:
        async def consume_async() -> list[T]:
            return [handle_batch(batch) async for batch in epoch_fn()]

        if epoch_fn.__name__ == "__aiter__" or inspect.isasyncgenfunction(epoch_fn):
            return self.async_runner.run(consume_async())
        return [handle_batch(batch) for batch in epoch_fn()]
