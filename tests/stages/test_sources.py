import collections
import threading

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError
from tests.support.catalog import make_async_range
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin
from tests.support.samples import Dataset, inject_fault, raise_value_error


class AsyncNumbers:
    def __aiter__(self):
        return make_async_range(3)()


@pytest.mark.parametrize(
    "data",
    [
        [0, 1, 2],
        (0, 1, 2),
        range(3),
        np.arange(3),
        Dataset(3, int),
        collections.deque([0, 1, 2]),
        dict.fromkeys(range(3)).keys(),
        AsyncNumbers(),
        make_async_range(3),
        lambda: [0, 1, 2],
        lambda: Dataset(3, int),
        lambda: (i for i in range(3)),
    ],
    ids=lambda data: type(data).__name__,
)
def test_source_reiterable_input_yields_same_items_each_epoch(data):
    assert run_epochs(st.source(data), 2) == [[0, 1, 2]] * 2


def test_source_set_input_yields_sorted_items():
    assert run_epoch(st.source(set("headrace"))) == list("acdehr")


def test_source_any_executor_preserves_sample_types(executor):
    samples = [None, True, 1, 1.0, 2**70, "", b"", (), [1], {}, np.float32(1), ValueError("only data")]
    actual = run_epoch(st.source(samples, executor=executor) | st.map(lambda x: x), workers=1)
    assert list(map(repr, actual)) == list(map(repr, samples))


def test_source_dataset_is_indexed_with_builtin_int():
    assert run_epoch(st.source(Dataset(3, type)) | st.shuffle()) == [int] * 3


@pytest.mark.parametrize(
    "make_iterator", [lambda: (i for i in range(3)), lambda: iter([0, 1, 2]), make_async_range(3)]
)
def test_source_exhausted_generator_raises_in_second_epoch(make_iterator):
    with Loader(st.source(make_iterator())) as loader:
        assert list(loader) == [0, 1, 2]
        with pytest.raises(PipelineError, match="function"):
            list(loader)


def test_source_function_returning_non_iterable_raises():
    _, error = run_until_error(st.source(lambda: 5))
    assert isinstance(error.__cause__, TypeError)


class BulkDataset(Dataset):
    def __getitems__(self, indices):
        return [("bulk", self.make(index)) for index in indices]


def test_source_dataset_with_getitems_uses_it():
    assert run_epoch(st.source(BulkDataset(5, int)) | st.skip(3)) == [("bulk", 3), ("bulk", 4)]


def test_source_getitems_error_reports_sample_index():
    batches, error = run_until_error(
        st.source(BulkDataset(20, inject_fault({9}, raise_value_error))) | st.batch(4)
    )
    assert (len(batches), error.where) == (2, "sample 9")


def test_source_getitems_with_missing_samples_raises():
    class EmptyBulkDataset(Dataset):
        def __getitems__(self, indices):
            return []

        def __getitem__(self, index):
            raise_value_error()

    assert run_until_error(st.source(EmptyBulkDataset(8, int)) | st.batch(4))[0] == []


def test_source_on_error_skip_drops_failing_samples():
    actual = run_epoch(
        st.source(Dataset(4, inject_fault({1}, raise_value_error)), on_error="skip", max_failures=1)
    )
    assert actual == [0, 2, 3]


X = np.arange(10, dtype="float16").reshape(5, 2)
Y = np.arange(5, dtype="uint8")


@pytest.mark.parametrize(
    ("source", "make_sample"),
    [
        (st.arrays(X), lambda x, y: x),
        (st.arrays(X, Y), lambda x, y: (x, y)),
        (st.arrays(image=X, label=Y), lambda x, y: {"image": x, "label": y}),
    ],
    ids=["bare", "tuples", "dicts"],
)
def test_arrays_positional_or_named_yield_matching_structure(source, make_sample):
    assert repr(run_epoch(source)) == repr(list(map(make_sample, X, Y, strict=True)))
    for middle_stage in (st.skip(0), st.map(lambda row: row), st.shuffle(1)):
        actual = repr(run_epoch(source | middle_stage | st.batch(3)))
        assert actual == repr([make_sample(X[:3], Y[:3]), make_sample(X[3:], Y[3:])])


def test_arrays_batched_equals_collated_rows():
    source = st.arrays(np.array(["a", "bc"]), np.array([{"a": 1}, {"a": 2}]), np.array([b"x", b"y"]))
    assert repr(run_epoch(source | st.batch(2))) == repr([st.collate(run_epoch(source))])


def test_arrays_mutated_output_leaves_memory_map_unchanged(tmp_path):
    np.save(tmp_path / "x.npy", X)
    source = st.arrays(np.load(tmp_path / "x.npy", mmap_mode="r+")[1:], Y[1:]) | st.shuffle()
    for x, y in [*run_epoch(source), *run_epoch(source | st.batch(3))]:
        assert (x == X[y]).all()
        x[...] = 0
    assert to_builtin(np.load(tmp_path / "x.npy")) == to_builtin(X)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ["c-10.txt", "c-08.txt", "c-09.txt", "é [1].bin", "deep/d.txt"]:
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.txt", ["c-08.txt", "c-09.txt", "c-10.txt"]),
        ("**/*.txt", ["c-08.txt", "c-09.txt", "c-10.txt", "deep/d.txt"]),
        ("c-{09..10}.txt", ["c-09.txt", "c-10.txt"]),
        ("é [1].bin", ["é [1].bin"]),
    ],
)
def test_files_pattern_yields_sorted_string_paths(directory, pattern, names):
    expected = [str(directory / name) for name in names]
    assert (
        run_epoch(st.files(directory / pattern)) == run_epoch(st.files(str(directory / pattern))) == expected
    )


def test_files_pattern_list_yields_paths_that_identify_errors(directory):
    source = st.files([directory / "*.bin", str(directory / "c-08.txt")])
    actual = sorted(run_epoch(source | st.shuffle()))
    assert actual == [str(directory / "c-08.txt"), str(directory / "é [1].bin")]
    _, error = run_until_error(source | st.map(len) | st.map(lambda _: raise_value_error()))
    assert run_epoch(source)[0] in error.where


def test_interleave_unequal_inputs_alternates_until_all_end():
    inputs = [
        st.source(list("ab")),
        st.source([]),
        st.source(make_async_range(4)),
        st.source(lambda: iter("x")),
    ]
    assert run_epoch(st.interleave(*inputs)) == ["a", 0, "x", "b", 1, 2, 3]


def test_interleave_threaded_inputs_run_concurrently():
    barrier = threading.Barrier(2, timeout=5)
    blocking_source = st.source(lambda: [barrier.wait()], executor="thread")
    assert sorted(run_epoch(st.interleave(blocking_source, blocking_source))) == [0, 1]


def test_interleave_unordered_yields_first_available():
    release = threading.Event()
    blocked_source = st.source(lambda: [release.wait(5)], executor="thread")
    with Loader(st.interleave(blocked_source, st.source(["early"]), ordered=False)) as loader:
        samples = []
        for sample in loader:
            release.set()
            samples.append(sample)
        assert samples == ["early", True]
