"""Workload definitions and their measurement."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import torch

type EpochFunction = Callable[[], float]
"""Runs one epoch and returns its rate, in the workload's unit."""


@dataclass(frozen=True)
class Settings:
    photo_paths: list[Path]
    scratch_directory: Path
    worker_count: int
    epoch_scale: float

    def scale_count(self, count: int) -> int:
        """Return `count` multiplied by `epoch_scale`, with a minimum of 2."""
        return max(2, round(count * self.epoch_scale))


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[], AbstractContextManager[EpochFunction]]
    requires_cuda: bool = False


@dataclass(frozen=True)
class Ratio:
    """The median rate of `contender` divided by that of `baseline`. A target if `minimum` is set."""

    contender: Contender
    baseline: Contender
    minimum: float | None = None


@dataclass(frozen=True)
class Workload:
    description: str
    unit: str
    contenders: list[Contender]
    ratios: list[Ratio]


def measure_rate[Batch](batches: Iterable[Batch], consume: Callable[[Batch], float]) -> float:
    """Return the sum of `consume(batch)` over `batches` per second, including queued CUDA work."""
    synchronize_device()
    start_time = perf_counter()
    total = sum(map(consume, batches))
    synchronize_device()
    return total / (perf_counter() - start_time)


def synchronize_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_workload(workload: Workload, round_count: int) -> dict[str, list[float]]:
    """Return each runnable contender's rates in `round_count` interleaved epochs, after a warm-up epoch."""
    epoch_functions = {}
    with ExitStack() as stack:
        for contender in workload.contenders:
            if torch.cuda.is_available() or not contender.requires_cuda:
                run_epoch = stack.enter_context(contender.open())
                run_epoch()
                epoch_functions[contender.name] = run_epoch
        rates: dict[str, list[float]] = {name: [] for name in epoch_functions}
        for _ in range(round_count):
            for name, run_epoch in epoch_functions.items():
                rates[name].append(run_epoch())
    return rates


def compute_ratio(ratio: Ratio, rates: dict[str, list[float]]) -> float | None:
    """Return the value of `ratio`, or None if `rates` lacks one of its contenders."""
    if ratio.contender.name not in rates or ratio.baseline.name not in rates:
        return None
    return statistics.median(rates[ratio.contender.name]) / statistics.median(rates[ratio.baseline.name])
