"""A contender's measured results, and the performance targets for Headrace's results."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

type Measurement = float | dict[str, float]


@dataclass
class Result:
    role: str
    settings: dict[str, object] = field(default_factory=dict)
    round_values: list[float] = field(default_factory=list)  # one for each round
    details: dict[str, list[float]] = field(default_factory=dict)  # secondary metrics, by column heading
    peak_bytes: int = 0
    sample_count: int = 0  # this and the CPU seconds are totals over the rounds
    total_cpu_seconds: float = 0.0
    consumer_cpu_seconds: float = 0.0
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.round_values)

    def get_detail_median(self, heading: str) -> float:
        return statistics.median(self.details[heading])

    def add_measurement(self, measurement: Measurement, unit: str) -> None:
        metrics = dict(measurement) if isinstance(measurement, dict) else {unit: measurement}
        self.round_values.append(metrics.pop(unit))
        for heading, value in metrics.items():
            self.details.setdefault(heading, []).append(value)


type Results = dict[str, Result]


@dataclass(frozen=True)
class Target:
    """Bounds on `compute_value(result, all_results)`, for `contender_name` or else every Headrace contender."""

    description: str
    compute_value: Callable[[Result, Results], float]
    value_format: str
    min_value: float = float("-inf")
    max_value: float = float("inf")
    contender_name: str | None = None
    baseline_name: str | None = None  # the contender that the summary compares `contender_name` with


def expect_speedup(factor: float, name: str | None = None, *, contender_name: str | None = None) -> Target:
    """Return a target of at least `factor` times the rate of contender `name`, or of the fastest peer."""

    def compute_ratio(ours: Result, results: Results) -> float:
        if name:
            return ours.median / results[name].median
        return ours.median / max(result.median for result in results.values() if result.role == "peer")

    return Target(
        f"{factor:g}x {name or 'the best peer'}",
        compute_ratio,
        "{:.2f}x",
        min_value=factor,
        contender_name=contender_name,
        baseline_name=name,
    )


def expect_fraction_of_limit(limit: float, fraction: float, *, contender_name: str | None = None) -> Target:
    """Return a target of at least `fraction` of `limit`, the theoretical maximum rate."""
    description = f"{fraction:.0%} of the limit, {limit:,.0f}"
    return Target(
        description,
        lambda ours, _: ours.median / limit,
        "{:.1%}",
        min_value=fraction,
        contender_name=contender_name,
    )


def expect_at_most(
    limit: float, unit: str, *, above: str | None = None, contender_name: str | None = None
) -> Target:
    """Return a target of at most `limit`, after subtracting the median of contender `above` if it is given."""

    def compute_excess(ours: Result, results: Results) -> float:
        if above:
            return ours.median - results[above].median
        return ours.median

    description = f"at most {limit:g} {unit}"
    if above:
        description += f" above {above}"
    return Target(
        description,
        compute_excess,
        f"{{:,.0f}} {unit}",
        max_value=limit,
        contender_name=contender_name,
        baseline_name=above,
    )


def expect_less_memory(name: str) -> Target:
    def compute_ratio(ours: Result, results: Results) -> float:
        return ours.peak_bytes / results[name].peak_bytes

    return Target(f"less memory than {name}", compute_ratio, "{:.2f}x", max_value=1)


def expect_consumer_cpu_under(fraction: float) -> Target:
    description = f"under {fraction:.0%} of the CPU time in the user's process"
    return Target(
        description,
        lambda ours, _: ours.consumer_cpu_seconds / ours.total_cpu_seconds,
        "{:.1%}",
        max_value=fraction,
    )
