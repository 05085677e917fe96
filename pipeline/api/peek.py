"""Running the start of a pipeline on the caller's thread."""

from collections.abc import Sequence
from typing import Any

from pipeline.data.delivery_tracker import DeliveryTracker
from pipeline.executors.thread import CallerThreadRunner
from pipeline.metrics.epoch import EpochMetrics
from pipeline.ops.base import Op
from pipeline.ops.context import StreamRequest
from pipeline.planning.plan import build_plan
from pipeline.runtime.engine import Engine


def peek_items(ops: Sequence[Op], max_count: int) -> list[Any]:
    """Run the plan that a loader would, with every task executed by this thread while it waits."""
    runner = CallerThreadRunner()
    plan = build_plan(ops)
    delivery_tracker = DeliveryTracker() if plan.properties.tracks_delivery else None
    engine = Engine(plan, worker_count=0, memory=None, peek_runner=runner)
    items: list[Any] = []
    try:
        channel = engine.start_epoch(
            StreamRequest(seed=0, epoch=0, is_lazy=True, delivery_tracker=delivery_tracker),
            EpochMetrics(),
            None,
        ).channel
        runner.notifier = channel.readable
        while len(items) < max_count:
            channel.request_chunk()
            with engine.consumer_state.mark_waiting():
                runner.run_until(channel.is_readable)
            chunk = channel.get_nowait()
            if chunk is None:
                break
            chunk = chunk.slice(0, max_count - len(items))
            items += chunk.samples
            if delivery_tracker:
                delivery_tracker.acknowledge_delivery(chunk.get_state_at(len(chunk)))
    finally:
        engine.close()
        if delivery_tracker:
            delivery_tracker.close()
    return items
