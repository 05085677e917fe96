"""Disk cache invalidation, and recovery from file corruption, resource limits and killed processes."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.stages.cache.test_cache import CallCounter, make_range_source
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.samples import Dataset, make_large_row
from tests.support.scripts import build_script, run_python, start_python

SOURCE_EXPRESSIONS = {"indexed": "range(40)", "stream": "lambda: iter(range(40))"}
FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def compile_function(source_code):
    namespace = {"np": np, "__name__": "script"}
    exec(source_code, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "source_code",
    [
        "def f(x): return x + N",
        "f = (lambda n: lambda x: x + n)(N)",
        "def f(x, n=N): return x + n",
        "def f(x): return sum(g(y) for y in [x])\ndef g(x): return x + N",
        "def f(x): return (lambda: x + n)()\nn = N",
        "table = {'a': np.full(9999, N)}\ndef f(x): return x + int(table['a'][5000])",
        "class F:\n def __call__(self, x): return x + self.n()\n def n(self): return N\nf = F()",
        "class F:\n n = N\n def __call__(self, x): return x + self.n\nf = F()",
        "class F:\n def call(self, x): return x + self.n\no = F()\no.n = N\nf = o.call",
        "import functools, operator\nf = functools.partial(operator.add, N)",
        "import functools\n@functools.cache\ndef f(x): return x + N",
    ],
)
def test_disk_cache_changed_code_or_captured_value_rebuilds(tmp_path, source_code):
    call_counter = CallCounter(tmp_path)
    for n, expected_call_count in [(1, 3), (1, 3), (2, 6), (2, 6)]:
        pipeline = (
            st.source(range(3))
            | st.map(call_counter)
            | st.map(compile_function(source_code.replace("N", str(n))))
        )
        assert run_epoch(pipeline | st.cache(tmp_path / "cache")) == [n, n + 1, n + 2]
        assert call_counter.count == expected_call_count
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_disk_cache_changed_arguments_or_data_rebuilds(tmp_path):
    rows = np.arange(6).reshape(3, 2)
    for pipeline in [
        st.arrays(rows),
        st.arrays(rows + 1),
        st.arrays(rows, rows) | st.map(np.negative, field=0),
        st.arrays(rows, rows) | st.map(np.negative, field=1),
        st.source([[1], [2, 3]]) | st.batch(2, pad=0),
        st.source([[1], [2, 3]]) | st.batch(2, pad=7),
        st.source(range(9)) | st.take(3) | st.batch(2),
        st.source(range(9)) | st.take(4) | st.batch(2),
        st.chain(st.source(range(9)) | st.skip(1), st.source([1])),
        st.chain(st.source(range(9)) | st.take(8), st.source([1])),
    ]:
        assert to_builtin(run_epoch(pipeline | st.cache(tmp_path))) == to_builtin(run_epoch(pipeline))


@pytest.mark.parametrize(
    "build_source",
    [
        lambda path: st.lines(path),
        lambda path: st.files(path) | st.map(lambda path: Path(path).read_text()),
        lambda path: st.source([(path, 0)]) | st.map(lambda pair: pair[0].read_text()),
        lambda path: st.source(Dataset(1, lambda _, paths=[path]: paths[0].read_text())),
    ],
    ids=["lines", "files", "list", "dataset"],
)
def test_disk_cache_changed_source_file_rebuilds(tmp_path, build_source):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with Loader(build_source(path) | st.cache(tmp_path / "cache")) as loader:
        for mtime, text in enumerate(["old", "new", "now"]):
            path.write_text(text)
            os.utime(path, (mtime, mtime))
            assert list(loader) == run_epoch(build_source(path) | st.cache(tmp_path / "cache")) == [text]


def test_disk_cache_unfingerprintable_input_requires_version(tmp_path):
    with (tmp_path / "text").open("w+") as file:
        pipeline = st.source([0]) | st.map(lambda _: file.tell())
        assert "pass version=" in str(run_until_error(pipeline | st.cache(tmp_path / "cache"))[1])
        assert run_epoch(pipeline | st.cache(tmp_path / "cache", "a")) == [0]
        file.write("x")
        assert run_epoch(pipeline | st.cache(tmp_path / "cache", "a")) == [0]
        assert run_epoch(pipeline | st.cache(tmp_path / "cache", "b")) == [1]
    with pytest.raises(ValueError, match="pass version="):
        st.source(iter([1])) | st.cache(tmp_path)


@pytest.mark.parametrize("kind", SOURCE_EXPRESSIONS)
@pytest.mark.parametrize("suffix", ["data", "index"])
@pytest.mark.parametrize("corruption", ["truncated", "flipped", "removed"])
def test_disk_cache_corrupt_file_rebuilds(tmp_path, kind, suffix, corruption):
    call_counter = CallCounter(tmp_path)
    pipeline = (
        make_range_source(kind) | st.map(call_counter) | st.map(make_large_row) | st.cache(tmp_path / "cache")
    )
    expected = to_builtin(run_epoch(pipeline))
    (file,) = tmp_path.glob(f"cache/*/*.{suffix}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    if corruption == "truncated":
        data = data[:-100]
    file.write_bytes(data)
    os.utime(file, (1, 1))
    if corruption == "removed":
        file.unlink()
    assert [to_builtin(run_epoch(pipeline)), to_builtin(run_epoch(pipeline)), call_counter.count] == [
        expected,
        expected,
        60,
    ]


def build_fill_script(kind, script_suffix):
    return (
        build_script(f"""
        import os, sys
        import numpy as np

        def make_row(x):
            print(end=".", flush=True)
            return np.full(20_000, x + len({{"a", "b", "c"}}) - 3)

        rows = st.source({SOURCE_EXPRESSIONS[kind]}) | st.map(make_row)
        def has_expected_rows(loader):
            return [int(row[-1]) for row in loader] == list(range(40))
    """)
        + script_suffix
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCE_EXPRESSIONS)
def test_disk_cache_sigkill_during_fill_rebuilds(tmp_path, kind):
    script = build_fill_script(kind, "loader = Loader(rows | st.cache(sys.argv[1]) | st.prefetch(0))\n")
    kill_statement = f"for row in loader:\n if row[0] == 20: os.kill(os.getpid(), {int(signal.SIGKILL)})"
    with start_python("-c", script + kill_statement, tmp_path) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(list(tmp_path.glob("*/*.data"))) == 1
    actual = run_python("-c", script + "print(has_expected_rows(loader))", tmp_path, PYTHONHASHSEED="1")
    assert actual == "." * 40 + "True\n"
    actual = run_python("-c", script + "print(has_expected_rows(loader))", tmp_path, PYTHONHASHSEED="2")
    assert actual == "True\n"
    assert len(list(tmp_path.glob("*/*.data"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCE_EXPRESSIONS)
@pytest.mark.parametrize("limit", ["FSIZE, on disk", "FSIZE", "AS"])
def test_cache_at_resource_limit_warns_once_and_yields_same_samples(tmp_path, kind, limit):
    limit_expression = "10**6"
    if limit == "AS":
        limit_expression = "psutil.Process().memory_info().vms * 11 // 10"
    cache_arguments = "sys.argv[1]" if "disk" in limit else ""
    script_suffix = f"""
