"""Workers see the objects, module variables and settings of the user's process."""

import dataclasses
import importlib
import logging
import os
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.support.scripts import build_script, run_python


@pytest.fixture
def import_project_module(tmp_path, monkeypatch):
    """Return a function that writes a module with the given source, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def import_module(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield import_module
    for name in names:
        del sys.modules[name]


@pytest.fixture(params=["process", "ProcessPoolExecutor"])
def executor(request, executors):
    return executors[request.param]


def open_map_loader(function, executor="process", count=1):
    return Loader(st.source(range(count)) | st.map(function, executor=executor), workers=2)


def run_script(tmp_path, body):
    path = tmp_path / "train.py"
    path.write_text(build_script(body))
    return run_python(str(path), cwd=tmp_path).splitlines()


@pytest.mark.slow
def test_module_variables_set_by_script_reach_workers(import_project_module, executor):
    config = import_project_module(
        "project_config",
        """
        import threading
        SIZE = 32
        class Options:
            depth = 1
            def __init__(self):
                self.lock = threading.Lock()
                self.width = 1
        OPTIONS = Options()
        """,
    )
    data = import_project_module(
        "project_data",
        """
        UNSET = object()
        OFFSET = 0
        REGISTRY = {"default": lambda: OFFSET}
        def read(index, default=UNSET):
            import project_config as config
            with config.OPTIONS.lock:
                values = [function() for function in REGISTRY.values()]
            return config.SIZE, config.Options.depth, config.OPTIONS.width, values, default is UNSET
        """,
    )
    config.SIZE = 224
    config.Options.depth = 2
    config.OPTIONS.width = 3
    data.OFFSET = 4
    data.REGISTRY["added"] = lambda: 5
    with open_map_loader(data.read, executor, count=4) as loader:
        assert list(loader) == [(224, 2, 3, [4, 5], True)] * 4
        config.SIZE = 64
        config.Options.depth = 6
        config.OPTIONS.width = 7
        data.OFFSET = 8
        del data.REGISTRY["added"]
        assert list(loader) == [(64, 6, 7, [8], True)] * 4


def test_module_variable_before_disk_cache_stores_current_value(import_project_module, tmp_path):
    module = import_project_module("project_scale", "SCALE = 1\ndef scale(value): return value * SCALE")
    module.SCALE = 10
    for executor in ("process", "inline"):
        pipeline = st.source([1, 2]) | st.map(module.scale, executor=executor) | st.cache(tmp_path / "cache")
        with Loader(pipeline, workers=1) as loader:
            assert list(loader) == [10, 20]


def test_lazily_opened_module_resource_is_opened_by_worker(import_project_module):
    module = import_project_module(
        "project_database",
        """
        import sqlite3
        is_connected = False
        connection = None
        def query(index):
            global connection, is_connected
            if not is_connected:
                connection = sqlite3.connect(":memory:")
                is_connected = True
            return connection.execute("select 7").fetchone()[0]
        """,
    )
    module.query(0)
    with open_map_loader(module.query) as loader:
        samples = list(loader)
    module.connection.close()
    assert samples == [7]


def test_variable_that_guards_unpicklable_resource_keeps_initial_value(import_project_module):
    module = import_project_module(
        "project_connections",
        """
        import sqlite3
        open_path = None
        connection = None
        STATE = {"is_open": False, "connection": None}
        class Database:
            is_open = False
            def __init__(self):
                self.value = 1
            def connect(self):
                if not self.is_open:
                    self.connection = sqlite3.connect(":memory:")
                    self.is_open = True
                return self.connection
        DATABASE = Database()
        def connect_all():
            global connection, open_path
            if open_path != ":memory:":
                open_path = ":memory:"
                connection = sqlite3.connect(open_path)
            if not STATE["is_open"]:
                STATE["connection"] = sqlite3.connect(":memory:")
                STATE["is_open"] = True
            return [connection, STATE["connection"], DATABASE.connect()]
        def query(index):
            return [each.execute(f"select {DATABASE.value}").fetchone()[0] for each in connect_all()]
        """,
    )
    connections = module.connect_all()
    module.DATABASE.value = 7
    with open_map_loader(module.query) as loader:
        samples = list(loader)
    for connection in connections:
        connection.close()
    assert samples == [[7, 7, 7]]


def test_module_variable_with_finalizer_keeps_its_resource(import_project_module, tmp_path):
    module = import_project_module(
        "project_scratch",
        """
        import os
        class ScratchFile:
            path = None
            def __del__(self, remove=os.remove):
                if self.path:
                    remove(self.path)
        SCRATCH = ScratchFile()
        def check_file(index):
            return os.path.exists(SCRATCH.path)
        """,
    )
    path = tmp_path / "scratch"
    path.touch()
    module.SCRATCH.path = str(path)
    with open_map_loader(module.check_file) as loader:
        assert list(loader) == [True]
    assert path.exists()
    module.SCRATCH.path = None


def test_module_variable_that_aliases_environment_keeps_its_identity(import_project_module):
    module = import_project_module(
        "project_environment", "import os\nENV = os.environ\ndef is_alias(index): return ENV is os.environ"
    )
    with open_map_loader(module.is_alias) as loader:
        assert list(loader) == [True]


def test_library_settings_apply_to_library_that_worker_imports_late(monkeypatch):
    image_file = pytest.importorskip("PIL.ImageFile")

    def read_settings(index):
        from PIL import Image, ImageFile

        return ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, os.environ.get("DATA_SPLIT")

    monkeypatch.setattr(image_file, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", None)
    with open_map_loader(read_settings) as loader:
        assert list(loader) == [(True, None, None)]
        monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 100)
        monkeypatch.setenv("DATA_SPLIT", "test")
        assert list(loader) == [(True, 100, "test")]


def test_pillow_plugin_registered_by_script_decodes_in_workers(tmp_path):
    pytest.importorskip("PIL")
    body = """
        from PIL import Image, ImageFile

        class GrayFile(ImageFile.ImageFile):
            format = "GRAY"
            def _open(self):
                self._mode = "L"
                self._size = (2, 1)
                self.tile = [ImageFile._Tile("raw", (0, 0, 2, 1), 4, ("L", 0, 1))]

        Image.register_open("GRAY", GrayFile, lambda prefix: prefix.startswith(b"GRAY"))
        for image in Loader(st.source([b"GRAY\\x05\\x09"]) | st.decode_image(), workers=1):
            print(image[0, :, 0].tolist())
    """
    assert run_script(tmp_path, body) == ["[5, 9]"]


def test_warning_filters_apply_in_workers():
    class DataWarning(UserWarning):
        pass

    def raises_warning(index):
        try:
            warnings.warn("suspicious sample", DataWarning, stacklevel=1)
        except DataWarning:
            return True
        return False

    with open_map_loader(raises_warning) as loader, warnings.catch_warnings(action="error"):
        assert list(loader) == [True]
        warnings.simplefilter("ignore", DataWarning)
        assert list(loader) == [False]


def test_worker_log_records_reach_handlers_once(caplog, executor):
    def log_sample(index):
        logger = logging.getLogger("project.data")
        logger.debug("below the level")
        logger.info("sample %d", index, extra={"lock": threading.Lock()})
        return index

    caplog.set_level(logging.INFO, "project")
    with open_map_loader(log_sample, executor, count=3) as loader:
        list(loader)
    records = [record for record in caplog.records if record.name == "project.data"]
    assert sorted(record.getMessage() for record in records) == ["sample 0", "sample 1", "sample 2"]
    assert os.getpid() not in {record.process for record in records}


def test_changes_between_epochs_match_inline(executor):
    @dataclasses.dataclass(slots=True)
    class Resize:
        size: int

    class Stateful:
        def __init__(self):
            self.value = 0
            self.lock = threading.Lock()

        def __getstate__(self):
            return (self.value,)

        def __setstate__(self, state):
            (self.value,) = state

    class Reduced:
        def __init__(self, value):
            self.value = value

        def __reduce__(self):
            return Reduced, (self.value,)

    class Dataset:
        scale = 1

        def __init__(self):
            self.transforms = [Resize(1)]
            self.weights = np.zeros(3)
            self.rows = list(range(5000))
            self.stateful = Stateful()
            self.reduced = Reduced(0)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            sizes = [transform.size for transform in self.transforms]
            values = [self.stateful.value, self.reduced.value, offset]
            return self.scale, sizes, float(self.weights[index]), self.rows[-1], values

    def increase_offset():
        nonlocal offset
        offset += 1

    offset = 0
    dataset = Dataset()
    changes = [
        lambda: None,
        lambda: setattr(Dataset, "scale", 2),
        lambda: setattr(dataset, "scale", 3),
        lambda: delattr(dataset, "scale"),
        lambda: dataset.transforms.append(Resize(2)),
        lambda: setattr(dataset.transforms[1], "size", 3),
        lambda: dataset.weights.fill(4),
        lambda: dataset.rows.append(5),
        lambda: setattr(dataset, "rows", [6] * 5000),
        lambda: setattr(dataset.stateful, "value", 7),
        lambda: setattr(dataset.reduced, "value", 8),
        increase_offset,
    ]
    with Loader(st.source(dataset, executor=executor), workers=2) as loader:
        for change in changes:
            change()
            assert list(loader) == [dataset[index] for index in range(3)]


def test_update_keeps_per_worker_objects_and_does_not_resend_unchanged_ones():
    class Payload:
        def __setstate__(self, state):
            self.token = os.urandom(8)

    class Dataset:
        def __init__(self):
            self.scale = 1
            self.payload = Payload()
            self.payload.is_original = True
            self.get_token = st.per_worker(lambda: os.urandom(8).hex)

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.scale, (self.get_token(), self.payload.token)

    dataset = Dataset()
    with Loader(st.source(dataset, executor="process"), workers=1) as loader:
        [(_, token)] = loader
        dataset.scale = 2
        assert list(loader) == [(2, token)]


def test_replacement_worker_receives_earlier_updates(tmp_path):
    marker_path = tmp_path / "crash"
    options = {"scale": 1, "offset": 0}

    def read(index):
        if marker_path.exists():
            marker_path.unlink()
            os._exit(1)
        return options["scale"], offset

    offset = 0
    with open_map_loader(read) as loader:
        list(loader)
        options["scale"] = 2
        list(loader)
        offset = 3
        marker_path.touch()
        assert list(loader) == [(2, 3)]


def test_unpicklable_attribute_set_between_epochs_raises_until_removed():
    options = {"lock": None}
    with open_map_loader(lambda index: len(options)) as loader:
        list(loader)
        options["lock"] = threading.Lock()
        with pytest.raises(StageError, match=r"options\['lock'\]` \(lock\) can't be pickled"):
            list(loader)
        options.clear()
        assert list(loader) == [0]


def test_setstate_runs_in_each_worker_and_large_data_stays_shared(tmp_path):
    class Dataset:
        def __init__(self, path):
            self.path = path
            self.names = [f"name {index}" for index in range(20_000)]
            self.array = np.zeros(100_000)

        def __setstate__(self, state):
            vars(self).update(state)
            self.descriptor = os.open(self.path, os.O_RDONLY)
            self.loader_pid = os.getpid()

        def __len__(self):
            return 8

        def __getitem__(self, index):
            # The fork server makes the items of long lists immortal, which gives them a huge count.
            is_shared = sys.getrefcount(self.names[index]) > 1000
            return self.loader_pid == os.getpid(), is_shared

    with Loader(st.source(Dataset(tmp_path), executor="process"), workers=2) as loader:
        assert list(loader) == [(True, True)] * 8


def test_fsspec_file_system_is_created_in_each_worker():
    fsspec = pytest.importorskip("fsspec")
    file_system = fsspec.filesystem("file")
    with open_map_loader(lambda index: file_system._pid == os.getpid()) as loader:
        assert list(loader) == [True]


def test_setstate_error_is_raised_and_not_skipped(executor):
    class Function:
        def __init__(self):
            self.path = "missing.bin"

        def __setstate__(self, state):
            raise FileNotFoundError(state["path"])

        def __call__(self, index):
            return index

    pipeline = st.source(range(4)) | st.map(Function(), executor=executor, on_error="skip", max_failures=4)
    with Loader(pipeline, workers=1) as loader, pytest.raises(StageError, match=r"missing\.bin"):
        list(loader)


def test_replaced_mapped_file_gives_mapped_rows_to_workers_and_cache(tmp_path):
    def read_rows(array):
        pipeline = st.arrays(array) | st.map(int, executor="process") | st.cache(tmp_path / "cache")
        with Loader(pipeline, workers=1) as loader:
            return list(loader)

    path = tmp_path / "rows.npy"
    np.save(path, [0, 1, 2])
    mapped_rows = np.load(path, mmap_mode="r")
    np.save(tmp_path / "new.npy", [7, 8, 9])
    os.replace(tmp_path / "new.npy", path)
    assert read_rows(mapped_rows) == [0, 1, 2]
    assert read_rows(np.load(path, mmap_mode="r")) == [7, 8, 9]


def test_unguarded_script_resources_and_traceback_work_in_workers(tmp_path):
    body = """
        import functools, threading, traceback

        LOCK = threading.Lock()
        LOG = open("log.txt", "w", buffering=1)
        print("start", file=LOG)

        @functools.lru_cache
        def factorial(number):
            return number * factorial(number - 1) if number else 1

        def compute(number):
            with LOCK:
                print(factorial(number), file=LOG)
            return 1 / (number - 4)

        try:
            list(Loader(st.source([3, 4]) | st.map(compute, executor="process"), workers=1))
        except Exception as error:
            frame = traceback.extract_tb(error.__cause__.__traceback__)[-1]
            print(frame.filename == __file__, frame.line)
    """
    assert run_script(tmp_path, body) == ["True return 1 / (number - 4)"]
    assert (tmp_path / "log.txt").read_text().split() == ["start", "6", "24"]
