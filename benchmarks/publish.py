"""Writes the results of a full run to the README and to docs/."""

import subprocess
from pathlib import Path
from typing import Any

from benchmarks.chart import draw_chart
from benchmarks.report import DETAILS_PATH, PROJECT_ROOT
from benchmarks.summary import format_summary

BEGIN_MARKER = "<!-- results: begin -->"
END_MARKER = "<!-- results: end -->"
DETAILS_INTRODUCTION = (
    "# Benchmark results\n\n"
    "`make bench ARGS=--write` generates this page. [Performance](performance.md) has the summary and the method."
)


def describe_revision() -> str:
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=PROJECT_ROOT, text=True)
    return f"commit {commit.strip()}"


def replace_marked_text(path: Path, text: str) -> None:
    before, remainder = path.read_text().split(BEGIN_MARKER)
    _, after = remainder.split(END_MARKER)
    path.write_text(f"{before}{BEGIN_MARKER}\n\n{text}\n\n{END_MARKER}{after}")


def write_results(
    root: Path, revision: str, header: str, sections: list[str], results_by_workload: dict[str, Any]
) -> None:
    """Write the details, the summary, the chart and its caption in the checkout `root`.

    `header` describes the machine, and `sections` has the Markdown details of each workload.
    """
    provenance = f"These figures are from one run of {revision}. {header}"
    (root / DETAILS_PATH).write_text("\n\n".join([DETAILS_INTRODUCTION, provenance, *sections]) + "\n")
    summary = format_summary(results_by_workload)
    replace_marked_text(root / "docs/performance.md", f"{provenance}\n\n{summary}")
    draw_chart(results_by_workload, root / "docs/ratios.svg")
    replace_marked_text(root / "README.md", f"The chart is from one run of {revision}.")
