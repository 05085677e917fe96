"""Summarizing an epoch's metrics as `Stats`."""

from collections.abc import Iterator
from time import perf_counter

from pipeline.diagnostics.bottleneck import find_bottleneck
from pipeline.diagnostics.stats import StageStats, Stats
from pipeline.metrics.epoch import EpochMetrics
from pipeline.ops.base import Trait
from pipeline.ops.kinds import PrefetchOp
from pipeline.ops.stage_id import InputId
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step


def collect_stats(
    plan: Plan, metrics: EpochMetrics, epoch: int, batch_count: int, *, has_started: bool
) -> Stats:
    now = metrics.start_time
    if has_started:
        now = metrics.end_time or perf_counter()
    first_batch_time = min(metrics.first_batch_time or now, now)
    wait_seconds = metrics.consumer_wait_seconds
    waiting_since = metrics.consumer_waiting_since
    if waiting_since and not metrics.end_time:
        wait_seconds += now - max(waiting_since, first_batch_time)
    wait_fraction = None
    if batch_count > 1 and now > first_batch_time:
        wait_fraction = wait_seconds / (now - first_batch_time)

    # Utilization is measured from when the last stage started, so that start-up time does not dilute it.
    first_task_times = [metrics.stages[step.id].first_task_time for step in plan.steps]
    steady_state_time = max([metrics.start_time, *(time for time in first_task_times if time < now)])
    elapsed_seconds = now - min(steady_state_time, first_batch_time)
    bottleneck = find_bottleneck(plan, metrics, now, elapsed_seconds, wait_fraction)
    return Stats(
        epoch=epoch,
        batches=batch_count,
        seconds=now - metrics.start_time,
        first_batch=first_batch_time - metrics.start_time,
        consumer_waited=wait_seconds,
        # Only the first item of a chunk has a recorded wait. The others were ready.
        consumer_wait_p50=metrics.consumer_waits.get_percentile(50, min_count=batch_count - 1),
        consumer_wait_p99=metrics.consumer_waits.get_percentile(99, min_count=batch_count - 1),
        queue_fill=metrics.consumer_occupancy.mean,
        stages=tuple(_iter_stage_records(plan, metrics, now)),
        bottleneck=bottleneck.name,
        advice=bottleneck.advice,
    )


def _group_steps_by_stage(plan: Plan) -> list[list[Step]]:
    """Group the plan's steps by the stage that the user wrote, which may expand to two ops of the same `kind`."""
    groups: list[list[Step]] = []
    unpaired: dict[tuple[InputId | None, str], list[Step]] = {}
    for step in plan.steps:
        key = (step.id.owner, step.op.kind)
        continues_stage = Trait.SHARES_STAGE_NUMBER in step.op.traits and not isinstance(step.op, PrefetchOp)
        if continues_stage and key in unpaired:
            unpaired.pop(key).append(step)
        else:
            unpaired[key] = [step]
            groups.append(unpaired[key])
    return groups


def _iter_stage_records(plan: Plan, metrics: EpochMetrics, now: float) -> Iterator[StageStats]:
    output_count = 0
    for steps in _group_steps_by_stage(plan):
        step = steps[0]
        parts = [metrics.stages[part.id] for part in steps]
        if step.is_hoisted:
            # A hoisted stage, such as `shuffle()`, ran on indices before loading, so it outputs every loaded sample.
            executor_name = "index"
            input_count = output_count
        else:
            executor_name = parts[0].executor_name
            input_count = parts[0].input_count or parts[0].output_count
            output_count = input_count if isinstance(step.op, PrefetchOp) else parts[-1].output_count
        latencies = max(parts, key=lambda part: part.get_busy_seconds(now)).latencies
        yield StageStats(
            id=str(step.id),
            name=step.op.name,
            where=executor_name,
            lanes=int(parts[0].parallelism),
            samples_in=input_count,
            samples_out=output_count,
            busy=sum(part.get_busy_seconds(now) for part in parts),
            waiting=parts[0].input_wait_time.get_seconds(now),
            queue_fill=parts[-1].occupancy.mean,
            failures=sum(part.failure_count for part in parts),
            retries=sum(part.retry_count for part in parts),
            restarts=sum(part.restart_count for part in parts),
            task_count=latencies.count,
            latency_p50=latencies.get_percentile(50),
            latency_p99=latencies.get_percentile(99),
        )
