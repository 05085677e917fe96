"""The limits on the tasks of a segment (fused stages), which stay the same for one stream."""

from dataclasses import dataclass
from math import ceil

from pipeline.executors.base import Executor
from pipeline.planning.nodes import SegmentNode
from pipeline.runtime.context import RuntimeContext

_TASK_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class TaskLimits:
    parallelism: int  # of the segment, which the partitions of a rank share
    worker_count: int  # this stream's share of `parallelism`
    max_running_count: int
    max_started_count: int  # of tasks that are running, or finished and not yet emitted
    max_task_bytes: int
    max_lazy_input_count: int  # without read-ahead: the inputs admitted before their outputs are requested
    next_batch_size: int  # of a following `batch` that is not fused, if tasks should match it; else 0
    steady_task_seconds: float  # the target between an epoch's first and last tasks, or 0 if it is the same
    allows_read_ahead: bool
    is_rate_limited: bool


def get_max_started_tasks(worker_count: int) -> int:
    """Return how many tasks of a segment may be running, or finished and not yet emitted."""
    if worker_count == 1:
        return 2
    return 4 * worker_count


def choose_task_limits(segment: SegmentNode, context: RuntimeContext, executor: Executor) -> TaskLimits:
    """Return the limits of `segment`, whose last step has `context`. `executor` must be ready."""
    epoch = context.epoch
    is_rate_limited = any(step.op.options.rate for step in segment.stages.steps)
    parallelism = min(executor.capacity, segment.concurrency or executor.capacity)
    worker_count = parallelism
    if context.allows_read_ahead:  # all partitions then run at once
        worker_count = ceil(parallelism / epoch.local_partition_count)

    # A second task is queued at each worker, so that none idles while the engine's thread is busy.
    max_running_count = 2 * worker_count
    is_throttled = is_rate_limited or epoch.has_memory_limit
    if is_throttled or parallelism < executor.capacity or segment.stages.is_sequential:
        max_running_count = worker_count

    max_lazy_input_count = worker_count
    if context.request.is_lazy and not segment.concurrency:
        max_lazy_input_count = 1

    next_batch_size = 0
    steady_task_seconds = 0.0
    if executor.is_remote and context.allows_read_ahead and not is_throttled:
        next_batch_size = segment.stages.next_batch_size or 0
        # With `ordered=False`, a slow sample must delay few others.
        if all(step.op.options.ordered for step in segment.stages.steps):
            steady_task_seconds = executor.steady_task_seconds

    return TaskLimits(
        parallelism=parallelism,
        worker_count=worker_count,
        max_running_count=max_running_count,
        max_started_count=get_max_started_tasks(worker_count),
        max_task_bytes=_choose_max_task_bytes(context, worker_count),
        max_lazy_input_count=max_lazy_input_count,
        next_batch_size=next_batch_size,
        steady_task_seconds=steady_task_seconds,
        allows_read_ahead=context.allows_read_ahead,
        is_rate_limited=is_rate_limited,
    )


def _choose_max_task_bytes(context: RuntimeContext, worker_count: int) -> int:
    epoch = context.epoch
    max_bytes = 4 * _TASK_BYTES if worker_count == 1 else _TASK_BYTES
    if epoch.has_memory_limit:
        max_started_count = get_max_started_tasks(worker_count)
        return max(1, min(max_bytes, epoch.max_buffer_bytes // (2 * max_started_count)))
    return max_bytes // epoch.local_partition_count
