"""Intervals that trade latency for throughput between the engine and the user's event loop."""

from collections.abc import Callable
from time import monotonic

import anyio

from pipeline.util.notifier import Notifier

# A coroutine that never has to wait yields to its loop this often.
YIELD_INTERVAL_SECONDS = 0.002
# After one chunk, a busy producer gets this long to fill the next, so that chunks amortize their overhead.
_COALESCE_SECONDS = 0.001


async def wait_to_coalesce(
    previous_chunk_time: float, is_complete: Callable[[], bool], completed: Notifier
) -> None:
    """Wait until the next chunk is due, or until `is_complete()`, because the producer can add no more to it."""
    delay_seconds = previous_chunk_time + _COALESCE_SECONDS - monotonic()
    if delay_seconds > 0 and not is_complete():
        with anyio.move_on_after(delay_seconds):
            await completed.wait_until(is_complete)
