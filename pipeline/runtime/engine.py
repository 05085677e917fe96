"""The engine: the loader's own thread and event loop, which run one epoch at a time."""

import asyncio
import math
import os
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from pipeline.data.chunk import ChunkStream
from pipeline.executors.thread import CallerThreadRunner
from pipeline.metrics.epoch import EpochMetrics
from pipeline.ops.base import Trait
from pipeline.ops.context import StreamRequest
from pipeline.ops.kinds import ConsumerOp
from pipeline.ops.stage_id import StageId
from pipeline.planning.nodes import FeedNode, IndexNode, KeyFeedNode, PrefetchNode, StreamNode
from pipeline.planning.plan import Plan
from pipeline.runtime.channel import Channel
from pipeline.runtime.consumer_loop import can_run_on_consumer_loop
from pipeline.runtime.context import EpochRuntime
from pipeline.runtime.direct_epoch import DirectEpoch, can_run_directly, find_direct_segment
from pipeline.runtime.epoch_job import EpochJob
from pipeline.runtime.nodes import open_node, open_prefetch_input
from pipeline.runtime.portal import LoopPortal
from pipeline.runtime.resources import LoaderResources, open_server_factory
from pipeline.runtime.stall_monitor import monitor_stalls
from pipeline.util.errors import PipelineError
from pipeline.util.event_loop_thread import EventLoopThread
from pipeline.util.notifier import Notifier
from pipeline.workers.consumer_state import ConsumerState
from pipeline.workers.launch import ForkServerFactory

_DEFAULT_BUFFER_BYTES = 128 * 1024 * 1024
_UNLIMITED_BYTES = 2**62
_CLOSE_TIMEOUT_SECONDS = 10.0


