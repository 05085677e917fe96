"""An asyncio event loop on a daemon thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from pipeline.util.notifier import try_schedule
from pipeline.util.thread_pool import ThreadStartError, start_thread


class EventLoopThread:
    """Runs coroutines for other threads until `stop` is called.

    Unlike anyio's blocking portal it stops without waiting or locking, so a finalizer may stop it,
    and a coroutine that blocks the loop cannot block the caller.
    """

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._stop_requested: asyncio.Future[None] = self.loop.create_future()
        self.thread = threading.Thread(target=self._run_loop, name=name, daemon=True)
        try:
            start_thread(self.thread)
        except ThreadStartError:
            self.loop.close()
            raise

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `coroutine` on the loop. Cancelling the future cancels it."""
        # The caller's context variables may tell anyio that the running library is trio.
        return Context().run(asyncio.run_coroutine_threadsafe, coroutine, self.loop)

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Schedule `callback` on the loop. Return False if the loop is closed."""
        return try_schedule(self.loop.call_soon_threadsafe, callback)

    def stop(self) -> None:
        """Cancel the remaining tasks and close the loop. Join `thread` to wait for that."""
        self.call_soon(self._stop_requested.cancel)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(asyncio.wait([self._stop_requested]))
