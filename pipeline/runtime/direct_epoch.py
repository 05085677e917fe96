"""Running a whole epoch on the thread of its only segment (fused stages), without the engine's event loop.

That loop costs over 1 ms for each epoch and 0.3 ms for each task, which is much for samples that are fast.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import aclosing, suppress

from pipeline.executors.base import CANCEL_GRACE_SECONDS
from pipeline.executors.thread import ThreadRunner
from pipeline.planning.nodes import IndexNode, SegmentNode
from pipeline.planning.plan import Plan
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.direct_scheduler import DirectScheduler
from pipeline.runtime.epoch_job import EpochJob
from pipeline.runtime.resources import LoaderResources

# Slower samples keep the deeper read-ahead of `TaskScheduler`.
_MAX_SAMPLE_SECONDS = 50e-6


def find_direct_segment(plan: Plan) -> SegmentNode | None:
    """Return the root of `plan` if it is an inline segment over an index, and none of its stages needs a loop."""
    root = plan.root
    if not isinstance(root, SegmentNode) or not isinstance(root.upstream, IndexNode):
        return None
    if root.executor != "inline" or plan.partition_count or plan.properties.is_latency_sensitive:
        return None
    for step in plan.steps:
        if step.op.options.has_error_or_rate_options or not step.op.options.ordered:
            return None
    return root


def can_run_directly(segment: SegmentNode, job: EpochJob, resources: LoaderResources) -> bool:
    """Return whether `job` is a whole epoch, and earlier tasks of `segment` have had fast samples."""
    return not job.request.state and 0 < resources.task_sizers[segment].sample_seconds < _MAX_SAMPLE_SECONDS


class DirectEpoch:
    """Fills the channel of `job`. It calls `on_finish` once, before it closes the channel."""

    def __init__(
        self, job: EpochJob, epoch: EpochRuntime, segment: SegmentNode, on_finish: Callable[[], None]
    ) -> None:
        self.job = job
        self._consumer_state = epoch.resources.consumer_state
        self._scheduler = DirectScheduler(epoch, segment, job)
        runner = epoch.resources.get_runner(segment)
        assert isinstance(runner, ThreadRunner)
        self._pool = runner.pool
        self._on_finish = on_finish
        self._finish_lock = threading.Lock()
        self._thread: threading.Thread | None = None  # set while it runs

    def start(self) -> None:
        self._pool.start_soon(self._run_epoch)

    def cancel(self) -> None:
        """End the epoch without waiting for its thread. Call this on the engine's event loop."""
        self.job.is_stopped = True
        self._scheduler.cancel_task()
        self._finish_job()
        self.job.abort(None)
        self.job.channel.chunks.clear()
        asyncio.get_running_loop().call_later(CANCEL_GRACE_SECONDS, self._replace_blocked_thread)

    def _replace_blocked_thread(self) -> None:
        if thread := self._thread:
            self._pool.replace_thread(thread)

    def _run_epoch(self) -> None:
        self._thread = threading.current_thread()
        with suppress(StopIteration):
            self._run_stream().send(None)
        self._thread = None

    async def _run_stream(self) -> None:
        job = self.job
        try:
            await self._fill_channel()
        except BaseException as error:
            self._finish_job()
            job.channel.close(error)
        else:
            self._finish_job()
            if job.is_stopped:
                job.abort(None)
            job.channel.close()

    async def _fill_channel(self) -> None:
        async with aclosing(self._scheduler.stream_outputs()) as chunks:
            with suppress(StopAsyncIteration):
                while not self.job.is_stopped:
                    self.job.channel.put(await anext(chunks))

    def _finish_job(self) -> None:
        with self._finish_lock:
            if not self.job.is_finished:
                self.job.is_finished = True
                self._consumer_state.end_epoch()
                self._on_finish()
