"""Reporting inline tasks and the waits of the main thread to the `NativeDrawDetector`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pipeline.util.errors import PipelineError
from pipeline.workers.native_draws import WatchedStage, WatchedTask
from pipeline.workers.rng_switcher import RngContext, consumer_states_changed, rng_switcher

_SUSPICION_SECONDS = 60.0
_CONSUMER_TIMEOUT_SECONDS = 5.0  # the consumer may be blocked by the stage
_POLL_SECONDS = 0.05


@contextmanager
def watch_native_draws(
    stage: WatchedStage, context: RngContext, report_error: Callable[[PipelineError], None]
) -> Iterator[None]:
    """Call `report_error`, on any thread, if the block draws from a global generator without being seeded."""
    detector = rng_switcher.native_draws
    is_exclusive = _is_suspect(stage) and _wait_for_main_thread(context)
    if not is_exclusive:
        stage.suspected_rng = None
    task = WatchedTask(stage, partial(_report_draw, report_error), is_exclusive, time.monotonic())
    try:
        with rng_switcher.lock:
            rng_switcher.check_native_draws()
            detector.tasks += (task,)
        yield
    finally:
        with rng_switcher.lock:
            rng_switcher.check_native_draws()
            detector.tasks = tuple(other for other in detector.tasks if other is not task)
        if is_exclusive:
            consumer_states_changed.notify()


@contextmanager
def watch_main_thread_wait() -> Iterator[None]:
    """On the main thread, attribute native draws to the running tasks. On exit, wait for the exclusive ones."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    detector = rng_switcher.native_draws
    if detector.tasks:
        rng_switcher.check_native_draws()
    waiter = object()
    try:
        detector.main_thread_waiters.add(waiter)
        detector.has_main_thread_waited = True
        detector.is_main_thread_leaving = False
        yield
        if detector.tasks and len(detector.main_thread_waiters) == 1:
            detector.is_main_thread_leaving = True
            consumer_states_changed.block_until(
                lambda: all(task.may_be_blocked for task in detector.tasks if task.is_exclusive),
                _POLL_SECONDS,
            )
            rng_switcher.check_native_draws()
    finally:
        detector.main_thread_waiters.discard(waiter)


def _is_suspect(stage: WatchedStage) -> bool:
    return (
        stage.suspected_rng is not None
        and stage.suspected_rng not in rng_switcher.native_draws.excluded_rngs
        and time.monotonic() - stage.suspected_time < _SUSPICION_SECONDS
    )


def _wait_for_main_thread(context: RngContext) -> bool:
    """Block until the main thread is inside `next()`. Return False on timeout, or if the epoch has ended."""
    detector = rng_switcher.native_draws
    deadline = time.monotonic() + _CONSUMER_TIMEOUT_SECONDS

    def is_abandoned() -> bool:
        return context.is_cancelled or time.monotonic() >= deadline

    consumer_states_changed.block_until(
        lambda: (detector.main_thread_waiters and not detector.is_main_thread_leaving) or is_abandoned(),
        _POLL_SECONDS,
    )
    return not is_abandoned()


def _report_draw(report_error: Callable[[PipelineError], None], stage_names: str) -> None:
    report_error(
        PipelineError(
            f"native code in {stage_names}, or on another thread, drew from a global random generator. "
            "An inline stage can't seed such a draw, so the results are not repeatable: "
            'pass executor="process" to the stage, or use random_map and draw from its rng argument'
        )
    )
