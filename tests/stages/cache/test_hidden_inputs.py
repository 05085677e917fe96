"""Environment variables, and files that native code opens, are inputs of a disk cache."""

import functools
import json
import os
import sqlite3
import sys
import sysconfig
import textwrap
from contextlib import closing
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader
from pipeline.util.input_hooks import TOOL_NAME
from stages.cache.settings import _get_installed_version
from tests.stages.cache.test_cache import CallCounter
from tests.support.execution import run_epoch
from tests.support.scripts import run_python

VARIABLE_NAME = "HEADRACE_TEST_SCALE"


def read_setting(name):
    return os.getenv(name)


def read_variable(_):
    return read_setting(VARIABLE_NAME)


def set_variable(monkeypatch, value):
    monkeypatch.setenv(VARIABLE_NAME, value or "")
    if value is None:
        monkeypatch.delenv(VARIABLE_NAME)


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_disk_cache_changed_variable_rebuilds(tmp_path, monkeypatch, executor):
    call_counter = CallCounter(tmp_path)
    samples = st.source([0]) | st.map(read_variable, executor=executor) | st.map(call_counter)
    for value, expected_call_count in [(None, 1), (None, 1), ("secret", 2), ("secret", 2)]:
        set_variable(monkeypatch, value)
        assert run_epoch(samples | st.cache(tmp_path / "cache"), workers=1) == [value]
        assert call_counter.count == expected_call_count
    (index_path,) = tmp_path.glob("cache/*/*.index")
    assert VARIABLE_NAME.encode() in index_path.read_bytes()
    assert b"secret" not in index_path.read_bytes()


@pytest.mark.parametrize(
    "read_value",
    [
        lambda _: os.path.expandvars(f"${VARIABLE_NAME}").removeprefix(f"${VARIABLE_NAME}") or None,
        lambda _: dict(os.environ).get(VARIABLE_NAME),
        lambda _: os.environ.setdefault(VARIABLE_NAME, "") or None,
    ],
    ids=["expandvars", "copy", "setdefault"],
)
def test_disk_cache_variable_changed_between_epochs_rebuilds(tmp_path, monkeypatch, read_value):
    call_counter = CallCounter(tmp_path)
    set_variable(monkeypatch, None)
    samples = st.source([0, 1]) | st.map(read_value) | st.map(call_counter)
    with Loader(samples | st.cache(tmp_path / "cache")) as loader:
        assert [list(loader), list(loader), call_counter.count] == [[None, None], [None, None], 2]
        set_variable(monkeypatch, "2")
        assert list(loader) == ["2", "2"]


def test_disk_cache_variable_changed_and_restored_during_fill_rebuilds(tmp_path, monkeypatch):
    pipeline = st.source(range(100)) | st.map(read_variable) | st.cache(tmp_path) | st.prefetch(0)
    set_variable(monkeypatch, "1")
    for _ in Loader(pipeline):
        set_variable(monkeypatch, "2")
    set_variable(monkeypatch, "1")
    assert set(run_epoch(pipeline)) == {"1"}


def test_disk_cache_variable_memoized_before_fill_rebuilds(tmp_path, monkeypatch):
    for value in ("1", "2"):
        set_variable(monkeypatch, value)
        read_scale = functools.cache(lambda: os.environ["HEADRACE_TEST_SCALE"])
        read_scale()
        samples = st.source([0]) | st.map(lambda _, read=read_scale: read())
        assert run_epoch(samples | st.cache(tmp_path)) == [value]


def test_disk_cache_variable_read_by_library_keeps_cache(tmp_path, monkeypatch):
    library = {}
    source = "import os\ndef get_rank(): return os.environ['RANK']"
    exec(compile(source, "/site-packages/library.py", "exec"), library)
    get_rank = library["get_rank"]
    samples = st.source([0]) | st.map(lambda _: get_rank())
    for rank in ("0", "1"):
        monkeypatch.setenv("RANK", rank)
        assert run_epoch(samples | st.cache(tmp_path, version=1)) == ["0"]


def write_table(path, value):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"value": [value]}), path)
    os.utime(path, (value, value))


def get_first_value(table):
    return table["value"][0].as_py()


def read_through_method(root, number):
    filesystem = pyarrow.fs.LocalFileSystem()
    return pq.read_table(filesystem.open_input_file(os.path.join(root, f"{number:d}" + ".parquet")))


def make_path(root, number):
    return f"{root}/{number}.parquet"


def read_computed_path(root, number):
    return pq.read_table(pa.fs.LocalFileSystem().open_input_file(make_path(root, number)))


def read_array_element(root, number):
    paths = np.array([make_path(root, number)])
    return pq.read_table(pa.fs.LocalFileSystem().open_input_file(path=paths[number].strip()))


def read_unpacked_arguments(root, number):
    return pq.read_table(pa.fs.LocalFileSystem().open_input_file(path=make_path(root, number)))


