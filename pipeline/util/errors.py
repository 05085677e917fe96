"""The exceptions that a pipeline raises to its consumer, and the package's logger."""

import logging
from typing import Any

logger = logging.getLogger("headrace")


class PipelineError(Exception):
    """Base class of every error that a running pipeline raises.

    Catch it around the loop to handle `StageError`, `WorkerCrashed` and `CheckpointMismatch` together.
    An invalid argument raises TypeError or ValueError instead, when the pipeline is built.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader, PipelineError
        >>> with Loader(st.source(["x"]) | st.map(int)) as loader:
        ...     try:
        ...         list(loader)
        ...     except PipelineError as error:
        ...         print(type(error).__name__)
        StageError
    """


class StageError(PipelineError):
    """A stage failed on a sample. The original exception is the `__cause__`.

    Attributes:
        stage: The name of the stage.
        where: The origin of the sample, such as its index or its file and line. Empty if the failure
            is not attributable to one sample.
        sample: The stage's input, or None if it is not available.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader, StageError
        >>> with Loader(st.source(["1", "x"]) | st.map(int)) as loader:
        ...     try:
        ...         list(loader)
        ...     except StageError as error:
        ...         print(error.where, repr(error.sample), type(error.__cause__).__name__)
        sample 1 'x' ValueError
    """

    def __init__(self, message: str, stage: str = "", where: str = "", sample: Any = None) -> None:
        super().__init__(message)
        self.stage = stage
        self.where = where
        self.sample = sample


class WorkerCrashed(StageError):
    """A worker process died on every attempt to process one sample.

    A single crash doesn't raise this: the worker is replaced and its task is retried. The attributes are
    those of `StageError`, and the `__cause__` gives the worker's exit status or signal.

    Example:
        >>> import os
        >>> import stages as st
        >>> from pipeline import Loader, WorkerCrashed
        >>> with Loader(st.source([1]) | st.map(os._exit, executor="process"), workers=1) as loader:
        ...     try:
        ...         list(loader)
        ...     except WorkerCrashed as error:
        ...         print(error.where)
        sample 0
    """


class CheckpointMismatch(PipelineError):
    """A saved state can't be loaded, because it is corrupt or was saved from a different pipeline.

    The message says what differs. Build the pipeline that saved the state, or start without it.

    Example:
        >>> import stages as st
        >>> from pipeline import CheckpointMismatch, Loader
        >>> with Loader(st.source(range(8)) | st.batch(2)) as loader:
        ...     state = loader.state_dict()
        >>> with Loader(st.source(range(8)) | st.batch(4)) as loader:
        ...     try:
        ...         loader.load_state_dict(state)
        ...     except CheckpointMismatch:
        ...         print("the batch size differs")
        the batch size differs
    """


class QueueClosed(Exception):
    """A `PriorityQueue` is closed.

    Every put raises it after `close()` or `abort()`. A get raises it when fewer items remain than that
    call requires. From `put_many`, its `inserted` attribute is the number of items that were inserted.

    Example:
        >>> from pipeline import PriorityQueue, QueueClosed
        >>> queue = PriorityQueue(10)
        >>> queue.close()
        >>> try:
        ...     queue.sync.put(1, "item")
        ... except QueueClosed as error:
        ...     print(error)
        the queue is closed
    """


class WorkerExitError(Exception):
    """The `__cause__` of a `WorkerCrashed`. Its message describes how the worker exited."""


def make_stage_error(stage: str, where: str, cause: BaseException, sample: object = None) -> StageError:
    """Wrap `cause` in a `StageError`, or in a `WorkerCrashed` if it is a `WorkerExitError`."""
    error_type = WorkerCrashed if isinstance(cause, WorkerExitError) else StageError
    location = f" on {where}" if where else ""
    error = error_type(f"{stage} failed{location}: {format_exception(cause)}", stage, where, sample)
    error.__cause__ = cause
    return error


def format_exception(error: BaseException) -> str:
    """Return "Type: message" for `error`, or only the type if the message is empty or `str` raises."""
    type_name = type(error).__name__
    try:
        message = str(error)
    except Exception:
        return type_name
    if not message:
        return type_name
    return f"{type_name}: {message}"
