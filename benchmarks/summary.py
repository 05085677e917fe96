"""The summary in docs/performance.md: Headrace beside its peers, and the cases in which it is slower."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from benchmarks.matrix import MODE_BASELINES, CaseResult, Matrix
from benchmarks.pairs import PairResult, Pairs
from benchmarks.report import DETAILS_PATH, format_table
from benchmarks.runner import load_workload
from benchmarks.targets import Result, Results
from benchmarks.workload import Workload

# In the order of the table's rows. A workload that is not listed here follows them, without a label.
WORKLOAD_LABELS = {
    "jpeg": "photos, cropped and flipped",
    "jpeg_cached": "the same with cache()",
    "jpeg_reencoded": "the same with a cache of small JPEGs",
    "jpeg_tar_indexed": "photos from indexed tar shards",
    "recipe": "photos with a training recipe",
    "ray_jpeg": "photos on Ray",
    "audio": "audio excerpts",
    "video": "video clips",
    "large": "large arrays from workers",
    "arrays": "arrays in memory",
    "getitem": "rows behind __getitem__",
    "chain": "map, filter, map",
    "io": "async calls of 20 ms",
    "service": "a service that batches requests",
    "queue": "priority queue, item by item",
    "python": "pure-Python tokenizer",
    "tokens": "token files",
    "pack": "best-fit packing",
    "pretrain": "language model pretraining",
    "tar": "tar shards",
    "tar_large": "tar shards, large samples",
    "tfrecord": "TFRecord",
    "tfrecord_large": "TFRecord, large samples",
    "parquet": "Parquet",
    "wide_table": "a table with many columns",
    "csv": "CSV",
    "jsonl": "JSON Lines",
    "lines": "lines of text",
    "dropin_jpeg": "drop-in DataLoader, photos",
    "dropin_large": "drop-in DataLoader, large arrays",
    "dropin_getitem": "drop-in DataLoader, rows",
    "dropin_python": "drop-in DataLoader, tokenizer",
    "dropin_first_epoch": "drop-in DataLoader, first epoch",
}


@dataclass(frozen=True)
class Comparison:
    contender_name: str
    peer_name: str
    speedup: float  # above 1 if Headrace is faster, whether the unit is a rate or a duration


def compare_with_peers(workload: Workload, results: Results) -> list[Comparison]:
    """Compare each Headrace contender with the peer that its own target names, or else with the fastest peer."""

    def get_speed(name: str) -> float:
        if workload.unit.endswith("/s"):
            return results[name].median
        return 1 / results[name].median

    peer_names = [name for name, result in results.items() if result.role == "peer"]
    if not peer_names:
        return []
    paired_peers = {
        target.contender_name: target.baseline_name
        for target in workload.targets
        if target.baseline_name in peer_names
    }
    comparisons = []
    for name, result in results.items():
        if result.role == "ours":
            peer_name = paired_peers.get(name) or max(peer_names, key=get_speed)
            comparisons.append(Comparison(name, peer_name, get_speed(name) / get_speed(peer_name)))
    return comparisons


def format_link(name: str) -> str:
    return f"[`{name}`]({DETAILS_PATH.name}#{name})"


def format_median(result: Result, unit: str) -> str:
    return f"{result.median:,.0f} {unit}".removesuffix(" samples/s")


def format_summary_row(name: str, unit: str, results: Results, comparison: Comparison) -> list[str]:
    ours = results[comparison.contender_name]
    peer = results[comparison.peer_name]
    peak_mib = ""
    if ours.peak_bytes:
        peak_mib = f"{ours.peak_bytes / 2**20:,.0f} / {peer.peak_bytes / 2**20:,.0f}"
    return [
        format_link(name),
        WORKLOAD_LABELS.get(name, "").replace("_", r"\_"),
        format_median(ours, unit),
        format_median(peer, unit),
        f"{comparison.speedup:.2f}x",
        comparison.peer_name,
        peak_mib,
    ]


def describe_slower_contenders(comparisons: list[Comparison]) -> Iterator[str]:
    for comparison in comparisons:
        if comparison.speedup < 1:
            yield f'"{comparison.contender_name}" is at {comparison.speedup:.2f}x {comparison.peer_name}'


def describe_slower_inputs(results: dict[str, CaseResult]) -> Iterator[str]:
    for name, result in results.items():
        speedups = [result.get_speedup(mode) for mode in MODE_BASELINES]
        if min(speedups) < 1:
            input_name = name.replace("_", r"\_")
            yield f'"{input_name}" is at {min(speedups):.2f}x to {max(speedups):.2f}x torch'


def describe_slower_stages(results: dict[str, PairResult]) -> Iterator[str]:
    ratios = [result.ratio for result in results.values()]
    if slower_count := sum(ratio < 1 for ratio in ratios):
        yield (
            f"{slower_count} of {len(ratios)} cases are slower than a plain Python generator, "
            f"with a geometric mean of {geometric_mean(ratios):.2f}x over all cases and a minimum of {min(ratios):.2f}x"
        )


def format_summary(results_by_workload: dict[str, Any]) -> str:
    """Return a table with a row for each workload that has a peer, and a list of the cases that are slower."""
    rows = [["Workload", "Data", "Headrace", "Peer", "Speedup", "Peer's name", "Peak MiB, Headrace / peer"]]
    slower_lines = []
    for name in WORKLOAD_LABELS | results_by_workload:
        if name not in results_by_workload:
            continue
        workload = load_workload(name)
        results = results_by_workload[name]
        if isinstance(workload, Pairs):
            slower_cases = describe_slower_stages(results)
        elif isinstance(workload, Matrix):
            slower_cases = describe_slower_inputs(results)
        else:
            comparisons = compare_with_peers(workload, results)
            if comparisons:
                rows.append(format_summary_row(name, workload.unit, results, comparisons[0]))
            slower_cases = describe_slower_contenders(comparisons)
        if description := "; ".join(slower_cases):
            slower_lines.append(f"- {format_link(name)}: {description}.")
    slower_list = "\n".join(slower_lines) or "No case was slower than its peer."
    return f"{format_table(rows)}\n\n## Where Headrace is slower\n\n{slower_list}"
