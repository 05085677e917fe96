"""A disk cache is rebuilt when the code, values or files that its samples depend on change, and only then."""

import asyncio
import functools
import importlib
import json
import os
import shutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stages as st
from pipeline import Loader, stage
from tests.stages.cache.test_cache import CallCounter
from tests.support.execution import run_epoch

MAIN_MODULES = {
    "attribute chain": "import project.transform\ndef apply(x): return project.transform.shift(x)",
    "local import": "def apply(x):\n from project.transform import shift\n return shift(x)",
    "relative import": "def apply(x):\n from . import transform\n return transform.shift(x)",
    "closure": "def make():\n from project import transform\n return lambda x: transform.shift(x)\napply = make()",
    "instance attribute": (
        "from project import transform\nclass Apply:\n def __call__(self, x): return self.module.shift(x)\n"
        "apply = Apply()\napply.module = transform"
    ),
    "import_module": "import importlib\ndef apply(x): return importlib.import_module('project.transform').shift(x)",
    "getattr": "from project import transform\ndef apply(x): return getattr(transform, 'shift')(x)",
}


def write_file(path, text):
    """Use an old modification time that depends on `text`, as a checkout before the process started would."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (sum(text.encode()),) * 2)


@pytest.fixture
def import_project(tmp_path, monkeypatch):
    """Return a function that writes the package `project`, and imports it as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_project():
        for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
            del sys.modules[name]

    def import_main(main_code, offset):
        unload_project()
        write_file(tmp_path / "project/__init__.py", "")
        write_file(tmp_path / "project/main.py", main_code)
        write_file(tmp_path / "project/config.py", f"OFFSET = {offset}")
        shift_code = "from project import config\ndef shift(x): return x + config.OFFSET"
        write_file(tmp_path / "project/transform.py", shift_code)
        importlib.invalidate_caches()
        return importlib.import_module("project.main")

    yield import_main
    unload_project()


@pytest.mark.parametrize("form", MAIN_MODULES)
def test_disk_cache_edited_indirect_code_rebuilds(tmp_path, import_project, form):
    call_counter = CallCounter(tmp_path)
    for offset, expected_call_count in [(0, 1), (0, 1), (10, 2), (10, 2)]:
        main = import_project(MAIN_MODULES[form], offset)
        pipeline = st.source([1]) | st.map(call_counter) | st.map(main.apply) | st.cache(tmp_path / "cache")
        assert (run_epoch(pipeline), call_counter.count) == ([1 + offset], expected_call_count)
    assert len(list(tmp_path.glob("cache/*/*.data"))) == 1


def test_disk_cache_assigned_setting_of_indirect_module_rebuilds(tmp_path, import_project):
    main = import_project(MAIN_MODULES["attribute chain"], 0)
    pipeline = st.source([1]) | st.map(main.apply) | st.cache(tmp_path / "cache")
    assert run_epoch(pipeline) == [1]
    sys.modules["project.config"].OFFSET = 5
    assert run_epoch(pipeline) == [6]


def test_disk_cache_module_imported_only_by_worker_rebuilds(tmp_path, import_project):
    for offset in (0, 10):
        main = import_project(MAIN_MODULES["import_module"], offset)
        pipeline = st.source([1]) | st.map(main.apply, executor="process") | st.cache(tmp_path / "cache")
        assert run_epoch(pipeline, workers=1) == [1 + offset]


class TextFiles:
    def __init__(self, root):
        self.root = str(root)
        self.names = sorted(os.listdir(root))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return Path(self.root, self.names[index]).read_text()


class FileContent:
    def __init__(self, path):
        self.text = path.read_text()

    def __call__(self, _):
        return self.text


def read_on_new_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(path.read_text).result()


async def read_async(path, _):
    return await asyncio.to_thread(path.read_text)


@stage
async def read_in_generator(samples, path):
    async for _ in samples:
        yield path.read_text()


READERS = {
    "dataset": lambda path: st.source(TextFiles(path.parent)),
    "dataset in workers": lambda path: st.source(TextFiles(path.parent), executor="process"),
    "captured path": lambda path: st.source([0]) | st.map(lambda _: path.read_text()),
    "thread executor": lambda path: st.source([0]) | st.map(lambda _: path.read_text(), executor="thread"),
    "own thread": lambda path: st.source([0]) | st.map(lambda _: read_on_new_thread(path)),
    "coroutine": lambda path: st.source([0]) | st.map(functools.partial(read_async, path)),
    "iterator": lambda path: st.source(lambda: iter([path.read_text()])),
    "generator stage": lambda path: st.source([0]) | read_in_generator(path),
    "earlier cache": lambda path: st.source(TextFiles(path.parent)) | st.cache(path.parents[1] / "inner"),
}


