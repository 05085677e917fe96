"""The summary, details and chart that `make bench ARGS=--write` generates. All results here are made up."""

import shutil

from benchmarks.chart import CHART_WORKLOADS
from benchmarks.matrix import MODE_BASELINES, TORCH_SINGLE_PROCESS, TORCH_WITH_WORKERS, CaseResult
from benchmarks.pairs import PairResult
from benchmarks.publish import BEGIN_MARKER, END_MARKER, write_results
from benchmarks.report import format_durations, format_workload_section
from benchmarks.runner import load_workload
from benchmarks.summary import format_summary
from benchmarks.targets import Result
from tests.support.scripts import REPOSITORY_ROOT

MEDIAN_BY_ROLE = {"ours": 3000, "peer": 1000, "reference": 9000}


def make_results(workload_name, medians=None):
    """Return a result for each contender, with its value in `medians` or else that of its role."""
    results = {}
    for name, contender in load_workload(workload_name).contenders.items():
        median = (medians or {}).get(name, MEDIAN_BY_ROLE[contender.role])
        results[name] = Result(contender.role, round_values=[median], peak_bytes=median * 2**20)
    return results


def parse_rows(summary):
    lines = [line for line in summary.splitlines() if line.startswith("| [")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_summary_several_peers_shows_fastest_and_ignores_references():
    summary = format_summary({"chain": make_results("chain", {"Grain": 2000})})
    [row] = parse_rows(summary)
    assert row[1:] == ["map, filter, map", "3,000", "2,000", "1.50x", "Grain", "3,000 / 2,000"]
    assert summary.endswith("No case was slower than its peer.")


def test_summary_paired_contenders_compares_same_mode_and_lists_slower_one():
    summary = format_summary({"dropin_getitem": make_results("dropin_getitem", {"torch, no workers": 6000})})
    [row] = parse_rows(summary)
    assert row[4:6] == ["3.00x", "torch, persistent workers"]
    assert summary.endswith(': "drop-in, no workers" is at 0.50x torch, no workers.')


def test_summary_longer_duration_is_slower():
    [row] = parse_rows(format_summary({"dropin_first_epoch": make_results("dropin_first_epoch")}))
    assert row[2:5] == ["3,000 ms", "1,000 ms", "0.33x"]


def test_summary_workload_without_peer_has_no_row():
    assert len(parse_rows(format_summary({name: make_results(name) for name in ("startup", "tar")}))) == 1


def test_summary_slower_inputs_and_stages_are_listed():
    medians = dict.fromkeys(MODE_BASELINES, 200) | {TORCH_SINGLE_PROCESS: 100, TORCH_WITH_WORKERS: 100}
    inputs = {"fast input": CaseResult(medians), "slow input": CaseResult(medians | {"thread": 25})}
    stages = {
        name: PairResult(Result("ours", round_values=[median]), Result("reference", round_values=[100]))
        for name, median in {"map": 200, "filter": 32}.items()
    }
    summary = format_summary({"tar": make_results("tar"), "inputs": inputs, "stages": stages})
    assert ': "slow input" is at 0.25x to 2.00x torch.' in summary
    assert "1 of 2 cases are slower" in summary
    assert "0.80x over all cases and a minimum of 0.32x" in summary


def test_format_durations_lists_longest_first_and_total():
    words = format_durations({"tar": 20.2, "jpeg": 1000}).replace("|", "").split()
    assert words[-6:] == ["jpeg", "1,000", "tar", "20", "Total", "1,020"]


def test_write_results_replaces_previous_run_and_keeps_other_text(tmp_path):
    (tmp_path / "docs").mkdir()
    page_names = ["README.md", "docs/performance.md"]
    for page_name in page_names:
        shutil.copy(REPOSITORY_ROOT / page_name, tmp_path / page_name)
    results_by_workload = {name: make_results(name) for name in CHART_WORKLOADS}
    section = format_workload_section("tar", load_workload("tar"), results_by_workload["tar"])

    write_results(tmp_path, "commit abc", "Test machine.", [section], results_by_workload)

    for page_name in page_names:
        original = (REPOSITORY_ROOT / page_name).read_text()
        before, remainder = (tmp_path / page_name).read_text().split(BEGIN_MARKER)
        generated, after = remainder.split(END_MARKER)
        assert original.startswith(before + BEGIN_MARKER)
        assert original.endswith(END_MARKER + after)
        assert "one run of commit abc" in generated
        assert "release" not in generated
    assert len(parse_rows((tmp_path / "docs/performance.md").read_text())) == len(CHART_WORKLOADS)
    assert (tmp_path / "docs/benchmark-results.md").read_text().endswith(f"Test machine.\n\n{section}\n")
    assert "3.0x webdataset" in (tmp_path / "docs/ratios.svg").read_text()
