import datetime
import decimal
import gzip
import itertools
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader
from stages.formats.arrow.table import ArrowTable
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.scripts import run_python
from tests.support.tabular import (
    assert_resumes_at_every_step,
    read_skipping_errors,
    to_strict_comparable,
    write_file,
)

THIRD_PARTY_FILES = sorted(Path(__file__).parents[4].glob("shared/data/parquet/*.parquet"))
ROW_NUMBERS = np.arange(600)
START_TIME = datetime.datetime(2020, 1, 1)
UNIFORM_COLUMNS = {
    "int8": pa.array(ROW_NUMBERS.astype("int8")),
    "uint64": pa.array(2**64 - 1 - ROW_NUMBERS.astype("uint64")),
    "float16": pa.array(ROW_NUMBERS.astype("float16")),
    "bool": pa.array(ROW_NUMBERS % 3 == 0),
    "text": pa.array(map(str, ROW_NUMBERS)),
    "view": pa.array([f"{n:020}" for n in ROW_NUMBERS], pa.string_view()),
    "category": pa.array(map(str, ROW_NUMBERS % 5)).dictionary_encode(),
    "bytes": pa.array([b"%d\0" % n for n in ROW_NUMBERS]),
    "decimal": pa.array([decimal.Decimal(int(n)) / 4 for n in ROW_NUMBERS]),
    "time": pa.array([START_TIME + datetime.timedelta(hours=int(n)) for n in ROW_NUMBERS]),
    "date": pa.array(ROW_NUMBERS.astype("datetime64[D]")),
    "list": pa.array([[n, 1] for n in ROW_NUMBERS], pa.list_(pa.int16())),
    "flags": pa.array([[bool(n % 2), True, False] for n in ROW_NUMBERS]),
    "vector": pa.array([[n, 0.5] for n in range(600)], pa.list_(pa.float32(), 2)),
    "matrix": pa.array([[[n, 1, 2], [3, 4, 5]] for n in ROW_NUMBERS], pa.large_list(pa.list_(pa.uint16()))),
    "struct": pa.array([{"a": n, "b": {"c": str(n)}} for n in ROW_NUMBERS]),
}
IRREGULAR_COLUMNS = {
    "nulls": pa.array([2**53 + 1, None, 3] * 200),
    "ragged": pa.array([[1], [], None, [2, None], [2**53 + 1, 4]] * 120),
    "words": pa.array([["a"], [], ["b", None]] * 200),
    "records": pa.array([[{"a": 1}], None, [None, {"a": None}]] * 200),
    "some": pa.array([{"a": [1.5]}, None, {"a": None}] * 200),
    "pairs": pa.array([[1, 2], [3, None], [4, 5]] * 200, pa.list_(pa.int32(), 2)),
    "map": pa.array([[("k", 1)], []] * 300, pa.map_(pa.string(), pa.int8())),
    "nothing": pa.nulls(600),
}


def write_parquet(directory, columns, name="data", **options):
    pq.write_table(pa.table(columns), directory / name, **options)
    return directory / name


def test_parquet_all_column_types_match_pyarrow(tmp_path):
    path = write_parquet(tmp_path, UNIFORM_COLUMNS | IRREGULAR_COLUMNS, row_group_size=350)
    rows = run_epoch(st.parquet(path))
    assert to_builtin(rows) == pq.read_table(path).to_pylist()
    dtypes = {"int8": "int8", "uint64": "uint64", "float16": "float16", "list": "int16", "vector": "float32"}
    assert {name: rows[0][name].dtype for name in dtypes} == dtypes
    assert rows[0]["list"].flags.writeable
    assert rows[0]["list"].flags.owndata


@pytest.mark.parametrize("path", THIRD_PARTY_FILES, ids=lambda path: path.name)
def test_parquet_third_party_file_matches_pyarrow(path):
    if "corrupt" in path.name:
        assert "checksum" in str(run_until_error(st.parquet(path))[1])
        return
    table = pq.read_table(path, coerce_int96_timestamp_unit="us")
    actual = repr(to_builtin(run_epoch(st.parquet(path))))
    assert actual == repr(table.to_pylist())


@pytest.mark.parametrize(
    ("text", "store_schema"),
    [
        ("9999-12-31T00:00:00.000001", False),
        ("1000-01-01T00:00:00.000000", True),
        ("2020-01-01T00:00:00.000000001", True),
    ],
)
def test_parquet_int96_timestamp_keeps_value(tmp_path, text, store_schema):
    table = pa.table({"time": np.array([np.datetime64(text)])})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=store_schema)
    [row] = run_epoch(st.parquet(tmp_path))
    assert str(row["time"]) == text


