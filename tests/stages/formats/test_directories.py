import json
from operator import itemgetter

import fsspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch, to_builtin
from tests.support.servers import WebServer

SOURCES = {
    "parquet": st.parquet,
    "csv": lambda path, **options: st.csv(path, {"n": int, "year": int}, **options),
    "json": st.jsonl,
}
PARTITIONS = ["year=2023/city=a%2Fb c", "year=2024/city=007", "year=__HIVE_DEFAULT_PARTITION__/city=%C3%A9"]
MARKERS = [
    "_SUCCESS",
    "_common_metadata",
    "_committed_12",
    "_started_12",
    "_temporary/0/part-0",
    ".part-0.crc",
]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_rows(path, format_name, rows):
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    if format_name == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif format_name == "csv":
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path)


def write_dataset(directory, format_name):
    for n, partition in enumerate(PARTITIONS):
        rows = [{"n": 2 * n}, {"n": 2 * n + 1}]
        write_rows(directory / partition / "part-0.data", format_name, rows)
        write_rows(directory / "_temporary/0" / partition / "part-0.data", format_name, rows)
        write_text(directory / partition / "_committed_1", '{"added": []}')
    for name in [*MARKERS, "_other"]:
        write_text(directory / name, "marker")


def read_with_pyarrow(directory, format_name, columns=None):
    return ds.dataset(directory, format=format_name, partitioning="hive").to_table(columns).to_pylist()


@pytest.mark.parametrize("format_name", SOURCES)
def test_partitioned_directory_local_or_remote_matches_pyarrow(tmp_path, format_name):
    directory = tmp_path / "_run=1" / "_table"
    write_dataset(directory, format_name)
    expected = read_with_pyarrow(directory, format_name)
    assert len(expected) == 6
    memory = fsspec.filesystem("memory")
    memory.put(str(directory), "/partitioned", recursive=True)
    try:
        with WebServer(directory) as server:
            for pattern in [directory, f"{directory}/**/*.data", f"{server.url}/", "memory://partitioned"]:
                assert to_builtin(run_epoch(SOURCES[format_name](pattern))) == expected, pattern
    finally:
        memory.rm("/partitioned", recursive=True)


@pytest.mark.parametrize("format_name", ["parquet", "csv"])
@pytest.mark.parametrize("columns", [["city", "n"], ["city"], ["n"]], ids=str)
def test_partitioned_directory_with_columns_selects_in_order(tmp_path, format_name, columns):
    write_dataset(tmp_path, format_name)
    options = {"types": {"n": int}} if format_name == "csv" and "n" in columns else {}
    rows = to_builtin(run_epoch(getattr(st, format_name)(tmp_path, columns=columns, **options)))
    assert rows == read_with_pyarrow(tmp_path, format_name, columns)
    assert list(rows[0]) == columns


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_partitioned_jsonl_large_and_small_files_have_equal_types(tmp_path, executor):
    write_rows(tmp_path / "k=1/a", "json", [{"s": "x" * 2**17}] * 3)
    write_rows(tmp_path / "k=2/a", "json", [{"s": "x"}] * 3)
    batches = run_epoch(st.jsonl(tmp_path, executor=executor) | st.batch(3))
    assert [(batch["k"].dtype, batch["k"].tolist()) for batch in batches] == [
        ("int64", [1] * 3),
        ("int64", [2] * 3),
    ]


@pytest.mark.parametrize("format_name", SOURCES)
def test_partition_column_stored_in_file_keeps_stored_value(tmp_path, format_name):
    write_rows(tmp_path / "year=1/a", format_name, [{"n": 0, "year": 2001}])
    assert run_epoch(SOURCES[format_name](tmp_path)) == [{"n": 0, "year": 2001}]


def test_partition_directory_named_by_every_pattern_is_not_a_column(tmp_path):
    write_dataset(tmp_path, "parquet")
    assert run_epoch(st.parquet(tmp_path / "year=2024"))[0] == {"n": 2, "city": 7}
    rows = run_epoch(st.parquet([tmp_path / "year=2023", tmp_path / "year=2024"]))
    assert list(map(itemgetter("year"), rows)) == [2023, 2023, 2024, 2024]


def test_underscore_name_is_read_if_requested_or_not_a_marker(tmp_path):
    for name in [*MARKERS, "_intro"]:
        write_text(tmp_path / name, f'"{name}"')
    assert run_epoch(st.lines(tmp_path)) == ['"_intro"']
    assert run_epoch(st.jsonl(tmp_path / "_i*")) == ["_intro"]
    with pytest.raises(FileNotFoundError, match="leading underscore"):
        st.jsonl(tmp_path)


def test_delta_table_with_removed_files_raises(tmp_path):
    write_rows(tmp_path / "part-0", "parquet", [{"n": 0}])
    write_rows(tmp_path / "_delta_log/0.json", "json", [{"add": {"path": "part-0"}}])
    assert run_epoch(st.parquet(tmp_path)) == [{"n": 0}]
    write_rows(tmp_path / "_delta_log/1.json", "json", [{"remove": {"path": "part-0"}}])
    with pytest.raises(ValueError, match="Delta Lake"):
        st.parquet(tmp_path)


@pytest.mark.parametrize("directory_name", ["data [v1]", "{a,b}", "what?*"])
@pytest.mark.parametrize("pattern", ["*.txt", "**/?.txt", "{0..1}.txt"])
def test_local_pattern_below_directory_with_glob_characters_matches(tmp_path, directory_name, pattern):
    for n in "01":
        write_text(tmp_path / directory_name / f"{n}.txt", n)
    assert run_epoch(st.lines(tmp_path / directory_name / pattern)) == ["0", "1"]


@pytest.mark.parametrize("format_name", ["csv", "json"])
def test_empty_marker_file_keeps_checkpoints_of_full_listing_valid(tmp_path, format_name):
    write_text(tmp_path / "_SUCCESS", "")
    for index in range(2):
        write_rows(tmp_path / f"part-{index}", format_name, [{"n": index, "year": year} for year in (1, 2)])
    # Release 0.1.0 listed every file of a directory.
    with Loader(SOURCES[format_name](sorted(tmp_path.iterdir()))) as loader:
        items = iter(loader)
        next(items)
        state = loader.state_dict()
        expected = to_builtin(list(items))
    with Loader(SOURCES[format_name](tmp_path)) as loader:
        loader.load_state_dict(state)
        assert to_builtin(list(loader)) == expected
    assert len(expected) == 3
