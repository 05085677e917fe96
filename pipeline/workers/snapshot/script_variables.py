"""Recreating in a worker the module-level variables of the `__main__` script that can't be pickled."""

import ast
import io
import os
import runpy
import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

from pipeline.workers.snapshot.user_code import get_instance_dict

type Reduction = tuple[Any, ...]  # a result of `__reduce__`

_LOCK_FACTORIES: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}
_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.FileIO)
_GUARD_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")


def find_script_resources() -> dict[int, Reduction]:
    """Return reductions by id for the locks and files that the script or its classes hold in variables."""
    values = list(get_instance_dict(sys.modules.get("__main__")).values())
    for value in values.copy():
        if issubclass(type(value), type) and value.__module__ == "__main__":
            values += vars(value).values()
    reductions: dict[int, Reduction] = {}
    for value in values:
        if factory := _LOCK_FACTORIES.get(type(value)):
            reductions[id(value)] = (factory, ())
        elif type(value) in _FILE_TYPES and (reduction := _reduce_file(value)):
            reductions[id(value)] = reduction
    return reductions


def _reduce_file(file: IO[Any]) -> Reduction | None:
    path = getattr(file, "name", None)
    if file.closed or not isinstance(path, str) or not os.path.isfile(path):
        return None
    path = os.path.abspath(path)
    if not isinstance(file, io.TextIOWrapper):
        if file.readable():
            return _open_for_reading, (path, file.tell())
        return open, (path, "ab", 0)
    if file.readable():  # cloudpickle copies its text
        return None
    # Appending keeps what the script wrote, and line buffering loses nothing when the worker is killed.
    return open, (path, "a", 1, file.encoding, file.errors)


def _open_for_reading(path: str, offset: int) -> IO[bytes]:
    file = open(path, "rb")  # noqa: SIM115  (it is open for the worker's lifetime)
    file.seek(offset)
    return file


def reduce_cached_function(wrapper: Any) -> Reduction:
    """Reduce the result of `functools.lru_cache` to the same function with an empty cache."""
    return _make_cached_function, (wrapper.__wrapped__, wrapper.cache_parameters())


def _make_cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


class ScriptVariable:
    """Unpickles as the value that `name` has after the script has run with its `__main__` block skipped."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Reduction:
        script = sys.modules["__main__"]
        module_name = getattr(script.__spec__, "name", None)
        return _get_script_variable, (script.__file__, module_name, self._name)


def is_importable_variable(name: str) -> bool:
    """Return whether the script has a `__main__` guard, and assigns `name` outside it."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return path is not None and name in _find_unguarded_names(path)


@cache
def _find_unguarded_names(path: str) -> set[str]:
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except OSError, SyntaxError, ValueError:
        return set()
    if not any(map(_is_main_guard, statements)):
        return set()
    names = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif not _is_main_guard(statement):
            variables = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names.update(node.id for node in variables if isinstance(node.ctx, ast.Store))
    return names


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in _GUARD_TESTS


def _get_script_variable(path: str, module_name: str | None, name: str) -> object:
    return _run_script(path, module_name)[name]


@cache
def _run_script(path: str, module_name: str | None) -> dict[str, object]:
    """Run the script under the name that `multiprocessing` gives it in torch's workers."""
    if module_name and module_name != "__main__":
        return runpy.run_module(module_name, run_name="__mp_main__", alter_sys=True)
    return runpy.run_path(path, run_name="__mp_main__")
