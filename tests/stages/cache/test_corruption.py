"""Corruption of a disk cache's files during an epoch gives an error, and the next epoch repairs it."""

import os
import shutil

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.stages.cache.test_cache import make_range_source
from tests.support.execution import run_epoch

SAMPLE_COUNT = 12


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_file(path):
    """Change array elements only, and restore the modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2 + 1000)
        file.write(b"\xff" * 8)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def build_pipeline(kind, directory, executor="inline"):
    rows = make_range_source(kind, SAMPLE_COUNT) | st.map(lambda number: np.full(5000, number))
    distinct_values = st.map(lambda row: np.unique(row).tolist(), executor=executor)
    return rows | st.cache(directory) | distinct_values | st.prefetch(0)


EXPECTED = [[number] for number in range(SAMPLE_COUNT)]


@pytest.mark.parametrize("corrupt_file", [truncate_file, overwrite_file])
@pytest.mark.parametrize(
    ("kind", "executor"), [("indexed", "inline"), ("stream", "inline"), ("indexed", "process")]
)
def test_disk_cache_corrupted_in_mid_epoch_raises_and_rebuilds(tmp_path, corrupt_file, kind, executor):
    with Loader(build_pipeline(kind, tmp_path, executor), workers=1) as loader:
        list(loader)
        samples = iter(loader)
        actual = [next(samples)]
        corrupt_file(*tmp_path.glob("*/*.data"))
        with pytest.raises(StageError, match="truncated, overwritten or removed"):
            actual.extend(samples)
        assert actual == EXPECTED[: SAMPLE_COUNT // 2]
        assert list(loader) == EXPECTED


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_disk_cache_overwritten_with_same_modification_time_rebuilds(tmp_path, kind):
    run_epoch(build_pipeline(kind, tmp_path))
    overwrite_file(*tmp_path.glob("*/*.data"))
    assert run_epoch(build_pipeline(kind, tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    "corrupt_file", [truncate_file, overwrite_file, lambda path: shutil.rmtree(path.parent)]
)
@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_disk_cache_corrupted_during_fill_rebuilds(tmp_path, corrupt_file, kind):
    with Loader(build_pipeline(kind, tmp_path)) as loader:
        samples = iter(loader)
        assert [next(samples) for _ in EXPECTED] == EXPECTED
        corrupt_file(*tmp_path.glob("*/*.data"))
        assert list(samples) == []
        assert list(loader) == run_epoch(build_pipeline(kind, tmp_path)) == EXPECTED


def test_disk_cache_touched_in_mid_epoch_yields_all_samples(tmp_path):
    run_epoch(build_pipeline("indexed", tmp_path))
    samples = iter(Loader(build_pipeline("indexed", tmp_path)))
    first_sample = next(samples)
    os.utime(*tmp_path.glob("*/*.data"), (1, 1))
    assert [first_sample, *samples] == EXPECTED