import psutil, resource
loader = Loader(rows | st.cache({cache_arguments}) | st.prefetch(0))
warm = list(Loader(st.source(lambda: [1]) | st.cache() | st.map(abs) | st.map(abs, executor="thread")))
resource.setrlimit(resource.RLIMIT_{limit.split(",")[0]}, ({limit_expression},) * 2)
print(has_expected_rows(loader), has_expected_rows(loader))
"""
    with start_python("-c", build_fill_script(kind, script_suffix), tmp_path) as process:
        stdout, stderr = process.communicate()
    assert stdout.replace(".", "") == "True True\n"
    assert stderr.count("stopped growing") == 1
    assert stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCE_EXPRESSIONS)
def test_disk_cache_filled_by_concurrent_ranks_serves_each_shard(tmp_path, kind):
    pipeline_expression = {
        "indexed": "rows | st.cache(sys.argv[1]) | st.shard()",
        "stream": "rows | st.shard() | st.cache(sys.argv[1])",
    }[kind]
    script = build_fill_script(kind, f"print(sum(int(row[-1]) for row in Loader({pipeline_expression})))")
    for _ in range(2):
        with (
            start_python("-c", script, tmp_path, RANK="0", WORLD_SIZE="2") as rank_0,
            start_python("-c", script, tmp_path, RANK="1", WORLD_SIZE="2") as rank_1,
        ):
            outputs = rank_0.communicate(), rank_1.communicate()
    assert outputs == (("380\n", ""), ("400\n", ""))
    if kind == "indexed":
        assert run_python("-c", script, tmp_path) == "780\n"


def build_format_1_pipeline(kind, path):
    source = st.arrays(x=np.arange(12, dtype="<i2").reshape(6, 2), name=np.array(list("abcdef")))
    if kind == "indexed":
        return source | st.cache(path)
    return source | st.batch(4) | st.cache(path)


@pytest.mark.parametrize("kind", SOURCE_EXPRESSIONS)
def test_disk_cache_format_1_is_served_without_rebuild(tmp_path, kind):
    shutil.copytree(FORMAT_1_DIRECTORY / kind, tmp_path / "old")
    files = set(tmp_path.glob("old/*/*"))
    actual = to_builtin(run_epoch(build_format_1_pipeline(kind, tmp_path / "old")))
    assert actual == to_builtin(run_epoch(build_format_1_pipeline(kind, None)))
    assert set(tmp_path.glob("old/*/*")) == files
