"""The records that `Loader.stats` returns."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.diagnostics.bottleneck import CONSUMER_NAME
from pipeline.diagnostics.plot import Bar, save_bar_chart
from pipeline.diagnostics.text_table import format_table

_HEADER = ("stage", "runs on", "in", "out", "busy s", "waiting s", "queue", "failures", "retries", "restarts")


@dataclass(frozen=True)
class StageStats:
    """What one stage did. Times are in seconds."""

    id: str
    name: str
    where: str  # the executor
    lanes: int  # the number of calls that can run at once
    samples_in: int
    samples_out: int
    busy: float  # summed over its workers, threads or concurrent calls
    waiting: float  # for input
    queue_fill: float | None  # the mean occupancy of its output queue, from 0 to 1
    failures: int
    retries: int
    restarts: int
    task_count: int  # the number of tasks or chunks, each of which has one or more samples
    latency_p50: float | None  # the stage's time for one task or chunk; None if `task_count` is 0
    latency_p99: float | None


@dataclass(frozen=True, repr=False)
class Stats:
    """What one epoch has done so far. Iterate or index it for each stage's record."""

    epoch: int
    batches: int
    seconds: float
    first_batch: float  # seconds until the first batch
    consumer_waited: float  # seconds, after the first batch
    consumer_wait_p50: float | None  # seconds for one batch after the first; None until there is one
    consumer_wait_p99: float | None
    queue_fill: float | None  # the mean occupancy of the consumer's queue, from 0 to 1
    stages: tuple[StageStats, ...]
    bottleneck: str | None  # a stage's name, "consumer", or None before anything has run
    advice: str

    def __iter__(self) -> Iterator[StageStats]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, stage: int | str) -> StageStats:
        """Return a stage's record by index, or that of the first stage with this name."""
        if isinstance(stage, int):
            return self.stages[stage]
        for record in self.stages:
            if record.name == stage:
                return record
        raise KeyError(stage)

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as JSON values, with a list of dicts for `stages`. No number is NaN or infinite.

        Example:
            >>> import stages as st
            >>> from pipeline import Loader
            >>> with Loader(st.source(range(8)) | st.batch(4)) as loader:
            ...     batches = list(loader)
            ...     report = loader.stats().to_dict()
            >>> report["batches"], report["stages"][0]["samples_out"]
            (2, 8)
        """
        return asdict(self) | {"stages": [asdict(record) for record in self.stages]}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of each stage's utilization. This needs the `ui` extra.

        Args:
            path: the image file to write. Its suffix chooses the format.

        Raises:
            ModuleNotFoundError: matplotlib is not installed.
        """
        seconds = max(self.seconds, 1e-9)
        bars = []
        for record in self.stages:
            label = f"{record.name} ({_format_executor(record)})"
            bars.append(Bar(label, record.busy / record.lanes / seconds, record.name == self.bottleneck))
        consumer_seconds = self.seconds - self.first_batch - self.consumer_waited
        bars.append(Bar("your loop", consumer_seconds / seconds, self.bottleneck == CONSUMER_NAME))
        axis_label = f"busy, for each worker, in % of epoch {self.epoch}'s {self.seconds:.2f} s"
        save_bar_chart(bars, self.advice, axis_label, path)

    def __repr__(self) -> str:
        table = format_table([_HEADER, *map(_format_row, self.stages)], left_aligned_count=2)
        summary = (
            f"Epoch {self.epoch}: {self.batches:,} batches in {self.seconds:.2f} s. The first took "
            f"{self.first_batch:.2f} s, and after it the consumer waited {self.consumer_waited:.2f} s."
        )
        return "\n".join([table, summary, self.advice])


def _format_executor(record: StageStats) -> str:
    if record.lanes > 1:
        return f"{record.where} x{record.lanes}"
    return record.where


def _format_row(record: StageStats) -> list[str]:
    depth = record.id.count(".") // 2  # each level of nesting adds a stage number and an input index
    return [
        "  " * depth + record.name,
        _format_executor(record),
        f"{record.samples_in:,}",
        f"{record.samples_out:,}",
        f"{record.busy:.2f}",
        f"{record.waiting:.2f}",
        "" if record.queue_fill is None else f"{record.queue_fill:.0%}",
        f"{record.failures:,}",
        f"{record.retries:,}",
        f"{record.restarts:,}",
    ]
