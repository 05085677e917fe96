"""The fork server: a fresh interpreter that loads the stages once and forks workers from itself.

Workers share its imports and large arrays, and inherit none of the user's threads or locks.
"""

import ctypes
import gc
import importlib
import mmap
import multiprocessing
import os
import select
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NoReturn

import numpy.random  # noqa: F401  (imported before the fork, because every worker reseeds it)

from pipeline.util.running_clock import RunningClock, choose_tick_seconds
from pipeline.workers import protocol, seeding, serialization, worker
from pipeline.workers._compat import immortalize_objects
from pipeline.workers.call_timeout import CallMonitor
from pipeline.workers.launch import fork_process
from pipeline.workers.protocol import (
    CancelTask,
    GetStatuses,
    KillWorker,
    StartWorker,
    WorkerExit,
    WorkerStatus,
)
from pipeline.workers.snapshot.stages import StageReplica

# The parent is polled because its socket may stay open in a child that the user forked.
_POLL_SECONDS = 0.5
_MAX_STOPPED_SECONDS = 0.5
_MIN_IMMORTAL_LIST_LENGTH = 10_000
_CACHE_LINE_BYTES = 64
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 128 * 1024 * 1024
_MMAP_THRESHOLD_BYTES = 32 * 1024 * 1024
_PR_SET_PDEATHSIG = 1

# Called in each worker with its socket, the fork server's pid and its status block: shared memory in which
# the worker records its `WorkerStatus`.
type WorkerMain = Callable[[socket.socket, int, memoryview], None]


def main(descriptor: int, parent_pid: int, preload_modules: list[str]) -> NoReturn:
    """Entry point of the process executor's fork server."""
    control_socket = initialize_process(descriptor)
    for module in preload_modules:
        with suppress(ImportError):  # loading the stages reports a module that is really required
            importlib.import_module(module)
    with suppress(EOFError, ConnectionError):
        poller = select.poll()  # `select.select` fails on descriptors from 1,024 up
        poller.register(control_socket, select.POLLIN)
        while not poller.poll(1000 * _POLL_SECONDS):
            if os.getppid() != parent_pid:
                os._exit(0)
        slot_count, worker_main = _receive_stages(control_socket)
        ForkServer(control_socket, parent_pid, slot_count, worker_main).serve_requests()
    os._exit(0)


