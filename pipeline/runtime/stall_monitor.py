"""Logging what the loader is waiting for, when the consumer has waited for a long time."""

from collections.abc import Callable
from time import perf_counter

import anyio

from pipeline.metrics.epoch import Activity, EpochMetrics
from pipeline.util.errors import logger

STALL_SECONDS = 60.0


async def monitor_stalls(get_metrics: Callable[[], EpochMetrics | None], source_may_idle: bool) -> None:
    """Log each stall (a consumer wait of `STALL_SECONDS`) once. `get_metrics()` is None between epochs.

    With `source_may_idle`, as for a queue, a stall with no call in progress is logged only if it is the first.
    """
    reported_wait_start = None
    while True:
        metrics = get_metrics()
        wait_start = metrics.consumer_waiting_since if metrics else None
        if metrics is None or wait_start is None or wait_start == reported_wait_start:
            await anyio.sleep(STALL_SECONDS)
            continue
        remaining_seconds = wait_start + STALL_SECONDS - perf_counter()
        if remaining_seconds > 0:
            await anyio.sleep(remaining_seconds)
            continue
        activity = await _find_oldest_activity(metrics)
        if activity or reported_wait_start is None or not source_may_idle:
            description = activity.description if activity else "its source"
            logger.warning(
                "no batch has come for %g s: the loader is waiting for %s", STALL_SECONDS, description
            )
        reported_wait_start = wait_start


async def _find_oldest_activity(metrics: EpochMetrics) -> Activity | None:
    activities = [await probe() for probe in list(metrics.stall_probes)]
    return min(filter(None, activities), default=None)
