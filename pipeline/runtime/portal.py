"""Running the user's coroutines from the engine's thread, on the consumer's event loop or a private one."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

from pipeline.util.errors import PipelineError
from pipeline.util.event_loop_thread import EventLoopThread
from pipeline.util.notifier import Notifier, get_asyncio_loop, get_trio, try_schedule

LOOP_STOPPED_MESSAGE = "the event loop that ran this epoch's coroutines has stopped them"

type TaskFunction = Callable[[TaskHandle], Awaitable[object]]


class TaskHandle:
    """A task on a portal's loop."""

    def __init__(self, portal: LoopPortal) -> None:
        self._portal = portal
        self.is_cancelled = False
        self.cancel_on_loop: Callable[[], object] | None = None  # set while the task runs

    def cancel(self) -> None:
        """Cancel the task, from any thread."""
        if not self.is_cancelled:
            self.is_cancelled = True
            self._portal.call_soon(self._deliver_cancellation)

    def _deliver_cancellation(self) -> None:
        if self.cancel_on_loop:
            self.cancel_on_loop()


class LoopPortal:
    """Gives other threads access to `loop`, by default the running asyncio or trio loop.

    Tasks are native to the loop, so user code gets the cancellation semantics that it was written for.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop or get_asyncio_loop()  # None for trio
        self._schedule: Callable[..., object]
        if self.loop:
            self._schedule = self.loop.call_soon_threadsafe
        else:
            self._schedule = get_trio().lowlevel.current_trio_token().run_sync_soon
        self._context = contextvars.copy_context()
        self._handles: set[TaskHandle] = set()
        self._task_finished = Notifier()

    def has_same_loop(self, other: LoopPortal) -> bool:
        return self._schedule == other._schedule

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Schedule `callback` on the loop. Return False if the loop is closed."""
        return try_schedule(self._schedule, callback)

    def start_task(self, function: TaskFunction, on_abort: Callable[[Exception], object]) -> TaskHandle:
        """Start `function`, which handles its own errors. `on_abort` is called if the loop cancels it."""
        handle = TaskHandle(self)
        self._handles.add(handle)

        def finish_task(is_complete: bool) -> None:
            handle.cancel_on_loop = None
            self._handles.remove(handle)
            self._task_finished.notify()
            if not is_complete and not handle.is_cancelled:
                on_abort(PipelineError(LOOP_STOPPED_MESSAGE))

        async def run_task() -> None:
            if not handle.is_cancelled:
                await function(handle)

        async def run_trio_task() -> None:
            is_complete = False
            try:
                with get_trio().CancelScope() as scope:
                    handle.cancel_on_loop = scope.cancel
                    await run_task()
                is_complete = True
            finally:
                finish_task(is_complete)

        def create_task() -> None:
            if self.loop is None:
                get_trio().lowlevel.spawn_system_task(run_trio_task, context=self._context.copy())
                return
            task = self.loop.create_task(run_task(), name="headrace", context=self._context.copy())
            handle.cancel_on_loop = task.cancel  # also the strong reference that asyncio needs
            task.add_done_callback(lambda task: finish_task(not task.cancelled()))

        if not self.call_soon(create_task):
            finish_task(False)
        return handle

    @contextmanager
    def run_in_background(
        self, function: Callable[[], Awaitable[object]], on_abort: Callable[[Exception], object]
    ) -> Iterator[None]:
        """Run `function` as a task until the block ends. See `start_task`."""

        async def run_task(handle: TaskHandle) -> None:
            # `asyncio.Task.cancel` would discard an item that an anyio stream has already passed to the task.
            with anyio.CancelScope() as scope:
                handle.cancel_on_loop = scope.cancel
                await function()

        handle = self.start_task(run_task, on_abort)
        try:
            yield
        finally:
            handle.cancel()

    async def run_callback(self, callback: Callable[[], Awaitable[object]]) -> BaseException | None:
        """Await `callback()` on the loop, and return the exception that it raised."""
        outcomes: list[BaseException | None] = []
        finished = Notifier()

        def set_outcome(error: BaseException | None) -> None:
            outcomes.append(error)
            finished.notify()

        async def run_task(handle: TaskHandle) -> None:
            try:
                await callback()
            except BaseException as error:
                if is_task_interruption(error):
                    raise
                set_outcome(error)
            else:
                set_outcome(None)

        handle = self.start_task(run_task, set_outcome)
        try:
            await finished.wait_until(lambda: outcomes)
        finally:
            handle.cancel()
        return outcomes.pop(0)

    async def wait_for_tasks(self) -> None:
        await self._task_finished.wait_until(lambda: not self._handles)


def is_task_interruption(error: BaseException) -> bool:
    """Return whether `error` is meant to end the running task, and so is not a failure of user code."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    if isinstance(error, GeneratorExit):
        return True
    if get_asyncio_loop():
        task = asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
    return isinstance(error, get_trio().Cancelled)


class PrivateLoop:
    """A second event loop for user coroutines, so that one that blocks does not stall the engine."""

    def __init__(self) -> None:
        self._loop_thread = EventLoopThread("headrace-loop")
        self.portal = LoopPortal(self._loop_thread.loop)

    def close(self) -> list[threading.Thread]:
        """Stop the loop once its cancelled tasks have cleaned up, and return its thread."""
        finished = self._loop_thread.submit(self.portal.wait_for_tasks())
        finished.add_done_callback(lambda _: self._loop_thread.stop())
        return [self._loop_thread.thread]
