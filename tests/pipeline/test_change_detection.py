"""Checksums change when, and only when, the data does."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.util.change_detection import (
    compute_block_checksums,
    compute_checksum,
    find_changed_blocks,
    get_block_length,
    is_immutable_array,
)


@pytest.mark.parametrize("dtype", ["u1", "f8", "S3", "M8[s]", "O"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda array: array[::2, 1:]])
@pytest.mark.parametrize("index", [0, -1])
def test_compute_checksum_after_element_assignment_differs(dtype, view, index):
    array = view(np.zeros((501, 301), dtype))
    checksum = compute_checksum(array)
    assert compute_checksum(array) == checksum
    array[index, index] = np.ones(1, dtype)[0]
    assert compute_checksum(array) != checksum


def test_compute_checksum_with_cycles_and_unpicklable_members_detects_nested_change():
    records = [SimpleNamespace(lock=threading.Lock(), read=lambda: 0, tags=[0]) for _ in range(2000)]
    records[0].parent = records
    checksum = compute_checksum(records)
    assert compute_checksum(records) == checksum
    records[1500].tags[0] = 1
    assert compute_checksum(records) != checksum


def test_find_changed_blocks_after_two_sign_changes_returns_their_block():
    array = np.ones(100_000)
    previous = compute_block_checksums(array)
    start = 3 * get_block_length(array)
    array[start : start + 2] *= -1
    assert find_changed_blocks(previous, compute_block_checksums(array)) == [3]


def test_is_immutable_array_for_read_only_view_of_writable_array_is_false():
    assert not is_immutable_array(np.broadcast_to(np.zeros(3), (2, 3)))
    assert is_immutable_array(np.frombuffer(bytes(8)))
