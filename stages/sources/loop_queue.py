"""The source ops of queues that only their own event loop may read: `asyncio.Queue` and anyio streams."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Any

from pipeline.extension import (
    Entry,
    Nondeterminism,
    Notifier,
    Options,
    PipelineError,
    QueueClosed,
    SourceLog,
    StageContext,
    get_asyncio_loop,
    is_optional_instance,
)
from stages.sources.queue import QueueOp

if TYPE_CHECKING:
    import asyncio

    from anyio.abc import UnreliableObjectReceiveStream
    from anyio.streams.memory import MemoryObjectReceiveStream

# Aliases are evaluated lazily, which keeps asyncio and anyio out of `import stages`.
type _AsyncioQueue = asyncio.Queue[Any]
type _ReceiveStream = UnreliableObjectReceiveStream[Any]


class _Backlog:
    """The items that were removed from a queue and that no epoch holds, oldest first. Thread-safe."""

    def __init__(self) -> None:
        self.entries: list[Entry[Any]] = []
        self.changed = Notifier()
        self.is_queue_exhausted = False
        self._sequence_numbers = count()
        self._lock = threading.RLock()  # reentrant, because a finalizer may close the loader

    def append_items(self, items: list[Any]) -> None:
        self.insert_entries([(0, next(self._sequence_numbers), item) for item in items])

    def insert_entries(self, entries: list[Entry[Any]]) -> None:
        with self._lock:
            for entry in entries:
                heappush(self.entries, entry)
        self.changed.notify()

    def pop_entries(self, max_count: int) -> list[Entry[Any]]:
        with self._lock:
            return [heappop(self.entries) for _ in range(min(max_count, len(self.entries)))]


# All sources over one queue share its backlog. The key is `id(queue)`, because a stream may be unhashable.
_backlogs: dict[int, _Backlog] = {}


def _get_backlog(queue: object) -> _Backlog:
    new_backlog = _Backlog()
    backlog = _backlogs.setdefault(id(queue), new_backlog)
    if backlog is new_backlog:
        weakref.finalize(queue, _backlogs.pop, id(queue))
    return backlog


class _LoopQueueOp[Queue](QueueOp[Queue]):
    """Reads on the consumer's loop. Items can't be reinserted at the front, so they return to a backlog."""

    def __init__(self, queue: Queue, options: Options) -> None:
        super().__init__(queue, options)
        self._backlog = _get_backlog(queue)

    async def receive_items(self, max_count: int, context: StageContext) -> None:
        """Move 1 to `max_count` items to the backlog, or mark the queue as exhausted. Runs on the loop."""
        raise NotImplementedError

    def make_log(self, context: StageContext) -> SourceLog:
        return SourceLog(self._backlog.insert_entries)

    async def take_entries(self, context: StageContext) -> list[Entry[Any]]:
        while not (entries := self._backlog.pop_entries(context.request.demand.sample_count)):
            if self._backlog.is_queue_exhausted:
                raise QueueClosed
            await self._fill_backlog(context)
        return entries

    async def _fill_backlog(self, context: StageContext) -> None:
        """Wait for `receive_items`, or for another loader to return items to the backlog."""
        backlog = self._backlog
        outcomes: list[Exception | None] = []

        def set_outcome(error: Exception | None) -> None:
            outcomes.append(error)
            backlog.changed.notify()

        async def run_receive() -> None:
            try:
                await self.receive_items(context.request.demand.sample_count, context)
            except Exception as error:
                set_outcome(error)
            else:
                set_outcome(None)

        with context.get_consumer_portal().run_in_background(run_receive, set_outcome):
            await backlog.changed.wait_until(lambda: outcomes or backlog.entries)
        if outcomes and outcomes[0] is not None:
            raise outcomes[0]


class AsyncioQueueOp(_LoopQueueOp[_AsyncioQueue]):
    def make_log(self, context: StageContext) -> SourceLog:
        if not context.is_consumer_async:
            raise _make_loop_error("an asyncio.Queue")
        on_acknowledge = partial(self._schedule_task_done, context.get_consumer_portal().call_soon)
        return SourceLog(self._backlog.insert_entries, on_acknowledge)

    async def receive_items(self, max_count: int, context: StageContext) -> None:
        import asyncio

        if get_asyncio_loop() is None:
            raise PipelineError("an asyncio.Queue needs asyncio: on trio, use an anyio memory object stream")
        try:
            items = [await self._queue.get()]
        except asyncio.QueueShutDown:
            self._backlog.is_queue_exhausted = True
            return
        try:
            while len(items) < max_count and not self._queue.empty():
                items.append(self._queue.get_nowait())
        finally:
            self._backlog.append_items(items)

    def _schedule_task_done(self, call_soon: Callable[[Callable[[], None]], bool], item_count: int) -> None:
        def call_task_done() -> None:
            for _ in range(item_count):
                self._queue.task_done()

        if not call_soon(call_task_done):
            call_task_done()  # the loop is closed, so no task is using the queue


class ReceiveStreamOp(_LoopQueueOp[_ReceiveStream]):
    # A stream is an async iterable, so it has the same disk cache key as one, and `shard` may follow it.
    nondeterminism = Nondeterminism.NONE

    def get_identity(self) -> object:
        return self._queue

    async def receive_items(self, max_count: int, context: StageContext) -> None:
        import anyio

        stream: Any = self._queue
        is_memory_stream = is_optional_instance(stream, "anyio.streams.memory", "MemoryObjectReceiveStream")
        if is_memory_stream and not context.is_consumer_async and _depends_on_senders(stream):
            raise _make_loop_error("a memory object stream with an open sender")
        try:
            items = [await stream.receive()]
        except anyio.EndOfStream:
            self._backlog.is_queue_exhausted = True
            await stream.aclose()
            return
        with suppress(anyio.WouldBlock, anyio.EndOfStream, anyio.ClosedResourceError):
            while is_memory_stream and len(items) < max_count:
                items.append(stream.receive_nowait())
        self._backlog.append_items(items)


def _depends_on_senders(stream: MemoryObjectReceiveStream[Any]) -> bool:
    """Return whether the next receive waits for a sender or wakes one, neither of which is thread-safe."""
    statistics = stream.statistics()
    if statistics.current_buffer_used:
        return statistics.tasks_waiting_send > 0
    return statistics.open_send_streams > 0


def _make_loop_error(queue_description: str) -> PipelineError:
    return PipelineError(
        f"{queue_description} can be read only on its event loop, and `for` and peek() don't run on one: "
        "use `async for`, or a pipeline.PriorityQueue, which threads can share"
    )
