"""The synchronous driver of a `WorkerGroup`, which runs on the consumer's thread.

torch's random numbers depend on which worker reads which batch. Each batch is therefore assigned to a worker
id, and the replacement of a crashed worker resumes from the state that came with its last result.
"""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple, cast

from pipeline.extension import (
    EXIT_TIMEOUT_SECONDS,
    MAX_CRASH_COUNT,
    Assignment,
    ForkedProcess,
    ForkServerProcess,
    PersistentSlabs,
    SlabMappingError,
    WorkerCrashed,
    WorkerGroup,
    WorkerHandle,
    emit_log_records,
    format_exit_status,
    get_metadata,
    logger,
    protocol,
    serialization,
    spawn_interpreter,
)
from stages.torch.dataloader import fork_server
from stages.torch.dataloader.messages import InitializeWorker, LoadDataset, StartEpoch, WorkerIdentity
from stages.torch.dataloader.pending_batch import Outcome, PendingBatch
from stages.torch.dataloader.reader import ReaderConfig, ReaderState, advance_epoch
from stages.torch.dataloader.shared_dataset import SharedDataset
from stages.torch.dataloader.sockets import MessageReceiver, poll_sockets

# A slab is reusable shared memory that a worker writes a batch into.
_BASE_SLAB_COUNT = 14  # for each worker, in addition to `prefetch_factor`
_MAX_SLAB_COUNT = 128
_MAX_IDLE_SUPERVISOR_COUNT = 2  # `batches = iter(loader)` creates the next epoch before it drops the last
_EXIT_POLL_SECONDS = EXIT_TIMEOUT_SECONDS / 10
_INT_TYPES = frozenset({int})


class DataLoaderWorkerCrashed(WorkerCrashed, RuntimeError):
    """A `WorkerCrashed` that is also the RuntimeError that code written for torch catches."""


class _ReadTask(NamedTuple):
    """A batch and the message that requests it."""

    pending: PendingBatch
    header: object
    parts: Sequence[bytes]


@dataclass(eq=False)
class _Worker:
    """The state of one worker id, which outlives the worker's process."""

    identity: WorkerIdentity
    reader_state: ReaderState  # after its last result
    slabs: PersistentSlabs
    server_slot: int = -1  # identifies the current process to the fork server, and is never reused
    handle: WorkerHandle | None = None


