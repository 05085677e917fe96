"""The implementation of `StageContext`: a step of a running epoch."""

import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import anyio
from anyio.abc import TaskGroup

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.delivery_tracker import DeliveryReorderTracker
from pipeline.data.keys import IntArray
from pipeline.data.reorder_tracker import ReorderTracker
from pipeline.executors.thread import BlockingRunner
from pipeline.metrics.counters import StageMetrics
from pipeline.metrics.epoch import Activity, EpochMetrics
from pipeline.metrics.streams import measure_input
from pipeline.ops.context import Closeable, OpenStream, StreamRequest, StreamSink
from pipeline.ops.stage_id import StageId
from pipeline.planning.context import StepContext
from pipeline.planning.nodes import Node
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step
from pipeline.runtime.channel import forward_stream
from pipeline.runtime.consumer_loop import forward_eagerly
from pipeline.runtime.portal import LoopPortal, TaskFunction, TaskHandle
from pipeline.runtime.resources import LoaderResources
from pipeline.util.errors import StageError
from pipeline.util.file_log import record_opened_files
from pipeline.util.rate_limiter import RateLimiter


@dataclass(frozen=True, eq=False)
class EpochRuntime:
    """What all stages of one iteration of a loader share."""

    plan: Plan
    seed: int
    resources: LoaderResources
    task_group: TaskGroup
    metrics: EpochMetrics
    consumer_portal: LoopPortal | None  # None if the consumer iterates synchronously
    consumer_contexts: dict[StageId, object]
    max_buffer_bytes: int  # for each node
    has_memory_limit: bool  # the user chose `max_buffer_bytes`
    open_node: Callable[[EpochRuntime, Node, StreamRequest], ChunkStream]
    abort: Callable[[Exception], object]  # fails the epoch
    stage_portal: LoopPortal | None = None  # `consumer_portal`, if the stages run on its loop
    local_partition_count: int = 1  # the number of streams of each node, which share its workers
    rate_limiters: dict[StageId, RateLimiter] = field(default_factory=dict)

    def make_context(self, step: Step, request: StreamRequest) -> RuntimeContext:
        return RuntimeContext(self.plan, step, request, self)

    def get_consumer_portal(self) -> LoopPortal:
        """Return the loop that the user iterates from, or the private loop if there is none."""
        return self.consumer_portal or self.resources.get_private_portal()

    @contextmanager
    def run_in_background(self, function: Callable[..., Awaitable[object]], *args: object) -> Iterator[None]:
        """Run a task until the block ends. It belongs to the epoch's task group, so the block may yield."""
        scope = anyio.CancelScope()

        async def run_task() -> None:
            with scope:
                try:
                    await function(*args)
                except anyio.get_cancelled_exc_class() as cancellation:
                    # The task group keeps the exception in a cycle, and its frames refer to chunks.
                    traceback.clear_frames(cancellation.__traceback__)
                    raise

        self.task_group.start_soon(run_task)
        try:
            yield
        finally:
            scope.cancel()

    def forward_in_background[T](
        self, stream: AsyncGenerator[T], sink: StreamSink[T]
    ) -> AbstractContextManager[None]:
        """Move `stream` to `sink` until the block ends."""
        if self.stage_portal:
            return forward_eagerly(stream, sink, self.stage_portal)

        async def forward_items() -> None:
            sink.finish(await forward_stream(stream, sink.consume, sink.has_capacity, sink.capacity_changed))

        return self.run_in_background(forward_items)


