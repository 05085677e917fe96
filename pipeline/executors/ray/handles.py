"""The Ray implementations of `WorkerLauncher` and `WorkerConnection`."""

import asyncio
import math
import os
import sys
import time
from collections import deque
from collections.abc import Buffer, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import anyio
import numpy as np

from pipeline.data.slab_pool import Arena, ByteArray, SlabPool
from pipeline.executors.base import try_set_result
from pipeline.executors.ray.actor import DriverEnvironment, TaskReply
from pipeline.executors.ray.cluster import ClusterClient, SharedActor
from pipeline.executors.supervisor import WorkerLoss
from pipeline.executors.thread import BlockingRunner
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.errors import WorkerExitError, format_exception
from pipeline.util.notifier import Notifier, try_schedule
from pipeline.workers import serialization
from pipeline.workers.protocol import TaskHeader, WorkerExit, WorkerStatus
from pipeline.workers.snapshot.stages import TaskWithUpdates
from pipeline.workers.worker_group import MAX_CRASH_COUNT

SCHEDULING_CHECK_SECONDS = 5.0  # the interval between reports of an actor that has no CPU yet
_STATUS_TIMEOUT_SECONDS = 2.0


class _ActorCallError(Exception):
    """An actor or its fork server has exited."""

    @property
    def is_actor_alive(self) -> bool:
        return isinstance(self.__cause__, ChildProcessError)


class _TaskPickler(serialization.Pickler):
    def reducer_override(self, value: object) -> object:
        # A record of the `cache` stage normally pickles as an offset in a file, which other nodes do not have.
        if reduce_by_value := getattr(type(value), "reduce_by_value", None):
            return reduce_by_value(value)
        return super().reducer_override(value)