class WorkerSupervisor:
    """Owns a fork server and its workers. The server and the slabs are reused by later epochs."""

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        self._workers: list[_Worker] = []
        self._group = WorkerGroup[_ReadTask]()  # its slots are the worker ids
        self._server: ForkServerProcess | None = None
        self._server_slots = count()
        self._fork_config: ReaderConfig | None = None  # set if the server is a fork of this process
        self._shared_dataset = SharedDataset()
        self._slabs: list[PersistentSlabs] = []
        self._exiting_slots: dict[int, bool] = {}  # whether each stopped worker may still write to a slab
        self._receiver = MessageReceiver()

    @property
    def is_loaded(self) -> bool:
        """Whether the fork server has finished its imports and loaded a dataset."""
        return self._server is not None and self._server.is_loaded

    def start_workers(
        self,
        config: ReaderConfig,
        identities: list[WorkerIdentity],
        reader_states: list[ReaderState],
        prefetch_factor: int,
        *,
        use_fork: bool,
    ) -> None:
        """Start one worker for each of `identities`, with the current contents of `config`."""
        if sys.platform == "win32":
            raise OSError("worker processes are not supported on Windows: pass num_workers=0")
        self._prepare_server(config, use_fork=use_fork)
        max_slabs = min(_BASE_SLAB_COUNT + prefetch_factor, _MAX_SLAB_COUNT)
        while len(self._slabs) < len(identities):
            self._slabs.append(PersistentSlabs(max_slabs))
        self._workers = list(map(_Worker, identities, reader_states, self._slabs, strict=False))
        for worker in self._workers:
            self._fork_worker(worker)

    def start_next_epoch(self, shared_seed: int | None) -> None:
        """Start another epoch on the workers, which must be idle."""
        for worker in self._workers:
            worker.identity = replace(worker.identity, shared_seed=shared_seed)
            worker.reader_state = advance_epoch(worker.reader_state)
            if worker.handle:
                worker.handle.send_message(StartEpoch(shared_seed))

    def get_reader_states(self) -> list[ReaderState]:
        """Return each worker's state after its last result, whether or not that has been delivered."""
        return [worker.reader_state for worker in self._workers]

    def submit_batch(self, pending: PendingBatch) -> None:
        """Request `pending` from its worker. `poll_messages` sets its `outcome` and `reader_state`."""
        if _is_builtin_index(pending.index):
            task = _ReadTask(pending, pending.index, ())
        else:
            task = _ReadTask(pending, None, [serialization.dumps(pending.index)])
        self._group.submit_task(task, pending.worker_id)
        self._group.dispatch_tasks(self._send_task)

    def prepare_sockets(self) -> tuple[list[socket.socket], list[socket.socket]]:
        """Flush queued requests. Return the sockets to read from, and those that still have data to send."""
        handles = [worker.handle for worker in self._workers if worker.handle]
        read_sockets = [handle.socket for handle in handles]
        if self._server:
            read_sockets.append(self._server.socket)
        write_sockets = []
        for handle in handles:
            is_flushed = handle.flush_messages()
            if not is_flushed:
                write_sockets.append(handle.socket)
        return read_sockets, write_sockets

    def poll_messages(self, timeout_seconds: float | None) -> None:
        """Wait at most `timeout_seconds` for results and exits, and handle those that have arrived.

        Raises:
            DataLoaderWorkerCrashed: A worker crashed `MAX_CRASH_COUNT` times with no result in between.
        """
        ready_descriptors = poll_sockets(*self.prepare_sockets(), timeout_seconds)
        for worker in self._workers:
            if worker.handle and worker.handle.socket.fileno() in ready_descriptors:
                self._receive_result(worker, worker.handle)
        if self._server and self._server.socket.fileno() in ready_descriptors:
            self._receive_server_events(self._server)

    def stop_workers(self) -> None:
        """Kill the busy workers, and disconnect the idle ones, which then exit."""
        workers = self._workers
        self._workers = []
        for worker in workers:
            if worker.handle and self._server and self._is_owner_process():
                is_busy = self._group.count_in_flight(worker.identity.worker_id) > 0
                self._exiting_slots[worker.server_slot] = is_busy
                if is_busy:
                    self._send_to_server(protocol.KillWorker(worker.server_slot))
            self._disconnect_worker(worker)
        self._group = WorkerGroup()
        if self._fork_config:  # a forked server has a stale copy of the dataset
            self._wait_for_exits()
            self._stop_server()
            self._fork_config = None

    def close(self) -> None:
        """Stop the workers and the fork server, and release the shared memory."""
        self.stop_workers()
        self._wait_for_exits()
        self._stop_server()
        self._shared_dataset.close()
        while self._slabs:
            self._slabs.pop().close()

    def _is_owner_process(self) -> bool:
        return os.getpid() == self._owner_pid

    def _prepare_server(self, config: ReaderConfig, *, use_fork: bool) -> None:
        """Ensure that a fork server has `config`, and that no earlier worker can write to the slabs."""
        if use_fork or self._fork_config:
            self._stop_server()
        has_changed = False
        if use_fork:
            self._fork_config = config
        else:
            self._fork_config = None
            has_changed = self._shared_dataset.update(config)
        self.poll_messages(0)
        while self._server and any(self._exiting_slots.values()):
            self.poll_messages(None)
        if not self._server:
            self._start_server()
        elif has_changed:
            self._send_dataset()

    def _start_server(self) -> None:
        if self._fork_config:
            server_main = partial(fork_server.main, config=self._fork_config)
            self._server = ForkServerProcess(partial(ForkedProcess, server_main))
        else:
            self._server = ForkServerProcess(partial(spawn_interpreter, fork_server.__name__))
            self._send_dataset()

    def _stop_server(self) -> int:
        """Stop the fork server and its workers, and return its exit code."""
        server = self._server
        self._server = None
        self._exiting_slots.clear()
        if not server:
            return 0
        self._receiver.discard_message(server.socket)
        exit_code = server.terminate()
        server.close()
        return exit_code

    def _wait_for_exits(self) -> None:
        """Give the stopped workers `EXIT_TIMEOUT_SECONDS` to run their finalizers."""
        if not self._is_owner_process():
            return
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        while self.is_loaded and self._exiting_slots and time.monotonic() < deadline:
            self.poll_messages(_EXIT_POLL_SECONDS)

    def _send_dataset(self) -> None:
        request = LoadDataset(self._shared_dataset.get_layouts(), sys.argv, sys.path, os.getcwd())
        self._send_to_server(request, self._shared_dataset.get_descriptors())

    def _send_to_server(self, request: object, descriptors: Sequence[int] = ()) -> None:
        assert self._server
        with suppress(ConnectionError):  # the next read detects that the server has exited
            for _ in protocol.iter_send(self._server.socket, request, (), descriptors):
                poll_sockets([], [self._server.socket], None)

    def _send_task(self, worker_id: int, assignment: Assignment[_ReadTask]) -> bool:
        handle = self._workers[worker_id].handle
        assert handle
        handle.send_message(assignment.task.header, assignment.task.parts)
        return True

    def _fork_worker(self, worker: _Worker) -> None:
        """Start a process for `worker`, and send it the tasks that are queued for its id."""
        local_socket, peer_socket = protocol.create_socket_pair()
        worker.server_slot = next(self._server_slots)
        worker.handle = WorkerHandle(local_socket, worker.slabs)
        with peer_socket:
            self._send_to_server(protocol.StartWorker(worker.server_slot), [peer_socket.fileno()])
        used_bytes, descriptors = worker.slabs.export_slabs()
        request = InitializeWorker(worker.identity, worker.reader_state, worker.slabs.max_slabs, used_bytes)
        worker.handle.send_message(request, (), descriptors)
        self._group.add_worker(worker.identity.worker_id)
        self._group.dispatch_tasks(self._send_task)

    def _disconnect_worker(self, worker: _Worker) -> None:
        handle = worker.handle
        if handle is None:
            return
        worker.handle = None
        self._group.remove_worker(worker.identity.worker_id)
        self._receiver.discard_message(handle.socket)
        if self._is_owner_process():
            handle.disconnect()
        handle.close()

    def _kill_worker(self, worker: _Worker) -> None:
        """Kill `worker`. It is replaced when the fork server reports its exit."""
        self._disconnect_worker(worker)
        self._send_to_server(protocol.KillWorker(worker.server_slot))

    def _receive_result(self, worker: _Worker, handle: WorkerHandle) -> None:
        try:
            message = self._receiver.receive_message(handle.socket)
        except EOFError:
            self._kill_worker(worker)
            return
        if message is None:
            return
        outcome = worker.slabs.unpack_result(message)
        if isinstance(outcome, SlabMappingError):
            worker.slabs.close()
            worker.slabs.max_slabs = 0  # the replacement sends its batches through the socket
            self._kill_worker(worker)
            return
        pending = self._group.complete_task(worker.identity.worker_id).task.pending
        state_changes, log_records = get_metadata(message)
        emit_log_records(log_records)
        worker.reader_state = worker.reader_state | state_changes
        pending.outcome = cast("Outcome", outcome)
        pending.reader_state = worker.reader_state

    def _receive_server_events(self, server: ForkServerProcess) -> None:
        try:
            while message := self._receiver.receive_message(server.socket):
                server.is_loaded = True
                if isinstance(message.header, protocol.WorkerExit):
                    self._handle_worker_exit(message.header)
        except EOFError:
            self._handle_server_exit()

    def _handle_worker_exit(self, event: protocol.WorkerExit) -> None:
        self._exiting_slots.pop(event.slot, None)
        for worker in self._workers:
            if worker.server_slot == event.slot:
                exit_status = format_exit_status(event.exit_code)
                self._handle_crash(worker, f"DataLoader worker {worker.identity.worker_id} {exit_status}")
                self._fork_worker(worker)

    def _handle_server_exit(self) -> None:
        exit_code = self._stop_server()
        for worker in self._workers:
            self._handle_crash(worker, f"the workers' fork server {format_exit_status(exit_code)}")
            worker.slabs.close()  # the orphaned worker may still write to them
        if self._workers:
            self._start_server()
        for worker in self._workers:
            self._fork_worker(worker)

    def _handle_crash(self, worker: _Worker, description: str) -> None:
        """Requeue the tasks of `worker`, or raise after `MAX_CRASH_COUNT` consecutive crashes."""
        worker_id = worker.identity.worker_id
        self._disconnect_worker(worker)
        crash_count = self._group.count_slot_crash(worker_id)
        if crash_count >= MAX_CRASH_COUNT:
            raise _make_crash_error(description, self._group.get_oldest_task(worker_id))
        logger.warning("%s, and is replaced", description)
        self._group.requeue_tasks(worker_id)


