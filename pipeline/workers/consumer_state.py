"""Whether the consumer, the code that iterates a loader, is waiting inside `next()`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.workers.native_draw_watch import watch_main_thread_wait
from pipeline.workers.rng_switcher import (
    RngContext,
    consumer_states_changed,
    get_current_rng_context,
    rng_switcher,
)

_HAS_THREAD_CLOCKS = hasattr(time, "pthread_getcpuclockid")


class ConsumerState:
    """Whether the consumer of one loader is waiting for an item, and in which epoch."""

    def __init__(self) -> None:
        self.epoch_number = 0
        self.parent: RngContext | None = None  # set if the consumer is an inline stage of another loader
        self.has_waited = False
        self._waiters: set[object] = set()
        self._cpu_clock_id: int | None = None  # of the thread that has waited last

    @property
    def is_waiting(self) -> bool:
        parent = self.parent
        return bool(self._waiters) and (parent is None or parent.consumer_state.is_waiting)

    def read_consumer_cpu_seconds(self) -> float:
        """Return the CPU time of the consumer's thread, plus that of the enclosing loaders' consumers."""
        if self._cpu_clock_id is None:
            return time.process_time()
        seconds = 0.0
        with suppress(OSError):  # the thread has exited
            seconds = time.clock_gettime(self._cpu_clock_id)
        if parent := self.parent:
            seconds += parent.consumer_state.read_consumer_cpu_seconds()
        return seconds

    @contextmanager
    def mark_waiting(self) -> Iterator[None]:
        """Let stages draw until the block ends. The generators then have the user's states again."""
        rng_switcher.release_thread_locks()
        self.parent = get_current_rng_context()
        if self.parent:
            self.parent.reserved_until = 0.0
        if _HAS_THREAD_CLOCKS:
            self._cpu_clock_id = time.pthread_getcpuclockid(threading.get_ident())
        waiter = object()
        try:
            with watch_main_thread_wait():
                self._waiters.add(waiter)
                self.has_waited = True
                consumer_states_changed.notify()
                yield
        finally:
            self._waiters.discard(waiter)
            rng_switcher.return_to_user()

    def end_epoch(self) -> None:
        """Cancel the draws of the current epoch's contexts."""
        self.epoch_number += 1
        consumer_states_changed.notify()
        rng_switcher.mark_idle(self)

    def close(self) -> None:
        """Remove the draw hooks, unless another loader or a running context needs them."""
        rng_switcher.remove_client(self)
