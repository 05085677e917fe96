"""A workload type that runs many short pipelines in this process, each against a baseline generator."""

import inspect
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from benchmarks.consumer import Consumer, EpochFn
from benchmarks.outputs import SAME_BATCHES, Check
from benchmarks.targets import Result

if TYPE_CHECKING:
    from pipeline import Pipeline


@dataclass(frozen=True)
class Pair:
    input_description: str
    build_pipeline: Callable[[], Pipeline]
    baseline: EpochFn
    check: Check
    one_shot: bool


@dataclass
class PairResult:
    ours: Result = field(default_factory=lambda: Result("ours"))
    baseline: Result = field(default_factory=lambda: Result("reference"))
    failure: str | None = None

    @property
    def ratio(self) -> float:
        return self.ours.median / self.baseline.median


@dataclass
class Pairs:
    """The targets apply to the ratios of each pipeline's rate to that of its baseline generator."""

    description: str
    min_geometric_mean: float
    min_ratio: float
    pairs: dict[str, Pair] = field(default_factory=dict)

    def register_baseline(
        self,
        name: str,
        input_description: str,
        build_pipeline: Callable[[], Pipeline],
        check: Check = SAME_BATCHES,
        *,
        one_shot: bool = False,
    ) -> Callable[[EpochFn], EpochFn]:
        """Return a decorator that registers a baseline generator of batches against `build_pipeline()`.

        The loader is iterated with `async for` if the baseline is an async generator, and otherwise with `for`.
        With `one_shot`, each epoch builds a new pipeline and loader, and the measured time includes that.
        """

        def add_pair(baseline: EpochFn) -> EpochFn:
            self.pairs[name] = Pair(input_description, build_pipeline, baseline, check, one_shot)
            return baseline

        return add_pair

    def run_cases(self, round_count: int, min_seconds: float, name_filter: str = "") -> dict[str, PairResult]:
        results = {name: PairResult() for name in self.pairs if name_filter in name}
        consumer = Consumer()
        with tempfile.TemporaryDirectory() as directory, chdir(directory), consumer.async_runner:
            for name, result in results.items():
                try:
                    _measure_pair(self.pairs[name], result, consumer, round_count, min_seconds / 8)
                except Exception as error:
                    print(f"{name} failed", file=sys.stderr)
                    traceback.print_exception(error)
                    result.failure = f"{type(error).__name__}: {error}".splitlines()[0]
        return results


def _measure_pair(
    pair: Pair, result: PairResult, consumer: Consumer, round_count: int, min_seconds: float
) -> None:
    from pipeline import Loader

    def iterate_new_loader() -> Iterator[object]:
        with Loader(pair.build_pipeline()) as loader:
            yield from loader

    with Loader(pair.build_pipeline()) as loader:
        epoch_fn: EpochFn
        if pair.one_shot:
            epoch_fn = iterate_new_loader
        elif inspect.isasyncgenfunction(pair.baseline):
            epoch_fn = loader.__aiter__
        else:
            epoch_fn = loader.__iter__
        # The compared epoch is also the warm-up.
        actual = consumer.record_output(epoch_fn, pair.check)
        expected = consumer.record_output(pair.baseline, pair.check)
        if not actual.matches_output(pair.check, expected):
            raise ValueError(f"expected {pair.check.description} from both, but the outputs differ")
        for _ in range(round_count):
            result.ours.round_values.append(consumer.time_epochs(epoch_fn, min_seconds)[0])
            result.baseline.round_values.append(consumer.time_epochs(pair.baseline, min_seconds)[0])
