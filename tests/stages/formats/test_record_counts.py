"""The lengths of sources whose index has only record counts."""

import gzip
import re
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch
from tests.support.record_files import encode_example, encode_tar, encode_tfrecord, write_shards
from tests.support.servers import WebServer


@pytest.mark.parametrize(
    ("source", "content", "record_count"),
    [
        (st.tfrecord, zlib.compress(encode_tfrecord([encode_example({"id": [1]})] * 70)), 70),
        (st.csv, gzip.compress(b'id,text\n1,"two\nlines"\n\n2,b'), 2),
        (st.tar, gzip.compress(encode_tar([("a.x", b"1"), ("a.y", b"2"), ("b.x", b"3")])), 2),
    ],
    ids=["tfrecord", "csv", "tar"],
)
def test_indexed_source_compressed_file_has_length(tmp_path, source, content, record_count):
    pipeline = source(write_shards(tmp_path, content), index=True)
    with Loader(pipeline) as loader:
        assert len(loader) == len(list(loader)) == record_count
    with pytest.raises(ValueError, match=re.escape("shuffle(buffer")):
        run_epoch(pipeline | st.shuffle())


@pytest.mark.parametrize(
    ("arguments", "row_count"),
    [
        ({}, 200),
        ({"filters": [("id", ">=", 85)], "columns": ["text"]}, 30),
        ({"filters": [("year", "=", 2024)]}, 100),
        ({"filters": (pc.field("year") == 2024) & (pc.field("text") == "3")}, 10),
        ({"filters": pc.scalar(True), "columns": ["year"]}, 200),
        ({"filters": [("id", "<", 0)]}, 0),
    ],
)
def test_indexed_parquet_length_is_number_of_matching_rows(tmp_path, arguments, row_count):
    table = pa.table({"id": range(100), "text": [str(row % 10) for row in range(100)]})
    for year in (2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(table, tmp_path / f"year={year}/part.parquet", row_group_size=30)
    with Loader(st.parquet(tmp_path, index=True, **arguments)) as loader:
        assert len(loader) == len(list(loader)) == row_count


def test_indexed_parquet_remote_file_is_counted_from_its_footer(tmp_path):
    values = np.random.default_rng(0).random(200_000)
    pq.write_table(pa.table({"value": values}), tmp_path / "a.parquet")
    with WebServer(tmp_path) as server, Loader(st.parquet(f"{server.url}/a.parquet", index=True)) as loader:
        assert len(loader) == len(values)
    ranges = [re.findall(r"\d+", header) for _, header in server.requests]
    assert sum(int(last) - int(first) for first, last in ranges) < values.nbytes / 3
