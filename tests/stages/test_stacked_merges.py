"""Merges whose inputs stack their samples for a later batch give the batches of the row path."""

from itertools import islice

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from stages.collation.stacked_rows import StackedRows

ROW_COUNT = 3000


class RefillingDataset:
    def __init__(self, offset, dtype=np.float32):
        self._offset = offset
        self._row = np.empty(4, dtype)

    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        self._row[:] = index + self._offset
        return {"x": self._row, "y": index, "name": str(index)}


def make_sources(second_dtype=np.float32):
    return [st.source(RefillingDataset(0)), st.source(RefillingDataset(ROW_COUNT, second_dtype))]


def has_even_label(sample):
    return sample["y"] % 2 == 0


MERGES = {
    "chain": lambda: st.chain(*make_sources()) | st.shuffle(),
    "zip": lambda: st.zip(*make_sources()),
    "streamed zip": lambda: st.zip(*(each | st.filter(has_even_label) for each in make_sources())),
    "interleave": lambda: st.interleave(*make_sources()),
    "mix": lambda: st.mix(make_sources(), [2, 1]) | st.skip(5) | st.take(4000),
    "branch": lambda: make_sources()[0] | st.branch(has_even_label, st.map(dict), st.map(dict)),
}


def read_batches(pipeline):
    with Loader(pipeline, seed=0) as loader:
        return list(loader)


@pytest.mark.parametrize("name", MERGES)
def test_merge_before_batch_stacks_rows_and_matches_the_row_path(name, monkeypatch):
    # A fused map turns columns into rows, and keeps the inputs from stacking.
    expected = read_batches(MERGES[name]() | st.map(lambda sample: sample) | st.batch(50))
    stacked_counts = []
    to_batches = StackedRows.to_batches

    def count_and_collate(self, ends, allocate):
        stacked_counts.append(len(self))
        return to_batches(self, ends, allocate)

    monkeypatch.setattr(StackedRows, "to_batches", count_and_collate)
    with Loader(MERGES[name]() | st.batch(50), seed=0) as loader:
        np.testing.assert_equal(list(loader), expected)
        list(loader)  # tasks are large from the start of the second epoch
    assert stacked_counts


@pytest.mark.parametrize("name", MERGES)
def test_merge_of_stacked_rows_resumes_with_the_remaining_batches(name):
    pipeline = MERGES[name]() | st.batch(50)
    expected = read_batches(pipeline)
    with Loader(pipeline, seed=0) as loader:
        batches = iter(loader)
        list(islice(batches, 25))
        state = loader.state_dict()
    with Loader(pipeline, seed=0) as loader:
        loader.load_state_dict(state)
        np.testing.assert_equal(list(loader), expected[25:])


def test_chain_of_inputs_with_different_dtypes_keeps_each_dtype():
    batches = read_batches(st.chain(*make_sources(np.int16)) | st.batch(50))
    assert [batch["x"].dtype for batch in batches] == [np.float32] * 60 + [np.int16] * 60
