"""The public interface of the bounded priority queue, for coroutines and for threads."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from pipeline.data.bounded_heap import BoundedHeap, Entry
from pipeline.data.priorities import Priority, stack_priorities
from pipeline.util.identity import stable_name
from pipeline.util.notifier import create_task_waiter, create_thread_waiter
from pipeline.util.wait_steps import run_steps_async, run_steps_blocking

type PrioritiesAndItems[T] = tuple[NDArray[Any], list[T]]


@stable_name("pipeline", "PriorityQueue")
class PriorityQueue[T]:
    """A bounded priority queue that threads and tasks on any asyncio or Trio loop can share.

    The item with the smallest priority is returned first, and equal priorities in insertion order.
    Waiting callers are served in the order of their calls. Threads use the blocking methods of `sync`.
    `stages.source(queue)` reads the queue into a pipeline.

    Args:
        capacity: The maximum number of items. A put waits while the queue is full.
        schema: Field names with a dtype or `(dtype, shape)` for each, as for `stages.schema`. Each item
            is validated and cast when it is put.

    Raises:
        TypeError: `capacity` is not an int, or `schema` is malformed.
        ValueError: `capacity` is less than 1, or `schema` is empty.

    Example:
        >>> import asyncio
        >>> from pipeline import PriorityQueue
        >>> async def main():
        ...     queue = PriorityQueue(10)
        ...     await queue.put(2, "routine")
        ...     await queue.put(1, "urgent")
        ...     return await queue.get()
        >>> asyncio.run(main())
        (1, 'urgent')
    """

    def __init__(self, capacity: int, schema: Mapping[str, object] | None = None) -> None:
        self._heap: BoundedHeap[T] = BoundedHeap(capacity, schema)

    def get_stable_state(self) -> dict[str, object]:
        """Return what a disk cache's key hashes for this queue. For the engine's use only."""
        return self._heap.get_stable_state()

    async def take_entries(self, owner: object, max_count: int) -> list[Entry[T]]:
        """Like `get_up_to`, but return entries that `restore_entries` accepts. For the engine's use only."""
        return await run_steps_async(self._heap.get_entries(1, max_count, create_task_waiter, owner))

    def restore_entries(self, owner: object, entries: list[Entry[T]]) -> None:
        """Put back entries from `take_entries`, and cancel the calls of `owner`. For the engine's use only."""
        self._heap.restore_entries(owner, entries)

    @property
    def capacity(self) -> int:
        """The maximum number of items."""
        return self._heap.capacity

    @property
    def closed(self) -> bool:
        """Whether `close` or `abort` has been called."""
        return self._heap.is_closed

    @property
    def sync(self) -> SyncQueue[T]:
        """Blocking versions of `put`, `put_many`, `get`, `get_many` and `get_up_to`, for threads.

        Example:
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put(0.5, "item")
            >>> queue.sync.get()
            (0.5, 'item')
        """
        return SyncQueue(self._heap)

    def __len__(self) -> int:
        """Return the number of items, excluding those already granted to a waiting get."""
        return len(self._heap)

    def __bool__(self) -> bool:
        """Return True, even when the queue is empty."""
        return True

    async def put(self, priority: Priority, item: T) -> None:
        """Insert `item`, waiting while the queue is full. A cancelled call inserts nothing.

        Args:
            priority: An int that fits int64, or a float other than NaN. Smaller is returned earlier.
            item: Any object, or one that matches the queue's schema.

        Raises:
            QueueClosed: The queue is closed, or is closed while this call waits.
            TypeError: `priority` is not a number.
            ValueError: `priority` is NaN, out of range or not a scalar, or `item` violates the schema.

        Example:
            >>> import asyncio
            >>> queue = PriorityQueue(10)
            >>> asyncio.run(queue.put(1, "item"))
            >>> len(queue)
            1
        """
        entry = self._heap.try_put(priority, item)
        if entry is not None:
            await run_steps_async(self._heap.put_entries([entry], create_task_waiter))

    async def put_many(self, priorities: Iterable[Priority], items: Iterable[T]) -> None:
        """Validate all `items`, then insert them in order as slots become free.

        If the call is cancelled or the queue is closed, the exception's `inserted` attribute is the
        number of leading items that were inserted.

        Args:
            priorities: One priority for each item, as an iterable or a 1-D array. See `put`.
            items: The items. There may be more than `capacity`.

        Raises:
            QueueClosed: The queue is closed before the last item is inserted.
            TypeError: A priority is not a number. Nothing is inserted.
            ValueError: The lengths differ, or a priority or an item is invalid. Nothing is inserted.

        Example:
            >>> import asyncio
            >>> queue = PriorityQueue(10)
            >>> asyncio.run(queue.put_many([2, 1], ["b", "a"]))
            >>> len(queue)
            2
        """
        entries = self._heap.make_entries(priorities, items)
        await run_steps_async(self._heap.put_entries(entries, create_task_waiter))

    async def get(self) -> tuple[Priority, T]:
        """Wait for an item, and remove the one with the smallest priority. A cancelled call removes none.

        Returns:
            `(priority, item)`.

        Raises:
            QueueClosed: The queue is closed and empty.

        Example:
            >>> import asyncio
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put_many([2, 1], ["b", "a"])
            >>> asyncio.run(queue.get())
            (1, 'a')
        """
        entry = self._heap.try_get()
        if entry is None:
            (entry,) = await run_steps_async(self._heap.get_entries(1, 1, create_task_waiter))
        return entry[0], entry[2]

    async def get_many(self, n: int) -> PrioritiesAndItems[T]:
        """Wait for `n` items, and atomically remove the `n` smallest. A cancelled call removes none.

        Args:
            n: The number of items, from 0 to `capacity`.

        Returns:
            An array of priorities in ascending order, and a list of their items. The array is int64 if
            all are ints, and otherwise float64, or of dtype object if float64 would round an int.

        Raises:
            QueueClosed: The queue is closed with fewer than `n` items. They stay in the queue.
            TypeError: `n` is not an int.
            ValueError: `n` is negative or greater than `capacity`.

        Example:
            >>> import asyncio
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put_many([3, 1, 2], ["c", "a", "b"])
            >>> asyncio.run(queue.get_many(2))
            (array([1, 2]), ['a', 'b'])
        """
        return _split_entries(await run_steps_async(self._heap.get_entries(n, n, create_task_waiter)))

    async def get_up_to(self, n: int) -> PrioritiesAndItems[T]:
        """Wait for one item, and remove at most the `n` smallest. A cancelled call removes none.

        Args:
            n: The maximum number of items. With 0, the call returns no items and doesn't wait.

        Returns:
            An array of priorities and a list of items, as from `get_many`.

        Raises:
            QueueClosed: The queue is closed and empty.
            TypeError: `n` is not an int.
            ValueError: `n` is negative.

        Example:
            >>> import asyncio
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put(1, "a")
            >>> asyncio.run(queue.get_up_to(5))
            (array([1]), ['a'])
        """
        return _split_entries(await run_steps_async(self._heap.get_entries(1, n, create_task_waiter)))

    def close(self) -> None:
        """Reject further puts. Gets drain the remaining items and then raise `QueueClosed`.

        Waiting puts raise `QueueClosed` too. Any thread or a signal handler may call this, repeatedly.

        Example:
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put(1, "a")
            >>> queue.close()
            >>> queue.sync.get()
            (1, 'a')
        """
        self._heap.close()

    def abort(self) -> None:
        """Close the queue and discard its items, so that waiting and later calls raise `QueueClosed`.

        Example:
            >>> queue = PriorityQueue(10)
            >>> queue.sync.put(1, "a")
            >>> queue.abort()
            >>> queue.closed, len(queue)
            (True, 0)
        """
        self._heap.abort()


