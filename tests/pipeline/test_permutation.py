"""The lookup table of a permutation, which checkpoints depend on."""

import numpy as np
import pytest

from pipeline.data.keys import splitmix64
from pipeline.data.permutation import make_permutation


@pytest.mark.parametrize("size", [0, 1, 2, 255, 256, 257, 2**18])
def test_permutation_of_any_size_orders_positions_by_hash(size):
    positions = np.arange(size)
    expected = np.argsort(splitmix64(positions, 7))
    np.testing.assert_array_equal(make_permutation(size, 7)(positions), expected, strict=True)


def test_permutation_with_equal_high_bits_orders_positions_by_low_bits(monkeypatch):
    hashes = np.array([3, 2**40, 1, 2], np.uint64)
    monkeypatch.setattr("pipeline.data.permutation.splitmix64", lambda positions, seed: hashes)
    assert make_permutation(4, 123_456_789)(np.arange(4)).tolist() == [2, 3, 0, 1]
