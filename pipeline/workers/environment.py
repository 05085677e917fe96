"""The services that a task gets from the process in which it runs.

A draw is a call of a random number generator. `SeedingMode` says whether draws are seeded, detected or forbidden.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

from pipeline.data.slab_pool import SlabPool
from pipeline.ops.base import Trait
from pipeline.planning.steps import FusedStages
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import SeedingMode, Task, TaskResult, UnrecoverableError
from pipeline.util.running_clock import wait_for_future
from pipeline.util.thread_pool import DaemonThreadPool, ThreadStartError
from pipeline.workers.captured_rngs import CapturedRng, CapturedRngCache, seed_captured_rngs
from pipeline.workers.instance_copying import InstanceCopier, get_instance_copier
from pipeline.workers.seeding import (
    TwisterDrawDetector,
    capture_twister_state,
    reseed_global_rngs,
    reseed_torch,
    set_task_rngs,
    watch_draws,
)

type SampleFn = Callable[[Any], Any]
type StreamState = dict[str, Any]


class WorkerEnvironment:
    """The environment of a thread pool in the user's process, which leaves the random generators alone."""

    is_remote = False

    def __init__(self, slab_pool: SlabPool) -> None:
        self.slab_pool = slab_pool
        # By `FusedStages.number` and partition index.
        self._streams: dict[tuple[int, int], tuple[int, StreamState]] = {}
        self._idle_pools: list[DaemonThreadPool] = []  # of one thread each, for calls with a timeout
        self._is_closed = False

    def bind_task(self, runner: TaskRunner) -> Callable[[], TaskResult]:
        """Return the function that runs the task in the current epoch, on any thread."""
        return runner.run

    def start_task(self, runner: TaskRunner) -> None:
        """Prepare for the task that `runner` is about to run."""

    def get_instance_copier(self, stages: FusedStages) -> InstanceCopier | None:
        return get_instance_copier(stages)

    def detect_global_draws(self, runner: TaskRunner) -> bool:
        return False

    def get_stream_state(self, stages: FusedStages, task: Task) -> StreamState:
        """Return the state shared by the tasks of one iteration. A new `task.stream_id` discards the previous one."""
        key = (stages.number, task.partition_index)
        stream = self._streams.get(key)
        if stream is None or stream[0] != task.stream_id:
            stream = (task.stream_id, {})
            self._streams[key] = stream
        return stream[1]

    def wrap_call(self, runner: TaskRunner, stage_index: int, function: SampleFn) -> SampleFn:
        """Return `function` with the timeout of the stage at `stage_index` applied to each call."""
        options = runner.stages.steps[stage_index].op.options
        timeout = options.timeout
        if not timeout:
            return function

        def call_with_timeout(sample: object) -> object:
            # A thread cannot be interrupted, so the call runs on another thread that can be abandoned.
            pool = self._acquire_pool()
            call = partial(copy_context().run, function, sample)  # the context has a disk cache's file log
            try:
                future = self._run_on_pool(pool, call, timeout * runner.call_sample_count)
            except ThreadStartError as error:
                raise UnrecoverableError(error) from None  # `on_error` must not skip a sample for it
            except TimeoutError:
                pool.close()
                raise options.retry_policy.make_timeout_error() from None
            self._release_pool(pool)
            return future.result()

        return call_with_timeout

    def reseed_generators(self, seed: int) -> None:
        """Do nothing, because the global generators belong to the user."""

    def close(self) -> list[threading.Thread]:
        """Discard the stream states, and return the threads that are about to exit."""
        self._is_closed = True
        self._streams.clear()
        pools = self._idle_pools
        self._idle_pools = []
        threads = []
        for pool in pools:
            threads += pool.close()
        return threads

    def _run_on_pool(
        self, pool: DaemonThreadPool, call: Callable[[], object], timeout: float
    ) -> Future[object]:
        """Return the finished future of `call`. Raise TimeoutError after `timeout` seconds."""
        future = pool.submit(call)
        wait_for_future(future, timeout)
        return future

    def _acquire_pool(self) -> DaemonThreadPool:
        try:
            return self._idle_pools.pop()
        except IndexError:
            return DaemonThreadPool(1, "headrace-timeout")

    def _release_pool(self, pool: DaemonThreadPool) -> None:
        self._idle_pools.append(pool)
        if self._is_closed:
            self.close()


