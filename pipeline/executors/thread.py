"""The executor for threads in the user's process, and the runners that provide those threads."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.executors.base import (
    CANCEL_GRACE_SECONDS,
    Executor,
    TaskFuture,
    try_set_exception,
    try_set_result,
)
from pipeline.executors.gil_contention import ContentionDetector
from pipeline.planning.steps import FusedStages
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.notifier import Notifier, try_schedule
from pipeline.util.thread_pool import DaemonThreadPool
from pipeline.workers.environment import WorkerEnvironment


@dataclass(eq=False, slots=True)
class _BlockingCall[T]:
    function: Callable[[], T]
    future: asyncio.Future[T]
    thread: threading.Thread | None = None  # set while `function` runs

    def run(self) -> None:
        future = self.future
        if future.cancelled():
            return
        schedule = future.get_loop().call_soon_threadsafe
        self.thread = threading.current_thread()
        try:
            result = self.function()
        except Exception as error:
            try_schedule(schedule, try_set_exception, future, error)
        else:
            try_schedule(schedule, try_set_result, future, result)
        self.thread = None


class BlockingRunner(ABC):
    """Runs blocking functions outside the engine's event loop."""

    capacity = 1

    @abstractmethod
    def run[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Start `function`. Cancelling the future skips a call that has not started."""


class ThreadRunner(BlockingRunner):
    """Runs functions on `capacity` daemon threads, and replaces a thread that a cancelled call blocks."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pool = DaemonThreadPool(capacity, "headrace-stage")
        self._calls: dict[asyncio.Future[Any], _BlockingCall[Any]] = {}

    def run[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        call = _BlockingCall(function, future)
        self.pool.start_soon(call.run)
        self._calls[future] = call
        future.add_done_callback(self._finish_call)
        return future

    def close(self) -> list[threading.Thread]:
        """Return the threads, which exit after the calls already submitted."""
        return self.pool.close()

    def _finish_call(self, future: asyncio.Future[Any]) -> None:
        call = self._calls.pop(future)
        if future.cancelled():
            future.get_loop().call_later(CANCEL_GRACE_SECONDS, self._replace_blocked_thread, call)

    def _replace_blocked_thread(self, call: _BlockingCall[object]) -> None:
        if thread := call.thread:
            self.pool.replace_thread(thread)


class CallerThreadRunner(BlockingRunner):
    """Runs functions on the thread that calls `run_until`, so that `peek` runs user code there."""

    def __init__(self) -> None:
        self.notifier = Notifier()
        self._calls: deque[Callable[[], None]] = deque()

    def run[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.append(_BlockingCall(function, future).run)
        self.notifier.notify()
        return future

    def run_until(self, predicate: Callable[[], bool]) -> None:
        """Run submitted functions until `predicate` is true. Notify `notifier` when its value changes."""
        while not predicate():
            self.notifier.block_until(lambda: self._calls or predicate())
            if self._calls:
                self._calls.popleft()()


class ThreadExecutor(Executor):
    """Runs tasks in the user's process, on the threads of `runner`."""

    def __init__(self, runner: BlockingRunner, environment: WorkerEnvironment, name: str) -> None:
        self.name = name
        self.capacity = runner.capacity
        self._blocking_runner = runner
        self._task_runners: dict[TaskFuture, TaskRunner] = {}
        self._environment = environment
        self._contention_detector = ContentionDetector(self.capacity)
        self._only_future: TaskFuture | None = None  # of a task that no other has overlapped so far

    @property
    def prefers_serial_tasks(self) -> bool:
        return self._contention_detector.prefers_serial_tasks

    def bind_task(self, stages: FusedStages, task: Task) -> tuple[TaskRunner, Callable[[], TaskResult]]:
        """Return the runner of `task`, and the function that runs it on one of this executor's threads."""
        runner = TaskRunner(stages, task, self._environment)
        return runner, self._environment.bind_task(runner)

    def submit(self, stages: FusedStages, task: Task) -> TaskFuture:
        runner, run = self.bind_task(stages, task)
        future = self._blocking_runner.run(run)
        self._only_future = None if self._task_runners else future
        self._task_runners[future] = runner
        future.add_done_callback(self._finish_task)
        return future

    def submit_short_task(self, stages: FusedStages, task: Task) -> TaskFuture:
        if self._task_runners:
            return self.submit(stages, task)
        future: TaskFuture = asyncio.get_running_loop().create_future()
        try:
            future.set_result(TaskRunner(stages, task, self._environment).run())
        except Exception as error:
            future.set_exception(error)
        return future

    async def get_current_sample(self, future: TaskFuture) -> tuple[int, int] | None:
        if runner := self._task_runners.get(future):
            return runner.stage_index, runner.sample_index
        return None

    def close(self) -> list[threading.Thread]:
        return self._environment.close()

    def _finish_task(self, future: TaskFuture) -> None:
        self._task_runners.pop(future).cancel()
        has_run_alone = future is self._only_future
        self._only_future = None
        if not future.cancelled() and future.exception() is None:
            self._contention_detector.record_result(future.result(), has_run_alone=has_run_alone)
