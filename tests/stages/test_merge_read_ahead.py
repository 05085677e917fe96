"""A `take` after a merge limits the read-ahead of the merge's inputs, and changes no output."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from stages.transforms.virtual_time import choose_by_virtual_time
from tests.support.execution import run_epoch

TAKE_COUNT = 3000


class CountingDataset:
    def __init__(self, offset):
        self._offset = offset
        self.read_count = 0

    def __len__(self):
        return 10 * TAKE_COUNT

    def __getitem__(self, index):
        self.read_count += 1
        return self._offset + index


MERGES = {
    "mix": lambda sources: st.mix(sources, [7, 3]),
    "mix by size": lambda sources: st.mix(sources, [7, 3], size=lambda number: 1 + number % 3),
    "mix schedule": lambda sources: st.mix(sources, lambda count: [7, 3]),
    "interleave": lambda sources: st.interleave(*sources),
}


@pytest.mark.parametrize("name", MERGES)
def test_merge_before_take_reads_few_unused_samples(name):
    datasets = [CountingDataset(0), CountingDataset(10**6)]
    merged = MERGES[name]([st.source(dataset, executor="inline") for dataset in datasets])
    with Loader(merged | st.batch(100) | st.take(TAKE_COUNT // 100), seed=0) as loader:
        for _ in range(2):
            assert len(np.concatenate(list(loader))) == TAKE_COUNT
    assert sum(dataset.read_count for dataset in datasets) < 2 * 1.6 * TAKE_COUNT


def test_mix_input_exceeds_expected_share_yields_all_samples():
    sources = [st.source(range(6000)), st.source(range(-9000, 0)) | st.filter(lambda number: number % 3 == 0)]
    mixed = st.mix(sources, lambda count: [count < 6000, count >= 6000], stop="all")
    assert run_epoch(mixed | st.take(8000)) == [*range(6000), *range(-9000, -3000, 3)]


def test_mix_by_size_many_inputs_joins_short_chunks(monkeypatch):
    chunk_lengths = []

    def record_choices(lookaheads):
        choices = choose_by_virtual_time(lookaheads)
        chunk_lengths.append(len(choices))
        return choices

    monkeypatch.setattr("stages.transforms.mix.choose_by_virtual_time", record_choices)
    sources = [st.source(range(start, start + 40)) for start in range(0, 1200, 40)]
    mixed = st.mix(sources, [1] * 30, size=lambda number: 1 + number % 7, stop="all")
    assert sorted(run_epoch(mixed)) == list(range(1200))
    assert len(chunk_lengths) < 300  # about 130, against 450 if no chunks are joined
