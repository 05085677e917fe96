"""Task assignment and crash counting for a group of workers, without I/O."""

import signal
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count

from pipeline.workers.protocol import WorkerStatus

# The number of crashes after which a sample, a task or a slot is reported as failed.
MAX_CRASH_COUNT = 3


@dataclass(eq=False, slots=True)
class Assignment[T]:
    """A submitted task and its scheduling state."""

    task_id: int
    task: T
    pinned_slot: int | None  # the only slot that may run the task
    is_exclusive: bool = False  # no other task is sent to its worker until it completes
    crash_counts: Counter[Hashable] = field(default_factory=Counter)  # by location within the task


class WorkerGroup[T]:
    """Tracks which worker has which task. A synchronous or asynchronous driver does the I/O.

    A slot is a worker's index, which its replacement inherits. A worker completes its tasks in the order
    in which they were sent. The driver calls `dispatch_tasks` after any other method that changes the state.

    When a connection ends, the driver calls `remove_worker`. Once the process has exited, it counts the
    crash, calls `requeue_tasks`, and calls `add_worker` for the replacement.
    """

    def __init__(self, max_tasks_per_worker: int = sys.maxsize) -> None:
        self.pending: deque[Assignment[T]] = deque()
        self.in_flight: defaultdict[int, deque[Assignment[T]]] = defaultdict(deque)  # by slot, oldest first
        self.connected_slots: list[int] = []
        self._max_tasks_per_worker = max_tasks_per_worker
        self._task_ids = count(1)  # 0 in a status block means that no task has started
        self._slot_crash_counts: Counter[int] = Counter()
        self._unattributed_crash_count = 0

    def add_worker(self, slot: int) -> None:
        """Let `slot` receive tasks."""
        self.connected_slots.append(slot)

    def remove_worker(self, slot: int) -> None:
        """Send no more tasks to `slot`. Its tasks stay in flight until `requeue_tasks`."""
        if slot in self.connected_slots:
            self.connected_slots.remove(slot)

    def submit_task(self, task: T, pinned_slot: int | None = None) -> Assignment[T]:
        """Queue `task` for `pinned_slot`, or for the least loaded worker if that is None."""
        assignment = Assignment(next(self._task_ids), task, pinned_slot)
        self.pending.append(assignment)
        return assignment

    def discard_pending_task(self, task_id: int) -> None:
        """Remove `task_id` from the queue, unless it has been sent."""
        for assignment in self.pending:
            if assignment.task_id == task_id:
                self.pending.remove(assignment)
                return

    def dispatch_tasks(self, send_task: Callable[[int, Assignment[T]], bool]) -> None:
        """Call `send_task(slot, assignment)` for each pending task that a worker can accept.

        `send_task` returns False to drop the task. The task is also dropped if `send_task` raises.
        """
        blocked: list[Assignment[T]] = []
        try:
            while self.pending:
                free_slots = [slot for slot in self.connected_slots if self._has_capacity(slot)]
                if not free_slots:
                    return
                assignment = self.pending.popleft()
                slot = assignment.pinned_slot
                if slot is None:
                    slot = min(free_slots, key=self.count_in_flight)
                if slot not in free_slots:
                    blocked.append(assignment)
                elif send_task(slot, assignment):
                    self.in_flight[slot].append(assignment)
        finally:
            self.pending.extendleft(reversed(blocked))

    def complete_task(self, slot: int) -> Assignment[T]:
        """Remove and return the oldest task of `slot`, whose result has arrived."""
        self._slot_crash_counts[slot] = 0
        self._unattributed_crash_count = 0
        return self.in_flight[slot].popleft()

    def requeue_tasks(self, slot: int) -> None:
        """Move the tasks in flight at `slot` to the front of the queue, in their original order."""
        self.pending.extendleft(reversed(self.in_flight[slot]))
        self.in_flight[slot].clear()

    def count_in_flight(self, slot: int) -> int:
        """Return the number of tasks that `slot` has received and not completed."""
        return len(self.in_flight[slot])

    def get_oldest_task(self, slot: int) -> Assignment[T] | None:
        """Return the task whose result `slot` sends next."""
        return next(iter(self.in_flight[slot]), None)

    def find_slot(self, task_id: int) -> int | None:
        """Return the slot at which `task_id` is in flight."""
        for slot, assignments in self.in_flight.items():
            if any(assignment.task_id == task_id for assignment in assignments):
                return slot
        return None

    def attribute_crash(self, slot: int, status: WorkerStatus) -> Assignment[T] | None:
        """Return the task that `slot` was running according to its last `status`, or None if it was idle."""
        assignment = self.get_oldest_task(slot)
        if assignment is not None and assignment.task_id == status.task_id:
            return assignment
        return None

    def count_slot_crash(self, slot: int) -> int:
        """Count a crash of `slot`. Return the number of crashes since its last result."""
        self._slot_crash_counts[slot] += 1
        return self._slot_crash_counts[slot]

    def count_unattributed_crash(self) -> int:
        """Count a crash that no task caused, unless the group is idle. Return the number since any result."""
        if self.pending or any(self.in_flight.values()):
            self._unattributed_crash_count += 1
        return self._unattributed_crash_count

    def reset_crash_counts(self) -> None:
        """Forget the consecutive crashes of the group and of each slot."""
        self._slot_crash_counts.clear()
        self._unattributed_crash_count = 0

    def _has_capacity(self, slot: int) -> bool:
        assignments = self.in_flight[slot]
        if assignments and assignments[-1].is_exclusive:
            return False
        return len(assignments) < self._max_tasks_per_worker


def format_exit_status(exit_code: int) -> str:
    """Describe `exit_code`, negative for a signal, as the predicate of a sentence about a process."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    if -exit_code not in signal.Signals:
        return f"was killed by signal {-exit_code}"
    name = signal.Signals(-exit_code).name
    if name == "SIGKILL":
        return "was killed by SIGKILL (possibly out of memory)"
    return f"was killed by {name}"