def test_parquet_files_with_equivalent_types_are_read(tmp_path):
    for zone, value in [("+00:00", None), ("Etc/UTC", "a"), ("UTC", None)]:
        time = pa.array([1], pa.timestamp("s", zone))
        table = pa.table({"time": time, "in": [{"s": value}], "list": [[value]]})
        pq.write_table(table, tmp_path / zone.replace("/", ""))
    rows = run_epoch(st.parquet(tmp_path))
    assert rows == [
        {"time": np.datetime64(1, "s"), "in": {"s": value}, "list": [value]} for value in [None, "a", None]
    ]
    pq.write_table(table.set_column(1, "in", [[{"s": 1}]]), tmp_path / "last")
    assert "column 'in.s' is int64 here, and string" in str(run_until_error(st.parquet(tmp_path))[1])


@pytest.mark.parametrize("executor", ["inline", "process"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_parquet_batched_equals_collated_rows(tmp_path, executor, world_size):
    path = write_parquet(tmp_path, UNIFORM_COLUMNS, row_group_size=350)
    rows = run_epoch(st.parquet(path))[world_size - 1 :: world_size]
    batches = run_epoch(
        st.parquet(path, executor=executor) | st.shard(world_size - 1, world_size, "uneven") | st.batch(37)
    )
    actual = to_strict_comparable(batches)
    assert actual == to_strict_comparable(list(map(st.collate, itertools.batched(rows, 37, strict=False))))
    assert batches[0]["matrix"].shape == (37, 2, 3)
    assert all(field.flags.writeable for field in batches[0].values() if isinstance(field, np.ndarray))


def test_parquet_uniform_columns_batch_without_row_iteration(tmp_path, monkeypatch):
    monkeypatch.setattr(ArrowTable, "__iter__", None)
    path = write_parquet(tmp_path, UNIFORM_COLUMNS, row_group_size=350)
    assert len(run_epoch(st.parquet(path) | st.batch(37))) == 17


def test_table_pickled_slice_excludes_other_rows():
    table = ArrowTable(pa.table({"n": np.arange(10**5), "s": list(map(str, range(10**5)))}))
    for row_slice in (slice(500, 503), slice(5, None, 40_000), slice(9, 9)):
        pickled = pickle.dumps(table[row_slice])
        assert len(pickled) < 2000
        assert [row["n"] for row in pickle.loads(pickled)] == list(range(10**5)[row_slice])


def test_parquet_unstackable_column_raises_with_row_unless_padded(tmp_path):
    path = write_parquet(tmp_path, {"n": [1, 2, 3, None], "ids": [[1], [2], [3], [4, 5]]})
    for name, message in {"n": "is None", "ids": "pad="}.items():
        batches, error = run_until_error(st.parquet(path, [name]) | st.batch(2))
        assert len(batches) == 1
        assert f"row 3 of {path}" in str(error)
        assert message in str(error)
    assert to_builtin(run_epoch(st.parquet(path, ["ids"]) | st.batch(2, pad=0)))[1] == {
        "ids": [[3, 0], [4, 5]]
    }


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_parquet_tensor_column_keeps_shape(tmp_path, axes):
    tensors = np.arange(48, dtype="float32").reshape(2, 2, 3, 4).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    [batch] = run_epoch(st.parquet(write_parquet(tmp_path, {"x": column})) | st.batch(2))
    assert to_strict_comparable(batch["x"]) == to_strict_comparable(tensors)


def test_parquet_columns_argument_selects_in_order_or_raises(tmp_path):
    path = write_parquet(tmp_path, {"a": [{"b": 1}], "a.b": [2], "c": [3]})
    assert list(run_epoch(st.parquet(path, ["c", "a.b"]))[0].items()) == [("c", 3), ("a.b", 2)]
    assert "no column 'd': its columns are ['a', 'a.b', 'c']" in str(
        run_until_error(st.parquet(path, ["d"]))[1]
    )


def test_parquet_type_mismatch_between_files_raises(tmp_path):
    write_parquet(tmp_path, {"n": [1], "s": ["a"]}, "1")
    write_parquet(tmp_path, {"n": [None], "s": pa.array(["b"], pa.large_string())}, "2")
    write_parquet(tmp_path, {"n": [1.5], "s": ["c"]}, "3")
    rows, error = run_until_error(st.parquet(tmp_path))
    assert len(rows) == 2
    assert "column 'n' is float64 here, and int64" in str(error)


def test_parquet_corrupt_row_group_skips_only_that_group(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = write_parquet(tmp_path, {"s": [f"row {n}" for n in range(9)]}, row_group_size=3, **options)
    write_file(tmp_path, path.read_bytes().replace(b"row 4", b"row X"))
    rows, [error] = read_skipping_errors(st.parquet, path)
    assert [row["s"][-1] for row in rows] == list("012678")
    assert "rows 3 to 5" in error
    assert "checksum" in error
    assert_resumes_at_every_step(st.parquet(path, on_error=lambda error: None, max_failures=1))


def test_parquet_invalid_utf8_raises(tmp_path):
    path = write_parquet(tmp_path, {"s": pa.array([b"\xff"]).view(pa.string())})
    assert "UTF8" in str(run_until_error(st.parquet(path) | st.batch(1))[1])


@pytest.mark.parametrize("trailer", [b"", b"\xff\xff\xff\x7fPAR1"])
@pytest.mark.parametrize("size", [0, 100])
def test_parquet_truncated_file_raises_with_offset(tmp_path, size, trailer):
    path = write_file(tmp_path, write_parquet(tmp_path, {"n": ROW_NUMBERS}).read_bytes()[:size] + trailer)
    error = str(run_until_error(st.parquet(path))[1])
    assert str(path) in error
    assert f"byte {size + len(trailer)}" in error


def test_parquet_resumed_across_row_groups_and_files_yields_remaining_rows(tmp_path):
    write_parquet(tmp_path, {"n": ROW_NUMBERS}, "1", row_group_size=400)
    write_parquet(tmp_path, {"n": ROW_NUMBERS[:0]}, "2")
    write_file(tmp_path, gzip.compress(write_parquet(tmp_path, {"n": -ROW_NUMBERS}, "3").read_bytes()), "3")
    actual = to_builtin(run_epoch(st.parquet(tmp_path) | st.batch(1200)))
    assert actual == [{"n": [*ROW_NUMBERS, *-ROW_NUMBERS]}]
    assert_resumes_at_every_step(st.parquet(tmp_path) | st.batch(50))


def test_parquet_large_row_group_uses_bounded_memory(tmp_path):
    # The values decode to 400 MB, but the footer reports a size of a few kilobytes.
    cells = pa.DictionaryArray.from_arrays(np.zeros(40_000, "int32"), ["x" * 10_000])
    path = write_parquet(tmp_path, {"s": cells}, store_schema=False)
    baseline_bytes = pa.total_allocated_bytes()
    with Loader(st.parquet(path) | st.batch(100)) as loader:
        allocated_bytes = [pa.total_allocated_bytes() - baseline_bytes for _ in loader]
    assert len(allocated_bytes) == 400
    assert max(allocated_bytes) < 150e6


@pytest.mark.slow
@pytest.mark.parametrize("source_name", ["parquet", "csv", "jsonl"])
def test_table_source_interpreter_exit_during_read_is_clean(tmp_path, source_name):
    if source_name == "parquet":
        path = write_parquet(tmp_path, {"n": np.arange(10**6)})
    else:
        path = write_file(tmp_path, '{"n":1}\n' * 10**6)
    script = f"""
import sys
import stages as st
from pipeline import Loader
batches = iter(Loader(st.{source_name}(sys.argv[1]) | st.repeat() | st.batch(1000) | st.prefetch(10**5)))
next(batches)
print("done")
"""
    assert run_python("-c", script, path) == "done\n"


@pytest.mark.parametrize("group_row_count", [1500, 15_000], ids=["parallel groups", "parallel columns"])
def test_parquet_parallel_decoding_keeps_order_and_skips_only_corrupt_group(
    tmp_path, monkeypatch, group_row_count
):
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    row_count = 3 * group_row_count
    path = tmp_path / "a.parquet"
    table = pa.table({"id": np.arange(row_count), "text": [f"{n:01000}" for n in range(row_count)]})
    pq.write_table(table, path, row_group_size=group_row_count, write_page_checksum=True)
    pipeline = st.parquet(path, on_error="skip", max_failures=1) | st.batch(group_row_count // 2)
    assert [text for batch in run_epoch(pipeline) for text in batch["text"]] == table["text"].to_pylist()

    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(1).column(0).data_page_offset - 1] ^= 1
    path.write_bytes(content)
    pipeline = st.parquet(path, on_error="skip", max_failures=1) | st.batch(group_row_count // 2)
    ids = np.concatenate([batch["id"] for batch in run_epoch(pipeline)])
    assert ids.tolist() == [*range(group_row_count), *range(2 * group_row_count, row_count)]
