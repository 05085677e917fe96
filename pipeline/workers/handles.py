"""The engine's connections to a fork server and to its workers.

The fork server is the process that workers are forked from. A slot is a worker's index.
"""

import asyncio
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import suppress

import anyio

from pipeline.tasks.task import Task
from pipeline.util.notifier import Notifier
from pipeline.workers import protocol, serialization
from pipeline.workers.launch import ForkServerProcess
from pipeline.workers.protocol import (
    CancelTask,
    GetStatuses,
    KillWorker,
    StartWorker,
    TaskHeader,
    WorkerExit,
    WorkerStatus,
)
from pipeline.workers.slab_transport import MappedSlabs
from pipeline.workers.snapshot.stages import TaskWithUpdates

_STATUS_TIMEOUT_SECONDS = 1.0
_STOP_POLL_SECONDS = 1.0


class ForkServerHandle:
    """The asynchronous connection to the fork server `process`.

    Each worker has at most `max_slabs` slabs (shared memory buffers for results). `load_result` converts a
    result's pickle and buffers.
    """

    def __init__(
        self,
        process: ForkServerProcess,
        max_slabs: int,
        load_result: serialization.LoadFn = serialization.loads,
    ) -> None:
        self.process = process
        self._max_slabs = max_slabs
        self._load_result = load_result
        self._workers: dict[int, WorkerHandle] = {}
        self._exits: dict[int, WorkerExit] = {}
        self._statuses: list[WorkerStatus] = []
        self._unsent_cancellations: deque[CancelTask] = deque()
        self._notifier = Notifier()
        self._send_lock = anyio.Lock(fast_acquire=True)

    async def load_stages(self, snapshot: Sequence[Buffer], slot_count: int) -> bool:
        """Send the pickled stages. Return False if the server exited, and raise its error if loading failed."""
        await self._send_request((slot_count, self._max_slabs, sys.argv), snapshot)
        reply = await _receive_message(self.process.socket)
        if reply is None:
            return False
        if reply.parts:
            raise serialization.loads(reply.parts[0])
        self.process.is_loaded = True
        return True

    async def receive_events(self) -> None:
        """Record worker exits and status replies until the server exits."""
        while message := await _receive_message(self.process.socket):
            event = message.header
            if isinstance(event, WorkerExit):
                self._exits[event.slot] = event
                self._workers[event.slot].disconnect()  # the worker's own children may keep its socket open
            else:
                self._statuses = event
            self._notifier.notify()

    def cancel_task(self, slot: int, task_id: int) -> None:
        """Make the worker in `slot` end the task `task_id` early. `send_cancellations` must be running."""
        self._unsent_cancellations.append(CancelTask(slot, task_id))
        self._notifier.notify()

    async def send_cancellations(self) -> None:
        """Send the requests of `cancel_task` until cancelled."""
        while True:
            await self._notifier.wait_until(lambda: self._unsent_cancellations)
            with suppress(OSError):  # the loader has closed the socket
                await self._send_request(self._unsent_cancellations.popleft())

    async def kill_when_stopped(self) -> None:
        """Kill the server if it is suspended, because it could neither start workers nor report exits."""
        with suppress(ChildProcessError):
            while not os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                await anyio.sleep(_STOP_POLL_SECONDS)
            os.killpg(self.process.pid, signal.SIGKILL)

    async def start_worker(self, slot: int) -> WorkerHandle:
        """Fork a worker in `slot`."""
        local_socket, peer_socket = protocol.create_socket_pair()
        worker = WorkerHandle(local_socket, MappedSlabs(self._max_slabs, self._load_result))
        self._workers[slot] = worker
        with peer_socket:
            try:
                await self._send_request(StartWorker(slot), descriptors=[peer_socket.fileno()])
            except BaseException:
                worker.close()
                raise
        return worker

    async def get_worker_status(self, slot: int) -> WorkerStatus | None:
        """Return what the worker in `slot` is running, or None if the server does not reply in time."""
        self._statuses = []
        with anyio.move_on_after(_STATUS_TIMEOUT_SECONDS), suppress(OSError):
            await self._send_request(GetStatuses())
            await self._notifier.wait_until(lambda: self._statuses)
            return self._statuses[slot]
        return None

    async def reap_worker(self, slot: int) -> WorkerExit:
        """Kill the worker in `slot` if it is still running, and wait for its exit."""
        await self._send_request(KillWorker(slot))
        await self._notifier.wait_until(lambda: slot in self._exits)
        return self._exits.pop(slot)

    async def _send_request(
        self, header: object, parts: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
    ) -> None:
        async with self._send_lock:
            with suppress(ConnectionError):  # the reader handles a closed connection
                for _ in protocol.iter_send(self.process.socket, header, parts, descriptors):
                    await anyio.wait_writable(self.process.socket)


