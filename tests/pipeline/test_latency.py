"""Latency percentiles, and `Stats.to_dict`."""

import doctest
import json
import time

import anyio
import numpy as np
import pytest

import stages as st
from pipeline import Loader
from pipeline.diagnostics import stats as stats_module
from pipeline.metrics.histogram import DurationHistogram

DELAY_SECONDS = 0.02


def collect_report(pipeline):
    with Loader(pipeline, workers=1) as loader:
        list(loader)
        return loader.stats().to_dict()


def delay(index):
    time.sleep(DELAY_SECONDS * (10 if index == 5 else 1))
    return index


async def delay_async(index):
    await anyio.sleep(DELAY_SECONDS * (10 if index == 5 else 1))
    return index


def generate_slowly():
    yield from map(delay, range(8))


@pytest.mark.parametrize("percent", [1, 50, 99, 100])
def test_histogram_percentile_is_within_documented_error(percent):
    durations = 10 ** np.random.default_rng(0).uniform(-6, 3.6, 1000)
    histogram = DurationHistogram()
    for seconds in durations:
        histogram.record(seconds)
    expected = np.percentile(durations, percent, method="inverted_cdf")
    assert histogram.get_percentile(percent) == pytest.approx(expected, rel=0.045)


def test_histogram_durations_out_of_range_count_as_limits():
    histogram = DurationHistogram()
    for seconds in (-1e-12, 0, 1e9):
        histogram.record(seconds)
    assert histogram.get_percentile(50) == 0
    assert histogram.get_percentile(99) == pytest.approx(71 * 60, rel=0.045)
    assert histogram.get_percentile(99, min_count=100) == 0


@pytest.mark.parametrize(
    "pipeline",
    [
        st.source(range(8)) | st.map(delay, name="slow"),
        st.source(range(8)) | st.map(delay, name="slow", executor="process"),
        st.source(range(8)) | st.map(delay_async, name="slow"),
        st.source(generate_slowly, name="slow"),
    ],
)
def test_stats_slow_sample_raises_p99_of_its_stage_only(pipeline):
    report = collect_report(pipeline | st.map(abs, name="fast"))
    records = {record["name"]: record for record in report["stages"]}
    slow = records["slow"]
    assert 2 <= slow["task_count"] <= 8
    assert 0.5 * DELAY_SECONDS < slow["latency_p50"] < slow["latency_p99"]
    assert 5 * DELAY_SECONDS < slow["latency_p99"] < 1.05 * slow["busy"]
    assert records["fast"]["latency_p50"] < DELAY_SECONDS
    assert report["consumer_wait_p50"] < report["consumer_wait_p99"]


def test_stats_async_timeout_counts_toward_latency():
    async def wait_forever(_):
        await anyio.sleep_forever()

    stage = st.map(wait_forever, timeout=0.05, on_error="skip", max_failures=2)
    record = collect_report(st.source(range(2)) | stage)["stages"][-1]
    assert record["latency_p50"] > 0.045


async def return_async(sample):
    return sample


@pytest.mark.parametrize("function", [abs, return_async])
def test_stats_fast_stage_records_tasks_and_not_samples(function):
    report = collect_report(st.source(range(20_000)) | st.map(function))
    assert 0 < report["stages"][-1]["task_count"] < 5_000
    assert report["consumer_wait_p50"] == 0


def test_stats_single_batch_has_no_consumer_wait():
    report = collect_report(st.source([0]) | st.map(delay))
    assert report["consumer_wait_p99"] is None


def test_stats_to_dict_before_during_and_after_epoch_is_strict_json(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n" * 40)
    numbers = st.source(range(40)) | st.shuffle() | st.map(return_async, concurrency=np.int64(2))
    pipeline = st.interleave(numbers, st.jsonl(tmp_path / "a.jsonl")) | st.shuffle(8) | st.batch(8)
    with Loader(pipeline) as loader:
        reports = [loader.stats().to_dict()]
        reports += [loader.stats().to_dict() for _ in loader]
        reports.append(loader.stats().to_dict())
    assert json.loads(json.dumps(reports, allow_nan=False)) == reports
    assert {(record["task_count"], record["latency_p99"]) for record in reports[0]["stages"]} == {(0, None)}
    assert all(record["task_count"] for record in reports[-1]["stages"] if record["where"] != "index")


def test_stats_to_dict_docstring_example_runs():
    failure_count, example_count = doctest.testmod(stats_module)
    assert example_count
    assert not failure_count
