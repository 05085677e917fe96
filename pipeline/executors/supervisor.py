"""The asynchronous driver of a `WorkerGroup`, shared by the process and Ray executors.

A slot is a worker's index, which its replacement inherits. A source that keeps state between tasks, such as an
iterator, is pinned to one slot. The snapshot is the pickled stages that workers load.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from pipeline.executors.base import (
    CANCEL_GRACE_SECONDS,
    Executor,
    TaskFuture,
    make_executor_error,
    try_set_exception,
    try_set_result,
)
from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.errors import PipelineError, WorkerExitError
from pipeline.util.notifier import Notifier
from pipeline.workers.protocol import NO_STAGE, TaskHeader, WorkerExit, WorkerStatus
from pipeline.workers.sample_crashes import record_sample_crash
from pipeline.workers.slab_transport import SlabMappingError
from pipeline.workers.snapshot.log_forwarding import emit_log_records
from pipeline.workers.snapshot.stages import StageLoadError, StageSnapshot, TaskWithUpdates
from pipeline.workers.worker_group import MAX_CRASH_COUNT, Assignment, WorkerGroup, format_exit_status

_MAX_TASKS_PER_WORKER = 2
_MAX_UNATTRIBUTED_CRASHES_PER_SLOT = 8
_UNKNOWN_LOCATION = "unknown"  # the key in `crash_counts` for a `WorkerLoss`


@dataclass(frozen=True)
class WorkerLoss:
    """A worker's `host`, such as a Ray actor, has died, so the sample that the worker was running is unknown."""

    host: str
    reason: str


class WorkerConnection(Protocol):
    """A connection to one worker process."""

    def send_task(self, header: TaskHeader, task: Task | TaskWithUpdates) -> None:
        """Queue `task` without blocking. An exception fails only this task."""

    async def exchange_messages(self, on_result: Callable[[object], None]) -> None:
        """Pass each task's `TaskResult` or exception to `on_result`, in order, until the connection ends."""

    def disconnect(self) -> None:
        """Make `exchange_messages` return."""

    def close(self) -> None:
        """Release the connection's resources."""


class WorkerLauncher(Protocol):
    """Starts, inspects and reaps the worker of each slot."""

    async def start_worker(self, slot: int) -> WorkerConnection:
        """Start a worker in `slot`, whose previous worker has been reaped."""

    async def get_worker_status(self, slot: int) -> WorkerStatus | None:
        """Return what the worker in `slot` is running, if that is known."""

    async def reap_worker(self, slot: int) -> WorkerExit | WorkerLoss:
        """Kill the worker in `slot` if it is still running, and return how it ended."""


@dataclass(eq=False, slots=True)
class _Request:
    stages: FusedStages
    task: Task
    future: TaskFuture
    version: int = 0  # of the snapshot when the task was sent