def initialize_process(descriptor: int) -> socket.socket:
    """Configure this child process as a fork server, and return the control socket for `descriptor`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    control_socket = socket.socket(fileno=descriptor)
    control_socket.set_inheritable(False)
    seeding.mark_worker_process()
    # Other start methods create named semaphores (tqdm creates one), which a killed worker would leak.
    multiprocessing.set_start_method("fork", force=True)
    # By default glibc unmaps a large sample's memory after each call, and faults it in again for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
    return control_socket


def _receive_stages(control_socket: socket.socket) -> tuple[int, WorkerMain]:
    """Load the stages and acknowledge them, or send the error and exit."""
    message = protocol.receive_message(control_socket)
    slot_count, max_slabs, argv = message.header
    sys.argv[:] = argv
    try:
        replica = StageReplica(message.parts)
        freeze_heap()
    except Exception as error:
        protocol.send_message(control_socket, None, [serialization.dump_result(error)])
        os._exit(1)
    protocol.send_message(control_socket, None)
    return slot_count, partial(worker.main, replica, max_slabs)


def freeze_heap() -> None:
    """Keep the objects that exist now in pages that workers share instead of copying on write."""
    # Reading an object writes its reference count, so each worker would copy the pages of a long list's items.
    immortalize_objects(_iter_long_list_items())
    gc.freeze()
    gc.enable()


def _iter_long_list_items() -> Iterator[object]:
    """Iterate over the items of every long list or tuple, and over the fields of items that are tuples."""
    sequences = [
        value
        for value in gc.get_objects()
        if type(value) in (list, tuple) and len(value) >= _MIN_IMMORTAL_LIST_LENGTH
    ]
    items = list(chain.from_iterable(sequences))
    items += chain.from_iterable([item for item in items if type(item) is tuple])
    return iter(items)


class ForkServer:
    """Forks, kills and reaps workers on request, and reports each exit as a `WorkerExit`.

    A slot is a worker's index. Slots at or above `slot_count` share status blocks with lower slots.
    """

    def __init__(
        self, control_socket: socket.socket, parent_pid: int, slot_count: int, worker_main: WorkerMain
    ) -> None:
        self.control_socket = control_socket
        self._parent_pid = parent_pid
        self._slot_count = slot_count
        self._worker_main = worker_main
        # Shared memory with one cache line for each worker, which remains readable after a crash.
        self._status_memory = memoryview(mmap.mmap(-1, _CACHE_LINE_BYTES * slot_count))
        self._slots_by_pid: dict[int, int] = {}
        self._clock = RunningClock()
        self._stop_times_by_pid: dict[int, float] = {}
        self._call_monitors_by_pid: dict[int, CallMonitor] = {}
        self._signal_reader, self._signal_writer = socket.socketpair()

    def serve_requests(self) -> None:
        """Run until the parent exits. Raise EOFError when it closes the control socket."""
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        selector = selectors.PollSelector()
        selector.register(self.control_socket, selectors.EVENT_READ, self._receive_request)
        selector.register(self._signal_reader, selectors.EVENT_READ, self._reap_workers)
        try:
            while os.getppid() == self._parent_pid:
                tick_seconds = self._choose_tick_seconds()
                events = selector.select(tick_seconds)
                self._clock.advance_time(tick_seconds)
                for key, _ in events:
                    key.data()
                self._kill_blocked_workers()
        finally:
            self._kill_all_workers()

    def handle_message(self, message: protocol.Message) -> None:
        """Carry out one request. A subclass may override this to accept more request types."""
        match message.header:
            case StartWorker(slot):
                self._fork_worker(slot, message.descriptors[0])
                message.close()
            case KillWorker(slot):
                for pid, worker_slot in self._slots_by_pid.items():
                    if worker_slot == slot:
                        os.kill(pid, signal.SIGKILL)
            case CancelTask(slot, task_id):
                worker.mark_cancelled(self._get_status_block(slot), task_id)
            case GetStatuses():
                statuses = [self._read_status(slot) for slot in range(self._slot_count)]
                protocol.send_message(self.control_socket, statuses)
            case request:
                raise TypeError(f"The fork server received an unknown request: {request!r}.")

    def _receive_request(self) -> None:
        self.handle_message(protocol.receive_message(self.control_socket))

    def _get_status_block(self, slot: int) -> memoryview:
        offset = _CACHE_LINE_BYTES * (slot % self._slot_count)
        return self._status_memory[offset : offset + _CACHE_LINE_BYTES].cast("q")

    def _read_status(self, slot: int) -> WorkerStatus:
        return WorkerStatus(*self._get_status_block(slot)[: len(WorkerStatus._fields)])

    def _fork_worker(self, slot: int, descriptor: int) -> None:
        status_block = self._get_status_block(slot)
        status_block[worker.TASK_ID_FIELD] = 0
        call_monitor = CallMonitor(status_block, self._clock)
        server_pid = os.getpid()
        pid = fork_process()
        if pid:
            self._slots_by_pid[pid] = slot
            self._call_monitors_by_pid[pid] = call_monitor
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for sock in (self.control_socket, self._signal_reader, self._signal_writer):
                sock.close()
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.set_inheritable(descriptor, False)
            self._worker_main(socket.socket(fileno=descriptor), server_pid, status_block)
        finally:
            os._exit(1)

    def _reap_workers(self) -> None:
        self._signal_reader.recv(4096)
        for pid, slot in list(self._slots_by_pid.items()):
            changed_pid, wait_status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed_pid:
                continue
            self._stop_times_by_pid.pop(pid, None)
            if os.WIFSTOPPED(wait_status):
                self._stop_times_by_pid[pid] = self._clock.seconds
            elif not os.WIFCONTINUED(wait_status):
                del self._slots_by_pid[pid]
                exit_code = os.waitstatus_to_exitcode(wait_status)
                is_timeout = self._call_monitors_by_pid.pop(pid).has_timed_out()
                worker_exit = WorkerExit(slot, exit_code, self._read_status(slot), is_timeout)
                protocol.send_message(self.control_socket, worker_exit)

    def _choose_tick_seconds(self) -> float:
        default = choose_tick_seconds(_MAX_STOPPED_SECONDS) if self._stop_times_by_pid else _POLL_SECONDS
        monitors = self._call_monitors_by_pid.values()
        return min((monitor.get_tick_seconds(default) for monitor in monitors), default=default)

    def _kill_blocked_workers(self) -> None:
        """Kill workers past their timeout, and those that stay stopped (SIGSTOP) while this process runs."""
        for pid, call_monitor in self._call_monitors_by_pid.items():
            if call_monitor.check_expired():
                os.kill(pid, signal.SIGKILL)
        for pid, stop_time in self._stop_times_by_pid.items():
            if self._clock.seconds - stop_time >= _MAX_STOPPED_SECONDS:
                os.kill(pid, signal.SIGKILL)

    def _kill_all_workers(self) -> None:
        for pid in self._slots_by_pid:
            os.kill(pid, signal.SIGKILL)
        for pid in self._slots_by_pid:
            os.waitpid(pid, 0)
        if os.getppid() != self._parent_pid:
            os.killpg(0, signal.SIGKILL)  # the parent can no longer kill the workers' own children
