"""Waiting and waking across threads and across asyncio and Trio event loops.

`asyncio` is imported on first use, because it is slow to import and a fork server never needs it.
"""

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

type WakeFn = Callable[[], object]


def get_asyncio_loop() -> AbstractEventLoop | None:
    """Return the asyncio loop that is running in this thread, or None."""
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def get_trio() -> ModuleType:
    """Return the `trio` module. Call this only from a coroutine that is not running on asyncio."""
    return sys.modules["trio"]


def try_schedule(schedule: Callable[..., object], *args: object) -> bool:
    """Call `schedule(*args)`, a loop's thread-safe scheduling method. Return False if the loop is closed."""
    try:
        schedule(*args)
    except RuntimeError:
        return False
    return True


def create_task_waiter() -> tuple[WakeFn, Callable[[], Awaitable[object]]]:
    """Return `(wake, wait)`. `await wait()` on the running loop returns after any thread calls `wake()`."""
    loop_thread_id = threading.get_ident()
    schedule: Callable[..., object]
    loop = get_asyncio_loop()
    if loop is not None:
        future = loop.create_future()
        schedule = loop.call_soon_threadsafe

        def wait() -> Awaitable[object]:
            return future

        def set_done() -> None:
            if not future.done():
                future.set_result(None)
    else:
        trio = get_trio()
        event = trio.Event()
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
        wait = event.wait
        set_done = event.set

    def wake() -> None:
        if threading.get_ident() == loop_thread_id:
            set_done()
        else:
            try_schedule(schedule, set_done)

    return wake, wait


def create_thread_waiter() -> tuple[WakeFn, Callable[..., object]]:
    """Return `(wake, wait)`. `wait()` blocks until any thread calls `wake()`, which may be called once."""
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire


async def yield_to_loop() -> None:
    """Let the other tasks of the running loop run."""
    import asyncio

    if get_asyncio_loop() is not None:
        await asyncio.sleep(0)
    else:
        await get_trio().lowlevel.checkpoint()


class Notifier:
    """A lock-free condition variable for tasks and threads: change the state, then call `notify`.

    A waiter evaluates its predicate again after it has registered, so no notification is lost. `notify`
    takes no lock, so a finalizer or a signal handler may call it.
    """

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: deque[WakeFn] = deque()

    def notify(self, count: int | None = None) -> None:
        """Wake the first `count` waiters, or all of them if `count` is None."""
        if count is None:
            count = len(self.waiters)
        for _ in range(count):
            try:
                wake = self.waiters.popleft()
            except IndexError:
                return
            wake()

    async def wait_until(self, predicate: Callable[[], object]) -> None:
        """Suspend the calling task until `predicate()` is true."""
        while not predicate():
            wake, wait = create_task_waiter()
            self.waiters.append(wake)
            try:
                if not predicate():
                    await wait()
            finally:
                self._remove_waiter(wake)

    def block_until(self, predicate: Callable[[], object], poll_seconds: float = -1) -> None:
        """Block the calling thread until `predicate()` is true. A positive `poll_seconds` also polls it."""
        while not predicate():
            wake, wait = create_thread_waiter()
            self.waiters.append(wake)
            try:
                if not predicate():
                    wait(True, poll_seconds)
            finally:
                self._remove_waiter(wake)

    def _remove_waiter(self, wake: WakeFn) -> None:
        if self.waiters:
            with suppress(ValueError):
                self.waiters.remove(wake)
