"""A hash of everything that determines the contents of a disk cache. It is the same in every process.

The user's functions and classes are hashed by their code and the values that they capture, installed
libraries by name and version, and files by size and modification time. This project's own classes and
functions are hashed by their stable names (see `stable_name`). Every token written here is part of the
stored format: changing one invalidates existing caches.
"""

import copyreg
import logging
import os
import stat
import sys
import threading
from collections.abc import Container, Iterable, Sequence
from hashlib import blake2b
from itertools import chain
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pipeline.extension import (
    INSTALLED_PATHS,
    OWN_PACKAGES,
    SCALAR_TYPES,
    NonDecreasingInt,
    Op,
    get_mapped_file,
    get_package_name,
    get_stable_name,
    is_runtime_package,
    is_tensor,
    iter_used_globals,
)
from stages.cache.bytecode import iter_code_objects
from stages.storage.listing import Listing

# Objects of these types don't affect the samples.
_IGNORED_TYPES = (
    logging.Logger,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Event,
    threading.local,
)
# A captured path may be a log that the function writes, so it is tracked only with one of these suffixes.
_DATA_FILE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "arrow bin csv db h5 hdf5 json jsonl mdb model npy npz parquet pt pth safetensors sqlite tar".split()  # noqa: SIM905
)
_MAX_PATH_LENGTH = 4096
_MAX_SUFFIX_LENGTH = 8  # including the dot
_DEFAULT_CONSTRUCTOR = copyreg.__newobj__  # type: ignore[attr-defined]


