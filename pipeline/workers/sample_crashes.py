"""Attribution of a worker's exit to one sample, so that the task's next run gets past that sample."""

from collections import Counter
from collections.abc import Hashable

from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import LIST_ATTEMPT, Task
from pipeline.util.errors import WorkerExitError
from pipeline.workers.protocol import NO_STAGE, WorkerExit
from pipeline.workers.worker_group import MAX_CRASH_COUNT, format_exit_status

_ALL_ATTEMPTS = 2**31  # more than any `retries`, so the sample is not run again


def record_sample_crash(
    stages: FusedStages, task: Task, crash_counts: Counter[Hashable], worker_exit: WorkerExit
) -> WorkerExitError | None:
    """Count `worker_exit` against the sample that was running, and record its used attempts in `task`.

    Return an error if the whole task has failed, after `MAX_CRASH_COUNT` crashes outside every stage.
    """
    _, stage_index, sample_index, attempt = worker_exit.status
    location = (stage_index, sample_index)
    error = WorkerExitError(
        f"its worker {format_exit_status(worker_exit.exit_code)}, {MAX_CRASH_COUNT} times"
    )
    if stage_index == NO_STAGE:
        crash_counts[location] += 1
        if crash_counts[location] >= MAX_CRASH_COUNT:
            return error
        return None

    policy = stages.steps[stage_index].op.options.retry_policy
    is_timeout = worker_exit.is_timeout
    if attempt == LIST_ATTEMPT:
        # The call was for a list of samples. One crash may have an external cause, but after two crashes
        # the samples run individually.
        list_location = (*location, LIST_ATTEMPT)
        crash_counts[list_location] += 1
        if is_timeout or crash_counts[list_location] > 1:
            task.used_attempts[list_location] = (0, error)
    elif is_timeout:
        task.used_attempts[location] = (attempt + 1, policy.make_timeout_error())
    else:
        crash_counts[location] += 1
        if crash_counts[location] >= MAX_CRASH_COUNT:
            task.used_attempts[location] = (_ALL_ATTEMPTS, error)
    return None
