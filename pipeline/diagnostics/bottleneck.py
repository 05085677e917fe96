"""Finding the stage that limits throughput, and advising what to change."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.metrics.counters import StageMetrics
from pipeline.metrics.epoch import EpochMetrics
from pipeline.ops.iterator_source import IteratorTaskOp
from pipeline.ops.kinds import SourceOp, StreamOp
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step

CONSUMER_NAME = "consumer"
# The loader keeps up with a consumer that waits for less than this fraction of its time.
_MAX_WAIT_FRACTION = 0.1
_SATURATED_UTILIZATION = 0.7


class Bottleneck(NamedTuple):
    name: str | None
    advice: str


@dataclass(frozen=True)
class _StageLoad:
    step: Step
    metrics: StageMetrics
    busy_seconds: float

    @property
    def seconds_per_worker(self) -> float:
        return self.busy_seconds / self.metrics.parallelism


def find_bottleneck(
    plan: Plan, metrics: EpochMetrics, now: float, elapsed_seconds: float, wait_fraction: float | None
) -> Bottleneck:
    """`wait_fraction` is the part of the consumer's time that it spent waiting, if that is known."""
    loads = [
        _StageLoad(step, metrics.stages[step.id], metrics.stages[step.id].get_busy_seconds(now))
        for step in plan.steps
    ]
    if not any(load.busy_seconds for load in loads):
        return Bottleneck(None, "Nothing has run yet.")
    if wait_fraction is not None and wait_fraction < _MAX_WAIT_FRACTION:
        return Bottleneck(
            CONSUMER_NAME,
            f"The bottleneck is the consumer: your loop waits only {wait_fraction:.0%} of the time, "
            "so the loader keeps up.",
        )
    for load in loads:
        rate = load.step.op.options.rate
        if rate and load.metrics.input_count > _SATURATED_UTILIZATION * rate * elapsed_seconds:
            return _make_bottleneck(load, f", which is limited to rate={rate:g} calls a second")

    pools: defaultdict[Hashable, list[_StageLoad]] = defaultdict(list)
    for load in loads:
        pools[_get_pool_key(plan, load)].append(load)
    busiest_pool = max(pools.values(), key=_sum_seconds_per_worker)
    utilization = min(_sum_seconds_per_worker(busiest_pool) / max(elapsed_seconds, 1e-9), 1.0)
    queue_load = next((load for load in loads if _is_queue_source(load.step)), None)
    if queue_load and utilization < _SATURATED_UTILIZATION:
        return _make_bottleneck(queue_load, ": the stages are mostly waiting for items to be put")
    busiest = max(busiest_pool, key=lambda load: load.busy_seconds)
    fraction = busiest.seconds_per_worker / _sum_seconds_per_worker(loads)
    return _make_bottleneck(
        busiest, f": it takes {fraction:.0%} of the time{_format_advice(busiest, utilization)}"
    )


def _make_bottleneck(load: _StageLoad, explanation: str) -> Bottleneck:
    name = load.step.op.name
    return Bottleneck(name, f"The bottleneck is {name}{explanation}.")


def _sum_seconds_per_worker(loads: list[_StageLoad]) -> float:
    return sum(load.seconds_per_worker for load in loads)


def _get_pool_key(plan: Plan, load: _StageLoad) -> Hashable:
    """Return a key that is equal for stages that share their workers or threads."""
    if load.metrics.executor_name in ("process", "ray", "engine"):
        return load.metrics.executor_name
    return plan.nodes_by_stage[load.step.id]


def _is_queue_source(step: Step) -> bool:
    return isinstance(step.op, SourceOp) and not step.inputs and step.output_properties.is_latency_sensitive


def _format_advice(load: _StageLoad, utilization: float) -> str:
    op = load.step.op
    if isinstance(op, StreamOp) and op.bottleneck_advice:
        return f". {op.bottleneck_advice}"
    executor_name = load.metrics.executor_name
    parallelism = load.metrics.parallelism
    is_io_bound = load.metrics.cpu_seconds < load.busy_seconds / 2
    if parallelism > 1 and utilization < _SATURATED_UTILIZATION and executor_name != "reader":
        return (
            f", with its {parallelism} workers busy only {utilization:.0%} of it. Slow samples may be "
            "delaying later ones: try ordered=False, a larger prefetch or more memory"
        )
    workers = {1: "its worker is", 2: "both workers are"}.get(parallelism, f"all {parallelism} workers are")
    match executor_name:
        case "process" | "ray" if isinstance(op, IteratorTaskOp):
            return (
                ", and is read in sequence by one worker. Move work into a map, or interleave several sources"
            )
        case "process" | "ray" | "executor" if is_io_bound:
            return f" and {workers} busy. It is mostly off the CPU: if cores are idle, raise workers"
        case "process" | "ray" | "executor":
            return f" and {workers} busy. Add cores, make it cheaper, or put cache() after it"
        case "thread" | "async" if is_io_bound:
            return f", with concurrency={parallelism} in use. Raise concurrency"
        case "inline" if is_io_bound:
            return ', mostly waiting, on one thread. Pass executor="thread" and a concurrency'
        case "inline" | "thread":
            return ' in your own process. Pass executor="process"'
        case "reader" | "generator":
            return ", and processes its samples in sequence. Move work into a map after it, or interleave several"
    return " on the loader's own thread. Give it fewer and larger items"