def get_max_buffer_bytes(plan: Plan, memory: int | None) -> int:
    """Return how many bytes each node may buffer, given the loader's `memory` argument."""
    if memory is None:
        return _DEFAULT_BUFFER_BYTES
    buffer_count = sum(not isinstance(node, IndexNode | KeyFeedNode | FeedNode) for node in plan.nodes)
    buffer_count += plan.partition_count is not None
    # The consumer's channel and the chunk that it is reading each take a share too.
    return max(1, memory // (buffer_count + 2))


def make_consumer_channel(plan: Plan, memory: int | None) -> Channel:
    max_bytes = get_max_buffer_bytes(plan, memory)
    root = plan.root
    if isinstance(root, PrefetchNode):
        return Channel(root.capacity, max_bytes if memory else _UNLIMITED_BYTES)
    runs_on_demand = isinstance(root, StreamNode) and Trait.RUNS_LAST in root.step.op.traits
    if runs_on_demand or plan.properties.is_latency_sensitive:
        return Channel(0, max_bytes)
    return Channel(2, min(max_bytes, _DEFAULT_BUFFER_BYTES // 4), counts_chunks=True)


class Engine:
    """Runs a loader's epochs. It has no reference to the loader, so that the loader's finalizer can close it.

    With `peek_runner`, nothing is read ahead, and that runner's thread makes all blocking calls.
    """

    def __init__(
        self, plan: Plan, worker_count: int, memory: int | None, peek_runner: CallerThreadRunner | None = None
    ) -> None:
        self.consumer_state = ConsumerState()
        self._plan = plan
        self._worker_count = worker_count
        self._memory = memory
        self._peek_runner = peek_runner
        self._jobs: deque[EpochJob] = deque()
        self._jobs_changed = Notifier()
        self._direct_segment = find_direct_segment(plan)
        self._direct_epoch: DirectEpoch | None = None  # it is not in `_jobs`, and runs before them
        self._resources: LoaderResources | None = None  # set while the engine runs
        self._closed_notifier = Notifier()
        self._is_closing = False
        self._is_closed = False
        self._process_id = os.getpid()
        self._loop_thread = EventLoopThread("headrace-engine")
        # Under `python -X dev`, asyncio would warn about callbacks that delay none of the user's tasks.
        self._loop_thread.loop.slow_callback_duration = math.inf
        self._loop_thread.submit(self._run_engine()).add_done_callback(self._shut_down)

    @property
    def is_forked_copy(self) -> bool:
        """Whether this is a copy in a child that the user forked, which must not touch the parent's resources."""
        return os.getpid() != self._process_id

    def start_epoch(
        self, request: StreamRequest, metrics: EpochMetrics, consumer_portal: LoopPortal | None
    ) -> EpochJob:
        """Queue an epoch, and stop the earlier ones. Call this on the consumer's thread."""
        # After a KeyboardInterrupt, the consumer may have no reference to a job that is still running.
        for earlier_job in self._jobs.copy():
            earlier_job.is_stopped = True
        if direct_epoch := self._direct_epoch:
            direct_epoch.job.is_stopped = True
        consumer_contexts: dict[StageId, object] = {}
        if self._peek_runner:
            channel = Channel(0, _DEFAULT_BUFFER_BYTES)
        else:
            channel = make_consumer_channel(self._plan, self._memory)
            for step in self._plan.steps:
                if isinstance(step.op, ConsumerOp):
                    consumer_contexts[step.id] = step.op.capture_consumer_context()
        channel.occupancy = metrics.consumer_occupancy
        if isinstance(self._plan.root, PrefetchNode):
            metrics.stages[self._plan.root.step.id].occupancy = channel.occupancy
        job = EpochJob(request, channel, metrics, consumer_portal, consumer_contexts)
        if consumer_portal and consumer_portal.loop and can_run_on_consumer_loop(self._plan):
            job.stage_portal = consumer_portal
        if not self._jobs and self._try_start_directly(job):
            return job
        self._jobs.append(job)
        self._notify_loop()
        if self._is_closed:
            channel.close(PipelineError("the loader's thread has ended"))
        return job

    def stop_epoch(self, job: EpochJob) -> None:
        job.is_stopped = True
        if not job.is_finished:
            self._notify_loop()

    def close(self, *, wait: bool = True) -> None:
        self._is_closing = True
        self._notify_loop()
        # The garbage collector may call this on one of the threads that closing waits for.
        is_loader_thread = threading.current_thread().name.startswith("headrace")
        if wait and not self.is_forked_copy and not is_loader_thread:
            self._loop_thread.thread.join(_CLOSE_TIMEOUT_SECONDS)

    async def wait_until_closed(self) -> None:
        if not self.is_forked_copy:
            await self._closed_notifier.wait_until(lambda: self._is_closed)
            self._loop_thread.thread.join()

    def _try_start_directly(self, job: EpochJob) -> bool:
        """Start `job` as a `DirectEpoch` if that is possible. No other job may be running on the event loop."""
        segment = self._direct_segment
        resources = self._resources
        if not segment or not resources or self._direct_epoch or self._is_closing:
            return False
        if not can_run_directly(segment, job, resources):
            return False
        epoch = self._make_runtime(job, resources, resources.task_group)
        direct_epoch = DirectEpoch(job, epoch, segment, self._clear_direct_epoch)
        self._direct_epoch = direct_epoch
        direct_epoch.start()
        return True

    def _clear_direct_epoch(self) -> None:
        self._direct_epoch = None

    def _get_direct_metrics(self) -> EpochMetrics | None:
        direct_epoch = self._direct_epoch
        return direct_epoch.job.metrics if direct_epoch else None

    def _get_stopped_direct_epoch(self) -> DirectEpoch | None:
        direct_epoch = self._direct_epoch
        return direct_epoch if direct_epoch and direct_epoch.job.is_stopped else None

    def _notify_loop(self) -> None:
        if not self.is_forked_copy:
            self._loop_thread.call_soon(self._jobs_changed.notify)

    def _shut_down(self, future: Future[None]) -> None:
        self._is_closed = True
        error = None if future.cancelled() else future.exception()
        while self._jobs:
            self._jobs.popleft().abort(error)
        self._loop_thread.stop()
        self._closed_notifier.notify()

    def _handle_loop_error(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        """Fail the epoch if a callback raised, because whatever waits for its effect would wait for ever."""
        if "handle" in details and self._jobs:
            self._jobs[0].abort(details.get("exception"))
        else:
            loop.default_exception_handler(details)

    async def _run_engine(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._handle_loop_error)
        # The fork server starts before the first task group, whose creation imports anyio's backend.
        with open_server_factory(self._plan, self._worker_count) as server_factory:
            await self._run_jobs(server_factory)

    async def _run_jobs(self, server_factory: ForkServerFactory | None) -> None:
        async with anyio.create_task_group() as task_group:
            resources = LoaderResources(
                self._plan,
                self._worker_count,
                server_factory,
                task_group,
                self._peek_runner,
                self.consumer_state,
            )
            self._resources = resources
            if self._direct_segment:
                task_group.start_soon(monitor_stalls, self._get_direct_metrics, False)
            try:
                while True:
                    await self._jobs_changed.wait_until(
                        lambda: self._jobs or self._is_closing or self._get_stopped_direct_epoch()
                    )
                    if self._is_closing:
                        break
                    # Read first, because `start_epoch` stops the direct epoch before it queues a job.
                    has_job = bool(self._jobs)
                    if direct_epoch := self._get_stopped_direct_epoch():
                        direct_epoch.cancel()
                    if has_job:
                        if not self._try_start_directly(self._jobs[0]):
                            await self._run_job(self._jobs[0], resources)
                        self._jobs.popleft()
            finally:
                self._resources = None
                if direct_epoch := self._direct_epoch:
                    direct_epoch.cancel()
                self.consumer_state.close()
                resources.close()
                task_group.cancel_scope.cancel()

    async def _run_job(self, job: EpochJob, resources: LoaderResources) -> None:
        try:
            async with anyio.create_task_group() as task_group:
                await self._run_epoch(job, resources, task_group)
                task_group.cancel_scope.cancel()
        except Exception as error:
            job.abort(error)
        else:
            job.abort(None)
        finally:
            self.consumer_state.end_epoch()
        if job.is_stopped:
            job.channel.chunks.clear()

    async def _run_epoch(self, job: EpochJob, resources: LoaderResources, task_group: TaskGroup) -> None:
        """Fill the consumer's channel until the stream ends, the job is stopped or the engine closes."""
        epoch = self._make_runtime(job, resources, task_group)

        def finish_job(error: Exception | None) -> None:
            job.channel.close(error)
            if job.stage_portal:
                self._loop_thread.call_soon(task_group.cancel_scope.cancel)
            else:
                task_group.cancel_scope.cancel()

        resources.start_epoch()
        task_group.start_soon(monitor_stalls, lambda: job.metrics, self._plan.properties.is_latency_sensitive)
        sink = replace(job.channel.make_sink(), finish=finish_job)
        with epoch.forward_in_background(_open_root(epoch, job.request), sink):
            await self._jobs_changed.wait_until(lambda: job.is_stopped or self._is_closing)

    def _make_runtime(self, job: EpochJob, resources: LoaderResources, task_group: TaskGroup) -> EpochRuntime:
        return EpochRuntime(
            plan=self._plan,
            seed=job.request.seed,
            resources=resources,
            task_group=task_group,
            metrics=job.metrics,
            consumer_portal=job.consumer_portal,
            consumer_contexts=job.consumer_contexts,
            max_buffer_bytes=get_max_buffer_bytes(self._plan, self._memory),
            has_memory_limit=self._memory is not None,
            open_node=open_node,
            abort=job.abort,
            stage_portal=job.stage_portal,
        )


def _open_root(epoch: EpochRuntime, request: StreamRequest) -> ChunkStream:
    root = epoch.plan.root
    if isinstance(root, PrefetchNode):  # a final `prefetch` uses the consumer's channel as its queue
        return open_prefetch_input(root, epoch.make_context(root.step, request))
    return open_node(epoch, root, request)
