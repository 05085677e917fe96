"""The environment of inline stages, which run on a thread of the user's process.

Their user code gets the random numbers that it would in a worker. A draw is a call of a random number generator.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from pipeline.data.slab_pool import SlabPool
from pipeline.ops.base import Trait
from pipeline.tasks.runner import TaskRunner
from pipeline.tasks.task import SeedingMode, TaskResult
from pipeline.util.errors import PipelineError
from pipeline.util.running_clock import wait_for_future
from pipeline.util.thread_pool import DaemonThreadPool
from pipeline.workers.captured_rngs import CapturedRngCache
from pipeline.workers.consumer_state import ConsumerState
from pipeline.workers.environment import SampleFn, WorkerEnvironment
from pipeline.workers.inline_seeding import InlineSeeder, NativeDrawProbe, UserCall
from pipeline.workers.native_draw_watch import watch_native_draws
from pipeline.workers.native_draws import WatchedStage
from pipeline.workers.rng_switcher import get_current_rng_context


class InlineEnvironment(WorkerEnvironment):
    """Runs the tasks of one `FusedStages`. After a stage's first calls, only calls that draw have any overhead."""

    def __init__(self, slab_pool: SlabPool, consumer_state: ConsumerState) -> None:
        super().__init__(slab_pool)
        self._consumer_state = consumer_state
        self._rng_cache = CapturedRngCache()
        self._probes: defaultdict[int, NativeDrawProbe] = defaultdict(NativeDrawProbe)  # by stage index
        self._watched_stage: WatchedStage | None = None

    def bind_task(self, runner: TaskRunner) -> Callable[[], TaskResult]:
        if not runner.stages.calls_user_code:
            return runner.run
        if self._watched_stage is None:
            ops = [step.op for step in runner.stages.steps if Trait.CALLS_USER_CODE in step.op.traits]
            self._watched_stage = WatchedStage(" or ".join(op.name for op in ops))
        return partial(self._run_seeded_task, runner, self._watched_stage, self._consumer_state.epoch_number)

    def detect_global_draws(self, runner: TaskRunner) -> bool:
        is_forbidden = runner.task.seeding_mode is SeedingMode.FORBID
        return is_forbidden and runner.stages.calls_user_code and _get_seeder().detect_draws()

    def wrap_call(self, runner: TaskRunner, stage_index: int, function: SampleFn) -> SampleFn:
        probe = self._probes[stage_index]
        calls_user_code = Trait.CALLS_USER_CODE in runner.stages.steps[stage_index].op.traits
        if not calls_user_code or not (probe.remaining_call_count or probe.has_native_draws):
            return super().wrap_call(runner, stage_index, function)

        def call_with_probe(sample: object) -> object:
            return _get_seeder().call_with_probe(probe, function, sample)

        return super().wrap_call(runner, stage_index, call_with_probe)

    def reseed_generators(self, seed: int) -> None:
        _get_seeder().replace_seed(seed)

    def _run_seeded_task(self, runner: TaskRunner, stage: WatchedStage, epoch_number: int) -> TaskResult:
        rngs_by_stage = self._rng_cache.find_rngs(runner.stages, epoch_number)
        contexts = [runner.make_sample_context(index) for index in range(len(rngs_by_stage))]

        def get_call() -> UserCall:
            stage_index = runner.stage_index
            seed = contexts[stage_index].get_seed()
            return UserCall(seed, rngs_by_stage[stage_index], (runner.sample_index, runner.attempt))

        seeder = InlineSeeder(
            self._consumer_state,
            epoch_number,
            [captured for stage_rngs in rngs_by_stage for captured in stage_rngs],
            get_call,
            records_draws=runner.task.seeding_mode is SeedingMode.FORBID,
        )
        errors: list[PipelineError] = []
        with seeder.activate(), watch_native_draws(stage, seeder, errors.append):
            result = runner.run()
        if errors:
            raise errors[0]
        return result

    def _run_on_pool(
        self, pool: DaemonThreadPool, call: Callable[[], object], timeout: float
    ) -> Future[object]:
        seeder = get_current_rng_context()
        if not isinstance(seeder, InlineSeeder):
            return super()._run_on_pool(pool, call, timeout)
        child = seeder.make_child(seeder.get_call(), records_draws=seeder.records_draws)

        def call_with_seeder() -> object:
            with child.activate():
                return call()

        future = pool.submit(call_with_seeder)
        # A draw blocks until the consumer waits for its next item. That time does not count toward `timeout`.
        wait_for_future(future, timeout, lambda: child.wait_seconds)
        seeder.add_draws(child)
        return future


def _get_seeder() -> InlineSeeder:
    seeder = get_current_rng_context()
    assert isinstance(seeder, InlineSeeder)
    return seeder
