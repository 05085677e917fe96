"""`table`, `arrow` and `parquet(filters=)`."""

import os
import pickle
from datetime import datetime
from urllib.parse import unquote

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, StageError
from tests.support.samples import identity
from tests.support.servers import WebServer

IDS = range(30)
TABLE = pa.table(
    {
        "id": pa.array(IDS, pa.int64()),
        "score": pa.array([None if index % 7 == 0 else index / 2 for index in IDS], pa.float32()),
        "city": pa.array([f"city {index % 3}" for index in IDS]).dictionary_encode(),
        "text": [f"text {index}" for index in IDS],
        "tags": pa.array([[index] * (index % 3) for index in IDS], pa.list_(pa.int16())),
    }
)


def read_rows(pipeline):
    """Return the rows with lists in place of arrays, so that they compare equal to `to_pylist`."""
    with Loader(pipeline, seed=0) as loader:
        return [row | {"tags": row["tags"].tolist()} for row in loader]


def get_shuffled_rows():
    return list(Loader(st.source(TABLE.to_pylist()) | st.shuffle(), seed=0))


def write_ipc(path, table, open_writer=pa.ipc.new_stream):
    with open_writer(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=4)


@pytest.mark.parametrize(
    "convert",
    [identity, pa.Table.to_pandas, pl.from_arrow, lambda table: table.to_reader(4)],
    ids=["pyarrow", "pandas", "polars", "one-shot stream"],
)
def test_table_when_shuffled_keeps_values_and_dtypes(convert):
    source = st.table(convert(TABLE))
    assert read_rows(source | st.shuffle()) == get_shuffled_rows()
    [batch] = Loader(source | st.fill_null(0) | st.batch(30, pad=0))
    assert [batch[name].dtype for name in ("id", "score", "tags")] == [np.int64, np.float32, np.int16]


def test_table_with_pandas_index_keeps_only_named_index():
    frame = pd.DataFrame({"x": [1, 2]}, index=[7, 3])
    assert st.table(frame).peek() == [{"x": 1}]
    assert st.table(frame.rename_axis("key")).peek() == [{"x": 1, "key": 7}]


def test_table_without_rows_has_length_zero():
    loader = Loader(st.table(TABLE.slice(0, 0)))
    assert len(loader) == 0
    assert list(loader) == []


def test_table_with_changed_value_rebuilds_disk_cache(tmp_path):
    for value in (1, 2):
        assert list(Loader(st.table(pa.table({"x": [value]})) | st.cache(tmp_path))) == [{"x": value}]


@pytest.mark.parametrize(
    ("data", "error_type"),
    [
        ({"x": [1]}, TypeError),
        (pa.chunked_array([[1]]), TypeError),
        (pa.table({}), ValueError),
        (pa.table([[1], [2]], ["x", "x"]), ValueError),
    ],
)
def test_table_with_invalid_data_raises(data, error_type):
    with pytest.raises(error_type, match="data must"):
        st.table(data)


@pytest.fixture
def dataset_directory(tmp_path):
    """The layout that Hugging Face's `save_to_disk` writes, with one shard in each IPC format."""
    write_ipc(tmp_path / "data-0.arrow", TABLE[:13])
    write_ipc(tmp_path / "data-1.arrow", TABLE[13:], pa.ipc.new_file)
    write_ipc(tmp_path / "cache-0123.arrow", pa.table({"indices": [1]}))
    (tmp_path / "state.json").write_text("{}")
    (tmp_path / "dataset_info.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_arrow_when_local_has_random_access(dataset_directory, executor):
    pipeline = st.arrow(dataset_directory) | st.shuffle() | st.map(identity, executor=executor)
    assert len(Loader(pipeline)) == len(TABLE)
    assert read_rows(pipeline) == get_shuffled_rows()


def test_arrow_when_local_neither_loads_nor_pickles_values(tmp_path):
    write_ipc(tmp_path / "a.arrow", pa.table({"data": [bytes(2**20)] * 4}))
    allocated_bytes = pa.total_allocated_bytes()
    source = st.arrow(tmp_path / "a.arrow")
    assert pa.total_allocated_bytes() - allocated_bytes < 2**20
    assert len(pickle.dumps(source)) < 2**14


def test_arrow_when_remote_resumes_in_sequence(dataset_directory):
    file_system = fsspec.filesystem("memory")
    url = f"memory://{dataset_directory.name}"
    file_system.put(f"{dataset_directory}/", url, recursive=True)
    try:
        assert read_rows(st.arrow(url)) == TABLE.to_pylist()
        check_resume_at_every_step(st.arrow(url), list(IDS))
    finally:
        file_system.rm(url, recursive=True)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: (path / "data-2.arrow").write_text("id\n1\n"), "can't read .*data-2.arrow as an Arrow"),
        (lambda path: (path / "data-2.arrow").touch(), "can't read .*data-2.arrow as an Arrow"),
        (lambda path: write_ipc(path / "data-2.arrow", TABLE.select(["id"])), "has the columns <id: int64>"),
        (lambda path: (path / "dataset_dict.json").touch(), "has several splits"),
    ],
)
def test_arrow_with_invalid_file_raises(dataset_directory, write_file, message):
    write_file(dataset_directory)
    with pytest.raises(ValueError, match=message):
        st.arrow(dataset_directory)


