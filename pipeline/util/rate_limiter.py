"""The limiter behind the `rate` option."""

from time import monotonic

# Timers fire late. A delay up to this length shortens the next interval, but idle time allows no burst.
_TIMER_SLACK_SECONDS = 0.002


class RateLimiter:
    """Spaces the starts of calls evenly, at `rate` calls per second."""

    def __init__(self, rate: float) -> None:
        self._interval_seconds = 1 / rate
        self._next_start = 0.0

    def try_acquire(self) -> float:
        """Take a permit and return 0, or return the seconds until the next permit."""
        now = monotonic()
        if now < self._next_start:
            return self._next_start - now
        self._next_start = max(self._next_start, now - _TIMER_SLACK_SECONDS) + self._interval_seconds
        return 0.0
