"""Collating a list's numbers and texts by column gives the batches and errors of `stages.collate`."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch, run_until_error

SAMPLE_FACTORIES = {
    "text": str,
    "text and bytes": lambda index: str(index) if index % 2 else bytes(index),
    "tuple": lambda index: (str(index), index, index / 2, index % 2 == 0),
    "numpy scalars": lambda index: (
        np.float16(index),
        np.uint8(index),
        np.bool_(index % 2),
        np.int64(-index),
    ),
    "key order differs": lambda index: {"a": index, "b": "x"} if index % 8 != 3 else {"b": "y", "a": index},
    "dtype differs by batch": lambda index: (index if index < 48 else index / 2,),
    "null text": lambda index: {"name": None if index == 70 else "x"},
    "mutable field": lambda index: ([index] if index >= 48 else "x", index),
}


@pytest.mark.parametrize("name", SAMPLE_FACTORIES)
def test_batch_of_flat_samples_matches_collate(name):
    samples = list(map(SAMPLE_FACTORIES[name], range(100)))
    expected = [st.collate(samples[start : start + 8]) for start in range(0, 100, 8)]
    with Loader(st.source(samples) | st.batch(8)) as loader:
        for _ in range(5):  # tasks grow to the whole list
            assert repr(list(loader)) == repr(expected)


@pytest.mark.parametrize("invalid_sample", [{"a": 1, "c": "x"}, {"a": 1}, (1, "x"), {"a": 2**70, "b": "x"}])
def test_batch_of_flat_samples_reports_the_invalid_sample(invalid_sample):
    samples = [{"a": index, "b": "x"} for index in range(400)]
    samples[301] = invalid_sample
    batches, error = run_until_error(st.source(samples) | st.batch(4))
    assert len(batches) == 75
    assert error.where == "sample 301"


def test_batch_of_numpy_scalars_is_writable():
    [batch] = run_epoch(st.source(list(np.arange(4.0))) | st.batch(4))
    assert batch.flags.writeable
