"""Waiting on and reading from several non-blocking sockets."""

import select
import socket
from collections.abc import Awaitable, Callable, Iterator

import anyio

from pipeline.extension import protocol


class MessageReceiver:
    """Receives messages without blocking, and keeps each socket's partly received message."""

    def __init__(self) -> None:
        self._partial_messages: dict[socket.socket, tuple[protocol.Message, Iterator[None]]] = {}

    def receive_message(self, sock: socket.socket) -> protocol.Message | None:
        """Return the next message, or None if it is incomplete. Raise EOFError if the peer has closed."""
        if sock not in self._partial_messages:
            message = protocol.Message()
            self._partial_messages[sock] = (message, protocol.iter_receive(sock, message))
        message, receive_steps = self._partial_messages[sock]
        for _ in receive_steps:
            return None
        del self._partial_messages[sock]
        return message

    def discard_message(self, sock: socket.socket) -> None:
        """Drop the partly received message of `sock`, and close its descriptors."""
        if sock in self._partial_messages:
            message, _ = self._partial_messages.pop(sock)
            message.close()


def poll_sockets(
    read_sockets: list[socket.socket], write_sockets: list[socket.socket], timeout_seconds: float | None
) -> set[int]:
    """Block until a socket is ready or `timeout_seconds` has passed, and return the ready descriptors."""
    poller = select.poll()
    for sock in read_sockets:
        poller.register(sock, select.POLLIN)
    for sock in write_sockets:
        poller.register(sock, select.POLLIN | select.POLLOUT)
    timeout_ms = None if timeout_seconds is None else timeout_seconds * 1000
    return {descriptor for descriptor, _ in poller.poll(timeout_ms)}


async def wait_for_sockets(read_sockets: list[socket.socket], write_sockets: list[socket.socket]) -> None:
    """Wait until one of `read_sockets` is readable or one of `write_sockets` is writable."""

    async def cancel_when_ready(
        wait: Callable[[socket.socket], Awaitable[None]], sock: socket.socket
    ) -> None:
        await wait(sock)
        task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        for sock in read_sockets:
            task_group.start_soon(cancel_when_ready, anyio.wait_readable, sock)
        for sock in write_sockets:
            task_group.start_soon(cancel_when_ready, anyio.wait_writable, sock)