class SupervisedExecutor(Executor):
    """Dispatches tasks to worker processes, and replaces workers that exit.

    A subclass waits for `wait_until_requested`, sets `snapshot`, provides a `WorkerLauncher`, runs
    `supervise_worker` for each slot, and reports an unrecoverable error with `fail_tasks`.
    """

    is_remote = True

    def __init__(self, fused_stages: list[FusedStages], slot_count: int) -> None:
        self.fused_stages = fused_stages
        self.error: PipelineError | None = None  # fails every task until the next epoch
        self.notifier = Notifier()
        self.snapshot: StageSnapshot | None = None
        self._epoch_start_time = 0.0
        self._confirmed_versions: dict[int, int] = {}  # by slot: the snapshot's version in that worker
        self._group = WorkerGroup[_Request](_MAX_TASKS_PER_WORKER)
        self._workers: dict[int, WorkerConnection] = {}
        self._launcher: WorkerLauncher | None = None
        self._pinned_slots: dict[int, int] = {}  # by `FusedStages.number`, for sources with state
        self._is_requested = False
        self._can_map_slabs = True
        self._crashed_stages: WeakKeyDictionary[TaskFuture, list[int]] = WeakKeyDictionary()
        self.set_slot_count(slot_count)

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    def start_epoch(self) -> None:
        self.error = None
        self._group.reset_crash_counts()
        self._epoch_start_time = time.perf_counter()

    def submit(self, stages: FusedStages, task: Task) -> TaskFuture:
        future: TaskFuture = asyncio.get_running_loop().create_future()
        request = _Request(stages, task, future)
        assignment = self._group.submit_task(request, self._pinned_slots.get(stages.number))
        # The id, because a reference to the assignment would keep the task's inputs alive.
        future.add_done_callback(partial(self._handle_cancellation, assignment.task_id))
        self.request_workers()
        self._dispatch_tasks()
        return future

    async def get_current_sample(self, future: TaskFuture) -> tuple[int, int] | None:
        for slot in self._workers:
            assignment = self._group.get_oldest_task(slot)
            if self._launcher and assignment and assignment.task.future is future:
                status = await self._launcher.get_worker_status(slot)
                if status and status.task_id == assignment.task_id:
                    return status.stage_index, status.sample_index
                break
        return None

    def pop_crashed_stage_indices(self, future: TaskFuture) -> list[int]:
        if not self._crashed_stages:
            return []
        return self._crashed_stages.pop(future, [])

    def cancel_sent_task(self, slot: int, task_id: int) -> None:
        """Ask the worker in `slot` to end the task `task_id` early, if this executor can."""
        return None

    def set_slot_count(self, slot_count: int) -> None:
        """Set `capacity`, and distribute the sources with state over the slots. No worker may be running."""
        self.capacity = slot_count
        numbers = [stages.number for stages in self.fused_stages if stages.is_sequential]
        self._pinned_slots = {number: index % slot_count for index, number in enumerate(numbers)}

    def request_workers(self) -> None:
        """Make `wait_until_requested` return, unless this epoch has failed."""
        if not self._is_requested and not self.error:
            self._is_requested = True
            self.notifier.notify()

    async def wait_until_requested(self) -> None:
        """Wait for the first task, or after `fail_tasks` for the first task of a later epoch."""
        await self.notifier.wait_until(lambda: self._is_requested)

    async def supervise_worker(self, launcher: WorkerLauncher, slot: int) -> None:
        """Keep a worker running in `slot` until cancelled."""
        self._launcher = launcher
        while True:
            try:
                worker = await launcher.start_worker(slot)
            except OSError:
                if not self._workers:
                    raise
                self.move_pinned_stages(slot)  # out of file descriptors: continue with fewer workers
                return
            await self._run_worker(launcher, slot, worker)
            self._dispatch_tasks()

    def move_pinned_stages(self, slot: int) -> None:
        """Move the sources that are pinned to `slot`, which has no worker, to slots that have one."""
        connected_slots = self._group.connected_slots
        numbers = [number for number, pinned_slot in self._pinned_slots.items() if pinned_slot == slot]
        for index, number in enumerate(numbers, slot):
            self._pinned_slots[number] = connected_slots[index % len(connected_slots)]
        for assignment in self._group.pending:
            assignment.pinned_slot = self._pinned_slots.get(assignment.task.stages.number)
        self._dispatch_tasks()

    def count_unattributed_crash(self, description: str, max_count: int) -> None:
        """Count a crash that no sample caused. Raise after `max_count` consecutive crashes with no result."""
        crash_count = self._group.count_unattributed_crash()
        if crash_count >= max_count:
            raise WorkerExitError(f"{description}, {crash_count} times in a row")

    def fail_tasks(self, error: BaseException) -> None:
        """Fail the pending tasks, and all later tasks of this epoch, with `error`."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, PipelineError):
            error = make_executor_error(self.fused_stages[0], error)
        self.error = error
        self._is_requested = False
        self._dispatch_tasks()
        self.notifier.notify()

    async def _run_worker(self, launcher: WorkerLauncher, slot: int, worker: WorkerConnection) -> None:
        try:
            self._workers[slot] = worker
            self._confirmed_versions[slot] = 0
            self._group.add_worker(slot)
            self._dispatch_tasks()
            await worker.exchange_messages(partial(self._receive_result, slot))
            self._remove_worker(slot)
            worker_exit = await launcher.reap_worker(slot)
            if isinstance(worker_exit, WorkerLoss):
                self._handle_loss(slot, worker_exit)
            else:
                self._handle_exit(slot, worker_exit)
        finally:
            self._remove_worker(slot)
            worker.close()
            self._group.requeue_tasks(slot)

    def _remove_worker(self, slot: int) -> None:
        self._workers.pop(slot, None)
        self._group.remove_worker(slot)

    def _dispatch_tasks(self) -> None:
        if self.error is None:
            self._group.dispatch_tasks(self._send_task)
            return
        while self._group.pending:
            assignment = self._group.pending.popleft()
            try_set_exception(assignment.task.future, self.error)

    def _send_task(self, slot: int, assignment: Assignment[_Request]) -> bool:
        request = assignment.task
        if request.future.done():
            return False
        header = (assignment.task_id, request.stages.number, self._can_map_slabs)
        assert self.snapshot
        try:
            request.version = self.snapshot.refresh_version(self._epoch_start_time)
            task = self.snapshot.attach_updates(request.task, self._confirmed_versions[slot])
            self._workers[slot].send_task(header, task)
        except Exception as error:
            request.future.set_exception(error)
            return False
        return True

    def _receive_result(self, slot: int, result: object) -> None:
        assignment = self._group.complete_task(slot)
        if isinstance(result, TaskResult):
            self._confirmed_versions[slot] = assignment.task.version
            emit_log_records(result.log_records)
            try_set_result(assignment.task.future, result)
        elif isinstance(result, StageLoadError):
            try_set_exception(
                assignment.task.future, make_executor_error(assignment.task.stages, result.args[0])
            )
        elif isinstance(result, SlabMappingError):
            self._can_map_slabs = False
            self._group.pending.appendleft(assignment)
        else:
            assert isinstance(result, BaseException)
            try_set_exception(assignment.task.future, result)
        self._dispatch_tasks()

    def _handle_exit(self, slot: int, worker_exit: WorkerExit) -> None:
        assignment = self._group.attribute_crash(slot, worker_exit.status)
        if assignment is None:
            self._record_crashed_stage(slot, NO_STAGE)
            description = f"a worker {format_exit_status(worker_exit.exit_code)} before it began a task"
            self.count_unattributed_crash(description, _MAX_UNATTRIBUTED_CRASHES_PER_SLOT * self.capacity)
            return
        self._record_crashed_stage(slot, worker_exit.status.stage_index)
        request = assignment.task
        error = record_sample_crash(request.stages, request.task, assignment.crash_counts, worker_exit)
        if error is not None:
            try_set_exception(request.future, error)

    def _handle_loss(self, slot: int, loss: WorkerLoss) -> None:
        """Fail the oldest task if it can be split, because the scheduler bisects failed tasks."""
        assignment = self._group.get_oldest_task(slot)
        if assignment is None:
            return
        self._record_crashed_stage(slot, NO_STAGE)
        # Otherwise the next task could crash the host before this result is sent, and this task would be blamed.
        assignment.is_exclusive = True
        assignment.crash_counts[_UNKNOWN_LOCATION] += 1
        if assignment.crash_counts[_UNKNOWN_LOCATION] >= MAX_CRASH_COUNT or _can_split(assignment.task):
            error = WorkerExitError(f"its {loss.host} was lost, {MAX_CRASH_COUNT} times ({loss.reason})")
            try_set_exception(assignment.task.future, error)

    def _record_crashed_stage(self, slot: int, stage_index: int) -> None:
        if assignment := self._group.get_oldest_task(slot):
            self._crashed_stages.setdefault(assignment.task.future, []).append(stage_index)

    def _handle_cancellation(self, task_id: int, future: TaskFuture) -> None:
        if future.cancelled():
            self._group.discard_pending_task(task_id)
            slot = self._group.find_slot(task_id)
            if slot is not None:
                self.cancel_sent_task(slot, task_id)
            future.get_loop().call_later(CANCEL_GRACE_SECONDS, self._replace_blocked_worker, task_id)

    def _replace_blocked_worker(self, task_id: int) -> None:
        """Disconnect the worker that has the cancelled `task_id`, once no uncancelled task precedes that task."""
        slot = self._group.find_slot(task_id)
        if slot is None or slot not in self._workers:
            return
        if self._group.in_flight[slot][0].task.future.cancelled():
            self._workers[slot].disconnect()
        else:
            asyncio.get_running_loop().call_later(CANCEL_GRACE_SECONDS, self._replace_blocked_worker, task_id)


def _can_split(request: _Request) -> bool:
    stages = request.stages
    task = request.task
    is_single_batch = task.ends is not None and len(task.ends) == 1
    if is_single_batch and stages.batch_op and not stages.can_split_batches:
        return False
    return len(task.keys) > 1