TABLE_READERS = {
    "computed": read_computed_path,
    "array element": read_array_element,
    "unpacked": read_unpacked_arguments,
    "partial": lambda root, number: pq.read_table(functools.partial(pa.OSFile, make_path(root, number))()),
    "builtin map": lambda root, number: pq.read_table(*map(pa.OSFile, [make_path(root, number)])),
    "function": lambda root, number: pq.read_table(f"{root}/{number}.parquet"),
    "keyword": lambda root, number: pq.read_table(columns=["value"], source=f"{root}/{number}.parquet"),
    "native class": lambda root, number: pq.read_table(pa.OSFile(f"{root}/{number}.parquet")),
    "method": read_through_method,
    "directory": lambda root, number: pq.read_table(root),
    "list": lambda root, number: pq.read_table([f"{root}/{number}.parquet"]),
}


def assert_follows_file(samples, tmp_path):
    call_counter = CallCounter(tmp_path)
    pipeline = samples | st.map(get_first_value) | st.map(call_counter) | st.cache(tmp_path / "cache")
    for value in (1, 2):
        write_table(tmp_path / "data/0.parquet", value)
        assert [run_epoch(pipeline, workers=1) for _ in range(2)] == [[value], [value]]
        assert call_counter.count == value


@pytest.mark.parametrize(
    ("reader", "executor"), [*((reader, "inline") for reader in TABLE_READERS), ("computed", "process")]
)
def test_disk_cache_changed_natively_opened_file_rebuilds(tmp_path, reader, executor):
    read_table = functools.partial(TABLE_READERS[reader], str(tmp_path / "data"))
    assert_follows_file(st.source([0]) | st.map(read_table, executor=executor), tmp_path)


def test_disk_cache_changed_file_of_mapped_native_reader_rebuilds(tmp_path):
    paths = st.source([0]) | st.map(lambda number: f"{tmp_path}/data/{number}.parquet")
    assert_follows_file(paths | st.map(pa.OSFile) | st.map(pq.read_table), tmp_path)


def test_disk_cache_changed_opencv_image_rebuilds(tmp_path):
    cv2 = pytest.importorskip("cv2")
    samples = st.source([0]) | st.map(lambda number: cv2.imread(f"{tmp_path}/{number}.png").shape)
    for size in (1, 20):
        cv2.imwrite(f"{tmp_path}/0.png", np.zeros((size, size), np.uint8))
        assert run_epoch(samples | st.cache(tmp_path / "cache")) == [(size, size, 3)]


def test_disk_cache_created_file_of_native_method_rebuilds(tmp_path):
    def has_table(number):
        return pa.fs.LocalFileSystem().get_file_info(make_path(tmp_path, number)).is_file

    pipeline = st.source([0]) | st.map(has_table) | st.cache(tmp_path / "cache")
    assert run_epoch(pipeline) == [False]
    write_table(tmp_path / "0.parquet", 1)
    assert run_epoch(pipeline) == [True]


def test_disk_cache_file_written_by_native_method_keeps_cache(tmp_path):
    def write_preview(number):
        with pa.fs.LocalFileSystem().open_output_stream(make_path(tmp_path, number)) as file:
            return file.write(b"preview")

    call_counter = CallCounter(tmp_path)
    pipeline = st.source([0]) | st.map(write_preview) | st.map(call_counter) | st.cache(tmp_path / "cache")
    assert [run_epoch(pipeline), run_epoch(pipeline), call_counter.count] == [[7], [7], 1]