class SyncQueue[T]:
    """The blocking interface of a `PriorityQueue`, with the same arguments, results and errors."""

    __slots__ = ("_heap",)

    def __init__(self, heap: BoundedHeap[T]) -> None:
        self._heap = heap

    def put(self, priority: Priority, item: T) -> None:
        """Insert `item`, blocking while the queue is full. See `PriorityQueue.put`."""
        entry = self._heap.try_put(priority, item)
        if entry is not None:
            run_steps_blocking(self._heap.put_entries([entry], create_thread_waiter))

    def put_many(self, priorities: Iterable[Priority], items: Iterable[T]) -> None:
        """Insert all `items`, blocking while the queue is full. See `PriorityQueue.put_many`."""
        entries = self._heap.make_entries(priorities, items)
        run_steps_blocking(self._heap.put_entries(entries, create_thread_waiter))

    def get(self) -> tuple[Priority, T]:
        """Block until there is an item, and remove the smallest. See `PriorityQueue.get`."""
        entry = self._heap.try_get()
        if entry is None:
            (entry,) = run_steps_blocking(self._heap.get_entries(1, 1, create_thread_waiter))
        return entry[0], entry[2]

    def get_many(self, n: int) -> PrioritiesAndItems[T]:
        """Block until there are `n` items, and remove the `n` smallest. See `PriorityQueue.get_many`."""
        return _split_entries(run_steps_blocking(self._heap.get_entries(n, n, create_thread_waiter)))

    def get_up_to(self, n: int) -> PrioritiesAndItems[T]:
        """Block until there is an item, and remove at most `n`. See `PriorityQueue.get_up_to`."""
        return _split_entries(run_steps_blocking(self._heap.get_entries(1, n, create_thread_waiter)))


def _split_entries[T](entries: list[Entry[T]]) -> PrioritiesAndItems[T]:
    if not entries:
        return stack_priorities(()), []
    priorities, _, items = zip(*entries, strict=True)
    return stack_priorities(priorities), list(items)
