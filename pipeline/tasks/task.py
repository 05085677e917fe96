"""A task runs one chunk of samples through fused stages. These are the messages to and from an executor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from pipeline.data.columns import Samples
from pipeline.data.keys import Keys
from pipeline.metrics.counters import TaskMetrics
from pipeline.util.file_log import FileLog, FileRecord
from pipeline.util.pickling import reduce_by_position
from pipeline.util.retry import RetryPolicy

# The attempt number of a `ListKernel` call, which is for several samples at once.
LIST_ATTEMPT = -1
# A task that has run this long returns what it has, because its samples are slower than estimated.
MAX_TASK_SECONDS = 0.1


class SeedingMode(Enum):
    """Whether a worker seeds `random` and `numpy.random` before each call of user code.

    That takes longer than many samples do, so it is left out for stages that never draw random numbers
    from them.
    """

    PROBE = auto()  # seed them, and report whether a call draws
    SEED = auto()
    VERIFY = auto()  # do not seed them, and report a draw, which makes the result invalid
    FORBID = auto()  # report a draw from any generator that the loader seeds, which is an error


@dataclass(slots=True)
class Task:
    keys: Keys
    # None if the first stage is a source, which loads the keys' positions, unless some are elided.
    items: Samples | None
    ends: list[int] | None  # the end offset of each batch or other group, if it has complete groups
    seeds: tuple[int, ...]  # for each stage
    epoch: int
    max_bytes: int  # it stops early once its outputs take more
    stream_id: int  # distinguishes the passes over an iterator source
    partition_index: int = 0  # each partition has its own iterator
    max_seconds: float = MAX_TASK_SECONDS  # it stops early after this time
    stacks_outputs: bool = False  # store the outputs by column, with `FusedStages.stacker`
    spare_row_count: int = 0  # unused rows on each side of those columns, for completing a batch in place
    collates_only: bool = False  # `items` have been through the sample stages already
    times_every_call: bool = False
    file_log: FileLog | None = None
    has_placeholders: bool = False  # `items` has a `Placeholder` for a skipped sample
    seeding_mode: SeedingMode = SeedingMode.SEED
    # For (stage index, sample index): the attempts that crashed workers have used, and the last error.
    # A key with LIST_ATTEMPT appended disables the list call that starts at that sample.
    used_attempts: dict[tuple[int, ...], tuple[int, BaseException]] = field(default_factory=dict)

    __reduce__ = reduce_by_position


class EndOfSource(Exception):
    """Raised by the kernel of an iterator source that has no more samples."""


class UnrecoverableError(Exception):
    """Wraps a failure that can't be skipped or retried, because no sample can follow it."""


@dataclass(slots=True)
class SampleFailure:
    stage_index: int
    sample_index: int
    error: BaseException
    sample: Any = None


@dataclass(slots=True)
class TaskResult:
    """The outputs of the first `input_count` inputs of a task."""

    items: Samples = field(default_factory=list)
    input_count: int = 0
    dropped_indices: list[int] = field(default_factory=list)  # the inputs without an output, ascending
    failures: list[SampleFailure] = field(default_factory=list)
    ends_stream: bool = False
    has_fatal_failure: bool = False  # the last failure ends the stream
    has_global_draws: bool = False  # user code used a global random generator; see `SeedingMode`
    is_columnar: bool = False  # the inputs were columns, and no stage needed rows
    is_vectorized: bool = False  # the outputs are columns, and no stage needed rows
    log_records: Sequence[dict[str, object]] = ()  # what a worker process logged during the task
    nbytes: int = 0
    metrics: TaskMetrics | None = None
    opened_files: list[FileRecord] | None = None  # for the task's `file_log`, if it ran in another process

    __reduce__ = reduce_by_position

    def skip_inputs(self, count: int) -> TaskResult:
        """Return the result that the task would have had without its first `count` inputs."""
        dropped_indices = [index - count for index in self.dropped_indices if index >= count]
        failures = [
            replace(failure, sample_index=failure.sample_index - count)
            for failure in self.failures
            if failure.sample_index >= count
        ]
        skipped_drop_count = len(self.dropped_indices) - len(dropped_indices)
        return replace(
            self,
            items=self.items[count - skipped_drop_count :],
            input_count=self.input_count - count,
            dropped_indices=dropped_indices,
            failures=failures,
        )

    def record_failure(self, failure: SampleFailure, *, is_fatal: bool) -> None:
        """Record that an input has no output, and set `ends_stream` if nothing may follow."""
        self.dropped_indices.append(failure.sample_index)
        if isinstance(failure.error, EndOfSource):
            self.ends_stream = True
            return
        if isinstance(failure.error, UnrecoverableError):
            failure.error = failure.error.args[0]
            is_fatal = True
        self.failures.append(failure)
        self.ends_stream = is_fatal
        self.has_fatal_failure = is_fatal


def choose_retry_delay(policy: RetryPolicy, attempt: int, error: BaseException) -> float | None:
    """Return the seconds to wait after `attempt` has failed with `error`, or None if it is not retried.

    Raises:
        UnrecoverableError: `retry_if` is faulty. `on_error` must not skip a sample for that.
    """
    if isinstance(error, EndOfSource | UnrecoverableError):
        return None
    try:
        return policy.choose_delay_seconds(attempt, error)
    except ValueError as callback_error:
        raise UnrecoverableError(callback_error) from None
