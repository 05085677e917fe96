"""The interface between the engine and an executor."""

import asyncio
import threading
from abc import ABC, abstractmethod

from pipeline.ops.base import Trait
from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.errors import StageError, make_stage_error

# A worker that still runs a cancelled task after this time is replaced, so that it delays no later epoch.
CANCEL_GRACE_SECONDS = 2.0

type TaskFuture = asyncio.Future[TaskResult]


class Executor(ABC):
    """Runs tasks for the engine. Call every method except `close` on the engine's event loop."""

    name = "executor"
    capacity = 1  # the number of tasks that can run concurrently
    is_remote = False  # whether results come from another process
    shares_memory = False  # whether a remote result's unused bytes cost nothing to transfer
    # Long enough to amortize the dispatch overhead, and short enough to balance the load.
    target_task_seconds = 0.008
    # The target between the first and the last tasks of an epoch, if that is longer.
    steady_task_seconds = 0.0

    @property
    def prefers_serial_tasks(self) -> bool:
        """Whether running one task at a time is faster, because concurrent threads would compete for the GIL."""
        return False

    async def wait_until_ready(self) -> None:
        """Wait until `capacity` is known."""
        return None

    @abstractmethod
    def submit(self, stages: FusedStages, task: Task) -> TaskFuture:
        """Start `task`. Cancelling the future discards it.

        A sample's failure is part of the result. The future fails with a `PipelineError` if the
        executor cannot continue, and with another exception if only this task was lost.
        """

    def submit_short_task(self, stages: FusedStages, task: Task) -> TaskFuture:
        """Like `submit`, for built-in stages that take less time than a thread context switch."""
        return self.submit(stages, task)

    async def get_current_sample(self, future: TaskFuture) -> tuple[int, int] | None:
        """Return the stage index and the sample index that a task is running, if they are known."""
        return None

    def pop_crashed_stage_indices(self, future: TaskFuture) -> list[int]:
        """Return the running stage's index (-1 if none) for each worker crash during the task of `future`."""
        return []

    def start_epoch(self) -> None:
        """Clear the errors of the previous epoch."""
        return None

    @abstractmethod
    def close(self) -> list[threading.Thread]:
        """Stop the executor, and return the threads that are about to exit."""


def make_executor_error(stages: FusedStages, cause: BaseException) -> StageError:
    """Return the error for a failure that no sample caused, attributed to the first stage that needs the executor."""
    op = next((op for op in stages.sample_ops if Trait.OFFLOADABLE in op.traits), stages.steps[-1].op)
    return make_stage_error(op.name, "", cause)


def try_set_result[T](future: asyncio.Future[T], result: T) -> None:
    """Set the result of `future` unless it is cancelled or otherwise done."""
    if not future.done():
        future.set_result(result)


def try_set_exception[T](future: asyncio.Future[T], error: BaseException) -> None:
    """Set the exception of `future` unless it is cancelled or otherwise done."""
    if not future.done():
        future.set_exception(error)