class WorkerHandle:
    """The socket and slabs of one worker. Sending never blocks: the remainder waits for `flush_messages`."""

    def __init__(self, sock: socket.socket, slabs: MappedSlabs) -> None:
        self.socket = sock
        self.slabs = slabs
        self._unsent_messages: deque[Iterator[None]] = deque()
        self._notifier = Notifier()

    def send_task(self, header: TaskHeader, task: Task | TaskWithUpdates) -> None:
        """Pickle and send `task`."""
        try:
            parts = serialization.dump_task(task)
        except Exception as error:
            error.add_note("A sample must be picklable to be sent to a worker process.")
            raise
        self.send_message(header, parts)

    def send_message(
        self, header: object, parts: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
    ) -> None:
        """Send as much of a message as the socket accepts, and queue the remainder."""
        self._unsent_messages.append(protocol.iter_send(self.socket, header, parts, descriptors))
        if len(self._unsent_messages) > 1:
            return
        is_flushed = self.flush_messages()
        if not is_flushed:
            self._notifier.notify()

    def flush_messages(self) -> bool:
        """Send as much queued data as the socket accepts. Return True if none remains."""
        while self._unsent_messages:
            with suppress(ConnectionError):  # the reader handles a closed connection
                for _ in self._unsent_messages[0]:
                    return False
            self._unsent_messages.popleft()
        return True

    async def exchange_messages(self, on_result: Callable[[object], None]) -> None:
        """Send queued messages and pass each result or exception to `on_result`, until the connection ends."""
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._write_messages)
            await _receive_messages(self.socket, lambda message: on_result(self.slabs.unpack_result(message)))
            task_group.cancel_scope.cancel()

    def disconnect(self) -> None:
        """End the connection, which makes `exchange_messages` return and an idle worker exit."""
        protocol.shutdown_socket(self.socket)

    def close(self) -> None:
        self.socket.close()
        self.slabs.detach_worker()
        self._unsent_messages.clear()

    async def _write_messages(self) -> None:
        while True:
            await self._notifier.wait_until(lambda: self._unsent_messages)
            while not self.flush_messages():
                await anyio.wait_writable(self.socket)


async def _receive_messages(sock: socket.socket, on_message: Callable[[protocol.Message], None]) -> None:
    """Pass each message to `on_message` until the peer has closed.

    The socket stays registered with the loop, which saves three system calls and a task switch for each message.
    """
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()
    message = protocol.Message()
    steps = protocol.iter_receive(sock, message)

    def read_available_data() -> None:
        nonlocal message, steps
        if finished.done():
            return
        try:
            for _ in steps:
                return
            on_message(message)
        except EOFError:
            finished.set_result(None)
        except Exception as error:
            finished.set_exception(error)
        else:
            message = protocol.Message()
            steps = protocol.iter_receive(sock, message)

    descriptor = sock.fileno()
    loop.add_reader(descriptor, read_available_data)
    try:
        await finished
    finally:
        loop.remove_reader(descriptor)
        message.close()


async def _receive_message(sock: socket.socket) -> protocol.Message | None:
    """Return the next message, or None if the peer has closed."""
    message = protocol.Message()
    try:
        for _ in protocol.iter_receive(sock, message):
            await anyio.wait_readable(sock)
    except EOFError:
        message.close()
        return None
    except BaseException:
        message.close()
        raise
    return message
