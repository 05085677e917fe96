"""Behavior that the memory cache and the disk cache share."""

import collections
import dataclasses
import datetime
import decimal
import os
import pathlib
import types

import numpy as np
import pytest
from PIL import Image

import stages as st
from pipeline import Loader, StageError
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)
from tests.support.samples import Dataset, draw_random_int, inject_fault, make_large_row, raise_value_error

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    tags: list


class CallCounter:
    """Identity function that counts its calls in a file, so that calls in worker processes count too."""

    def __init__(self, directory):
        self.log_path = str(directory / "calls")

    def __call__(self, sample):
        with open(self.log_path, "a") as file:
            file.write(".")
        return sample

    @property
    def count(self):
        if not os.path.exists(self.log_path):
            return 0
        return os.path.getsize(self.log_path)


@pytest.fixture
def call_counter(tmp_path):
    return CallCounter(tmp_path)


@pytest.fixture(params=["memory", "disk"])
def cache_directory(request, tmp_path):
    """Return the `path` argument of `cache`; None selects the memory cache."""
    return {"memory": None, "disk": tmp_path / "cache"}[request.param]


def make_range_source(kind, count=30):
    if kind == "indexed":
        return st.source(range(count))
    return st.source(lambda: iter(range(count)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("executor", ["inline", "process"])
def test_cache_multiple_epochs_compute_each_sample_once_with_same_batches(
    cache_directory, call_counter, kind, executor
):
    buffer = {"indexed": None, "stream": 8}[kind]
    downstream = st.shuffle(buffer) | st.random_map(draw_random_int, executor=executor) | st.batch(4)
    cached = (
        make_range_source(kind)
        | st.map(call_counter, executor=executor)
        | st.map(make_large_row)
        | st.cache(cache_directory)
        | downstream
    )
    uncached = make_range_source(kind) | st.map(abs) | st.map(make_large_row) | downstream
    assert to_builtin(run_epochs(cached, 3, workers=2)) == to_builtin(run_epochs(uncached, 3, workers=0))
    assert call_counter.count == 30
    run_epoch(cached, workers=0)
    assert call_counter.count == (30 if cache_directory else 60)


def test_cache_after_indexed_shuffle_reshuffles_each_epoch(cache_directory, call_counter):
    shuffled = make_range_source("indexed") | st.shuffle() | st.map(call_counter)
    first, second = run_epochs(shuffled | st.cache(cache_directory), 2)
    assert call_counter.count == 30
    assert [first, second] == run_epochs(shuffled, 2)
    assert first != second


@pytest.mark.parametrize(
    "repeating_stage", [st.repeat(3), st.sample(np.ones(30), 500)], ids=["repeat", "sample"]
)
def test_cache_repeated_index_in_first_epoch_is_computed_once(cache_directory, call_counter, repeating_stage):
    actual = run_epoch(
        make_range_source("indexed") | st.map(call_counter) | st.cache(cache_directory) | repeating_stage
    )
    assert actual == run_epoch(make_range_source("indexed") | st.map(abs) | repeating_stage)
    assert call_counter.count == 30


@pytest.mark.parametrize(("kind", "expected_call_count"), [("indexed", 30), ("stream", 35)])
def test_cache_interrupted_epoch_keeps_samples_only_if_indexed(
    cache_directory, call_counter, kind, expected_call_count
):
    pipeline = make_range_source(kind) | st.map(call_counter) | st.cache(cache_directory) | st.prefetch(0)
    with Loader(pipeline) as loader:
        for sample in loader:
            if sample == 4:
                break
        assert [list(loader), list(loader)] == [list(range(30))] * 2
    assert call_counter.count == expected_call_count


@pytest.mark.slow
def test_cache_next_stage_runs_in_workers_only_if_requested(cache_directory):
    pipeline = (
        make_range_source("indexed")
        | st.cache(cache_directory)
        | st.map(lambda _: os.getpid(), executor="process")
    )
    assert os.getpid() not in run_epochs(pipeline, 2, workers=2)[1]
    inheriting_pipeline = (
        make_range_source("indexed")
        | st.map(abs, executor="process")
        | st.cache(cache_directory)
        | st.map(lambda _: os.getpid())
    )
    assert set(run_epoch(inheriting_pipeline, workers=1)) == {os.getpid()}


@pytest.mark.parametrize(
    "random_pipeline",
    [
        make_range_source("indexed") | st.random_map(draw_random_int),
        make_range_source("stream") | st.shuffle(4),
        make_range_source("indexed") | st.shuffle() | st.filter(bool),
        make_range_source("indexed") | st.branch(bool, st.random_map(draw_random_int), st.map(abs)),
        st.chain(make_range_source("indexed") | st.shuffle(), make_range_source("indexed")),
        st.mix([make_range_source("indexed"), make_range_source("stream")], [1, 1]),
    ],
    ids=repr,
)
def test_cache_after_random_stage_requires_freeze(cache_directory, random_pipeline):
    with pytest.raises(ValueError, match="freeze=True"):
        random_pipeline | st.cache(cache_directory)
    frozen = random_pipeline | st.cache(cache_directory, freeze=True)
    with Loader(frozen, seed=5) as loader:
        loader.set_epoch(3)
        assert [list(loader), list(loader)] == [run_epoch(random_pipeline, seed=5)] * 2
    assert run_epoch(frozen, seed=6) == run_epoch(random_pipeline, seed=6)


def test_cache_after_random_crop_raises():
    with pytest.raises(ValueError, match="decode_image is random"):
        make_range_source("indexed") | st.decode_image(size=8, crop="random") | st.cache()


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_cache_supported_values_round_trip(cache_directory, executor):
    values = [
        None, True, 2**70, float("inf"), "\ud800é", b"\0a", bytearray(b"b"), 1j, (), [1, [2.0, (3,)]], {1, 2},
        {1: "a", (2, 3): {"b": None}}, collections.OrderedDict(a=1), Pair(1, [2]), Point(0.5, ["p"]),
        np.float16(1.5), np.bool_(True), np.datetime64("2020-01-02"), np.str_("s"), np.array(3), np.empty((0, 2)),
        np.arange(6, dtype=">i2").reshape(2, 3).T, np.array([(1, 2.0)], [("a", "u1"), ("b", "f4")]),
        np.array([[1, "a"]], object), np.array(["2020"], "M8[Y]"), decimal.Decimal("1.10"), pathlib.Path("a/b"),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3),
    ]  # fmt: skip
    pipeline = st.source(values) | st.cache(cache_directory) | st.map(lambda x: x, executor=executor)
    for actual in run_epochs(pipeline, 2, workers=1):
        assert [(type(value), repr(value)) for value in actual] == [
            (type(value), repr(value)) for value in values
        ]


def test_cache_pil_image_round_trips(cache_directory):
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    assert run_epochs(st.source([image]) | st.cache(cache_directory), 2) == [[image]] * 2


@pytest.mark.parametrize(
    "mapping_type",
    [collections.UserDict, collections.ChainMap, collections.Counter, types.MappingProxyType],
)
def test_disk_cache_batch_of_other_mapping_type_is_stored_as_dict(tmp_path, mapping_type):
    samples = st.source(range(4)) | st.map(lambda number: mapping_type({"x": number}))
    for batches in run_epochs(samples | st.batch(2) | st.cache(tmp_path), 2):
        assert [type(batch) for batch in batches] == [dict, dict]
        assert [batch["x"].tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_cache_unsupported_type_is_accepted_only_in_memory(tmp_path):
    assert run_epochs(st.source([1, slice(2)]) | st.cache(), 2) == [[1, slice(2)]] * 2
    actual, error = run_until_error(st.source([1, slice(2)]) | st.cache(tmp_path))
    assert (actual, error.stage, error.where) == ([1], "cache", "sample 1")
    assert "never pickles" in str(error)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_cache_mutated_output_leaves_stored_samples_unchanged(cache_directory, kind):
    def increment_in_place(row):
        row += 1
        return row

    for downstream, expected in [(st.take(9), 0), (st.map(increment_in_place), 1), (st.batch(1), 0)]:
        with Loader(
            make_range_source(kind, 1) | st.map(make_large_row) | st.cache(cache_directory) | downstream
        ) as loader:
            for _ in range(3):
                (row,) = loader
                assert (row == expected).all()
                row += 5


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_cache_upstream_error_is_raised_in_order_and_not_stored(cache_directory, kind):
    with Loader(
        make_range_source(kind)
        | st.map(inject_fault({9}, raise_value_error))
        | st.cache(cache_directory)
        | st.batch(4)
    ) as loader:
        for _ in range(2):
            batches = []
            with pytest.raises(StageError, match="sample 9"):
                batches.extend(loader)
            assert to_builtin(batches) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_cache_state_from_cold_or_warm_epoch_resumes(cache_directory, kind):
    pipeline = make_range_source(kind) | st.cache(cache_directory) | st.shuffle(5) | st.batch(4)
    with Loader(pipeline) as loader:
        for _ in range(2):
            batches = iter(loader)
            next(batches)
            next(batches)
            state = save_state(loader)
            remaining = to_builtin(list(batches))
            assert to_builtin(resume_epoch(pipeline, state)) == remaining


def test_cache_epoch_dependent_dataset_uses_epoch_0(cache_directory):
    class EpochDependentDataset(Dataset):
        def set_epoch(self, epoch):
            self.make = lambda index: index + 100 * epoch

    with Loader(st.source(EpochDependentDataset(5, int)) | st.cache(cache_directory)) as loader:
        loader.set_epoch(2)
        assert list(loader) == list(range(5))


def test_cache_inside_branch_raises():
    with pytest.raises(ValueError, match="cache"):
        st.branch(bool, st.cache(), st.map(abs))


def test_cache_after_merge_keeps_random_draws(cache_directory):
    merged = st.chain(make_range_source("indexed", 3), make_range_source("indexed", 4) | st.skip(1))
    downstream = st.sample(np.ones(6), 20) | st.random_map(draw_random_int)
    actual = run_epochs(merged | st.cache(cache_directory) | downstream, 2)
    assert actual == run_epochs(merged | downstream, 2)
