"""The executor for a user's `concurrent.futures.Executor`, which it never shuts down."""

import asyncio
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pipeline.data.slab_pool import SlabPool
from pipeline.executors.base import (
    Executor,
    TaskFuture,
    make_executor_error,
    try_set_exception,
    try_set_result,
)
from pipeline.executors.task_lease import TaskLease, create_task_lease
from pipeline.planning.steps import FusedStages
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.errors import WorkerExitError, make_stage_error
from pipeline.util.notifier import try_schedule
from pipeline.workers import seeding, serialization
from pipeline.workers._compat import get_max_workers
from pipeline.workers.environment import RemoteEnvironment, WorkerEnvironment
from pipeline.workers.remote_task import load_task
from pipeline.workers.snapshot import log_forwarding
from pipeline.workers.snapshot.stages import StageLoadError, StageReplica, StageSnapshot

_NO_VERSION = -1  # the `StageSnapshot` version in a process that has not received the stages
_LATEST_VERSION = sys.maxsize
_MAX_CACHED_STAGES = 8
# In a process of the user's executor: the most recently received stages, by executor id.
_cached_stages: dict[str, tuple[StageReplica, RemoteEnvironment]] = {}


class _RemoteRequest(NamedTuple):
    executor_id: str
    stages_number: int  # `FusedStages.number`
    base_version: int  # the oldest version of the stages with which a process can run the task
    snapshot: list[bytearray]  # empty unless `base_version` is _NO_VERSION
    pickled_task: bytes
    lease: TaskLease | None


class FuturesExecutor(Executor):
    """Runs the tasks of one `FusedStages` on `executor`, whose workers may be threads or processes."""

    def __init__(self, executor: futures.Executor, concurrency: int | None, max_slabs: int) -> None:
        self.capacity = get_max_workers(executor) or concurrency or os.process_cpu_count() or 1
        self.is_remote = not isinstance(executor, futures.ThreadPoolExecutor)
        self._executor = executor
        self._environment = WorkerEnvironment(SlabPool(max_slabs))
        self._executor_id = uuid.uuid4().hex
        self._snapshot: StageSnapshot | None = None
        self._epoch_start_time = 0.0

    def start_epoch(self) -> None:
        self._epoch_start_time = time.perf_counter()

    def submit(self, stages: FusedStages, task: Task) -> TaskFuture:
        future: TaskFuture = asyncio.get_running_loop().create_future()
        self._send_task(future, TaskRunner(stages, task, self._environment), _LATEST_VERSION)
        return future

    def close(self) -> list[threading.Thread]:
        return self._environment.close()

    def _send_task(self, future: TaskFuture, runner: TaskRunner, base_version: int) -> None:
        """Submit a task, with the updates that a process needs if its copy of the stages is at `base_version`."""
        try:
            lease = None
            # A wait that `retry_if` chooses can be long, and would block the shutdown of the executor.
            if self.is_remote and any(step.op.options.retry_if for step in runner.stages.steps):
                lease = create_task_lease(future)
            call = _PortableCall(runner, partial(self._make_request, runner, base_version, lease))
            submitted = self._executor.submit(call)
        except Exception as error:
            _fail_stage(future, runner.stages, error)
            return
        future.add_done_callback(lambda _: submitted.cancel())
        future.add_done_callback(lambda _: runner.cancel())
        schedule = future.get_loop().call_soon_threadsafe
        submitted.add_done_callback(partial(try_schedule, schedule, self._receive_result, future, runner))

    def _make_request(self, runner: TaskRunner, base_version: int, lease: TaskLease | None) -> _RemoteRequest:
        if self._snapshot is None:
            self._snapshot = StageSnapshot([runner.stages])
        base_version = min(base_version, self._snapshot.refresh_version(self._epoch_start_time))
        snapshot = []
        if base_version == _NO_VERSION:
            snapshot = [bytearray(part) for part in self._snapshot.parts]
        pickled_task = serialization.dumps(self._snapshot.attach_updates(runner.task, max(base_version, 0)))
        return _RemoteRequest(
            self._executor_id, runner.stages.number, base_version, snapshot, pickled_task, lease
        )

    def _receive_result(
        self, future: TaskFuture, runner: TaskRunner, submitted: futures.Future[TaskResult | bytes | int]
    ) -> None:
        if future.done():
            return
        try:
            result = submitted.result()
            if isinstance(result, int):
                self._send_task(future, runner, result)
            elif isinstance(result, TaskResult):
                try_set_result(future, result)
            else:
                loaded_result = serialization.loads(result)
                log_forwarding.emit_log_records(loaded_result.log_records)
                try_set_result(future, loaded_result)
        except StageLoadError as error:
            try_set_exception(future, make_executor_error(runner.stages, error.args[0]))
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            _fail_stage(future, runner.stages, error)
        except Exception as error:
            try_set_exception(future, error)


def _fail_stage(future: TaskFuture, stages: FusedStages, cause: BaseException) -> None:
    if isinstance(cause, futures.BrokenExecutor):
        cause = WorkerExitError(
            f'the executor is broken ({cause}). Use executor="process", which replaces crashed workers'
        )
    try_set_exception(future, make_stage_error(stages.steps[-1].op.name, "", cause))


@dataclass
class _PortableCall:
    """Runs `runner` when it is called in this process, and pickles as a call of `_run_remote_task`."""

    runner: TaskRunner
    make_request: Callable[[], _RemoteRequest]

    def __call__(self) -> TaskResult:
        return self.runner.run()

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (_run_remote_task, self.make_request())


def _run_remote_task(request: _RemoteRequest) -> bytes | int:
    """Return the pickled result, or the version of this process's stages if that is too old for `request`."""
    if request.executor_id not in _cached_stages:
        if not request.snapshot:
            return _NO_VERSION
        _cache_stages(request)
    replica, environment = _cached_stages[request.executor_id]
    if replica.version < request.base_version:
        return replica.version
    log_forwarding.start_forwarding()
    try:
        runner = load_task([request.pickled_task], replica, request.stages_number, environment)
        if request.lease:
            runner.is_cancelled_remotely = request.lease.is_released
        result = runner.run()
    finally:
        log_forwarding.stop_forwarding()  # the process also runs the user's other jobs
    result.log_records = log_forwarding.pop_log_records()
    return serialization.dump_result(result)


def _cache_stages(request: _RemoteRequest) -> None:
    seeding.mark_worker_process()
    replica = StageReplica(request.snapshot)
    replica.load_stages()
    _cached_stages[request.executor_id] = (replica, RemoteEnvironment(SlabPool(0)))
    if len(_cached_stages) > _MAX_CACHED_STAGES:
        _, oldest_environment = _cached_stages.pop(next(iter(_cached_stages)))
        oldest_environment.close()