class SupervisorPool:
    """Keeps a loader's idle supervisors between epochs."""

    def __init__(self) -> None:
        self._idle_supervisors: list[WorkerSupervisor] = []
        self._is_closed = False

    def acquire(self) -> WorkerSupervisor:
        """Return an idle supervisor, or a new one."""
        if self._idle_supervisors:
            return self._idle_supervisors.pop()
        return WorkerSupervisor()

    def release(self, supervisor: WorkerSupervisor) -> None:
        """Stop the workers of `supervisor`, and keep it for reuse unless the pool is full or closed."""
        if self._is_closed or len(self._idle_supervisors) >= _MAX_IDLE_SUPERVISOR_COUNT:
            supervisor.close()
            return
        supervisor.stop_workers()
        self._idle_supervisors.append(supervisor)

    def close(self) -> None:
        """Close the idle supervisors, and those that are released later."""
        self._is_closed = True
        while self._idle_supervisors:
            self._idle_supervisors.pop().close()


def _is_builtin_index(index: object) -> bool:
    """Return whether `index` can be a message's header, which uses the standard pickler."""
    if type(index) is list:
        return _INT_TYPES.issuperset(map(type, index))
    return index is None or type(index) is int


def _make_crash_error(description: str, assignment: Assignment[_ReadTask] | None) -> DataLoaderWorkerCrashed:
    message = f"{description}, {MAX_CRASH_COUNT} times in a row"
    location = ""
    if assignment and assignment.task.pending.index is not None:
        location = f"indices {assignment.task.pending.index!r:.200}"
        message += f", while reading {location}"
    return DataLoaderWorkerCrashed(message, "DataLoader", location)
