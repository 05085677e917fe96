"""Map-style datasets, small and large."""

import os
import sys

import numpy as np
import psutil
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epochs
from tests.support.samples import Dataset


@pytest.mark.parametrize("workers", [0, 2])
def test_dataset_using_global_numpy_rng_never_repeats_samples(workers):
    data = Dataset(32, lambda _: (np.random.random(784).astype("float32"), np.random.randint(0, 9, (1,))))
    pipeline = st.source(data, executor="process") | st.shuffle() | st.batch(8, drop_last=True)
    epochs = run_epochs(pipeline, 2, workers=workers)
    for batches in epochs:
        layouts = [(x.shape, x.dtype, y.shape, y.dtype) for x, y in batches]
        assert layouts == [((8, 784), "float32", (8, 1), "int64")] * 4
    assert len({row.tobytes() for batches in epochs for x, _ in batches for row in x}) == 64


DATASET_BYTES = 160 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the workers' memory maps")


def assert_memory_is_shared(count, read_sample, expected):
    """Read `count` samples in two workers, assert that their private memory is small, and return their mapped paths."""
    data = Dataset(count, lambda i: (read_sample(i), os.getpid()))
    with Loader(st.source(data, executor="process") | st.batch(count // 16), workers=2) as loader:
        values, pids = map(np.concatenate, zip(*loader, strict=True))
        worker_maps = [psutil.Process(pid).memory_maps(grouped=False) for pid in set(pids.tolist())]
    assert values.tolist() == expected
    for maps in worker_maps:
        assert sum(min(mapping.anonymous, mapping.private_dirty) for mapping in maps) < DATASET_BYTES / 4
    return {mapping.path for maps in worker_maps for mapping in maps}


@linux_only
def test_workers_share_large_array_without_copying():
    array = np.ones((160, DATASET_BYTES // 160), "uint8")
    assert_memory_is_shared(160, lambda i: int(array[i, ::512].sum()), [2048] * 160)


@linux_only
def test_workers_map_memory_map_slice_without_copying(tmp_path):
    memory_map = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", "uint8", (170, DATASET_BYTES // 160))
    memory_map[:, 3] = np.arange(170)
    view = memory_map[:9:-1, 3::2]
    assert str(tmp_path / "rows.npy") in assert_memory_is_shared(
        160, lambda i: view[i, 0], list(range(169, 9, -1))
    )


@pytest.mark.slow
@linux_only
def test_workers_share_million_paths_without_copying():
    paths = [f"photos/{number:0>100}.jpg" for number in range(1_000_000)]  # About DATASET_BYTES in total.
    assert_memory_is_shared(50_000, lambda i: int(paths[20 * i][7:-4]), list(range(0, 1_000_000, 20)))
