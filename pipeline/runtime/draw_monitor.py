"""Detecting whether fused stages draw random numbers from `random` or `numpy.random`, and so need seeding."""

from pipeline.ops.context import StreamRequest
from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import SeedingMode, TaskResult

# Seeding stops after this many samples without a draw. A later task that does draw runs again, with seeding.
_PROBED_SAMPLE_COUNT = 64


class DrawMonitor:
    def __init__(self) -> None:
        self._has_draws = False
        self._sample_count = 0

    def choose_mode(self, stages: FusedStages, request: StreamRequest) -> SeedingMode:
        if request.make_draw_error:
            return SeedingMode.FORBID
        # An iterator's task is always seeded, because running it again would replay the whole iterator.
        if self._has_draws or stages.is_sequential:
            return SeedingMode.SEED
        if self._sample_count < _PROBED_SAMPLE_COUNT:
            return SeedingMode.PROBE
        return SeedingMode.VERIFY

    def record_result(self, result: TaskResult) -> None:
        self._has_draws |= result.has_global_draws
        self._sample_count += result.input_count