@dataclass(frozen=True)
class RuntimeContext(StepContext):
    """See `StageContext` for the members that ops use. The others are for the runtime's nodes."""

    epoch: EpochRuntime

    @property
    def loader_seed(self) -> int:
        return self.epoch.seed

    @property
    def epoch_token(self) -> object:
        return self.epoch

    @property
    def max_buffer_bytes(self) -> int:
        return self.epoch.max_buffer_bytes

    @property
    def allows_read_ahead(self) -> bool:
        return not (self.request.is_lazy or self.step.output_properties.is_latency_sensitive)

    @property
    def is_preview(self) -> bool:
        return self.epoch.resources.is_preview

    @property
    def consumer_context(self) -> Any:
        return self.epoch.consumer_contexts.get(self.step.id)

    @property
    def input_streams(self) -> list[OpenStream]:
        return [partial(self.epoch.open_node, self.epoch, node) for node in self.get_input_nodes()]

    @property
    def metrics(self) -> StageMetrics:
        if self.request.replacement_source is not None:
            # Such a stream mostly waits for a failure, which would distort the stage's times.
            return StageMetrics()
        return self.epoch.metrics.stages[self.step.id]

    @property
    def selects_by_key(self) -> bool:
        return self.request.skips.aligns_positions and self.step in self.plan.skip_routes.key_selecting_steps

    @property
    def is_consumer_async(self) -> bool:
        return self.epoch.consumer_portal is not None

    def get_consumer_portal(self) -> LoopPortal:
        return self.epoch.get_consumer_portal()

    def list_skipping_stages(self) -> list[str]:
        return self.plan.skip_routes.list_upstream_keys(self.step)

    def get_resource[T: Closeable](self, key: Hashable, create: Callable[[], T]) -> T:
        return self.epoch.resources.get_resource(key, create)

    def make_error(self, cause: BaseException, key: IntArray | None = None, sample: Any = None) -> StageError:
        error = super().make_error(cause, key, sample)
        if self.request.delivery_tracker and key is not None:
            self.request.delivery_tracker.record_failed_key(error, key)
        return error

    def make_reorder_tracker(self, key_suffix: str = "") -> ReorderTracker:
        if self.input_properties.tracks_delivery:
            return DeliveryReorderTracker(self.state_key + key_suffix)
        upstream = self.input_properties
        by_key = bool(upstream.nondeterminism) and not upstream.unresumable_reason
        return ReorderTracker(
            self.state_key + key_suffix, self.request.state, by_key=by_key, stage_key=self.state_key
        )

    def run_in_background(
        self, function: Callable[..., Awaitable[object]], *args: object
    ) -> AbstractContextManager[None]:
        return self.epoch.run_in_background(function, *args)

    def forward_in_background[T](
        self, stream: AsyncGenerator[T], sink: StreamSink[T]
    ) -> AbstractContextManager[None]:
        return self.epoch.forward_in_background(stream, sink)

    async def run_blocking[T](
        self,
        function: Callable[[], T],
        describe_sample: Callable[[], str] = str,
        *,
        thread_count: int = 1,
        pool_name: str = "",
    ) -> T:
        runner = self.get_runner(pool_name, thread_count)
        metrics = self.metrics
        metrics.executor_name = "reader"
        metrics.parallelism = thread_count
        start_time = perf_counter()

        async def get_activity() -> Activity:
            return self.make_activity(start_time, describe_sample())

        metrics.call_time.start()
        try:
            with self.epoch.metrics.register_stall_probe(get_activity):
                return await runner.run(function)
        finally:
            metrics.call_time.stop()
            if tracer := self.epoch.metrics.get_tracer():
                tracer.record_concurrent_call(self.step.op.name, start_time, perf_counter())

    def get_runner(self, pool_name: str = "", thread_count: int = 1) -> BlockingRunner:
        return self.epoch.resources.get_runner((self.step.id, pool_name), thread_count)

    def get_rate_limiter(self) -> RateLimiter | None:
        """Return the limiter for this stage's `rate`, which all passes and partitions of the epoch share."""
        rate = self.step.op.options.rate
        if not rate:
            return None
        return self.epoch.rate_limiters.setdefault(self.step.id, RateLimiter(rate))

    def get_portal(self) -> LoopPortal:
        """Return the loop for this stage's coroutines."""
        if self.step.op.options.executor == "thread":
            return self.epoch.resources.get_private_portal()
        return self.epoch.get_consumer_portal()

    def start_user_task(self, function: TaskFunction, on_abort: Callable[[Exception], object]) -> TaskHandle:
        """Start a task that runs the user's code on this stage's loop. See `LoopPortal.start_task`."""

        async def run_task(handle: TaskHandle) -> None:
            with record_opened_files(self.request.file_log):
                await function(handle)

        return self.get_portal().start_task(run_task, on_abort)

    def open_upstream(self, node: Node, request: StreamRequest) -> ChunkStream:
        """Open `node`, and measure it as this stage's input."""
        return measure_input(self.epoch.open_node(self.epoch, node, request), self.metrics)

    def make_activity(self, start_time: float, sample_description: str) -> Activity:
        if not sample_description:
            return Activity(start_time, self.step.op.name)
        return Activity(start_time, f"{self.step.op.name} on {sample_description}")

    @property
    def _is_early_output_harmless(self) -> bool:
        """Whether outputs whose order is already determined can neither delay others nor start user code."""
        is_observable = self.source_hints.precedes_costly_stage or self.step.output_properties.tracks_delivery
        return not (self.request.is_lazy or is_observable)

    def split_by_demand(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield `chunk`: whole if later stages may process it early, and else in the sizes that are demanded."""
        if (self.allows_read_ahead or self._is_early_output_harmless) and len(chunk):
            yield chunk
            return
        offset = 0
        while offset < len(chunk):
            part = chunk.slice(offset, offset + self.request.demand.sample_count)
            offset += len(part)
            yield part
