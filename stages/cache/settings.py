"""Hashes of the code and values that a cache's key omits, or that can change after the key is computed.

The key, the hash that names the cache's directory, is part of the stored format and can't be extended.
These hashes also follow module attributes and the imports inside functions, and leave out the state that the
stages' own code modifies.
"""

import argparse
import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pipeline.extension import (
    INSTALLED_PATHS,
    compute_checksum,
    get_mapped_file,
    get_package_name,
    is_runtime_package,
    is_tensor,
    iter_used_globals,
)
from stages.cache.bytecode import (
    ImportStatement,
    NameUsage,
    iter_code_objects,
    iter_imports,
    searches_own_module,
)
from stages.cache.fingerprint import (
    Fingerprint,
    is_hashed_member,
    is_user_function,
    is_user_module,
)
from stages.storage.listing import Listing

# Reading objects of these types changes them.
_CONSUMABLE_TYPES = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_TORCH_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_ATTRIBUTE_LOOKUP_NAMES = frozenset({"getattr", "vars", "__dict__"})
_MAX_WHOLE_CONTAINER_LENGTH = 10_000
_MAX_WHOLE_ARRAY_BYTES = 2**24
_SAMPLED_ELEMENT_COUNT = 1000


class SettingsFingerprint(Fingerprint):
    """A hash of everything that the stages refer to, which also collects the user's functions and modules.

    A large container or array for which `may_sample` is true is hashed by evenly spaced elements.
    """

    def __init__(self, usage: NameUsage, may_sample: Callable[[object], bool]) -> None:
        super().__init__(allows_unpicklable=True)
        self.functions: list[FunctionType] = []
        self.modules: list[ModuleType] = []
        # The globals of each module in which the code looks up names at run time, by the module's name.
        self.searched_namespaces: dict[str, dict[str, Any]] = {}
        self.bound_method_names: set[str] = set()
        self.strings: set[str] = set()
        self.has_memoized_results = False
        self.has_lasting_state = False  # a memoized function, or a thread's own instance of an object
        self._usage = usage
        self._may_sample = may_sample
        self._code_names: set[str] = set()

    def hash_identities(self, identities: list[object]) -> str:
        """Return the hash of the ops' `get_identity()` values, and of the module attributes that their code uses."""
        self.add_value(identities)
        hashed_attributes: set[tuple[str, str]] = set()
        while attributes := self._list_module_attributes(hashed_attributes):
            for module_name, name, value in attributes:
                hashed_attributes.add((module_name, name))
                self._add_values((module_name, name, value))
        return self._hash.hexdigest()

    def add_value(self, value: Any) -> None:
        if isinstance(value, str | PurePath):
            self.strings.add(os.fspath(value))
        super().add_value(value)

    def _list_module_attributes(self, excluded: set[tuple[str, str]]) -> list[tuple[str, str, object]]:
        namespaces = {module.__name__: vars(module) for module in self.modules}
        if self._code_names & _ATTRIBUTE_LOOKUP_NAMES:
            self.searched_namespaces |= namespaces
        attributes = []
        modified_names = self._usage.modified_variables | self._usage.modified_attributes
        for module_name, namespace in (namespaces | self.searched_namespaces).items():
            names = set()
            if module_name in namespaces:
                names |= self._code_names & namespace.keys()
            if module_name in self.searched_namespaces:
                # A string may also equal the name of a training loop's variable, such as "label".
                value_type = FunctionType | type if module_name == "__main__" else object
                names |= {
                    name
                    for name in self.strings & namespace.keys()
                    if isinstance(namespace[name], value_type)
                }
            attributes += [
                (module_name, name, namespace[name])
                for name in sorted(names - modified_names)
                if not name.startswith("__") and (module_name, name) not in excluded
            ]
        return attributes

    def _add_object(self, value: Any) -> None:
        if isinstance(value, ModuleType) and is_user_module(value.__name__):
            self.modules.append(value)
        elif hasattr(type(value), "cache_info"):
            self.has_lasting_state = True
            self.has_memoized_results |= bool(value.cache_info().currsize)
        elif isinstance(value, cached_property) or hasattr(type(value), "get_instance"):
            self.has_lasting_state = True
        if isinstance(value, ModuleType):
            self._add_distribution_version(value.__name__)
        elif isinstance(value, FunctionType | type):
            self._add_distribution_version(value.__module__)
        if isinstance(value, MethodType):
            self.bound_method_names.add(getattr(value, "__name__", ""))
            self._add_values((value.__func__, value.__self__))
        elif isinstance(value, cached_property):
            self.add_value(value.func)
        elif isinstance(value, Listing) and self._may_sample(value):
            return
        elif not isinstance(value, _CONSUMABLE_TYPES) or is_user_module(type(value).__module__):
            super()._add_object(self._sample_elements(value) if self._may_sample(value) else value)

    def _add_distribution_version(self, module_name: object) -> None:
        """Add the installed version of a library that has no `__version__`, which the cache's key omits."""
        package = get_package_name(str(module_name))
        attributes = getattr(sys.modules.get(package), "__dict__", {})
        is_installed = (attributes.get("__file__") or "").startswith(INSTALLED_PATHS)
        is_library = is_installed and not is_runtime_package(package)
        if is_library and "__version__" not in attributes:
            self._write_tokens(_get_installed_version(package))

    def _sample_elements(self, value: Any) -> object:
        """Return `value`, or a list of its size and some of its elements if it is large."""
        if isinstance(value, np.ndarray) and get_mapped_file(value):
            return value  # it is hashed by its path, until another file replaces that
        if isinstance(value, np.ndarray) and value.nbytes > _MAX_WHOLE_ARRAY_BYTES:
            return [value.shape, value.flat[:: value.size // _SAMPLED_ELEMENT_COUNT + 1]]
        if is_tensor(value) and value.nbytes > _MAX_WHOLE_ARRAY_BYTES:
            return [tuple(value.shape), value.reshape(-1)[:: value.numel() // _SAMPLED_ELEMENT_COUNT + 1]]
        if type(value) in (list, dict) and len(value) > _MAX_WHOLE_CONTAINER_LENGTH:
            elements = value.items() if type(value) is dict else value
            return [len(value), *islice(elements, 0, None, len(value) // _SAMPLED_ELEMENT_COUNT)]
        return value

    def _add_function(self, function: FunctionType) -> None:
        if not is_user_function(function):
            super()._add_function(function)
            return
        code = function.__code__
        self.functions.append(function)
        for nested_code in iter_code_objects(code):
            self._code_names.update(nested_code.co_names)
        if searches_own_module(function):
            self.searched_namespaces[function.__globals__.get("__name__", "")] = function.__globals__
        self._add_values((code, function.__defaults__, function.__kwdefaults__))
        variables = dict(iter_used_globals(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is unassigned
                variables[name] = cell.cell_contents
        for name, value in variables.items():
            if name not in self._usage.modified_variables or isinstance(value, ModuleType):
                self.add_value(value)
        self._add_values(_resolve_import(statement, function) for statement in iter_imports(function))

    def _add_class(self, cls: type) -> None:
        if not is_user_module(cls.__module__):
            super()._add_class(cls)
            return
        self._add_values((cls.__qualname__, *cls.__bases__))
        for name, member in sorted(vars(cls).items()):
            if is_hashed_member(name, member) and self._is_hashed_attribute(cls, name, member):
                self._add_values((name, member))

    def _reduce_instance(self, value: object) -> str | tuple[Any, ...] | None:
        reduction = super()._reduce_instance(value)
        if not isinstance(reduction, tuple):
            return reduction
        constructor, arguments, state, *items = (*reduction, None, None, None)[:5]
        match state:
            case None:
                state = {}
            case (dict() | None as attributes, dict() as slots):
                state = (attributes or {}) | slots
        if type(state) is dict:
            state = self._select_attributes(type(value), state)
        return constructor, arguments, state, *items

    def _select_attributes(self, cls: type, state: dict[Any, Any]) -> dict[object, object]:
        attributes = dict(state)
        for name in _TORCH_MODULE_MEMBERS:
            if isinstance(attributes.get(name), Mapping):
                attributes.update(attributes.pop(name))
        return {
            name: value
            for name, value in attributes.items()
            if not isinstance(getattr(cls, str(name), None), cached_property)
            and self._is_hashed_attribute(cls, str(name), value)
        }

    def _is_hashed_attribute(self, cls: type, name: str, value: object) -> bool:
        return name not in self._usage.modified_attributes


class ChangeFingerprint(SettingsFingerprint):
    """A cheap hash to compare within one process, which omits what the stages' code doesn't read.

    The training loop may modify other attributes of a shared object, and a library object its internals.
    """

    def __init__(self, usage: NameUsage) -> None:
        super().__init__(usage, may_sample=lambda _: True)

    def _sample_elements(self, value: Any) -> object:
        """Return a small `value` as it is. For a large one, return some elements and a checksum of all."""
        sample = super()._sample_elements(value)
        if sample is value or self._has_stateful_elements(value):
            return value
        return [sample, compute_checksum(value)]

    def _has_stateful_elements(self, value: object) -> bool:
        """Return whether the stages assign attributes of the elements, which a checksum would include."""
        if isinstance(value, dict):
            value = value.values()
        elif not isinstance(value, list):
            return False
        first_element = next(iter(value))
        return any(hasattr(first_element, name) for name in self._usage.modified_attributes)

    def _is_hashed_attribute(self, cls: type, name: str, value: object) -> bool:
        if name in self._usage.modified_attributes:
            return False
        if self._usage.is_reachable(name):
            return True
        if name.startswith("_") or name == "training":
            return False
        if cls in (SimpleNamespace, argparse.Namespace) or is_user_module(cls.__module__):
            is_read_by_name = not self._usage.used_names.isdisjoint(_ATTRIBUTE_LOOKUP_NAMES | {"asdict"})
            return is_read_by_name or _is_read_by_library_base(cls, name)
        return not isinstance(value, dict | set) or _is_read_by_library_base(cls, name)


@cache
def _is_read_by_library_base(cls: type, name: str) -> bool:
    """Return whether a library's method that produces the samples of `cls` refers to the attribute `name`."""
    methods = [getattr(cls, method, None) for method in ("__getitem__", "__iter__", "__call__", "forward")]
    return any(isinstance(method, FunctionType) and name in method.__code__.co_names for method in methods)


def _resolve_import(statement: ImportStatement, function: FunctionType) -> object:
    """Return the user module that `statement` binds, or the version of a library, which is not imported."""
    package = get_package_name(statement.name)
    # The function raises the error itself if it reaches the statement.
    with suppress(Exception, SystemExit):
        if statement.level or _is_user_package(package):
            from_names = statement.from_names or ()
            return importlib.__import__(
                statement.name, function.__globals__, None, from_names, statement.level
            )
        if package not in sys.stdlib_module_names:
            return _get_installed_version(package)
    return None


def _is_user_package(package: str) -> bool:
    if package in sys.modules or not is_user_module(package):
        return is_user_module(package)
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    location = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return not location.startswith(INSTALLED_PATHS)


@cache
def _get_installed_version(package: str) -> str | None:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
