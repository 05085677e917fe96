"""The pickler of snapshots: the copies of the user's objects and module variables that workers load."""

import copyreg
import importlib
import io
import linecache
import os
import pickle
import sys
from collections.abc import Buffer, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.copying import is_tensor
from pipeline.util.code_owners import OWN_PACKAGES
from pipeline.workers import serialization
from pipeline.workers.mapped_files import reduce_mapped_array
from pipeline.workers.snapshot import script_variables
from pipeline.workers.snapshot._cloudpickle_compat import get_copied_globals, replace_namespace
from pipeline.workers.snapshot.script_variables import Reduction, ScriptVariable
from pipeline.workers.snapshot.user_code import (
    SCALAR_TYPES,
    get_package_name,
    is_importable_definition,
    is_project_module,
)

CACHED_FUNCTION_TYPE = type(lru_cache(len))
# For each module with a global generator, a function that is a bound method of that generator.
_GLOBAL_RNG_METHODS = {"random": "random", "numpy.random": "rand"}
# Unpickling these packages' objects opens no file and starts no thread, so it may happen before a fork.
_FORK_SAFE_PACKAGES = sys.stdlib_module_names | OWN_PACKAGES | {"numpy", "pandas"}
_MAX_ROUND_TRIP_BYTES = 1024 * 1024


class Frame(NamedTuple):
    """The output of one `dump` call. Frames share a pickle memo, so one may refer to objects of earlier ones."""

    pickled: bytes
    buffers: Sequence[Buffer]
    is_fork_safe: bool  # no object in it has to be rebuilt in each worker


@dataclass
class PicklingContext:
    """What the picklers of one snapshot share."""

    project_modules: dict[str, None] = field(default_factory=dict)  # the user's importable modules, in order
    script_resources: dict[int, Reduction] = field(default_factory=script_variables.find_script_resources)
    picklable_script_variables: dict[str, bool] = field(default_factory=dict)


class SnapshotPickler(serialization.Pickler):
    """Pickles a sequence of frames. Memory-mapped arrays and global generators are pickled by reference."""

    def __init__(self, context: PicklingContext) -> None:
        self._buffers: list[memoryview] = []
        super().__init__(serialization.make_buffer_collector(self._buffers))
        self.module_names: dict[str, None] = {}  # the modules that unpickling imports
        self.source_lines: dict[str, list[str]] = {}  # by filename, for code without a file, as in a notebook
        self._context = context
        self._is_fork_safe = True
        self._instance_types: set[type] = set()  # in the current frame
        self._global_rng_modules = {id(_find_global_rng(name)): name for name in _GLOBAL_RNG_METHODS}

    def dump_frame(self, value: object) -> Frame:
        """Pickle `value`. The frame's buffers are uncopied views of its large arrays."""
        self._is_fork_safe = True
        self._instance_types.clear()
        self._buffers.clear()
        pickled = self.dumps(value)
        is_fork_safe = self._is_fork_safe and all(map(_is_fork_safe_type, self._instance_types))
        return Frame(pickled, self._buffers.copy(), is_fork_safe)

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, np.ndarray) and (reduction := reduce_mapped_array(value)):
            return reduction
        if id(value) in self._global_rng_modules:
            return _import_global_rng, (self._global_rng_modules[id(value)],)
        if id(value) in self._context.script_resources:
            self._is_fork_safe = False
            return self._context.script_resources[id(value)]
        if type(value) is CACHED_FUNCTION_TYPE and not is_importable_definition(value):
            return script_variables.reduce_cached_function(value)
        if isinstance(value, type | FunctionType):
            return self._reduce_class_or_function(value)
        if isinstance(value, ModuleType):
            self.module_names[value.__name__] = None
        elif isinstance(value, CodeType):
            self._record_source(value.co_filename)
        elif not is_tensor(value):
            self._instance_types.add(type(value))
        return self.reduce_other(value)

    def reduce_other(self, value: object) -> Any:
        """Reduce a value that is not pickled by reference. Subclasses extend this."""
        return super().reducer_override(value)

    def _reduce_class_or_function(self, definition: type | FunctionType) -> object:
        reduction = self.reduce_other(definition)
        if reduction is NotImplemented:
            self.module_names[definition.__module__] = None
        if reduction is NotImplemented or isinstance(definition, type):
            return reduction
        module_name = definition.__globals__.get("__name__", "")
        if module_name in self._context.project_modules:
            # A lambda or a closure shares its globals with the functions that workers import.
            return replace_namespace(reduction, _ModuleNamespace(module_name))
        if module_name == "__main__":
            self._replace_unpicklable_globals(get_copied_globals(reduction))
        return reduction

    def _replace_unpicklable_globals(self, copied_globals: dict[str, object]) -> None:
        for name, value in copied_globals.items():
            if isinstance(value, type | FunctionType) or not script_variables.is_importable_variable(name):
                continue
            if not self._is_picklable_variable(name, value):
                copied_globals[name] = ScriptVariable(name)
                self._is_fork_safe = False

    def _is_picklable_variable(self, name: str, value: object) -> bool:
        results = self._context.picklable_script_variables
        if name not in results:
            results[name] = True  # also ends the recursion if `value` refers to a function that uses `name`
            try:
                type(self)(self._context).dump_frame(value)
            except Exception:
                results[name] = False
        return results[name]

    def _record_source(self, filename: str) -> None:
        if filename not in self.source_lines and not os.path.exists(filename):
            self.source_lines[filename] = linecache.getlines(filename)