@pytest.mark.parametrize("reader", READERS)
def test_disk_cache_changed_opened_file_rebuilds(tmp_path, reader):
    path = tmp_path / "data/vocab.txt"
    write_file(path, "old")
    call_counter = CallCounter(tmp_path)
    pipeline = READERS[reader](path) | st.map(call_counter) | st.cache(tmp_path / "cache")
    with Loader(pipeline, workers=1) as loader:
        assert [list(loader), list(loader), call_counter.count] == [["old"], ["old"], 1]
        write_file(path, "new")
        assert [list(loader), list(loader), call_counter.count] == [["new"], ["new"], 2]
    assert (run_epoch(pipeline, workers=0), call_counter.count) == (["new"], 2)
    write_file(path, "newest")
    assert run_epoch(pipeline, workers=0) == ["newest"]


def test_disk_cache_file_opened_by_existing_thread_pool_rebuilds(tmp_path):
    path = tmp_path / "vocab.txt"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        samples = st.source([0]) | st.map(lambda _: pool.submit(lambda: path.read_text()).result())
        for text in ("old", "new"):
            write_file(path, text)
            assert run_epoch(samples | st.cache(tmp_path / "cache", version=1)) == [text]


def test_disk_cache_content_retained_by_stage_is_not_served_to_new_loader(tmp_path):
    path = tmp_path / "vocab.txt"
    write_file(path, "old")
    pipeline = st.source([0]) | st.map(st.per_worker(FileContent, path)) | st.cache(tmp_path / "cache")
    with Loader(pipeline) as loader:
        list(loader)
        write_file(path, "new")
        list(loader)
    assert run_epoch(pipeline) == ["new"]


def test_disk_cache_file_memoized_before_fill_rebuilds(tmp_path):
    path = tmp_path / "vocab.txt"
    for text in ("old", "new"):
        write_file(path, text)
        read_vocabulary = functools.cache(lambda: path.read_text())
        read_vocabulary()
        samples = st.source([0]) | st.map(lambda _, read=read_vocabulary: read())
        assert run_epoch(samples | st.cache(tmp_path / "cache")) == [text]


def test_disk_cache_file_added_to_listed_directory_rebuilds(tmp_path):
    samples = st.source(lambda: (path.read_text() for path in sorted(tmp_path.glob("*.txt"))))
    write_file(tmp_path / "a.txt", "a")
    assert run_epoch(samples | st.cache(tmp_path / "cache")) == ["a"]
    write_file(tmp_path / "b.txt", "b")
    assert run_epoch(samples | st.cache(tmp_path / "cache")) == ["a", "b"]


def test_disk_cache_training_loop_files_and_state_keep_cache(tmp_path):
    write_file(tmp_path / "a.txt", "a")
    call_counter = CallCounter(tmp_path)
    config = types.SimpleNamespace(root=tmp_path, log_file=tmp_path / "train.log", step=0)
    samples = st.source(lambda: (path.read_text() for path in config.root.glob("*.txt")))
    pipeline = samples | st.map(call_counter) | st.cache(tmp_path / "cache") | st.prefetch(0)
    for run_number in range(2):
        config.step = 0
        with Loader(pipeline) as loader:
            for _ in range(2):
                for _ in loader:
                    config.step += 1
                    config.log_file.write_text("." * config.step)
                    config.log_file.read_text()
                    (tmp_path / f"model-{run_number}-{config.step}.ckpt").touch()
    assert call_counter.count == 1


class ScaledRange:
    def __init__(self):
        self.scale = 1
        self.read_count = 0
        self.table = None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.read_count += 1
        if self.table is None:
            self.table = list(range(100))
        return self.table[index] * self.scale


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inline", "process"])
def test_disk_cache_value_changed_after_partial_fill_rebuilds(tmp_path, executor):
    def build_pipeline(dataset):
        return st.source(dataset, executor=executor) | st.cache(tmp_path) | st.prefetch(0)

    dataset = ScaledRange()
    with Loader(build_pipeline(dataset), workers=1) as loader:
        next(iter(loader))
        dataset.scale = 10
        assert list(loader) == list(range(0, 1000, 10))
    assert run_epoch(build_pipeline(ScaledRange()), workers=0) == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_source", [st.source, lambda dataset: st.source(dataset) | st.filter(np.isfinite)]
)
def test_disk_cache_value_changed_in_mid_epoch_is_not_stored(tmp_path, make_source):
    dataset = ScaledRange()
    for _ in Loader(make_source(dataset) | st.cache(tmp_path) | st.prefetch(0)):
        dataset.scale = 10
    assert run_epoch(make_source(ScaledRange()) | st.cache(tmp_path)) == list(range(100))


def test_disk_cache_state_modified_by_stage_keeps_cache(tmp_path):
    first, second = ScaledRange(), ScaledRange()
    for dataset in (first, second):
        with Loader(st.source(dataset) | st.cache(tmp_path)) as loader:
            assert list(loader) == list(loader) == list(range(100))
    assert (first.read_count, second.read_count) == (100, 0)