@pytest.fixture
def partitioned_directory(tmp_path):
    """Three partitions of ten rows, in row groups of four."""
    for day in range(3):
        (tmp_path / f"day={day}").mkdir()
        rows = TABLE.slice(10 * day, 10)
        pq.write_table(rows, tmp_path / f"day={day}" / "a.parquet", row_group_size=4)
    return tmp_path


def check_resume_at_every_step(pipeline, expected_ids):
    loader = Loader(pipeline)
    states = [loader.state_dict() for _ in loader]
    assert len(states) == len(expected_ids)
    for step, state in enumerate(states[:-1], 1):
        resumed = Loader(pipeline)
        resumed.load_state_dict(state)
        assert [row["id"] for row in resumed] == expected_ids[step:]


@pytest.mark.parametrize(
    "filters",
    [
        [("day", ">", 0), ("score", "<", 12)],
        [[("day", "=", 0), ("city", "=", "city 1")], [("id", "in", [15, 29])]],
        pc.field("score").is_null() | (pc.field("day") == 1),
        pc.field("id") < 0,
    ],
    ids=str,
)
def test_parquet_with_filters_matches_pyarrow(partitioned_directory, filters):
    expected = pq.read_table(partitioned_directory, columns=["text", "id"], filters=filters)
    assert list(Loader(st.parquet(partitioned_directory, ["text", "id"], filters))) == expected.to_pylist()


def test_parquet_with_filters_resumes_and_rejects_other_filters(partitioned_directory):
    pipeline = st.parquet(partitioned_directory, filters=[("id", "in", [1, 3, 9, 25, 26, 29])])
    check_resume_at_every_step(pipeline, [1, 3, 9, 25, 26, 29])
    other_loader = Loader(st.parquet(partitioned_directory, filters=[("id", ">", 1)]))
    with pytest.raises(CheckpointMismatch, match="filters"):
        other_loader.load_state_dict(Loader(pipeline).state_dict())


def test_parquet_with_filters_skips_corrupt_partition_and_row_group(partitioned_directory):
    (partitioned_directory / "day=0" / "a.parquet").write_text("not Parquet")
    path = partitioned_directory / "day=1" / "a.parquet"
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(0).data_page_offset)
        file.write(b"\xff" * 16)
    with pytest.raises(StageError, match="row group 0"):
        list(Loader(st.parquet(partitioned_directory, filters=[("day", "=", 1)])))
    source = st.parquet(partitioned_directory, filters=[("day", "=", 1), ("id", ">", 14)])
    assert [row["id"] for row in Loader(source)] == [15, 16, 17, 18, 19]


@pytest.mark.parametrize("is_cached", [False, True])
def test_parquet_with_filters_requests_no_file_of_excluded_partition(
    partitioned_directory, tmp_path_factory, is_cached
):
    cache_directory = tmp_path_factory.mktemp("cache") if is_cached else None
    with WebServer(partitioned_directory) as server:
        url = f"{server.url}/day={{0..2}}/a.parquet"
        source = st.parquet(url, filters=[("day", "=", 1)], cache_directory=cache_directory)
        server.requests.clear()
        assert [row["id"] for row in Loader(source)] == list(range(10, 20))
    assert {unquote(path) for path, _ in server.requests} == {"/day=1/a.parquet"}


@pytest.mark.parametrize(
    ("filters", "error_type", "message"),
    [
        ("id > 1", TypeError, "filters must be"),
        ([], ValueError, "filters must be"),
        ([("id", "~", 1)], ValueError, "filters must be"),
        ([("dai", "=", 1)], ValueError, "reads the column 'dai'"),
        ([("id", "=", datetime(2024, 1, 1))], ValueError, "does not fit the columns"),
        (pc.field("id"), TypeError, "must be boolean"),
    ],
)
def test_parquet_with_invalid_filters_raises(partitioned_directory, filters, error_type, message):
    with pytest.raises(error_type, match=message):
        st.parquet(partitioned_directory, filters=filters)


@pytest.mark.parametrize("executor", ["inline", "process"])
@pytest.mark.parametrize("row_count", [1, 100_000], ids=["truncated", "rewritten"])
def test_arrow_with_changed_file_raises(tmp_path, row_count, executor):
    def write_ids(ids):
        with pa.ipc.new_file(str(tmp_path / "a.arrow"), pa.schema({"id": pa.int64()})) as writer:
            writer.write_table(pa.table({"id": ids}))

    write_ids(np.arange(100_000))
    os.utime(tmp_path / "a.arrow", (0, 0))
    pipeline = st.arrow(tmp_path / "a.arrow") | st.map(identity, executor=executor)
    write_ids(-np.arange(row_count))
    with Loader(pipeline, workers=1) as loader, pytest.raises(StageError, match=r"a\.arrow.*was changed"):
        list(loader)


def test_arrow_with_file_overwritten_in_mid_epoch_yields_only_original_rows(tmp_path):
    path = tmp_path / "a.arrow"
    with pa.ipc.new_file(str(path), pa.schema({"id": pa.int64()})) as writer:
        writer.write_table(pa.table({"id": np.arange(1, 500_000)}))
    with Loader(st.arrow(path) | st.prefetch(100) | st.batch(10)) as loader:
        batches = iter(loader)
        next(batches)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size + 1))
        with pytest.raises(StageError, match="was changed"):
            all(batch["id"].all() for batch in batches)
