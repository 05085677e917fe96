"""A client on its own event loop thread, for blocking callers."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Self

from pipeline.extension import EventLoopThread, RetryPolicy
from stages.storage.remote.client import Client


class Session:
    """Runs the coroutines that use `client`. Any thread may call its methods."""

    def __init__(self, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        self.client = Client(storage_options, retry_policy)
        self._is_closed = False
        self._lock = threading.RLock()  # reentrant, because a finalizer may close a stream or the session
        self._loop_thread = EventLoopThread("headrace-remote")
        self._loop_thread.submit(self._close_client_on_cancel())

    def run_coroutine[T](self, function: Callable[..., Coroutine[Any, Any, T]], *args: object) -> T:
        """Run `function(*args)` on the loop, and wait for its result."""
        with self._lock:
            if self._is_closed:
                raise ValueError("the connection is closed")
            future = self._loop_thread.submit(function(*args))
        return future.result()

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Schedule `callback` on the loop, unless the session is closed."""
        with self._lock:
            if not self._is_closed:
                self._loop_thread.call_soon(callback)

    def close(self) -> None:
        """Cancel all requests without blocking. The thread exits once it has closed the connections."""
        with self._lock:
            self._is_closed = True
            self._loop_thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close()
        if error_type is not KeyboardInterrupt:
            self._loop_thread.thread.join(self.client.retry_policy.timeout)

    async def _close_client_on_cancel(self) -> None:
        """Wait until the stopping loop cancels all tasks, and close the client after the others end."""
        try:
            await asyncio.sleep(math.inf)  # the timer keeps this task referenced
        finally:
            other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*other_tasks, return_exceptions=True)
            await self.client.close()
