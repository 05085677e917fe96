"""`collate`, `batch` and `unbatch`."""

import collections
import dataclasses
from fractions import Fraction

import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.samples import LARGE_ROW_LENGTH, identity

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    name: object
    size: object


def make_array(values, dtype):
    return np.array(values, dtype)


COLLATABLE_CASES = {
    "ints": ([1, 2**63 - 1], make_array([1, 2**63 - 1], "int64")),
    "floats": ([0.1, 2.0], make_array([0.1, 2], "float64")),
    "ints and floats": ([1, 0.5], make_array([1, 0.5], "float64")),
    "bools": ([True, False], make_array([1, 0], "bool")),
    "numpy scalars": ([np.float16(1), np.float16(2)], make_array([1, 2], "float16")),
    "arrays": (
        [make_array([1, 2], "uint8"), make_array([3, 4], "uint8")],
        make_array([[1, 2], [3, 4]], "uint8"),
    ),
    "no axes": ([make_array(1, "int8"), make_array(2, "int8")], make_array([1, 2], "int8")),
    "dates": ([np.datetime64(1, "s"), np.datetime64(2, "s")], make_array([1, 2], "M8[s]")),
    "lists of numbers": ([[1, 2, 3], [4, 5, 6]], make_array([[1, 2, 3], [4, 5, 6]], "int64")),
    "lists of ints and floats": ([[1, 2], [3, 0.5]], make_array([[1, 2], [3, 0.5]], "float64")),
    "text": (["a", "bc"], ["a", "bc"]),
    "bytes": ([b"a\0", b""], [b"a\0", b""]),
    "unknown objects": ([Fraction(1, 2), Fraction(1, 3)], [Fraction(1, 2), Fraction(1, 3)]),
    "keys in another order": (
        [{"a": "p", "b": "q"}, {"b": "s", "a": "r"}],
        {"a": ["p", "r"], "b": ["q", "s"]},
    ),
    "nested": (
        [{"p": Pair(i, (Record(str(i), np.int8(i)),))} for i in (1, 2)],
        {"p": Pair(make_array([1, 2], "int64"), (Record(["1", "2"], make_array([1, 2], "int8")),))},
    ),
}

ROW = np.zeros(LARGE_ROW_LENGTH, "float32")
MISMATCHED_CASES = {
    "ragged": (ROW, ROW[1:]),
    "a row that would broadcast": (ROW, ROW[:1]),
    "a scalar that would broadcast": (ROW, np.float32(0)),
    "ragged lists": ([1, 2], [1]),
    "dtypes": (ROW, ROW.astype("float64")),
    "scalar dtypes": (np.int32(1), np.uint8(1)),
    "None": (1, None),
    "None among lists of numbers": ([1], None),
    "None in a list": ([1, 2], [1, None]),
    "text among numbers": (1, "2"),
    "text in a list": ([1, 2], [1, "2"]),
    "past int64": (1, 2**63),
    "inexact": (0.5, 2**53 + 1),
    "inexact in a list": ([0.5], [2**53 + 1]),
    "a missing key": ({"a": 1, "b": 2}, {"a": 1}),
    "another key": ({"a": 1}, {"a": 1, "b": 2}),
    "a longer tuple": ((1, 2), (1, 2, 3)),
}


@pytest.mark.parametrize("name", COLLATABLE_CASES)
def test_collate_batch_and_unbatch_supported_types_round_trip(name):
    samples, expected = COLLATABLE_CASES[name]
    source = st.source(samples)
    assert repr(st.collate(samples)) == repr(expected)
    for batches in (source | st.batch(2), source | st.shuffle(1) | st.batch(2)):
        assert repr(run_epoch(batches)) == repr([expected])
    assert to_builtin(run_epoch(source | st.batch(2) | st.unbatch())) == to_builtin(samples)


def test_batch_in_worker_matches_collate():
    samples = [{name: values[i] for name, (values, _) in COLLATABLE_CASES.items()} for i in (0, 1)]
    batches = run_epoch(st.source(samples) | st.map(identity, executor="process") | st.batch(2), workers=1)
    assert repr(batches) == repr([{name: expected for name, (_, expected) in COLLATABLE_CASES.items()}])


def make_mismatched_samples(name):
    valid_value, mismatched_value = MISMATCHED_CASES[name]
    return [{"id": i, "value": mismatched_value if i == 5 else valid_value} for i in range(8)]


@pytest.mark.parametrize("name", MISMATCHED_CASES)
@pytest.mark.parametrize("upstream_stage", [st.map(identity), st.filter(len)], ids=["whole", "regrouped"])
def test_batch_mismatched_sample_raises_with_field_and_index(name, upstream_stage):
    with pytest.raises((TypeError, ValueError), match="value"):
        st.collate(make_mismatched_samples(name))
    batches, error = run_until_error(st.source(make_mismatched_samples(name)) | upstream_stage | st.batch(3))
    assert (len(batches), error.where) == (1, "sample 5")
    assert "batch" in error.stage
    assert "value" in str(error)


@pytest.mark.parametrize("name", ["a row that would broadcast", "dtypes"])
def test_batch_into_slab_mismatched_sample_raises(name):
    batches, error = run_until_error(
        st.source(make_mismatched_samples(name), executor="process") | st.batch(3), workers=1
    )
    assert (len(batches), error.where) == (1, "sample 5")


@pytest.mark.parametrize("samples", [[], [None, None]])
def test_collate_empty_or_none_samples_raises(samples):
    with pytest.raises((TypeError, ValueError), match=r"None|sample"):
        st.collate(samples)


def test_batch_custom_collate_receives_lists():
    assert run_epoch(st.source(range(5)) | st.batch(2, collate=identity)) == [[0, 1], [2, 3], [4]]


def test_batch_failing_custom_collate_propagates_error():
    batches, error = run_until_error(st.source([1, 1, 0, 1]) | st.batch(2, collate=lambda rows: 1 // rows[0]))
    assert (batches, type(error.__cause__)) == ([1], ZeroDivisionError)


def test_batch_applied_twice_adds_two_axes():
    actual = to_builtin(run_epoch(st.source(range(8)) | st.batch(2) | st.batch(2)))
    assert actual == np.arange(8).reshape(2, 2, 2).tolist()


@pytest.mark.parametrize("batch", [{"x": np.zeros(2), "y": ["a"]}, 5, "text"])
def test_unbatch_invalid_batch_raises(batch):
    items, error = run_until_error(st.source([batch]) | st.unbatch())
    assert (items, error.stage) == ([], "unbatch")
