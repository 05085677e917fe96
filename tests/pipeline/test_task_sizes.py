"""How the scheduler divides batches into tasks, and the columns that tasks return after a filter."""

import json
import os
import time
from collections import namedtuple

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import read_until_error, resume_epoch, run_epoch, save_state, to_builtin

BATCH_SIZE = 16
WORKER_COUNT = 2
LARGE_SHAPE = (128, 128)  # a batch of these is stored in a slab
Pair = namedtuple("Pair", ["image", "label"])


def load_slowly(index):
    time.sleep(0.001)  # a batch takes longer than the target duration of a task
    return np.full(4, index)


def load_or_fail(index):
    if index % 100 == 50:
        raise ValueError("damaged")
    return load_slowly(index)


def trace_task_sizes(loader, path):
    """Return the batch count of one epoch, and the input count of each worker task, by start time."""
    with loader.trace(path):
        batch_count = len(list(loader))
    events = json.loads(path.read_text())["traceEvents"]
    tasks = [event for event in events if event["ph"] == "X" and event["pid"] != os.getpid()]
    tasks.sort(key=lambda event: event["ts"])
    return batch_count, [event["args"]["samples"] for event in tasks]


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage",
    [
        st.map(load_slowly, executor="process"),
        st.map(load_or_fail, executor="process", on_error="skip", max_failures=100),
        st.map(load_slowly, executor="process") | st.filter(lambda sample: sample[0] % 4 > 0),
    ],
    ids=["map", "skip", "filter"],
)
def test_scheduler_slow_batches_make_about_one_task_each(stage, tmp_path):
    pipeline = st.source(range(80 * BATCH_SIZE)) | stage | st.batch(BATCH_SIZE)
    with Loader(pipeline, workers=WORKER_COUNT) as loader:
        batch_count, task_sizes = trace_task_sizes(loader, tmp_path / "trace.json")
    assert sum(task_sizes) == 80 * BATCH_SIZE
    assert len(task_sizes) <= 1.2 * batch_count


def test_scheduler_very_slow_batches_splits_only_first_and_last(tmp_path):
    sleep = st.map(lambda index: time.sleep(0.07) or index, executor="process")
    with Loader(st.source(range(20)) | sleep | st.batch(4), workers=WORKER_COUNT) as loader:
        _, task_sizes = trace_task_sizes(loader, tmp_path / "trace.json")
    assert sorted(task_sizes) in ([2, 2, 4, 4, 4, 4], [2, 2, 2, 2, 4, 4, 4])


@pytest.mark.slow
def test_scheduler_unbatched_samples_makes_short_first_and_last_tasks(tmp_path):
    pipeline = st.source(range(600)) | st.map(load_slowly, executor="process")
    with Loader(pipeline, workers=WORKER_COUNT) as loader:
        list(loader)  # for the estimate of a sample's duration
        _, task_sizes = trace_task_sizes(loader, tmp_path / "trace.json")
    max_short_size = 8  # each sample takes at least 1 ms
    assert sum(task_sizes) == 600
    assert task_sizes[0] <= max_short_size
    assert max(task_sizes) > max_short_size
    assert min(task_sizes[-WORKER_COUNT:]) <= max_short_size


def test_worker_cancelled_batch_stops_without_restart():
    def load(index):
        if index >= 128:
            time.sleep(0.1)  # the batch outlasts the grace period of a cancelled task
        time.sleep(0.0005)
        return os.getpid()

    pipeline = st.source(range(256)) | st.map(load, executor="process") | st.batch(128)
    with Loader(pipeline, workers=1) as loader:
        first_batch = next(iter(loader))
        next_batch = next(iter(loader))
    assert next_batch[0] == first_batch[0]


SAMPLE_MAKERS = {
    "dict": lambda index: {"x": np.full(LARGE_SHAPE, index, ">i2"), "name": str(index), "ids": [index, 1]},
    "namedtuple": lambda index: Pair(np.full(3, index, np.float32), np.array(index)),
    "int_then_float": lambda index: (np.zeros(2), index if index < 100 else index / 2),
    "shape_changes_between_batches": lambda index: np.full(2 if index < 80 else 3, index),
}
INVALID_SAMPLES = {
    "shape": (np.zeros(3), 1),
    "dtype": (np.zeros(2, np.float32), 1),
    "none": (np.zeros(2), None),
}


def make_filtered_batches(make_sample, executor):
    """Return batches of 16 samples from 20 inputs each."""
    indices = st.source(range(203)) | st.filter(lambda index: index % 5 > 0, executor=executor)
    return indices | st.map(make_sample) | st.batch(BATCH_SIZE)


@pytest.mark.slow
@pytest.mark.parametrize("make_sample", SAMPLE_MAKERS.values(), ids=SAMPLE_MAKERS)
def test_batch_after_filter_in_workers_matches_collate(make_sample):
    samples = [make_sample(index) for index in range(203) if index % 5]
    expected = [st.collate(samples[start : start + BATCH_SIZE]) for start in range(0, 162, BATCH_SIZE)]
    with Loader(make_filtered_batches(make_sample, "process"), workers=WORKER_COUNT) as loader:
        for _ in range(2):
            actual = list(loader)
            assert repr(actual) == repr(expected)  # for the container types and dtypes
            assert to_builtin(actual) == to_builtin(expected)


@pytest.mark.parametrize("invalid_sample", INVALID_SAMPLES.values(), ids=INVALID_SAMPLES)
def test_batch_after_filter_invalid_sample_raises_as_inline(invalid_sample):
    def read_outcome(executor):
        pipeline = make_filtered_batches(
            lambda index: invalid_sample if index == 107 else (np.zeros(2), index), executor
        )
        with Loader(pipeline, workers=WORKER_COUNT) as loader:
            batches, error = read_until_error(loader)
        return to_builtin(batches), str(error), to_builtin(error.sample)

    assert read_outcome("process") == read_outcome("inline")


def test_batch_after_filter_reused_buffer_resumes_with_same_batches():
    buffer = np.zeros(LARGE_SHAPE, np.uint8)

    def refill_buffer(index):
        buffer[:] = index
        return buffer

    pipeline = make_filtered_batches(refill_buffer, "process")
    expected = run_epoch(pipeline, workers=0)
    with Loader(pipeline, workers=WORKER_COUNT) as loader:
        batches = iter(loader)
        actual = [next(batches) for _ in range(3)]
        state = save_state(loader)
    actual += resume_epoch(pipeline, state, workers=WORKER_COUNT)
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))
