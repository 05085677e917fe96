"""The executors, threads and other resources that a loader keeps across epochs."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, cast

from anyio.abc import TaskGroup

from pipeline.data.slab_pool import SlabPool
from pipeline.executors.base import Executor
from pipeline.executors.thread import BlockingRunner, CallerThreadRunner, ThreadExecutor, ThreadRunner
from pipeline.ops.context import Closeable
from pipeline.ops.stage_id import StageId
from pipeline.planning.nodes import PrefetchNode, SegmentNode
from pipeline.planning.plan import Plan
from pipeline.runtime.draw_monitor import DrawMonitor
from pipeline.runtime.portal import LoopPortal, PrivateLoop
from pipeline.runtime.task_sizer import TaskSizer
from pipeline.util.errors import PipelineError
from pipeline.workers._compat import get_max_workers
from pipeline.workers.consumer_state import ConsumerState
from pipeline.workers.environment import WorkerEnvironment
from pipeline.workers.inline_environment import InlineEnvironment
from pipeline.workers.instance_copying import register_instance_copier
from pipeline.workers.launch import ForkServerFactory

# Each worker has this many slabs (reusable batch buffers), and one more for each item that a `prefetch` may hold.
_BASE_SLAB_COUNT = 16
_SLABS_PER_PARTITION = 3  # two tasks, and the chunk that waits for the partition's turn
_MAX_SLAB_COUNT = 128
_MIN_THREAD_COUNT = 4
_JOIN_TIMEOUT_SECONDS = 0.5  # a thread that is still in user code after this time is abandoned


class ExecutorSummary(NamedTuple):
    name: str
    parallelism: int  # the number of tasks that can run at once, or 0 if a cluster decides that


class PassSize(NamedTuple):
    sample_count: int = 0
    chunk_count: int = 0


def summarize_executor(segment: SegmentNode, worker_count: int) -> ExecutorSummary:
    core_count = os.process_cpu_count() or 1
    match segment.executor:
        case "process" if worker_count:
            return ExecutorSummary("process", min(worker_count, segment.concurrency or worker_count))
        case "ray":
            return ExecutorSummary("ray", segment.concurrency or 0)
        case "thread":
            return ExecutorSummary("thread", segment.concurrency or max(_MIN_THREAD_COUNT, core_count))
        case str():
            return ExecutorSummary("inline", 1)
    return ExecutorSummary("executor", segment.concurrency or get_max_workers(segment.executor) or core_count)


@contextmanager
def open_server_factory(plan: Plan, worker_count: int) -> Iterator[ForkServerFactory | None]:
    """Start the fork server and yield its factory, or yield None if no stage runs in a worker process."""
    segments = [segment for segment in plan.segments if segment.executor == "process"]
    if not worker_count or not segments:
        yield None
        return
    modules = {type(step.op).__module__ for segment in segments for step in segment.stages.steps}
    with closing(ForkServerFactory(sorted(modules))) as server_factory:
        yield server_factory


class LoaderResources:
    """Worker pools start at once, and everything else on first use. If given, `peek_runner` runs all tasks."""

    def __init__(
        self,
        plan: Plan,
        worker_count: int,
        server_factory: ForkServerFactory | None,
        task_group: TaskGroup,
        peek_runner: CallerThreadRunner | None,
        consumer_state: ConsumerState,
    ) -> None:
        self.instance_copier = register_instance_copier(plan.steps, [each.stages for each in plan.segments])
        self.consumer_state = consumer_state
        self.task_group = task_group  # of the engine, and not of one epoch
        self.task_sizers: defaultdict[SegmentNode, TaskSizer] = defaultdict(TaskSizer)
        self.draw_monitors: defaultdict[SegmentNode, DrawMonitor] = defaultdict(DrawMonitor)
        self.completed_passes: dict[StageId, PassSize] = {}  # the latest of each iterator
        self._peek_runner = peek_runner
        prefetch_count = sum(node.capacity for node in plan.nodes if isinstance(node, PrefetchNode))
        partition_slab_count = _SLABS_PER_PARTITION * (plan.partition_count or 0)
        self._slab_count = min(_BASE_SLAB_COUNT + prefetch_count + partition_slab_count, _MAX_SLAB_COUNT)
        self._runners: dict[Hashable, ThreadRunner] = {}
        self._resources: dict[Hashable, Closeable] = {}
        self._private_loop: PrivateLoop | None = None
        self._executors: dict[Hashable, Executor] = {}
        self._is_closed = False
        if server_factory:
            self._start_process_pool(plan, worker_count, server_factory, task_group)
        if not peek_runner:
            self._start_ray_pool(plan, task_group)

    @property
    def is_preview(self) -> bool:
        return self._peek_runner is not None

    def start_epoch(self) -> None:
        for executor in self._executors.values():
            executor.start_epoch()

    def get_executor(self, segment: SegmentNode) -> Executor:
        if isinstance(segment.executor, str) and segment.executor in self._executors:
            return self._executors[segment.executor]
        if segment not in self._executors:
            self._executors[segment] = self._create_executor(segment)
        return self._executors[segment]

    def get_collation_executor(self, segment: SegmentNode) -> Executor:
        """Return the executor that collates the batches of `segment` that were made in several tasks."""
        key = (segment, "collate")
        if key not in self._executors:
            environment = WorkerEnvironment(SlabPool(self._slab_count))
            self._executors[key] = ThreadExecutor(self.get_runner(key), environment, "inline")
        return self._executors[key]

    def get_runner(self, key: Hashable, thread_count: int = 1) -> BlockingRunner:
        """Return the threads for the blocking calls of `key`."""
        if self._peek_runner:
            return self._peek_runner
        self._check_open()
        if key not in self._runners:
            self._runners[key] = ThreadRunner(thread_count)
        return self._runners[key]

    def get_resource[T: Closeable](self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._resources:
            self._resources[key] = create()
        return cast(T, self._resources[key])

    def get_private_portal(self) -> LoopPortal:
        self._check_open()
        if self._private_loop is None:
            self._private_loop = PrivateLoop()
        return self._private_loop.portal

    def _check_open(self) -> None:
        """Start no thread for a stage on the consumer's loop, which ends only after `close` has returned."""
        if self._is_closed:
            raise PipelineError("the loader was closed in mid-epoch")

    def close(self) -> None:
        self._is_closed = True
        threads = [thread for runner in list(self._runners.values()) for thread in runner.close()]
        if self._private_loop:
            threads += self._private_loop.close()
        for executor in list(self._executors.values()):
            threads += executor.close()
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        while self._resources:
            _, resource = self._resources.popitem()
            resource.close()

    def _start_process_pool(
        self, plan: Plan, worker_count: int, server_factory: ForkServerFactory, task_group: TaskGroup
    ) -> None:
        from pipeline.executors.process import ProcessExecutor

        stages = [segment.stages for segment in plan.segments if segment.executor == "process"]
        runner = self.get_runner("snapshot")
        self._executors["process"] = ProcessExecutor(
            stages, worker_count, self._slab_count, server_factory, runner, task_group
        )

    def _start_ray_pool(self, plan: Plan, task_group: TaskGroup) -> None:
        segments = [segment for segment in plan.segments if segment.executor == "ray"]
        if not segments:
            return
        from pipeline.executors.ray.executor import RayExecutor

        limits = [segment.concurrency or 0 for segment in segments]
        max_actors = sum(limits) if all(limits) else None
        stages = [segment.stages for segment in segments]
        self._executors["ray"] = RayExecutor(stages, max_actors, self._slab_count, task_group)

    def _create_executor(self, segment: SegmentNode) -> Executor:
        if not isinstance(segment.executor, str) and not self._peek_runner:
            from pipeline.executors.futures import FuturesExecutor

            return FuturesExecutor(segment.executor, segment.concurrency, self._slab_count)
        slab_pool = SlabPool(self._slab_count)
        if segment.executor == "thread":
            runner = self.get_runner(segment, summarize_executor(segment, 0).parallelism)
            return ThreadExecutor(runner, WorkerEnvironment(slab_pool), "thread")
        return ThreadExecutor(
            self.get_runner(segment), InlineEnvironment(slab_pool, self.consumer_state), "inline"
        )
