"""The state machine behind `PriorityQueue`: a thread-safe bounded heap with first-in, first-out waiters.

A waiter is granted its slots or entries as soon as they are available, and returns them if it is
cancelled. A later call therefore can't overtake a waiter, and doesn't have to wait for it to wake up.
"""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, islice, repeat
from typing import Any

from pipeline.data.priorities import INT64_MAX, INT64_MIN, Priority, validate_priorities, validate_priority
from pipeline.data.schema import Schema
from pipeline.util.errors import QueueClosed
from pipeline.util.notifier import WakeFn
from pipeline.util.validation import validate_int
from pipeline.util.wait_steps import WaiterFactory, WaitSteps

# The priority, the sequence number that breaks ties, and the item.
type Entry[T] = tuple[Priority, int, T]

_MAX_BACKLOG_SORT_COUNT = 4096  # sorting more would block the caller's event loop for milliseconds


@dataclass(slots=True, eq=False)
class _PendingPut:
    missing_slot_count: int
    granted_slot_count: int = 0  # reserved, and not yet filled
    wake: WakeFn | None = None


@dataclass(slots=True, eq=False)
class _PendingGet:
    min_count: int
    max_count: int
    wake: WakeFn
    granted_entries: list[Entry[Any]] | None = None


class BoundedHeap[T]:
    """A min-heap of at most `capacity` entries. Any thread may use it.

    Operations that may wait return `WaitSteps`: a generator of wait functions, for a thread or a coroutine to run.
    """

    def __init__(self, capacity: int, schema: Mapping[str, object] | None) -> None:
        self.capacity = validate_int("capacity", capacity, 1)
        self.entries: list[Entry[T]] = []  # a heap of the entries that are not in `_sorted_entries`
        self._sorted_entries: list[Entry[T]] = []  # in descending order
        self.is_closed = False
        self._is_aborted = False
        # The limit on `len(entries)`: the capacity less the sorted entries and the slots that waiters have reserved.
        self._max_length = self.capacity
        self._schema = None if schema is None else Schema(schema)
        self._sequence_numbers = count()
        self._pending_puts: deque[_PendingPut] = deque()  # empty whenever a slot is free
        self._pending_gets: deque[_PendingGet] = deque()
        self._get_owners: dict[_PendingGet, object] = {}  # of the gets that have not returned yet
        self._lock = threading.RLock()  # reentrant, because a signal handler may call close()

    def __len__(self) -> int:
        return len(self.entries) + len(self._sorted_entries)

    @property
    def _free_slot_count(self) -> int:
        """Negative while restored entries exceed the capacity."""
        return self._max_length - len(self.entries)

    def get_stable_state(self) -> dict[str, object]:
        """Return what a disk cache's key hashes. The dict keys are a stored format: see `util/identity.py`."""
        return {
            "_capacity": self.capacity,
            "_free": self._free_slot_count,
            "_schema": self._schema,
            "_heap": self._sorted_entries[::-1] + self.entries,
            "_arrivals": self._sequence_numbers,
            "_puts": self._pending_puts,
            "_gets": self._pending_gets,
            "_lock": self._lock,
            "_closed": self.is_closed,
            "_aborted": self._is_aborted,
        }

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._serve_waiters()

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            self._max_length -= len(self.entries)
            self.entries.clear()
            self._sorted_entries.clear()
            self.close()

    def try_put(self, priority: Priority, item: T) -> Entry[T] | None:
        """Validate and insert `item`. If that isn't possible now, return its entry for `put_entries`."""
        # The common valid priorities skip the call.
        if type(priority) is float:
            if priority != priority:
                validate_priority(priority)
        elif type(priority) is not int or not INT64_MIN <= priority <= INT64_MAX:
            priority = validate_priority(priority)
        if self._schema is not None:
            item = self._schema.conform_structure(item)
        # `with self._lock` here and in `try_get` would add 8% to the time for an item. `acquire` is inside
        # the `try`, so that a KeyboardInterrupt directly after it can't leave the lock held.
        try:
            self._lock.acquire()
            if len(self.entries) < self._max_length and not self.is_closed:
                heappush(self.entries, (priority, next(self._sequence_numbers), item))
                if self._pending_gets:
                    self._serve_waiters()
                return None
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # `acquire` was interrupted
                pass
        return priority, next(self._sequence_numbers), item

    def try_get(self) -> Entry[T] | None:
        """Remove and return the smallest entry. Return None if there is none, or if a get is waiting."""
        try:
            self._lock.acquire()
            if self._pending_gets:
                return None
            if self._sorted_entries and (not self.entries or self._sorted_entries[-1] < self.entries[0]):
                self._max_length += 1
                entry = self._sorted_entries.pop()
            elif self.entries:
                entry = heappop(self.entries)
            else:
                return None
            if self._pending_puts:
                self._serve_waiters()
            return entry
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # `acquire` was interrupted
                pass

    def make_entries(self, priorities: Iterable[Priority], items: Iterable[T]) -> list[Entry[T]]:
        """Validate all `priorities` and `items`, and return their entries for `put_entries`."""
        numbers = validate_priorities(priorities)
        if self._schema is not None:
            items = map(self._schema.conform_structure, items)
        items = list(items)
        if len(numbers) != len(items):
            raise ValueError(
                f"priorities should have the items' shape, ({len(items)},), not ({len(numbers)},)"
            )
        return list(zip(numbers, islice(self._sequence_numbers, len(items)), items, strict=True))

    def put_entries(self, entries: list[Entry[T]], create_waiter: WaiterFactory) -> WaitSteps[None]:
        """Insert `entries` as slots become free. Any exception gets the count so far as `inserted`."""
        put = _PendingPut(len(entries))
        inserted_count = 0
        heap = self.entries
        try:
            with self._lock:
                self._grant_slots(put)
                if put.missing_slot_count:
                    self._pending_puts.append(put)
                    # A full queue is a backlog, and sorting it once takes less time than popping it from a heap.
                    if len(self._sorted_entries) < len(self.entries) <= _MAX_BACKLOG_SORT_COUNT:
                        self._sort_entries()
            while inserted_count < len(entries):
                with self._lock:
                    if self.is_closed:
                        raise QueueClosed("the queue is closed")
                    for entry in entries[inserted_count : inserted_count + put.granted_slot_count]:
                        heappush(heap, entry)
                    inserted_count += put.granted_slot_count
                    self._max_length += put.granted_slot_count
                    put.granted_slot_count = 0
                    if inserted_count < len(entries):
                        put.wake, wait = create_waiter()
                    self._serve_waiters()
                if inserted_count < len(entries):
                    yield wait
        except BaseException as error:
            self._cancel_put(put)
            error.inserted = inserted_count  # type: ignore[attr-defined]
            raise

    def get_entries(
        self, min_count: int, max_count: int, create_waiter: WaiterFactory, owner: object = None
    ) -> WaitSteps[list[Entry[T]]]:
        """Wait for `min_count` entries, then remove and return the `max_count` smallest at most, sorted.

        `restore_entries` with the same `owner` cancels the wait.
        """
        if type(max_count) is not int or max_count < 0:
            max_count = validate_int("n", max_count)
        if min_count > self.capacity:
            raise ValueError(f"n={min_count} exceeds the queue's capacity={self.capacity}: pass a smaller n")
        if not max_count:
            return []
        with self._lock:
            if not self._pending_gets and len(self) >= min_count:
                return self._complete_get(self._pop_entries(max_count))
            wake, wait = create_waiter()
            get = _PendingGet(min_count, max_count, wake)
            self._pending_gets.append(get)
            self._get_owners[get] = owner
            self._serve_waiters()
        try:
            yield wait
        except BaseException:
            self._cancel_get(get)
            raise
        with self._lock:
            self._get_owners.pop(get, None)
            granted = get.granted_entries
            if granted is None:
                raise QueueClosed(f"the queue is closed, with {len(self)} items left")
            if not self._pending_gets:  # include entries that arrived while this waiter was waking up
                granted += self._pop_entries(max_count - len(granted))
            return self._complete_get(sorted(granted))

    def restore_entries(self, owner: object, entries: list[Entry[T]]) -> None:
        """Insert removed `entries` again in their original order, even if the heap is full or closed.

        This also cancels the gets of `owner`, whose event loop may never run again.
        """
        with self._lock:
            if not self._is_aborted:
                for entry in entries:
                    heappush(self.entries, entry)
            owned_gets = [get for get, get_owner in self._get_owners.copy().items() if get_owner is owner]
            for get in owned_gets:
                self._cancel_get(get)
            self._serve_waiters()

    def _cancel_put(self, put: _PendingPut) -> None:
        with self._lock:
            if put in self._pending_puts:
                self._pending_puts.remove(put)
            self._max_length += put.granted_slot_count
            self._serve_waiters()

    def _cancel_get(self, get: _PendingGet) -> None:
        with self._lock:
            if get in self._pending_gets:
                self._pending_gets.remove(get)
            if not self._is_aborted:
                for entry in get.granted_entries or ():
                    heappush(self.entries, entry)
                    self._max_length += 1
            get.granted_entries = None
            self._get_owners.pop(get, None)
            self._serve_waiters()

    def _pop_entries(self, max_count: int) -> list[Entry[T]]:
        """Remove the `max_count` smallest entries at most. Their slots are reserved until `_complete_get`."""
        if max_count >= 16 and 16 * max_count >= len(self):
            self._sort_entries()  # faster for a large fraction of the entries
        start = max(len(self._sorted_entries) - max_count, 0)
        smallest = self._sorted_entries[start:]
        del self._sorted_entries[start:]
        heap = self.entries
        if not heap:
            return smallest[::-1]
        for entry in smallest:
            heappush(heap, entry)
        entry_count = min(max_count, len(heap))
        self._max_length += len(smallest) - entry_count
        return list(map(heappop, repeat(heap, entry_count)))

    def _sort_entries(self) -> None:
        """Move the heap's entries to `_sorted_entries`, where removing one takes no sifting."""
        if self.entries:
            self._max_length -= len(self.entries)
            self._sorted_entries += self.entries
            del self.entries[:]  # not a call, so that no signal handler finds the entries unsorted
            self._sorted_entries.sort(reverse=True)

    def _complete_get(self, entries: list[Entry[T]]) -> list[Entry[T]]:
        """Free the slots of `entries`. They stay reserved until now, so that a cancelled get can undo."""
        self._max_length += len(entries)
        self._serve_waiters()
        return entries

    def _grant_slots(self, put: _PendingPut) -> None:
        slot_count = min(max(self._free_slot_count, 0), put.missing_slot_count)
        self._max_length -= slot_count
        put.missing_slot_count -= slot_count
        put.granted_slot_count += slot_count

    def _serve_waiters(self) -> None:
        """Grant entries and slots to the oldest waiters and wake them. After `close`, wake all of them."""
        gets = self._pending_gets
        while gets and (len(self) >= gets[0].min_count or self.is_closed):
            get = gets.popleft()
            if len(self) >= get.min_count:
                get.granted_entries = self._pop_entries(get.max_count)
            get.wake()
        puts = self._pending_puts
        while puts and (self._free_slot_count > 0 or self.is_closed):
            put = puts[0]
            self._grant_slots(put)
            if not put.missing_slot_count or self.is_closed:
                puts.popleft()
            wake = put.wake
            put.wake = None
            if wake is not None:
                wake()