def test_disk_cache_with_unknown_frame_layout_rebuilds(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pipeline.util._frame_compat._STACK_POINTER_OFFSET_BYTES", 0)
    samples = st.source([0]) | st.map(functools.partial(read_computed_path, tmp_path), executor="inline")
    pipeline = samples | st.map(get_first_value) | st.cache(tmp_path / "cache")
    for value in (1, 2):
        write_table(tmp_path / "0.parquet", value)
        assert run_epoch(pipeline) == [value]
    assert "can't read call arguments" in caplog.text


def test_disk_cache_listed_directory_with_new_suffix_rebuilds(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    pipeline = st.source([0]) | st.map(lambda _: len(os.listdir(directory))) | st.cache(tmp_path / "cache")
    for expected_count, name in enumerate(["a.jpg", "b.png"], 1):
        (directory / name).touch()
        assert run_epoch(pipeline) == [expected_count]


@pytest.mark.parametrize(
    ("lookup", "has_file"),
    [
        ("globals()['load']", False),
        ("eval('load')", False),
        ("globals()[f'lo{chr(97)}d']", True),
        ("getattr(sys.modules[__name__], f'lo{chr(97)}d')", True),
    ],
)
def test_disk_cache_edited_function_looked_up_in_main_script_rebuilds(
    tmp_path, monkeypatch, lookup, has_file
):
    script_path = tmp_path / "train.py"
    for value in (1, 20):
        script_path.write_text(f"import sys\ndef load(): return {value}\ndef run(_): return {lookup}()")
        script = ModuleType("__main__")
        if has_file:
            script.__file__ = str(script_path)
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec(script_path.read_text(), vars(script))
        samples = st.source([0]) | st.map(script.run, executor="inline")
        assert run_epoch(samples | st.cache(tmp_path / "cache")) == [value]


def test_disk_cache_upgraded_library_without_version_attribute_rebuilds(tmp_path, monkeypatch):
    library = ModuleType("versionless")
    library.__file__ = sysconfig.get_path("purelib") + "/versionless.py"
    monkeypatch.setitem(sys.modules, "versionless", library)
    monkeypatch.syspath_prepend(tmp_path)
    metadata_path = tmp_path / "versionless-0.dist-info/METADATA"
    metadata_path.parent.mkdir()
    samples = st.source([0]) | st.map(lambda _: library.value, executor="inline")
    for value in (1, 2):
        library.value = value
        metadata_path.write_text(f"Name: versionless\nVersion: {value}\n")
        _get_installed_version.cache_clear()  # as in a new process
        assert run_epoch(samples | st.cache(tmp_path / "cache")) == [value]


def test_disk_cache_variable_name_passed_to_library_rebuilds(tmp_path, monkeypatch):
    library = {}
    source = "import os\ndef get_setting(name): return os.environ[name]"
    exec(compile(source, "/site-packages/library.py", "exec"), library)
    get_setting = library["get_setting"]
    samples = st.source([0]) | st.map(lambda _: get_setting(VARIABLE_NAME.upper()))
    for value in ("0", "1"):
        set_variable(monkeypatch, value)
        assert run_epoch(samples | st.cache(tmp_path, version=1)) == [value]


def test_disk_cache_changed_file_of_stage_with_timeout_rebuilds(tmp_path):
    read_table = functools.partial(TABLE_READERS["function"], str(tmp_path / "data"))
    assert_follows_file(st.source([0]) | st.map(read_table, timeout=60), tmp_path)


def test_disk_cache_created_optional_file_rebuilds(tmp_path):
    pipeline = st.source([0]) | st.map(lambda number: os.path.exists(f"{tmp_path}/{number}.png"))
    assert run_epoch(pipeline | st.cache(tmp_path / "cache")) == [False]
    (tmp_path / "0.png").touch()
    assert run_epoch(pipeline | st.cache(tmp_path / "cache")) == [True]


def test_disk_cache_natively_written_file_keeps_cache(tmp_path):
    def write_preview(number):
        with pa.OSFile(f"{tmp_path}/{number}.preview", "w") as file:
            return file.write(b"preview")

    call_counter = CallCounter(tmp_path)
    pipeline = st.source([0]) | st.map(write_preview) | st.map(call_counter) | st.cache(tmp_path / "cache")
    assert [run_epoch(pipeline), run_epoch(pipeline), call_counter.count] == [[7], [7], 1]


def test_disk_cache_row_in_sqlite_write_ahead_log_rebuilds(tmp_path):
    def count_rows(number):
        with closing(sqlite3.connect(f"{tmp_path}/{number}.db")) as reader:
            return reader.execute("select count(*) from samples").fetchone()[0]

    pipeline = st.source([0]) | st.map(count_rows) | st.cache(tmp_path / "cache")
    with closing(sqlite3.connect(tmp_path / "0.db", autocommit=True)) as writer:
        writer.executescript("pragma journal_mode=wal; create table samples(value)")
        assert run_epoch(pipeline) == [0]
        writer.execute("insert into samples values (1)")
        assert run_epoch(pipeline) == [1]


def test_input_hooks_after_fill_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.util.input_hooks._BACKGROUND_IDLE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("pipeline.util.input_hooks._IDLE_TIMEOUT_SECONDS", 0)
    list_tools = st.map(lambda _: [sys.monitoring.get_tool(tool_id) for tool_id in range(6)])
    assert TOOL_NAME in run_epoch(st.source([0]) | list_tools | st.cache(tmp_path))[0]
    assert TOOL_NAME not in run_epoch(st.source([0]) | list_tools)[0]


def test_disk_cache_with_manifest_version_1_is_rebuilt_once(tmp_path):
    call_counter = CallCounter(tmp_path)
    pipeline = st.source([0]) | st.map(call_counter) | st.cache(tmp_path / "cache")
    run_epoch(pipeline)
    (index_path,) = tmp_path.glob("cache/*/*.index")
    with np.load(index_path) as index:
        arrays = dict(index)
    arrays["about"] = json.dumps(json.loads(arrays["about"].item()) | {"manifest_version": 1})
    with index_path.open("wb") as file:
        np.savez(file, **arrays)
    assert [run_epoch(pipeline), run_epoch(pipeline), call_counter.count] == [[0], [0], 2]
    assert not index_path.exists()


def test_audit_hook_after_its_module_is_finalized_lets_a_finalizer_open_files():
    script = """
        import os, sys
        from pipeline.util import file_log

        class Resource:
            def __del__(self, open_file=os.open, write=os.write, path=os.devnull):
                open_file(path, 0)
                write(1, b"opened")

        with file_log.record_opened_files(file_log.FileLog()):
            pass
        # The globals of modules that are still referenced are set to None, in reverse import order.
        sys.retained_modules = [os, file_log]
        os.resource = Resource()
    """
    assert run_python("-c", textwrap.dedent(script)) == "opened"