class Fingerprint:
    """An incremental hash of values, and a list of the files that they refer to.

    With `allows_unpicklable`, a value that can't be pickled is hashed by its type. Otherwise it raises
    ValueError.
    """

    def __init__(self, *, allows_unpicklable: bool) -> None:
        self._allows_unpicklable = allows_unpicklable
        self._hash = blake2b(digest_size=16)
        # The visit number of each object by id. The reference to it prevents the reuse of that id.
        self._visited: dict[int, tuple[int, object]] = {}
        self.tracked_paths: list[str] = []
        self._tracked_listings: list[Listing] = []
        self._is_hashing_source = False

    def add_op(self, op: Op, *, is_source: bool) -> None:
        self._is_hashing_source = is_source
        self.add_value([op.kind, op.options.skips_failures, op.get_identity()])

    def add_value(self, value: Any) -> None:
        value_type = type(value)
        if value_type is str or isinstance(value, PurePath):
            self._write_tokens(value)
            if os.fspath(value).lower().endswith(_DATA_FILE_SUFFIXES):
                self.tracked_paths.append(os.fspath(value))
        elif value_type in SCALAR_TYPES or value_type is range or value_type is NonDecreasingInt:
            self._write_tokens(value)
        elif value_type is bytes or value_type is bytearray:
            self._write_tokens(len(value))
            self._hash.update(value)
        elif value_type is tuple:  # not memoized by id, because equal tuples may or may not be one object
            self._add_sequence(value)
        elif id(value) in self._visited:
            visit_number, _ = self._visited[id(value)]
            self._write_tokens("again", visit_number)
        else:
            self._visited[id(value)] = (len(self._visited), value)
            self._add_object(value)

    def has_visited(self, value: object) -> bool:
        return id(value) in self._visited

    def compute_digest(self, ignored_paths: Container[str] = ()) -> str:
        """Return the hash of the values added so far and of the current versions of their files."""
        digest = self._hash.copy()
        for path in self.tracked_paths:
            version = None if path in ignored_paths else _get_file_version(path)
            digest.update(repr(version).encode())
        for listing in self._tracked_listings:
            digest.update(repr(listing.read_versions()).encode())
        return digest.hexdigest()

    def _write_tokens(self, *tokens: object) -> None:
        self._hash.update(ascii(tokens).encode())

    def _add_values(self, values: Iterable[object]) -> None:
        for value in values:
            self.add_value(value)
        self._write_tokens("end")

    def _add_sequence(self, values: Sequence[object]) -> None:
        self._write_tokens(type(values).__name__)
        if SCALAR_TYPES.issuperset(map(type, values)):
            self._write_tokens(values)
        else:
            self._add_values(values)
            self._track_sample_paths(values)

    def _track_sample_paths(self, values: Iterable[object]) -> None:
        """Within a source, track each of `values` that is a path with any suffix."""
        if not self._is_hashing_source:
            return
        for value in values:
            if isinstance(value, str | PurePath):
                path = os.fspath(value)
                if len(path) < _MAX_PATH_LENGTH and "." in path[-_MAX_SUFFIX_LENGTH:-1]:
                    self.tracked_paths.append(path)

    def _add_object(self, value: Any) -> None:
        value_type = type(value)
        if value_type is list:
            self._add_sequence(value)
        elif value_type is dict:
            self._write_tokens("dict")
            self._add_values(chain.from_iterable(value.items()))
            self._track_sample_paths(value.values())
        elif isinstance(value, set | frozenset):
            self._add_values(sorted(value, key=repr))
        elif isinstance(value, np.ndarray):
            self._add_array(value)
        elif is_tensor(value):
            self._write_tokens(str(value.dtype), tuple(value.shape))
            elements = value.detach().cpu().contiguous().reshape(-1)
            self._add_array(elements.view(sys.modules["torch"].uint8).numpy())
        elif isinstance(value, Listing):
            self._add_values(map(value.get_name, range(len(value.paths))))
            self._tracked_listings.append(value)
        elif isinstance(value, ModuleType):
            self._write_tokens(value.__name__, _get_package_version(value.__name__))
        elif isinstance(value, CodeType):
            self._write_tokens(value.co_code, value.co_names, value.co_exceptiontable, value.co_argcount)
            self._add_values(value.co_consts)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, property):
            self._add_values((value.fget, value.fset))
        elif isinstance(value, staticmethod | classmethod):
            self.add_value(value.__func__)
        elif hasattr(value_type, "cache_info") and hasattr(value, "__wrapped__"):  # functools.lru_cache
            self.add_value(value.__wrapped__)
        elif not isinstance(value, _IGNORED_TYPES):
            self._add_instance(value)

    def _add_array(self, array: np.ndarray) -> None:
        self._write_tokens(array.dtype.descr, array.shape)
        if mapped_file := get_mapped_file(array):
            self._write_tokens(mapped_file, array.strides)
            self.tracked_paths.append(mapped_file[0])
        elif array.dtype.hasobject or array.dtype.kind == "U":
            self._add_sequence(array.reshape(-1).tolist())
        else:
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        if isinstance(array, np.ma.MaskedArray):
            self.add_value(array.mask)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if is_user_function(function):
            self.add_value(code)
            self._add_used_globals(function)
        else:
            module, qualname = get_stable_name(function) or (function.__module__, function.__qualname__)
            self._write_tokens(module, qualname, _get_package_version(module))
            if "<locals>" not in code.co_qualname:  # only a nested function can hold the user's values
                return
        self.add_value((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # the variable is unassigned
                continue
            self.add_value(contents)

    def _add_used_globals(self, function: FunctionType) -> None:
        """Add the globals that `function` reads, and the attributes that it may read of user modules."""
        for _, value in iter_used_globals(function):
            self.add_value(value)
            if isinstance(value, ModuleType) and is_user_module(value.__name__):
                attributes = vars(value)
                names = chain.from_iterable(code.co_names for code in iter_code_objects(function.__code__))
                self._add_values(attributes[name] for name in names if name in attributes)

    def _add_class(self, cls: type) -> None:
        module, qualname = get_stable_name(cls) or (cls.__module__, cls.__qualname__)
        self._write_tokens(qualname)
        if not is_user_module(module):
            self._write_tokens(get_package_name(module), _get_package_version(module))
            return
        self._add_values(cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            if is_hashed_member(name, member):
                self._add_values((name, member))

    def _add_instance(self, value: Any) -> None:
        """Add the type of `value`, and then its declared identity or what pickling it would save."""
        value_type = type(value)
        self.add_value(value_type)
        is_project_type = get_package_name(value_type.__module__) in OWN_PACKAGES
        if is_project_type and hasattr(value_type, "get_identity"):
            self.add_value(value.get_identity())
            return
        reduction: str | tuple[Any, ...] | None
        if is_project_type and hasattr(value_type, "get_stable_state"):
            reduction = (_DEFAULT_CONSTRUCTOR, (value_type,), value.get_stable_state(), None, None)
        else:
            reduction = self._reduce_instance(value)
        if isinstance(reduction, str):  # the name of a global
            self._write_tokens(reduction)
        elif reduction is not None:
            # The constructor, its arguments and the state are followed by iterators of list and dict items.
            item_lists = [list(items or ()) for items in reduction[3:5]]
            self._add_values([*reduction[:3], *item_lists])

    def _reduce_instance(self, value: object) -> str | tuple[Any, ...] | None:
        """Return the pickle reduction of `value`, or None if it has none and that is allowed."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            return reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            if self._allows_unpicklable:
                return None
            raise ValueError(
                f"a disk cache can't detect changes to a {type(value).__name__} ({error}): "
                "pass version=, and change it whenever the data changes"
            ) from None


def is_hashed_member(name: str, member: object) -> bool:
    """Return whether a class attribute is a method or a constant, and not the interpreter's metadata."""
    if name == "_abc_impl" or "annotat" in name:
        return False
    if isinstance(member, FunctionType | property | staticmethod | classmethod):
        return True
    return not (name.startswith("__") or hasattr(member, "__set__"))


def is_user_function(function: FunctionType) -> bool:
    return is_user_module(function.__globals__.get("__name__", ""), function.__code__.co_filename)


def is_user_module(module: str, filename: str | None = None) -> bool:
    """Return whether `module` is outside this project, the standard library and installed packages."""
    if is_runtime_package(get_package_name(module)):
        return False
    filename = filename or getattr(sys.modules.get(module), "__file__", None) or ""
    return not filename.startswith(INSTALLED_PATHS)


def _get_package_version(module: str | None) -> str:
    """Return the version of a third-party package. This project's releases don't invalidate caches."""
    package = get_package_name(module or "")
    if is_runtime_package(package):
        return ""
    return str(getattr(sys.modules.get(package), "__version__", ""))


def _get_file_version(path: str) -> tuple[int, int] | None:
    """Return the size and modification time of a regular file, or None if `path` is not one."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns
