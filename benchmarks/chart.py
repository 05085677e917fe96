"""The README's chart: Headrace's throughput relative to the fastest peer."""

from pathlib import Path

from benchmarks.runner import load_workload
from benchmarks.summary import WORKLOAD_LABELS, compare_with_peers
from benchmarks.targets import Results

CHART_WORKLOADS = (
    "jpeg",
    "jpeg_cached",
    "ray_jpeg",
    "large",
    "arrays",
    "getitem",
    "chain",
    "io",
    "python",
    "tar",
    "tfrecord",
    "parquet",
)


def draw_chart(results_by_workload: dict[str, Results], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    ratios = []
    bar_labels = []
    for name in CHART_WORKLOADS:
        comparison = compare_with_peers(load_workload(name), results_by_workload[name])[0]
        ratios.append(comparison.speedup)
        bar_labels.append(f"{comparison.speedup:.1f}x {comparison.peer_name.partition(' with ')[0]}")
    axis_labels = [WORKLOAD_LABELS[name] for name in CHART_WORKLOADS]

    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(axis_labels, ratios, color="#4878a8"), bar_labels, padding=4)
    axes.axvline(1, color="#c8452d", linewidth=1)
    axes.set(xlim=(0, 1.3 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlabel("Throughput relative to the fastest other loader (the line marks 1x)")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
