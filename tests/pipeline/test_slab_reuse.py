"""Slabs return to their pool when the consumer drops a batch, so an epoch creates only a few."""

import mmap

import numpy as np
import pytest

import stages as st
from pipeline import Loader

BATCH_COUNT = 60
BATCH_SIZE = 4
ROW_BYTES = 2**20
MAX_SLAB_COUNT = 12


def make_row(number):
    return np.full(ROW_BYTES, number % 251, "uint8")


def get_slab(array):
    """Return the mmap that owns the memory of `array`, or None if that is heap memory."""
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


@pytest.mark.parametrize("executor", ["inline", "process"])
@pytest.mark.parametrize("pad", [None, 0], ids=["row writer", "collator"])
def test_slab_pool_with_dropped_batches_reuses_bounded_slab_count(executor, pad):
    rows = st.source(range(BATCH_COUNT * BATCH_SIZE)) | st.map(make_row, executor=executor)
    slabs = []  # a reference to an mmap keeps its id unique, and doesn't extend its lease
    with Loader(rows | st.batch(BATCH_SIZE, pad=pad) | st.prefetch(2), workers=1) as loader:
        for batch_index, batch in enumerate(loader):
            assert batch[0, -1] == batch_index * BATCH_SIZE % 251
            slabs.append(get_slab(batch))
    assert len(slabs) == BATCH_COUNT
    # A pool whose slabs were never released would run out, and fall back to heap memory.
    assert None not in slabs
    assert len(set(map(id, slabs))) <= MAX_SLAB_COUNT
