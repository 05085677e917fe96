"""A clock for timeouts, which stops while this process is suspended."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

_MAX_TICK_SECONDS = 0.05
_TICKS_PER_TIMEOUT = 8
_TIMER_SLACK_SECONDS = 0.001


def choose_tick_seconds(timeout: float) -> float:
    """Return how often to advance a clock that enforces `timeout`."""
    return min(timeout / _TICKS_PER_TIMEOUT, _MAX_TICK_SECONDS)


class RunningClock:
    """Counts the seconds in which the polling thread was able to run.

    That thread calls `advance_time` at short intervals (ticks). If a tick is late, the process was suspended
    or the thread was blocked, and the delay is not counted.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._tick_time = monotonic()

    def advance_time(self, tick_seconds: float) -> None:
        """Add the time since the previous call, which was due at most `tick_seconds` after it."""
        now = monotonic()
        self.seconds += min(now - self._tick_time, 1.5 * tick_seconds + _TIMER_SLACK_SECONDS)
        self._tick_time = now


def wait_for_future(
    future: Future[Any], timeout: float, get_exempt_seconds: Callable[[], float] = float
) -> None:
    """Wait until `future` is done. Raise TimeoutError after `timeout` seconds on a `RunningClock`.

    `get_exempt_seconds()` is subtracted from the elapsed time.
    """
    clock = RunningClock()
    tick_seconds = choose_tick_seconds(timeout)
    while not wait([future], tick_seconds).done:
        clock.advance_time(tick_seconds)
        if clock.seconds - get_exempt_seconds() >= timeout:
            raise TimeoutError
