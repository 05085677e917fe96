"""Buffering stages give the same batches whether or not earlier tasks stack the samples."""

from dataclasses import dataclass

import numpy as np
import pytest

import stages as st
from pipeline import Loader

SAMPLE_COUNT = 3000


def make_uniform_sample(index):
    return {"x": np.full(3, index), "index": index, "name": str(index)}


def make_irregular_sample(index):
    """Return a sample whose `x` has another dtype at a few indices, which prevents stacking."""
    sample = make_uniform_sample(index)
    if index in (1500, 1501, 2900):
        sample["x"] = sample["x"].astype(np.int32)
    return sample


def list_rows(batches):
    return [
        row
        for batch in batches
        for row in zip(batch["x"].tolist(), batch["index"], batch["name"], strict=True)
    ]


@pytest.mark.parametrize("make_sample", [make_uniform_sample, make_irregular_sample])
@pytest.mark.parametrize("capacity", [1, 100, 2 * SAMPLE_COUNT])
def test_shuffle_buffer_before_batch_matches_unstacked_order(make_sample, capacity):
    shuffled = st.source(range(SAMPLE_COUNT)) | st.map(make_sample) | st.shuffle(capacity)
    with Loader(shuffled | st.batch(1), seed=0) as stacked, Loader(shuffled, seed=0) as unstacked:
        for _ in range(2):
            expected = [(sample["x"].tolist(), sample["index"], sample["name"]) for sample in unstacked]
            assert list_rows(stacked) == expected


@pytest.mark.parametrize(
    "get_tag", [lambda sample: sample["index"] % 7, lambda sample: (sample["index"] % 7, "a")]
)
def test_reorder_before_batch_matches_unstacked_order(get_tag):
    reordered = st.source(range(SAMPLE_COUNT)) | st.map(make_irregular_sample) | st.reorder(get_tag, 100)
    expected = [(sample["x"].tolist(), sample["index"], sample["name"]) for sample in Loader(reordered)]
    assert list_rows(Loader(reordered | st.batch(1))) == expected


@dataclass(eq=False)
class Category:
    number: int


def test_group_by_keys_compared_by_identity_fill_batches():
    categories = [Category(number) for number in range(3)]
    samples = st.source(list(map(make_uniform_sample, range(SAMPLE_COUNT))))
    batches = list(Loader(samples | st.group_by(lambda sample: categories[sample["index"] % 3], 10)))
    expected = [
        list(range(start + offset, start + 30, 3))
        for start in range(0, SAMPLE_COUNT, 30)
        for offset in range(3)
    ]
    assert [batch["x"][:, 0].tolist() for batch in batches] == expected