@pytest.mark.parametrize("container", ["array", "list", "dict", "list of dicts"])
def test_disk_cache_edited_element_of_large_container_rebuilds(tmp_path, container):
    tables = {
        "array": lambda: np.zeros(2**21 + 1),
        "list": lambda: [0] * 20_000,
        "dict": lambda: dict.fromkeys(range(20_000), 0),
        "list of dicts": lambda: [{"label": 0} for _ in range(20_000)],
    }
    table = tables[container]()
    call_counter = CallCounter(tmp_path)
    samples = (
        st.source([7]) | st.map(lambda index: str(table[index]), executor="inline") | st.map(call_counter)
    )
    with Loader(samples | st.cache(tmp_path / "cache")) as loader:
        assert (list(loader) == list(loader), call_counter.count) == (True, 1)
        if container == "list of dicts":
            table[7]["label"] = 1
        else:
            table[7] = 1
        assert list(loader) == [str(table[7])]


def fail_during_outage(number):
    if number == 1 and os.environ.get("TEST_OUTAGE"):
        raise ConnectionError
    return number


@pytest.mark.parametrize("directory_name", [None, "cache"])
@pytest.mark.parametrize("source", [range(4), lambda: iter(range(4))], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    ("later_stage", "expected_call_count"), [(st.map(abs), 3), (st.take(9), 6)], ids=["by key", "whole pass"]
)
def test_cache_skipped_sample_returns_once_it_loads(
    tmp_path, monkeypatch, directory_name, source, later_stage, expected_call_count
):
    call_counter = CallCounter(tmp_path)
    samples = st.source(source) | st.map(fail_during_outage, on_error="skip", max_failures=1)
    pipeline = (
        samples | st.map(call_counter) | later_stage | st.cache(directory_name and tmp_path / directory_name)
    )
    monkeypatch.setenv("TEST_OUTAGE", "1")
    with Loader(pipeline) as loader:
        assert [list(loader), list(loader), call_counter.count] == [[0, 2, 3], [0, 2, 3], expected_call_count]
        monkeypatch.delenv("TEST_OUTAGE")
        assert run_epoch(pipeline) == list(loader) == [0, 1, 2, 3]
        call_count = call_counter.count
        assert (list(loader), call_counter.count) == ([0, 1, 2, 3], call_count)


def test_cache_corrupt_image_is_not_retried(tmp_path):
    errors = []
    images = st.source([b"corrupt", np.zeros((2, 2, 3), np.uint8)])
    decoded = images | st.decode_image(executor="inline", on_error=errors.append, max_failures=1)
    for _ in range(2):
        assert len(run_epoch(decoded | st.take(9) | st.cache(tmp_path))) == 1
    assert len(errors) == 1


def test_disk_cache_replaced_mapped_file_is_keyed_by_mapped_rows(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.arange(3))
    old_rows = np.load(path, mmap_mode="r")
    np.save(tmp_path / "new.npy", np.arange(100, 103))
    (tmp_path / "new.npy").replace(path)
    for rows in (old_rows, np.load(path, mmap_mode="r"), old_rows):
        assert run_epoch(st.arrays(rows) | st.cache(tmp_path / "cache")) == rows.tolist()


def test_disk_cache_mapped_file_replaced_between_epochs_is_keyed_by_mapped_rows(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.arange(3))
    with Loader(st.arrays(np.load(path, mmap_mode="r")) | st.cache(tmp_path / "cache")) as loader:
        list(loader)
        np.save(tmp_path / "new.npy", np.arange(100, 103))
        os.utime(tmp_path / "new.npy", (1, 1))
        (tmp_path / "new.npy").replace(path)
        assert list(loader) == [0, 1, 2]
    assert run_epoch(st.arrays(np.load(path, mmap_mode="r")) | st.cache(tmp_path / "cache")) == [
        100,
        101,
        102,
    ]


def test_disk_cache_without_manifest_is_adopted_and_then_tracked(tmp_path):
    write_file(tmp_path / "data/a.txt", "old")
    call_counter = CallCounter(tmp_path)
    pipeline = st.source(TextFiles(tmp_path / "data")) | st.map(call_counter) | st.cache(tmp_path / "cache")
    run_epoch(pipeline)
    (index_path,) = tmp_path.glob("cache/*/*.index")
    with np.load(index_path) as arrays:
        metadata = json.loads(arrays["about"].item())
        released_metadata = {name: metadata[name] for name in ("format", "size", "crc32", "time", "classes")}
        np.savez(tmp_path / "index.npz", about=json.dumps(released_metadata), rows=arrays["rows"])
    shutil.move(tmp_path / "index.npz", index_path)
    assert (run_epoch(pipeline), call_counter.count) == (["old"], 1)
    write_file(tmp_path / "data/a.txt", "new")
    assert run_epoch(pipeline) == ["new"]