class ActorLauncher:
    """Starts one loader's workers, with one actor for each slot (worker index).

    Calls to Ray may block, so they run on `call_runner`. Results are copied to `slab_pool` on `copy_runner`.
    `on_unscheduled(slot)` is called periodically while that slot's actor waits for a CPU.
    """

    def __init__(
        self,
        client: ClusterClient,
        call_runner: BlockingRunner,
        copy_runner: BlockingRunner,
        slab_pool: SlabPool,
        on_unscheduled: Callable[[int], None],
    ) -> None:
        self._client = client
        self._call_runner = call_runner
        self._copy_runner = copy_runner
        self._slab_pool = slab_pool
        self._on_unscheduled = on_unscheduled
        self._actors: dict[int, SharedActor] = {}
        self._loaded_slots: set[int] = set()
        self._worker_ids = count(1)
        self._snapshot_reference: object = None
        self._driver = DriverEnvironment(list(map(os.path.abspath, sys.path)), os.getcwd(), sys.argv.copy())

    @property
    def has_started_actor(self) -> bool:
        return any(actor.is_started for actor in self._actors.values())

    async def acquire_actors(self, slot_count: int) -> None:
        """Request an actor for each slot, without waiting for it to start."""
        for slot in range(slot_count):
            self._actors[slot] = await self._call_runner.run(self._client.acquire_actor)

    async def store_snapshot(self, parts: list[Buffer]) -> None:
        """Put the pickled stages in Ray's object store, from which each node fetches them once."""

        def put_snapshot() -> object:
            with self._client.lock_cluster() as cluster:
                return cluster.ray.put(_view_as_arrays(parts))

        self._snapshot_reference = await self._call_runner.run(put_snapshot)

    async def start_worker(self, slot: int) -> ActorConnection:
        """Start a worker in `slot`, replacing its actor or fork server if that has exited."""
        crash_count = 0
        while True:
            # An actor that another loader started may have exited long ago, which does not count as a crash.
            is_new_actor = not self._actors[slot].is_started
            try:
                return await self._connect_worker(slot)
            except _ActorCallError as error:
                if is_new_actor or error.is_actor_alive:
                    crash_count += 1
                await self._reset_slot(slot, error)
                reason = str(error)
            if crash_count >= MAX_CRASH_COUNT:
                raise WorkerExitError(
                    f"a Ray actor was lost {crash_count} times in a row before it began a task: {reason}"
                )

    async def reap_worker(self, slot: int) -> WorkerExit | WorkerLoss:
        try:
            worker_exit: WorkerExit = await self._call_actor(slot, "reap_worker", self._client.client_id)
        except _ActorCallError as error:
            await self._reset_slot(slot, error)
            return WorkerLoss("Ray actor", str(error))
        return worker_exit

    async def get_worker_status(self, slot: int) -> WorkerStatus | None:
        status: WorkerStatus | None = None
        with anyio.move_on_after(_STATUS_TIMEOUT_SECONDS), suppress(_ActorCallError, ConnectionError):
            status = await self._call_actor(slot, "get_worker_status", self._client.client_id)
        return status

    async def _connect_worker(self, slot: int) -> ActorConnection:
        if slot not in self._loaded_slots:
            await self._open_session(slot)
        worker_id = next(self._worker_ids)
        await self._call_actor(slot, "start_worker", self._client.client_id, worker_id)
        return ActorConnection(
            self._client, self._actors[slot], worker_id, self._call_runner, self._copy_runner, self._slab_pool
        )

    async def _open_session(self, slot: int) -> None:
        reporter = asyncio.create_task(self._report_unscheduled(slot))
        try:
            await self._call_actor(slot, "wait_until_scheduled")
        finally:
            reporter.cancel()
        self._actors[slot].is_started = True
        pickled_error = await self._call_actor(
            slot, "open_session", self._client.client_id, self._snapshot_reference, self._driver
        )
        if pickled_error:
            cause = serialization.loads(pickled_error)
            raise RuntimeError(f"a Ray actor could not load the stages: {format_exception(cause)}") from cause
        self._loaded_slots.add(slot)

    async def _report_unscheduled(self, slot: int) -> None:
        while True:
            await asyncio.sleep(SCHEDULING_CHECK_SECONDS)
            self._on_unscheduled(slot)

    async def _reset_slot(self, slot: int, error: _ActorCallError) -> None:
        self._loaded_slots.discard(slot)
        if not error.is_actor_alive:
            await self._call_runner.run(partial(self._client.kill_actor, self._actors[slot]))
            self._actors[slot] = await self._call_runner.run(self._client.acquire_actor)

    async def _call_actor(self, slot: int, method: str, *arguments: object) -> Any:
        future: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        try:
            await self._call_runner.run(
                partial(_start_call, self._client, self._actors[slot], method, arguments, future)
            )
            result = await future
        finally:
            future.cancel()
        if isinstance(result, _ActorCallError):
            raise result
        return result


@dataclass
class _TaskCall:
    header: TaskHeader
    task: Task | TaskWithUpdates
    reply: asyncio.Future[object]


