"""The bitmap that `split` selects with."""

import tracemalloc

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from pipeline.extension import Bitmap, hash_values, splitmix64


@pytest.mark.parametrize("size", [0, 1, 64, 255, 256, 70_001])
@pytest.mark.parametrize("density", [0, 0.001, 0.5, 1])
def test_bitmap_queries_match_boolean_array(size, density):
    mask = np.random.default_rng(0).random(size) < density
    bitmap = Bitmap(size, lambda start, stop: mask[start:stop])
    true_indices = np.flatnonzero(mask)
    assert np.array_equal(bitmap.make_selector()(np.arange(len(true_indices))), true_indices)
    assert np.array_equal(bitmap.count_before(np.arange(size + 1)), [0, *mask.cumsum()])
    part = bitmap.slice(size // 3, size)
    assert np.array_equal(part.unpack_mask(0, len(part)), mask[size // 3 :])


@pytest.mark.parametrize("sizes", [[1, 0, 1], [3, 4, 3], [1, 79_999, 20_000]], ids=str)
def test_split_parts_are_ranges_of_order_by_hash(sizes):
    sample_count = sum(sizes)
    permutation = splitmix64(np.arange(sample_count), hash_values("split", 7)).argsort()
    parts = st.split(st.source(range(sample_count)), [size / sample_count for size in sizes], seed=7)
    for part, expected in zip(parts, np.split(permutation, np.cumsum(sizes)[:-1]), strict=True):
        with Loader(part, workers=0) as loader:
            assert list(loader) == sorted(expected.tolist())


def test_split_of_many_samples_allocates_under_one_byte_for_each():
    sample_count = 10_000_000
    training, _ = st.split(st.source(range(sample_count)), [0.9, 0.1])
    st.source(range(1)).peek(1)  # imports the runtime
    tracemalloc.start()
    try:
        training.peek(1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sample_count
