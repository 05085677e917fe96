"""Timeouts of calls in a worker. The fork server enforces them, so they work while native code holds the GIL.

A worker records each call that has a timeout in its status block, an int64 array in memory shared with the
fork server (the workers' parent process). The fork server polls the blocks against a clock
that stops while the job is suspended, which a kernel timer in the worker would not.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.util.running_clock import RunningClock, choose_tick_seconds

# Indices into a status block, after the fields of `WorkerStatus`.
_TIMEOUT_MICROSECONDS_FIELD = 4  # of the latest timed call
_CALL_NUMBER_FIELD = 5  # increases as a timed call starts and as it ends, so it is odd during one

_timed_block: memoryview | None = None  # this worker's status block, during a timed call


def start_timed_call(status_block: memoryview, timeout: float) -> None:
    global _timed_block
    previous_microseconds = status_block[_TIMEOUT_MICROSECONDS_FIELD]
    microseconds = max(1, int(min(timeout * 1e6, 2**62)))
    status_block[_TIMEOUT_MICROSECONDS_FIELD] = microseconds
    status_block[_CALL_NUMBER_FIELD] += 1
    _timed_block = status_block
    if not previous_microseconds:
        os.kill(os.getppid(), signal.SIGCHLD)  # wakes the fork server, which must now poll more often


def end_timed_call(status_block: memoryview) -> None:
    global _timed_block
    status_block[_CALL_NUMBER_FIELD] += 1
    _timed_block = None


@contextmanager
def suspend_call_timeout() -> Iterator[None]:
    """Disable the current call's timeout during the `with` block, and restart the timeout afterwards."""
    status_block = _timed_block
    if status_block is None:
        yield
        return
    end_timed_call(status_block)
    try:
        yield
    finally:
        start_timed_call(status_block, status_block[_TIMEOUT_MICROSECONDS_FIELD] / 1e6)


class CallMonitor:
    """The fork server's view of one worker's timed calls."""

    def __init__(self, status_block: memoryview, clock: RunningClock) -> None:
        status_block[_TIMEOUT_MICROSECONDS_FIELD] = 0
        status_block[_CALL_NUMBER_FIELD] = 0
        self._status_block = status_block
        self._clock = clock
        self._call_number = 0
        self._call_start_seconds = 0.0
        self._expired_call_number: int | None = None

    def get_tick_seconds(self, default: float) -> float:
        """Return how soon `check_expired` should be called again."""
        timeout = self._get_timeout()
        return choose_tick_seconds(timeout) if timeout else default

    def check_expired(self) -> bool:
        """Return whether the current call has exceeded its timeout."""
        call_number = self._status_block[_CALL_NUMBER_FIELD]
        if call_number != self._call_number:
            self._call_number = call_number
            self._call_start_seconds = self._clock.seconds
        if call_number % 2 == 0 or self._clock.seconds - self._call_start_seconds < self._get_timeout():
            return False
        self._expired_call_number = call_number
        return True

    def has_timed_out(self) -> bool:
        """Return whether the worker is still in a call that expired, which may finish just before a kill."""
        return self._status_block[_CALL_NUMBER_FIELD] == self._expired_call_number

    def _get_timeout(self) -> float:
        return self._status_block[_TIMEOUT_MICROSECONDS_FIELD] / 1e6