class ActorConnection:
    """A connection to the worker `worker_id` through its actor."""

    def __init__(
        self,
        client: ClusterClient,
        actor: SharedActor,
        worker_id: int,
        call_runner: BlockingRunner,
        copy_runner: BlockingRunner,
        slab_pool: SlabPool,
    ) -> None:
        self._client = client
        self._actor = actor
        self._worker_id = worker_id
        self._call_runner = call_runner
        self._copy_runner = copy_runner
        self._slab_pool = slab_pool
        self._unsent_calls: deque[_TaskCall] = deque()
        self._incomplete_calls: deque[_TaskCall] = deque()
        self._sequence_number = 0
        self._notifier = Notifier()
        self._cancel_scope = anyio.CancelScope()
        self._clock_offset_seconds = math.inf  # an upper bound on the local clock minus the node's

    def send_task(self, header: TaskHeader, task: Task | TaskWithUpdates) -> None:
        call = _TaskCall(header, task, asyncio.get_running_loop().create_future())
        self._unsent_calls.append(call)
        self._incomplete_calls.append(call)
        self._notifier.notify()

    async def exchange_messages(self, on_result: Callable[[object], None]) -> None:
        with self._cancel_scope:
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(self._send_calls)
                while await self._receive_result(on_result):
                    pass
                task_group.cancel_scope.cancel()

    def disconnect(self) -> None:
        self._cancel_scope.cancel()

    def close(self) -> None:
        for call in self._incomplete_calls:
            call.reply.cancel()
        self._incomplete_calls.clear()
        self._unsent_calls.clear()

    async def _send_calls(self) -> None:
        while True:
            await self._notifier.wait_until(lambda: self._unsent_calls)
            await self._send_call(self._unsent_calls.popleft())

    async def _send_call(self, call: _TaskCall) -> None:
        pickling_error = await self._call_runner.run(partial(self._start_task, call))
        if pickling_error is not None:
            try_set_result(call.reply, TaskReply(pickling_error, 0.0))

    def _start_task(self, call: _TaskCall) -> Exception | None:
        """Pickle and send the task. Return the exception if it cannot be pickled."""
        try:
            parts = _view_as_arrays(serialization.dump_parts(call.task, _TaskPickler))
        except Exception as error:
            error.add_note("A sample must be picklable to be sent to a Ray actor.")
            return error
        arguments = (self._client.client_id, self._worker_id, self._sequence_number, call.header, parts)
        _start_call(self._client, self._actor, "run_task", arguments, call.reply)
        self._sequence_number += 1
        return None

    async def _receive_result(self, on_result: Callable[[object], None]) -> bool:
        """Deliver the oldest task's result. Return False if the worker or its actor has exited."""
        await self._notifier.wait_until(lambda: self._incomplete_calls)
        reply = await self._incomplete_calls[0].reply
        self._incomplete_calls.popleft()
        if not isinstance(reply, TaskReply):
            return False
        if isinstance(reply.parts, Exception):
            on_result(reply.parts)
            return True
        self._clock_offset_seconds = min(self._clock_offset_seconds, time.perf_counter() - reply.node_time)
        if len(reply.parts) > 1:
            result = await self._copy_runner.run(partial(self._load_result, reply.parts))
        else:
            result = self._load_result(reply.parts)
        on_result(result)
        return True

    def _load_result(self, parts: list[Buffer]) -> object:
        """Unpickle from copies, because Ray's memory is read-only and is unmapped at shutdown."""
        arena = Arena(self._slab_pool)
        buffers = []
        for part in _view_as_arrays(parts[1:]):
            buffer = arena.empty(part.shape, part.dtype)
            np.copyto(buffer, part)
            buffers.append(buffer)
        try:
            result = serialization.loads(parts[0], buffers)
        except Exception as error:
            return error
        if isinstance(result, TaskResult) and result.metrics:
            result.metrics.start_time += self._clock_offset_seconds
        return result


def _view_as_arrays(parts: list[Buffer]) -> list[ByteArray]:
    """Ray writes an array to its object store with one copy, and reads it with none."""
    return [np.frombuffer(part, np.uint8) for part in parts]


def _start_call(
    client: ClusterClient,
    actor: SharedActor,
    method: str,
    arguments: tuple[object, ...],
    future: asyncio.Future[object],
) -> None:
    """Submit a call to `actor`, which may block. `future` receives its result or an `_ActorCallError`."""
    with client.lock_cluster():
        ray_future = getattr(actor.handle, method).remote(*arguments).future()
    schedule = future.get_loop().call_soon_threadsafe
    ray_future.add_done_callback(partial(try_schedule, schedule, _complete_call, future))


def _complete_call(future: asyncio.Future[object], ray_future: Future[object]) -> None:
    error = ray_future.exception()
    if error is None:
        try_set_result(future, ray_future.result())
        return
    cause = getattr(error, "cause", None) or error
    call_error = _ActorCallError(" ".join(str(cause).split()) or type(cause).__name__)
    call_error.__cause__ = cause
    # Set as the future's result, because asyncio logs an exception that is never retrieved.
    try_set_result(future, call_error)
