"""Messages on a Unix socket: a pickled header, any number of buffers, and file descriptors.

The framing is implemented once, as generators that yield when the socket would block. A worker
drives them with blocking calls, and the engine with its event loop.
"""

import array
import os
import pickle
import socket
import struct
from collections.abc import Buffer, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.slab_pool import ByteArray

NO_STAGE = -1  # the `stage_index` of a worker that is outside every stage's function

_LENGTH_PREFIX = struct.Struct("!Q")
_MAX_DESCRIPTOR_COUNT = 160
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MAX_DESCRIPTOR_COUNT) if hasattr(socket, "CMSG_SPACE") else 0
_MAX_COALESCED_BYTES = 64 * 1024  # a first part below this size shares a system call with the header
_SEND_BUFFER_BYTES = 4 * 1024 * 1024
# Without this flag, a script that has restored the default SIGPIPE action would exit with its worker.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)

# The task's id, its `FusedStages.number`, and whether its result may be sent in shared memory.
type TaskHeader = tuple[int, int, bool]


class WorkerStatus(NamedTuple):
    """What a worker is running. The worker writes these fields, in order, to shared memory (its status block)."""

    task_id: int
    stage_index: int
    sample_index: int
    attempt: int


@dataclass(frozen=True)
class StartWorker:
    """Request to the fork server: fork a worker that uses the socket attached to the message."""

    slot: int  # the worker's index, which its replacement inherits


@dataclass(frozen=True)
class KillWorker:
    """Request to the fork server: kill the worker in `slot` if it is still running."""

    slot: int


@dataclass(frozen=True)
class CancelTask:
    """Request to the fork server: make the worker in `slot` end the task `task_id` after its current sample."""

    slot: int
    task_id: int


@dataclass(frozen=True)
class GetStatuses:
    """Request to the fork server: reply with a list of each slot's `WorkerStatus`."""


@dataclass(frozen=True)
class WorkerExit:
    """Event from the fork server: a worker has exited. `exit_code` is negative for a signal."""

    slot: int
    exit_code: int
    status: WorkerStatus
    is_timeout: bool = False  # the fork server killed it, because its call exceeded the stage's timeout


@dataclass
class Message:
    """A received message, which owns its `descriptors` until `close`."""

    header: Any = None
    parts: list[ByteArray] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return a non-blocking socket for this process and a blocking one for its peer."""
    local_socket, peer_socket = socket.socketpair()
    for sock in (local_socket, peer_socket):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    local_socket.setblocking(False)
    return local_socket, peer_socket


def shutdown_socket(sock: socket.socket) -> None:
    """End the connection. Unlike `close`, this also affects copies of the descriptor in forked children."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def iter_send(
    sock: socket.socket, header: object, parts: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
) -> Iterator[None]:
    """Send a message, yielding whenever the socket's buffer is full."""
    views = [memoryview(part) for part in parts]
    envelope = pickle.dumps((header, [view.nbytes for view in views]))
    first_write = _LENGTH_PREFIX.pack(len(envelope)) + envelope
    if views and views[0].nbytes < _MAX_COALESCED_BYTES:
        first_write += views.pop(0)
    ancillary = []
    if descriptors:
        ancillary.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)))
    for view in (memoryview(first_write), *views):
        while view.nbytes:
            try:
                sent_bytes = sock.sendmsg([view], ancillary, _SEND_FLAGS)
            except BlockingIOError:
                yield
                continue
            view = view[sent_bytes:]
            ancillary = []


def iter_receive(sock: socket.socket, message: Message) -> Iterator[None]:
    """Fill in `message`, yielding whenever the socket has no data. Raise EOFError if the peer has closed."""
    prefix = bytearray(_LENGTH_PREFIX.size)
    yield from _iter_fill(sock, prefix, message.descriptors)
    envelope = bytearray(_LENGTH_PREFIX.unpack(prefix)[0])
    yield from _iter_fill(sock, envelope, message.descriptors)
    message.header, part_sizes = pickle.loads(envelope)
    for size in part_sizes:
        part = np.empty(size, np.uint8)
        message.parts.append(part)
        yield from _iter_fill(sock, part, message.descriptors)


def _iter_fill(sock: socket.socket, buffer: Buffer, descriptors: list[int]) -> Iterator[None]:
    view = memoryview(buffer)
    while view.nbytes:
        try:
            received_bytes, ancillary, _, _ = sock.recvmsg_into([view], _ANCILLARY_BYTES)
        except BlockingIOError:
            yield
            continue
        except ConnectionError:
            raise EOFError from None
        for _, _, data in ancillary:
            descriptors.extend(array.array("i", data))
        if not received_bytes:
            raise EOFError
        view = view[received_bytes:]


def send_message(
    sock: socket.socket, header: object, parts: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
) -> None:
    """Send a message on a blocking socket."""
    for _ in iter_send(sock, header, parts, descriptors):
        pass


def receive_message(sock: socket.socket) -> Message:
    """Receive a message on a blocking socket. Raise EOFError if the peer has closed."""
    message = Message()
    for _ in iter_receive(sock, message):
        pass
    return message
