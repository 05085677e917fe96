"""`shuffle(buffer, files=)`: filling the buffer from many files or row groups at once."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from stages.formats import scan_pass
from stages.formats.arrow.table import ArrowTable
from tests.support.catalog import numbers_to_text
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state
from tests.support.record_files import write_shards
from tests.support.servers import WebServer

SHARD_LENGTH = 1000


def write_sorted_shards(directory):
    return write_shards(directory, *map(numbers_to_text, np.arange(20 * SHARD_LENGTH).reshape(20, -1)))


def count_mean_shards(batches):
    assert sorted(np.concatenate(batches)) == list(range(20 * SHARD_LENGTH))
    return np.mean([len(set(batch // SHARD_LENGTH)) for batch in batches])


def test_shuffle_over_sorted_shards_draws_each_batch_from_many(tmp_path):
    numbers = st.lines(write_sorted_shards(tmp_path)) | st.map(int)
    assert count_mean_shards(run_epoch(numbers | st.shuffle(1000) | st.batch(64), workers=0)) >= 10
    assert count_mean_shards(run_epoch(numbers | st.shuffle(1000, files=1) | st.batch(64), workers=0)) < 6


@pytest.mark.parametrize("is_remote", [False, True])
def test_shuffle_over_one_parquet_file_interleaves_row_groups_as_columns(is_remote, tmp_path, monkeypatch):
    table = pa.table({"n": np.arange(20 * SHARD_LENGTH)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=SHARD_LENGTH)
    monkeypatch.delattr(ArrowTable, "__iter__")
    with WebServer(tmp_path) as server:
        source = st.parquet(f"{server.url if is_remote else tmp_path}/a.parquet")
        batches = run_epoch(source | st.shuffle(1000) | st.batch(64), workers=0)
    assert count_mean_shards([batch["n"] for batch in batches]) >= 10


def test_interleaved_order_is_independent_of_block_size_and_memory(tmp_path, monkeypatch):
    pipeline = st.lines(write_sorted_shards(tmp_path)) | st.shuffle(100) | st.batch(500)
    expected = run_epoch(pipeline, workers=0)
    monkeypatch.setattr(scan_pass, "_INTERLEAVED_BLOCK_BYTES", 0)
    monkeypatch.setattr(scan_pass, "_MIN_BLOCK_BYTES", 1000)
    assert run_epoch(pipeline, workers=0, memory=200_000) == expected


@pytest.mark.parametrize("buffer", [3, 40])
def test_interleaved_files_with_skipped_failures_resume_at_every_step(buffer, tmp_path):
    contents = list(map(numbers_to_text, np.split(np.arange(90), [2, 40, 40, 47, 70])))
    contents[1] = contents[1].replace(b"17", b"\xff")
    contents[3] = gzip.compress(contents[3])[:-3]
    source = st.lines(write_shards(tmp_path, *contents), on_error="skip", max_failures=2)
    pipeline = source | st.shuffle(buffer, files=3) | st.batch(7)
    with Loader(pipeline, workers=0) as loader:
        steps = [(batch, save_state(loader)) for batch in loader]
    assert len({line for batch, _ in steps for line in batch}) == 89
    for index, (_, state) in enumerate(steps[:-1]):
        assert resume_epoch(pipeline, state, workers=0) == [batch for batch, _ in steps[index + 1 :]]


def test_corrupt_record_in_interleaved_file_is_raised_in_its_turn(tmp_path):
    paths = write_shards(tmp_path, b"a\n" * 50, b"b\n" * 10 + b"\xff\n")
    lines, error = run_until_error(st.lines(paths) | st.shuffle(1), workers=0)
    assert f"line 11 of {paths[1]}" in str(error)
    assert len(lines) in (19, 20)


def test_batch_before_shuffle_keeps_consecutive_lines_together(tmp_path):
    paths = write_shards(tmp_path, b"a\na\n" * 3, b"b\nb\n" * 3)
    pairs = run_epoch(st.lines(paths) | st.batch(2) | st.shuffle(4), workers=0)
    assert sorted(pairs) == [["a", "a"]] * 3 + [["b", "b"]] * 3


def test_state_saved_with_other_file_count_is_rejected(tmp_path):
    source = st.lines(write_shards(tmp_path, b"a\n"))
    with pytest.raises(CheckpointMismatch, match="open_files"):
        Loader(source | st.shuffle(4, files=2)).load_state_dict(Loader(source | st.shuffle(4)).state_dict())


@pytest.mark.parametrize(("files", "error_type"), [(0, ValueError), (1.5, TypeError)])
def test_shuffle_with_invalid_files_raises_at_build_time(files, error_type):
    with pytest.raises(error_type, match="files"):
        st.shuffle(4, files=files)
