"""Attributing the time and the sample counts of a task to its stages."""

from collections.abc import Sequence

from pipeline.metrics.counters import StageMetrics, TaskMetrics
from pipeline.planning.steps import FusedStages
from pipeline.tasks.row_loop import RowCall
from pipeline.tasks.task import TaskResult

# Fast calls are timed on this many samples of a task, because reading the clock would slow them down.
TIMED_SAMPLE_COUNT = 8


def attribute_task_time(
    metrics: TaskMetrics, calls: Sequence[RowCall], scale: float, *, collates: bool
) -> None:
    """Divide the wall time that is not yet in `metrics.busy_seconds` among the stages, by their timed calls.

    `scale` is the ratio of all samples to timed samples. If the task `collates`, the last stage gets the
    time that the calls do not explain.
    """
    estimates = [0.0] * len(metrics.busy_seconds)
    for call in calls:
        if not metrics.busy_seconds[call.stage_index]:
            estimates[call.stage_index] += call.timed_seconds * scale
    unattributed_seconds = max(metrics.wall_seconds - sum(metrics.busy_seconds), 0.0)
    if collates or not any(estimates):
        estimates[-1] += max(unattributed_seconds - sum(estimates), 1e-9)
    factor = unattributed_seconds / sum(estimates)
    for stage_index, estimate in enumerate(estimates):
        metrics.busy_seconds[stage_index] += estimate * factor


def add_task_metrics(
    totals: Sequence[StageMetrics], stages: FusedStages, result: TaskResult, *, has_batches: bool
) -> None:
    """Add what a task did to the `totals` of its stages."""
    metrics = result.metrics
    assert metrics is not None
    sample_count = result.input_count
    if result.ends_stream and not result.has_fatal_failure:
        sample_count -= 1  # the position past the end of an iterator
    cpu_fraction = metrics.cpu_seconds / metrics.wall_seconds
    for stage_index, total in enumerate(totals):
        total.first_task_time = min(total.first_task_time, metrics.start_time)
        total.busy_seconds += metrics.busy_seconds[stage_index]
        total.cpu_seconds += metrics.busy_seconds[stage_index] * cpu_fraction
        total.retry_count += metrics.retry_counts[stage_index]
        total.input_count += sample_count
        sample_count -= metrics.dropped_counts[stage_index]
        if stage_index < len(stages.sample_ops):
            total.output_count += sample_count
        elif has_batches:
            total.output_count += len(result.items)
        else:
            continue  # a later task collates these samples
        total.latencies.record(metrics.busy_seconds[stage_index])