class RemoteEnvironment(WorkerEnvironment):
    """The environment in another process, which has its own copy of the stages and its own generators."""

    is_remote = True

    def __init__(self, slab_pool: SlabPool) -> None:
        super().__init__(slab_pool)
        self._source_epochs: dict[int, int] = {}
        self._draw_detector = TwisterDrawDetector()
        self._has_probed_draws = False  # a call has drawn, in a task whose mode is PROBE
        self._has_forbidden_draws: Callable[[], bool] | None = None  # set if the task's mode is FORBID
        self._rng_cache = CapturedRngCache()
        self._captured_rngs: list[list[CapturedRng]] = []  # for each stage of the current task

    def reset_stage_caches(self) -> None:
        """Make the next task call `set_epoch` and search for generators, because the stages have changed."""
        self._source_epochs.clear()
        self._rng_cache = CapturedRngCache()

    def start_task(self, runner: TaskRunner) -> None:
        stages = runner.stages
        epoch = runner.task.epoch
        if stages.source_op and self._source_epochs.get(stages.number) != epoch:
            stages.source_op.start_epoch(epoch)
            self._source_epochs[stages.number] = epoch
        self._has_probed_draws = False
        if runner.task.seeding_mode is SeedingMode.VERIFY and stages.calls_user_code:
            self._draw_detector.reset()
        self._captured_rngs = self._rng_cache.find_rngs(stages, epoch)
        set_task_rngs([captured.rng for stage_rngs in self._captured_rngs for captured in stage_rngs])
        self._has_forbidden_draws = None
        if runner.task.seeding_mode is SeedingMode.FORBID and stages.calls_user_code:
            reseed_global_rngs(0)
            self._has_forbidden_draws = watch_draws()

    def detect_global_draws(self, runner: TaskRunner) -> bool:
        if self._has_forbidden_draws:
            return self._has_forbidden_draws()
        if runner.task.seeding_mode is SeedingMode.VERIFY and runner.stages.calls_user_code:
            return self._draw_detector.has_drawn()
        return self._has_probed_draws

    def wrap_call(self, runner: TaskRunner, stage_index: int, function: SampleFn) -> SampleFn:
        return super().wrap_call(runner, stage_index, self._wrap_with_seeding(runner, stage_index, function))

    def reseed_generators(self, seed: int) -> None:
        if self._has_forbidden_draws is None:
            reseed_global_rngs(seed)
            seed_captured_rngs(self._captured_rngs[0], seed)  # only a source calls this

    def _wrap_with_seeding(self, runner: TaskRunner, stage_index: int, function: SampleFn) -> SampleFn:
        """If the stage runs user code, seed the generators from the sample's key (its identity) before each call."""
        if Trait.CALLS_USER_CODE not in runner.stages.steps[stage_index].op.traits:
            return function
        get_seed = runner.make_sample_context(stage_index).get_seed
        mode = runner.task.seeding_mode
        if mode is SeedingMode.FORBID:
            return function
        reseed_globals = reseed_torch if mode is SeedingMode.VERIFY else reseed_global_rngs
        captured_rngs = self._captured_rngs[stage_index]

        def reseed_all(seed: int) -> None:
            reseed_globals(seed)
            seed_captured_rngs(captured_rngs, seed)

        reseed = reseed_all if captured_rngs else reseed_globals

        def call_with_seed(sample: object) -> object:
            reseed(get_seed())
            return function(sample)

        def call_with_probe(sample: object) -> object:
            reseed(get_seed())
            seeded_state = capture_twister_state()
            try:
                return function(sample)
            finally:
                self._has_probed_draws |= capture_twister_state() != seeded_state

        return call_with_probe if mode is SeedingMode.PROBE else call_with_seed
