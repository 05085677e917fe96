"""`pack` with dicts and best fit, and `get_cu_seqlens`."""

from collections import UserDict

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.case_counts import choose_count
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state, to_builtin
from tests.support.language import pack_best_fit

PACK_MODES = [{}, {"split": False}, {"split": False, "window": 3}]


def make_samples(lengths):
    return [np.full(length, number) for number, length in enumerate(lengths, 1)]


def add_fields(tokens):
    fields = {"input_ids": tokens.tolist(), "labels": -tokens.astype("int16"), "loss_mask": tokens > 0}
    return UserDict(fields | {"weights": tokens.astype("float32") / 2})


@pytest.mark.parametrize("mode", PACK_MODES, ids=str)
def test_pack_dicts_keeps_fields_aligned_and_pads_by_field(mode):
    source = st.source(make_samples([0, 3, 5, 0, 2, 6, 1, 4]))
    pad = {"labels": -100, "weights": 0.25}
    rows = run_epoch(source | st.map(add_fields) | st.pack(6, pad=pad, **mode))
    for row, plain_row in zip(rows, run_epoch(source | st.pack(6, **mode)), strict=True):
        tokens = plain_row.pop("tokens")
        expected = {
            "input_ids": tokens,
            "labels": np.where(tokens, -tokens, -100),
            "loss_mask": tokens > 0,
            "weights": np.where(tokens, tokens / 2, 0.25),
        }
        assert to_builtin(row) == to_builtin(expected | plain_row)
        assert [field.dtype for field in row.values()] == [
            "int64",
            "int16",
            bool,
            "float32",
            "int32",
            "int32",
        ]


@pytest.mark.parametrize("mode", PACK_MODES, ids=str)
@pytest.mark.parametrize(
    ("invalid_sample", "message"),
    [
        ({"x": [1], "y": [1, 2]}, "equally long"),
        ({"x": [1]}, "earlier samples had"),
        ({"x": [1], "z": [1]}, "earlier samples had"),
        ({"x": [1], "y": "text"}, "field 'y' must be"),
        ({"x": [1], "y": [0.5]}, "field 'y' has dtype float64"),
        ([1], "expected a dict"),
    ],
)
def test_pack_invalid_dict_raises_after_earlier_rows(invalid_sample, message, mode):
    valid_sample = {"x": [1, 2], "y": [3, 4]}
    samples = [valid_sample, valid_sample, invalid_sample, valid_sample]
    rows, error = run_until_error(st.source(samples) | st.pack(2, **mode))
    assert (len(rows), error.where) == (2, "sample 2")
    assert message in str(error)


@pytest.mark.parametrize(
    ("sample", "pad", "message"),
    [
        ({"labels": [1]}, {"label": -100}, "pad names ['label']"),
        ({"labels": np.ones(1, "uint16")}, {"labels": -100}, "cannot represent pad=-100"),
        ({"x": [1], "positions": [0]}, 0, "which pack adds"),
        ({}, 0, "empty dict"),
        ([1, 2, 3], 0, "exceeds length=2"),
    ],
)
def test_pack_invalid_first_sample_raises(sample, pad, message):
    _, error = run_until_error(st.source([sample]) | st.pack(2, split=False, pad=pad, window=2))
    assert message in str(error)


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({"window": 2}, ValueError),
        ({"split": False, "window": 0}, ValueError),
        ({"split": False, "window": 2.0}, TypeError),
        ({"pad": {"labels": None}}, TypeError),
        ({"pad": {"positions": 1}}, ValueError),
    ],
)
def test_pack_invalid_argument_raises_at_build_time(arguments, error_type):
    with pytest.raises(error_type, match=list(arguments)[-1]):
        st.pack(4, **arguments)


@pytest.mark.parametrize(("min_length", "max_length"), [(0, 10), (6, 9)])
def test_pack_best_fit_matches_model_and_resumes_at_every_row(min_length, max_length):
    samples = make_samples(
        np.random.default_rng(0).integers(min_length, max_length + 1, choose_count(40, 90))
    )
    pipeline = st.source(samples) | st.pack(10, split=False, window=3)
    with Loader(pipeline) as loader:
        steps = [(to_builtin(row), save_state(loader)) for row in loader]
    rows = [row for row, _ in steps]
    expected = [np.concatenate(row).tolist() for row in pack_best_fit(samples, 10, 3)]
    assert [list(filter(None, row["tokens"])) for row in rows] == expected
    for row_count, (_, state) in enumerate(steps[:-1], 1):
        assert to_builtin(resume_epoch(pipeline, state)) == rows[row_count:]
    with pytest.raises(CheckpointMismatch, match="window"):
        resume_epoch(st.source(samples) | st.pack(10, split=False, window=4), steps[0][1])


def test_pack_best_fit_row_that_nothing_fits_is_yielded_within_age_limit():
    rows = run_epoch(st.source(make_samples([6] + [9] * 500)) | st.pack(10, split=False, window=2))
    assert [row["tokens"][0] for row in rows].index(1) < 40


def test_pack_best_fit_only_empty_samples_yields_no_row():
    assert run_epoch(st.source([[], []]) | st.pack(4, split=False, window=2)) == []


def test_pack_best_fit_log_normal_lengths_fills_98_percent():
    lengths = np.random.default_rng(0).lognormal(6, 1, 8000).astype(int).clip(1, 2048)
    rows = run_epoch(st.source(lengths) | st.map(np.arange) | st.pack(2048, split=False, window=64))
    assert lengths.sum() / (2048 * len(rows)) >= 0.98


@pytest.mark.parametrize(
    ("segment_ids", "expected_offsets", "expected_max_length"),
    [
        ([1, 1, 2, 0, 0, 0], [0, 2, 3, 6], 3),
        ([[1, 1], [1, 1]], [0, 2, 4], 2),
        ([[1, 0], [0, 0], [1, 2]], [0, 1, 2, 4, 5, 6], 2),
        (np.empty((0, 4), int), [0], 0),
    ],
)
def test_get_cu_seqlens_starts_segment_at_each_row_and_padding(
    segment_ids, expected_offsets, expected_max_length
):
    offsets, max_length = st.get_cu_seqlens(segment_ids)
    assert (offsets.tolist(), offsets.dtype) == (expected_offsets, np.int32)
    assert (max_length, type(max_length)) == (expected_max_length, int)


@pytest.mark.parametrize(
    ("value", "error_type"), [([0.5], TypeError), ({"x": [1]}, TypeError), (1, ValueError)]
)
def test_get_cu_seqlens_invalid_input_raises(value, error_type):
    with pytest.raises(error_type, match="segment_ids"):
        st.get_cu_seqlens(value)
