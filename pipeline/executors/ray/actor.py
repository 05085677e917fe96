"""The Ray actor, which runs a fork server and one worker for each loader and relays their pickled messages.

User code therefore runs as it does in the process executor: the kernel enforces timeouts, a crash is
attributed to its sample, and a replacement worker is forked without importing or loading anything.
"""

import asyncio
import os
import sys
import time
from collections import deque
from collections.abc import Buffer, Sequence
from contextlib import suppress
from typing import NamedTuple

from pipeline.util.notifier import Notifier
from pipeline.workers import serialization
from pipeline.workers.handles import ForkServerHandle, WorkerHandle
from pipeline.workers.launch import start_fork_server
from pipeline.workers.protocol import TaskHeader, WorkerExit, WorkerStatus

_MAX_SLABS = 8  # a slab (a pooled result buffer) is reusable as soon as Ray has stored its result
_SLOT = 0  # the index of a session's only worker
_NO_WORKER = 0  # worker ids start at 1


class DriverEnvironment(NamedTuple):
    """Settings of the user's process. An actor adopts those that are valid on its node."""

    sys_path: list[str]
    working_directory: str
    argv: list[str]


class TaskReply(NamedTuple):
    """A result's pickle and buffers, or the exception that prevented reading them."""

    parts: list[Buffer] | Exception
    node_time: float  # `time.perf_counter()` on the actor's node


class WorkerActor:
    """Has one session for each `client_id`. A method raises ChildProcessError if its fork server has exited."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._initial_sys_path = sys.path.copy()
        self._initial_directory = os.getcwd()

    async def wait_until_scheduled(self) -> None:
        """Do nothing. The call completes once Ray has given the actor a CPU."""

    async def open_session(
        self, client_id: str, snapshot: list[Buffer], driver: DriverEnvironment
    ) -> bytes | None:
        """Start a fork server with `snapshot`, the pickled stages. Return the pickled error if loading fails."""
        await self.close_session(client_id)
        sys.path[:] = dict.fromkeys([*self._initial_sys_path, *driver.sys_path])
        sys.argv[:] = driver.argv
        if os.path.isdir(driver.working_directory):
            os.chdir(driver.working_directory)
        else:
            os.chdir(self._initial_directory)
        session = _Session()
        self._sessions[client_id] = session
        try:
            await session.load_stages(snapshot)
        except ChildProcessError:
            raise
        except Exception as error:
            return serialization.dump_result(error)
        return None

    async def start_worker(self, client_id: str, worker_id: int) -> None:
        await self._sessions[client_id].start_worker(worker_id)

    async def run_task(
        self, client_id: str, worker_id: int, sequence_number: int, header: TaskHeader, parts: list[Buffer]
    ) -> TaskReply | None:
        """Return the result of a pickled task, or None if the worker `worker_id` has exited."""
        return await self._sessions[client_id].run_task(worker_id, sequence_number, header, parts)

    async def get_worker_status(self, client_id: str) -> WorkerStatus | None:
        return await self._sessions[client_id].server.get_worker_status(_SLOT)

    async def reap_worker(self, client_id: str) -> WorkerExit:
        return await self._sessions[client_id].reap_worker()

    async def close_session(self, client_id: str) -> None:
        session = self._sessions.pop(client_id, None)
        if session:
            await session.close()


class _Session:
    """One loader's fork server and its current worker."""

    def __init__(self) -> None:
        self.server = ForkServerHandle(start_fork_server([]), _MAX_SLABS, _join_parts)
        self._worker: WorkerHandle | None = None
        self._worker_id = _NO_WORKER
        self._next_sequence_number = 0
        self._pending_replies: deque[asyncio.Future[TaskReply | None]] = deque()
        self._notifier = Notifier()
        self._stop_monitor = asyncio.create_task(self.server.kill_when_stopped())
        self._event_receiver: asyncio.Task[None] | None = None
        self._result_relay: asyncio.Task[None] | None = None

    async def load_stages(self, snapshot: list[Buffer]) -> None:
        is_loaded = await self.server.load_stages(snapshot, slot_count=1)
        if not is_loaded:
            raise ChildProcessError("the workers' fork server exited while loading the stages")
        self._event_receiver = asyncio.create_task(self.server.receive_events())
        self._event_receiver.add_done_callback(self._disconnect_worker)

    async def start_worker(self, worker_id: int) -> None:
        if self._event_receiver is None or self._event_receiver.done():
            raise ChildProcessError("the workers' fork server exited")
        self._worker = await self.server.start_worker(_SLOT)
        self._worker_id = worker_id
        self._next_sequence_number = 0
        self._result_relay = asyncio.create_task(self._relay_results(self._worker))

    async def run_task(
        self, worker_id: int, sequence_number: int, header: TaskHeader, parts: list[Buffer]
    ) -> TaskReply | None:
        # Ray may start an actor's calls in any order, but a crash is attributed to the oldest task.
        await self._notifier.wait_until(
            lambda: self._worker_id != worker_id or self._next_sequence_number == sequence_number
        )
        if self._worker_id != worker_id or self._worker is None:
            return None
        self._next_sequence_number += 1
        self._notifier.notify()
        reply: asyncio.Future[TaskReply | None] = asyncio.get_running_loop().create_future()
        self._pending_replies.append(reply)
        self._worker.send_message(header, parts)
        return await reply

    async def reap_worker(self) -> WorkerExit:
        assert self._event_receiver
        assert self._result_relay
        reaper = asyncio.create_task(self.server.reap_worker(_SLOT))
        await asyncio.wait([reaper, self._event_receiver], return_when=asyncio.FIRST_COMPLETED)
        if not reaper.done():
            reaper.cancel()
            raise ChildProcessError("the workers' fork server exited")
        await self._result_relay
        return reaper.result()

    async def close(self) -> None:
        self.server.process.terminate()
        for task in filter(None, (self._stop_monitor, self._event_receiver, self._result_relay)):
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        self.server.process.close()

    def _disconnect_worker(self, _: asyncio.Task[None]) -> None:
        if self._worker:
            self._worker.disconnect()

    async def _relay_results(self, worker: WorkerHandle) -> None:
        try:
            await worker.exchange_messages(self._send_reply)
        finally:
            self._worker_id = _NO_WORKER
            worker.close()
            while self._pending_replies:
                self._pending_replies.popleft().set_result(None)
            self._notifier.notify()

    def _send_reply(self, parts: object) -> None:
        assert isinstance(parts, list | Exception)
        self._pending_replies.popleft().set_result(TaskReply(parts, time.perf_counter()))


def _join_parts(pickled: Buffer, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Leave a result pickled, because the actor only forwards it."""
    return [pickled, *buffers]