def can_send_variable(value: object, context: PicklingContext) -> bool:
    """Return whether a copy of `value` can replace the value of a module's variable in a worker."""
    if type(value) in SCALAR_TYPES:
        return True
    pickler = _VariablePickler(context)
    try:
        frame = pickler.dump_frame(value)
        # Unpickling here must not run the user's hooks or redefine the script's classes.
        has_side_effects = not frame.is_fork_safe or pickler.has_copied_classes or pickler.has_finalizers
        if not has_side_effects and len(frame.pickled) < _MAX_ROUND_TRIP_BYTES:
            serialization.loads(frame.pickled, frame.buffers)
    except Exception:
        return False
    return True


class _VariablePickler(SnapshotPickler):
    has_finalizers = False

    def reduce_other(self, value: Any) -> Any:
        if issubclass(type(value), io.IOBase) or (is_tensor(value) and not value.is_cpu):
            raise pickle.PicklingError("files and device memory belong to one process")
        if value is os.environ:
            raise pickle.PicklingError("the environment is sent as a setting")
        if hasattr(type(value), "__del__"):
            self.has_finalizers = True
            module_name = type(value).__module__
            if is_project_module(sys.modules.get(module_name)):
                raise pickle.PicklingError("the __del__ of a copy would release the original's resource")
        return super().reduce_other(value)


class _ModuleNamespace:
    """Unpickles as the globals of the module `name`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Reduction:
        return _import_namespace, (self._name,)


def _import_namespace(module_name: str) -> dict[str, object]:
    return vars(importlib.import_module(module_name))


def find_method_package(cls: type, *method_names: str) -> str | None:
    """Return the package that overrides one of `method_names` for `cls`, or None if only `object` has them."""
    for base in cls.__mro__[:-1]:
        for name in method_names:
            method = vars(base).get(name)
            if isinstance(method, FunctionType):
                return get_package_name(method.__module__)
            if method is not None:
                return get_package_name(base.__module__)
    return None


def _is_fork_safe_type(cls: type) -> bool:
    """Return False if unpickling an instance runs code that may open a file or start a thread."""
    packages = {
        find_method_package(cls, "__setstate__"),
        find_method_package(cls, "__reduce_ex__", "__reduce__"),
    }
    if cls in copyreg.dispatch_table:
        packages.add(get_package_name(cls.__module__))
    return packages - {None} <= _FORK_SAFE_PACKAGES


def _find_global_rng(module_name: str) -> object:
    """Return the generator behind a module's functions, or None if the module is not imported."""
    method = getattr(sys.modules.get(module_name), _GLOBAL_RNG_METHODS[module_name], None)
    return getattr(method, "__self__", None)


def _import_global_rng(module_name: str) -> object:
    importlib.import_module(module_name)
    return _find_global_rng(module_name)
