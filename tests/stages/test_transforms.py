"""Stages that change samples or their order. The property tests also compare each with a reference."""

import collections
import itertools
import time

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin
from tests.support.samples import CallRecorder, Dataset

Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("sample", "field", "expected"),
    [({"x": 1, "y": 2}, "y", {"x": 1, "y": "2"}), ((1, 2), 0, ("1", 2)), (Pair(1, 2), 1, Pair(1, "2"))],
)
def test_map_field_argument_changes_only_that_field(sample, field, expected):
    assert repr(run_epoch(st.source([sample]) | st.map(str, field=field))) == repr([expected])


def test_map_missing_field_raises_with_name():
    _, error = run_until_error(st.source([{"x": 1}]) | st.map(str, field="label"))
    assert "label" in str(error)


def test_map_and_filter_after_batch_receive_batches():
    batches = st.source(range(7)) | st.batch(3)
    assert run_epoch(batches | st.filter(lambda batch: len(batch) == 3) | st.map(np.sum)) == [3, 12]


def test_take_infinite_source_terminates():
    assert run_epoch(st.source(itertools.count) | st.skip(5) | st.take(2)) == [5, 6]
    assert run_epoch(st.source(itertools.count) | st.take(0)) == []


def test_index_stages_after_map_read_only_selected_samples():
    recorder = CallRecorder()
    actual = run_epoch(
        st.source(Dataset(1000, recorder)) | st.map(str) | st.shuffle() | st.skip(500) | st.take(3)
    )
    assert actual == list(map(str, recorder.seen))
    assert len(actual) == 3


@pytest.mark.parametrize("buffer", [None, 10, 1000])
def test_shuffle_each_seed_and_epoch_gives_new_permutation(buffer):
    pipeline = st.source(range(50)) | st.shuffle(buffer)
    orders = [tuple(order) for seed in range(3) for order in run_epochs(pipeline, 3, seed=seed)]
    assert len({*orders, tuple(range(50))}) == 10
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(50))}


@pytest.mark.parametrize("buffer", [None, 3])
def test_shuffle_many_epochs_give_uniform_permutations(buffer):
    counts = collections.Counter(map(tuple, run_epochs(st.source(range(3)) | st.shuffle(buffer), 300)))
    assert len(counts) == 6
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 20.5  # chi-squared, p = 0.001


def test_shuffle_buffer_bounds_forward_displacement():
    actual = run_epoch(st.source(itertools.count) | st.shuffle(10) | st.take(500))
    assert max(sample - index for index, sample in enumerate(actual)) in (9, 10)
    assert len(set(actual)) == 500


def test_reorder_window_yields_minimum_with_ties_in_arrival_order():
    samples = [{"id": i, "priority": priority} for i, priority in enumerate([2**62 + 1, 2**62, 5, 5, 0, 9])]
    actual = run_epoch(st.source(samples) | st.reorder(lambda sample: sample["priority"], 3))
    assert [sample["id"] for sample in actual] == [2, 3, 4, 5, 1, 0]


@pytest.mark.parametrize("priority", [float("nan"), None])
def test_reorder_unorderable_priority_raises(priority):
    _, error = run_until_error(st.source([1, 2, priority, 0]) | st.reorder(lambda x: x, 3))
    assert (error.stage.startswith("reorder"), error.where) == (True, "sample 2")


def test_map_rate_limit_spaces_calls():
    times = run_epoch(st.source(range(6)) | st.map(lambda _: time.monotonic(), rate=50, executor="thread"))
    assert max(times) - min(times) > 0.05


def test_pipeline_empty_source_yields_empty_epoch():
    with Loader(st.source([]) | st.shuffle() | st.map(str) | st.shuffle(3) | st.batch(2)) as loader:
        assert (len(loader), to_builtin(list(loader)), loader.epoch) == (0, [], 1)
