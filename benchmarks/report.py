"""Results as Markdown, for the terminal and for docs/benchmark-results.md."""

import os
import platform
import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import psutil

from benchmarks.matrix import MODE_BASELINES, TORCH_SINGLE_PROCESS, TORCH_WITH_WORKERS, CaseResult, Matrix
from benchmarks.pairs import PairResult, Pairs
from benchmarks.targets import Result, Results
from benchmarks.workload import Workload

PROJECT_ROOT = Path(__file__).parents[1]
DETAILS_PATH = Path("docs/benchmark-results.md")


def format_table(rows: Iterable[list[str]]) -> str:
    """Format `rows` as a Markdown table. The first row is the header. Columns with no values are omitted."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    header, *body = zip(*columns, strict=True)
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def format_result_row(name: str, result: Result, detail_headings: Iterable[str]) -> list[str]:
    if result.failure:
        return [name, "", "FAILED", "", "", "", "", *("" for _ in detail_headings)]
    label = name
    if result.role == "reference":
        label += " (not a peer)"
    settings = ", ".join(f"{key}={value}" for key, value in result.settings.items())
    value_range = peak_mib = cpu_per_1000_samples = consumer_cpu_fraction = ""
    if len(result.round_values) > 1:
        value_range = f"{min(result.round_values):,.0f} to {max(result.round_values):,.0f}"
    if result.peak_bytes:
        peak_mib = f"{result.peak_bytes / 2**20:,.0f}"
    if result.sample_count:
        cpu_per_1000_samples = f"{1000 * result.total_cpu_seconds / result.sample_count:.3g}"
        if result.total_cpu_seconds:
            consumer_cpu_fraction = f"{result.consumer_cpu_seconds / result.total_cpu_seconds:.1%}"
    row = [
        label,
        settings,
        f"{result.median:,.0f}",
        value_range,
        peak_mib,
        cpu_per_1000_samples,
        consumer_cpu_fraction,
    ]
    for heading in detail_headings:
        row.append(f"{result.get_detail_median(heading):,.0f}" if heading in result.details else "")
    return row


def format_target_rows(workload: Workload, results: Results) -> Iterator[list[str]]:
    for target in workload.targets:
        for name, result in results.items():
            if result.role == "ours" and target.contender_name in (None, name):
                value = target.compute_value(result, results)
                status = "met" if target.min_value <= value <= target.max_value else "missed"
                yield [target.description, name, target.value_format.format(value), status]


def format_workload_section(name: str, workload: Workload, results: Results) -> str:
    header = ["Contender", "Settings", workload.unit, "Range", "Peak MiB", "CPU s/1,000", "In user's process"]
    detail_headings = dict.fromkeys(heading for result in results.values() for heading in result.details)
    rows = [format_result_row(key, result, detail_headings) for key, result in results.items()]
    parts = [f"## {name}", workload.description, format_table([[*header, *detail_headings], *rows])]
    failures = [f"{key} failed with {result.failure}" for key, result in results.items() if result.failure]
    if failures or results.keys() != workload.contenders.keys():
        parts += [*failures, "The targets were not evaluated, because not every contender has a result."]
    else:
        parts.append(
            format_table(
                [["Target", "Contender", "Measured", "Status"], *format_target_rows(workload, results)]
            )
        )
        if workload.checks:
            parts.append(f"Outputs compared: {'; '.join(check.description for check in workload.checks)}.")
    return "\n\n".join(parts)


def format_pairs_section(name: str, workload: Pairs, results: dict[str, PairResult]) -> str:
    ratio_heading = f"{workload.min_ratio:g}x"
    rows = [["Case", "Samples", "Headrace", "Baseline", "Ratio", ratio_heading, "Outputs compared"]]
    for key, result in results.items():
        pair = workload.pairs[key]
        if result.failure:
            cells = ["", "", "", "FAILED", result.failure]
        else:
            cells = [
                f"{result.ours.median:,.0f}",
                f"{result.baseline.median:,.0f}",
                *format_ratio_cells(result.ratio, workload.min_ratio),
                pair.check.description,
            ]
        rows.append([f"`{key}`", pair.input_description, *cells])
    return "\n\n".join(
        [f"## {name}", workload.description, format_table(rows), format_pairs_targets(workload, results)]
    )


def format_ratio_cells(ratio: float, min_ratio: float) -> list[str]:
    return [f"{ratio:.2f}x", "met" if ratio >= min_ratio else "missed"]


def format_pairs_targets(workload: Pairs, results: dict[str, PairResult]) -> str:
    if results.keys() != workload.pairs.keys() or any(result.failure for result in results.values()):
        return "The targets were not evaluated, because not every case has a result."
    ratios = [result.ratio for result in results.values()]
    mean_cells = format_ratio_cells(geometric_mean(ratios), workload.min_geometric_mean)
    minimum_cells = format_ratio_cells(min(ratios), workload.min_ratio)
    return format_table(
        [
            ["Target", "Measured", "Status"],
            [f"geometric mean of at least {workload.min_geometric_mean:g}x", *mean_cells],
            [f"no case under {workload.min_ratio:g}x", *minimum_cells],
        ]
    )


def format_matrix_section(name: str, workload: Matrix, results: dict[str, CaseResult]) -> str:
    rows = [["Input", TORCH_SINGLE_PROCESS, TORCH_WITH_WORKERS, *MODE_BASELINES]]
    for key, result in results.items():
        if result.failure:
            rows.append([key, "FAILED", result.failure, *("" for _ in MODE_BASELINES)])
        else:
            peer_cells = (
                f"{result.medians[peer]:,.0f}" for peer in (TORCH_SINGLE_PROCESS, TORCH_WITH_WORKERS)
            )
            rows.append([key, *peer_cells, *(f"{result.get_speedup(mode):.2f}x" for mode in MODE_BASELINES)])
    return "\n\n".join([f"## {name}", workload.description, format_table(rows)])


def format_durations(seconds_by_workload: dict[str, float]) -> str:
    """Return a table of each workload's wall time, longest first, and the total."""
    durations = sorted(seconds_by_workload.items(), key=lambda item: item[1], reverse=True)
    durations.append(("Total", sum(seconds_by_workload.values())))
    return format_table(
        [["Workload", "Seconds"], *([name, f"{seconds:,.0f}"] for name, seconds in durations)]
    )


def describe_machine() -> str:
    cpu_model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in metadata.distributions()
    }
    config = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())
    project = config["project"]
    requirement_groups = [
        project["dependencies"],
        project["optional-dependencies"]["image"],
        config["dependency-groups"]["bench"],
    ]
    libraries = {requirement.partition(">=")[0] for group in requirement_groups for requirement in group}
    versions = ", ".join(f"{name} {installed[name]}" for name in sorted(libraries & installed.keys()))
    return (
        f"{cpu_model[1] if cpu_model else platform.machine()}, {os.process_cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}. "
        f"Python {platform.python_version()}, {versions}."
    )
