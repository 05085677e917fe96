"""Workers don't use the imported value of an unpicklable variable that the script has replaced."""

import pytest

from tests.support.scripts import build_script, run_python

CONFIG_SOURCE = """
import sqlite3
REPLACED = sqlite3.connect(":memory:")
IMPORTED = sqlite3.connect(":memory:")
LAZY = None
"""
SCRIPT_BODY = """
import sqlite3
import config

config.REPLACED = sqlite3.connect("other.db")

def query(name):
    if config.LAZY is None:
        config.LAZY = sqlite3.connect(":memory:")
    return getattr(config, name).execute("select 7").fetchone()[0]

query("LAZY")
pipeline = st.source(["IMPORTED", "LAZY", "REPLACED"]) | st.map(query, executor="process")
try:
    for sample in Loader(pipeline, workers=1):
        print(sample)
except Exception as error:
    print(error)
"""


def test_unpicklable_variable_assigned_by_script_raises_error_with_its_name(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG_SOURCE)
    script_path = tmp_path / "train.py"
    script_path.write_text(build_script(SCRIPT_BODY))
    lines = run_python(str(script_path), cwd=tmp_path).splitlines()
    assert lines[:2] == ["7", "7"]
    assert "the script assigned config.REPLACED" in lines[2]


SETTERS_SOURCE = """
import sqlite3

def connect(number):
    connection = sqlite3.connect(":memory:")
    connection.execute(f"pragma user_version = {number}")
    return connection

class Client:
    def __init__(self, number):
        self.connection = connect(number)

    def execute(self, query):
        return self.connection.execute(query)

class LazyClient:
    def __init__(self):
        self.connection = None

    def open_connection(self):
        self.connection = connect(1)

    def get_connection(self):
        if self.connection is None:
            self.open_connection()
        return self.connection

LAZY_CLIENT = LazyClient()
BY_SETTER = connect(0)
BY_MODULE = connect(0)
BY_IMPORT = connect(0)
BY_NOTEBOOK = connect(0)
UNUSED_SETTER = connect(0)
CLIENT = Client(0)
OPTIONAL = None
LAZY = None
HOOKS = []
ENTRIES = {"assigned": connect(0), "registered": connect(0), "imported": connect(0)}
CACHE = {}

def set_connections(number):
    global BY_SETTER, CLIENT
    BY_SETTER = connect(number)
    CLIENT = Client(number)

def set_unused(number):
    global UNUSED_SETTER
    UNUSED_SETTER = connect(number)

def enable_optional():
    global OPTIONAL
    OPTIONAL = connect(1)

def register_entry(key, value):
    ENTRIES[key] = value

def open_lazy(number):
    global LAZY
    LAZY = connect(number)

def get_lazy():
    if LAZY is None:
        open_lazy(1)
    return LAZY

def get_cached(number):
    if number not in CACHE:
        CACHE[number] = connect(number)
    return CACHE[number]
"""
SETUP_SOURCE = """
import config
config.BY_IMPORT = config.connect(1)

def configure():
    config.BY_MODULE = config.connect(1)
"""
NOTEBOOK_CELL = """
import config, setup_module

config.set_connections(1)
config.enable_optional()
config.register_entry("registered", config.connect(1))
config.ENTRIES["assigned"] = config.connect(1)
config.HOOKS.append(config.connect(1))
config.BY_NOTEBOOK = config.connect(1)
setup_module.configure()
config.get_lazy()
config.LAZY_CLIENT.get_connection()
config.get_cached(1)

def read_version(name):
    connection = {
        "BY_SETTER": lambda: config.BY_SETTER,
        "BY_MODULE": lambda: config.BY_MODULE,
        "BY_NOTEBOOK": lambda: config.BY_NOTEBOOK,
        "CLIENT": lambda: config.CLIENT,
        "OPTIONAL": lambda: config.connect(0) if config.OPTIONAL is None else config.OPTIONAL,
        "HOOKS": lambda: [config.connect(0), *config.HOOKS][-1],
        "ENTRIES['assigned']": lambda: config.ENTRIES["assigned"],
        "ENTRIES['registered']": lambda: config.ENTRIES["registered"],
        "imported": lambda: config.ENTRIES["imported"],
        "unused": lambda: config.UNUSED_SETTER,
        "by_import": lambda: setup_module.config.BY_IMPORT,
        "lazy": config.get_lazy,
        "client": lambda: config.LAZY_CLIENT.get_connection(),
        "cached": lambda: config.get_cached(1),
    }[name]()
    return name, connection.execute("pragma user_version").fetchone()[0]

stage = st.map(read_version, executor="process", on_error=print, max_failures=20)
print(dict(Loader(st.source(NAMES) | stage, workers=1)))
"""
REPLACED_NAMES = [
    *["BY_SETTER", "BY_MODULE", "BY_NOTEBOOK", "CLIENT", "OPTIONAL", "HOOKS"],
    *["ENTRIES['assigned']", "ENTRIES['registered']"],
]
EXPECTED_VERSIONS = {"imported": 0, "unused": 0, "by_import": 1, "lazy": 1, "client": 1, "cached": 1}


@pytest.mark.slow
def test_unpicklable_variable_replaced_indirectly_raises_and_others_keep_working(tmp_path):
    (tmp_path / "config.py").write_text(SETTERS_SOURCE)
    (tmp_path / "setup_module.py").write_text(SETUP_SOURCE)
    # IPython keeps the cells that it has run in `_ih`.
    body = f"NAMES = {[*REPLACED_NAMES, *EXPECTED_VERSIONS]}\n_ih = [{NOTEBOOK_CELL!r}]\nexec(_ih[0])"
    *errors, versions = run_python("-c", build_script(body), cwd=tmp_path).splitlines()
    assert versions == str(EXPECTED_VERSIONS)
    for name, error in zip(REPLACED_NAMES, errors, strict=True):
        assert f"assigned config.{name} a value" in error
        assert "per_worker" in error
