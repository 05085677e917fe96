"""A workload type that compares every iteration interface and executor with torch, for many inputs."""

import asyncio
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from benchmarks.consumer import Consumer, EpochFn, measure_rate
from benchmarks.outputs import SAME_BATCHES, Check, read_batch
from benchmarks.peers import CORE_COUNT, make_torch_epoch

if TYPE_CHECKING:
    from pipeline import Loader, Pipeline

TORCH_SINGLE_PROCESS = "torch"
TORCH_WITH_WORKERS = "torch, workers"
# The torch baseline of each Headrace mode. None selects the faster of the two.
MODE_BASELINES = {
    "for": None,
    "asyncio": None,
    "uvloop": None,
    "trio": None,
    "inline": TORCH_SINGLE_PROCESS,
    "thread": TORCH_SINGLE_PROCESS,
    "process": TORCH_WITH_WORKERS,
}


@dataclass(frozen=True)
class Case:
    build_pipeline: Callable[..., Pipeline]  # accepts `executor=`
    dataset: object
    torch_arguments: dict[str, object]
    check: Check = SAME_BATCHES


@dataclass
class CaseResult:
    medians: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    def get_speedup(self, mode: str) -> float:
        baseline = MODE_BASELINES[mode]
        if baseline:
            return self.medians[mode] / self.medians[baseline]
        return self.medians[mode] / max(self.medians[TORCH_SINGLE_PROCESS], self.medians[TORCH_WITH_WORKERS])


@dataclass
class Matrix:
    description: str
    cases: dict[str, Callable[[], Case]] = field(default_factory=dict)

    def run_cases(self, round_count: int, min_seconds: float, name_filter: str = "") -> dict[str, CaseResult]:
        results = {}
        for name in filter(lambda name: name_filter in name, self.cases):
            with tempfile.TemporaryDirectory() as directory, chdir(directory), ExitStack() as stack:
                try:
                    epoch_readers = dict(_build_epoch_readers(self.cases[name](), stack))
                except ValueError as error:
                    results[name] = CaseResult(failure=str(error))
                    continue
                rates = [
                    [measure_rate(read_epoch, min_seconds / 4)[0] for read_epoch in epoch_readers.values()]
                    for _ in range(round_count)
                ]
                medians = map(statistics.median, zip(*rates, strict=True))
                results[name] = CaseResult(dict(zip(epoch_readers, medians, strict=True)))
                del epoch_readers  # stops torch's workers
        return results


def _build_epoch_readers(case: Case, stack: ExitStack) -> Iterator[tuple[str, Callable[[], int]]]:
    """Yield each contender's name and a function that reads one epoch and returns its sample count.

    Each loader first runs a warm-up epoch. Raise `ValueError` if Headrace's output differs from torch's.
    """
    import trio
    import uvloop

    from pipeline import Loader

    warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork")
    consumer = Consumer()
    for name, workers in ((TORCH_SINGLE_PROCESS, 0), (TORCH_WITH_WORKERS, CORE_COUNT)):
        epoch_fn = make_torch_epoch(case.dataset, workers, **case.torch_arguments)
        expected = consumer.record_output(epoch_fn, case.check)
        yield name, partial(_count_samples, epoch_fn)

    def open_checked_loader(**options: str) -> Loader:
        loader = stack.enter_context(Loader(case.build_pipeline(**options)))
        if not consumer.record_output(loader.__iter__, case.check).matches_output(case.check, expected):
            raise ValueError(f"expected {case.check.description} as from torch, but the outputs differ")
        return loader

    loader = open_checked_loader()

    async def count_samples_async() -> int:
        return sum([read_batch(batch) async for batch in loader])

    yield "for", partial(_count_samples, loader.__iter__)
    for name, loop_factory in (("asyncio", None), ("uvloop", uvloop.new_event_loop)):
        runner = stack.enter_context(asyncio.Runner(loop_factory=loop_factory))
        yield name, lambda runner=runner: runner.run(count_samples_async())
    yield "trio", partial(trio.run, count_samples_async)
    for executor in ("inline", "thread", "process"):
        yield executor, partial(_count_samples, open_checked_loader(executor=executor).__iter__)


def _count_samples(epoch_fn: EpochFn) -> int:
    return sum(map(read_batch, epoch_fn()))
