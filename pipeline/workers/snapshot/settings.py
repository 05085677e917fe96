"""Copying process-wide settings to workers, such as warning filters and torch's default dtype."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from pipeline.util.code_owners import is_runtime_package
from pipeline.workers import serialization
from pipeline.workers.snapshot import log_forwarding
from pipeline.workers.snapshot.import_hooks import call_after_import
from pipeline.workers.snapshot.user_code import (
    SCALAR_TYPES,
    find_code_names,
    get_instance_dict,
    get_package_name,
    is_installed_path,
)

_PILLOW_REGISTRIES = ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS")
_initial_environment = dict(os.environ)


class _Accessor(NamedTuple):
    """Reads and writes one setting. Both functions receive the module `module_name`."""

    module_name: str
    get_value: Callable[[Any], Any]
    set_value: Callable[[Any, Any], object]


class _CategoryByName(type):
    """A warning category that matches by name, so that a filter does not import the category's library."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_get_class_name(base) == _get_class_name(cls) for base in subclass.__mro__)


def _get_class_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def _get_warning_filters(module: Any) -> list[tuple[object, ...]]:
    return [
        (action, message, _get_class_name(category), module_pattern, line_number)
        for action, message, category, module_pattern, line_number in module.filters
    ]


def _set_warning_filters(module: Any, filters: list[tuple[Any, ...]]) -> None:
    module.resetwarnings()
    for action, message, (module_name, name), module_pattern, line_number in filters:
        category = _CategoryByName(name, (Warning,), {"__module__": module_name})
        module.filters.append((action, message, category, module_pattern, line_number))


def _get_changed_environment(module: Any) -> dict[str, str]:
    """Leave out the initial variables: a local worker inherits them, and another node has its own."""
    return {name: value for name, value in module.environ.items() if _initial_environment.get(name) != value}


def _get_pillow_plugins(image: Any) -> dict[str, dict[str, object]]:
    """Return the registry entries that Pillow does not add itself."""
    plugins: dict[str, dict[str, object]] = {}
    for registry in _PILLOW_REGISTRIES:
        plugins[registry] = {}
        for name, entry in getattr(image, registry).copy().items():
            factory = entry[0] if registry == "OPEN" else entry
            if get_package_name(getattr(factory, "__module__", None)) != "PIL":
                plugins[registry][name] = entry
    formats = plugins["OPEN"].keys() | plugins["SAVE"].keys()
    plugins["EXTENSION"] = {
        suffix: name for suffix, name in image.EXTENSION.copy().items() if name in formats
    }
    return plugins


def _set_pillow_plugins(image: Any, plugins: dict[str, dict[str, Any]]) -> None:
    if any(plugins.values()):
        image.init()  # otherwise a built-in plugin would later replace one with the same name
    for name, (factory, accept) in plugins["OPEN"].items():
        image.register_open(name, factory, accept)
    for registry, entries in plugins.items():
        getattr(image, registry).update(entries)


def _make_function_accessor(module_name: str, getter_name: str, setter_name: str) -> _Accessor:
    return _Accessor(
        module_name,
        lambda module: getattr(module, getter_name)(),
        lambda module, value: getattr(module, setter_name)(value),
    )


_ACCESSORS = (
    _Accessor("os", _get_changed_environment, lambda module, values: module.environ.update(values)),
    _Accessor("warnings", _get_warning_filters, _set_warning_filters),
    _Accessor(
        "warnings",
        lambda _: getattr(warnings.showwarning, "__module__", None) == "logging",
        lambda _, is_captured: logging.captureWarnings(is_captured),
    ),
    _Accessor("logging", lambda _: logging.root.manager.disable, lambda _, level: logging.disable(level)),
    _Accessor(
        "logging",
        lambda _: log_forwarding.get_logger_settings(),
        lambda _, settings: log_forwarding.set_logger_settings(settings),
    ),
    _Accessor("numpy", lambda module: module.geterr(), lambda module, modes: module.seterr(**modes)),
    _Accessor("PIL.Image", _get_pillow_plugins, _set_pillow_plugins),
    _Accessor(
        "jax",
        lambda module: module.config.jax_enable_x64,
        lambda module, is_enabled: module.config.update("jax_enable_x64", is_enabled),
    ),
    _make_function_accessor("csv", "field_size_limit", "field_size_limit"),
    _make_function_accessor("socket", "getdefaulttimeout", "setdefaulttimeout"),
    _make_function_accessor("sys", "getrecursionlimit", "setrecursionlimit"),
    _make_function_accessor("torch", "get_default_dtype", "set_default_dtype"),
    _make_function_accessor("torchvision", "get_image_backend", "set_image_backend"),
)


class Settings(NamedTuple):
    """Settings to apply in a worker."""

    pickled_values: dict[int, bytes]  # by index in `_ACCESSORS`. Unpickling may import the library
    variables_by_module: dict[str, dict[str, object]]

    def apply(self) -> None:
        """Apply each setting now, or when this process imports its library."""
        for module_name, variables in self.variables_by_module.items():
            call_after_import(module_name, " ".join(variables), partial(_set_library_variables, variables))
        for index, pickled in self.pickled_values.items():
            accessor = _ACCESSORS[index]
            call_after_import(accessor.module_name, str(index), partial(_set_value, accessor, pickled))


def _set_value(accessor: _Accessor, pickled: bytes, module: ModuleType) -> None:
    accessor.set_value(module, serialization.loads(pickled, remote=True))


def _set_library_variables(variables: dict[str, object], module: ModuleType) -> None:
    namespace = get_instance_dict(module)
    for name, value in variables.items():
        if name not in namespace:
            continue
        if type(namespace[name]) is type(value) and namespace[name] == value:
            continue
        if name.isupper() or not _is_runtime_state(namespace, name):
            namespace[name] = value


def _is_runtime_state(namespace: dict[str, object], name: str) -> bool:
    """Return whether a library's own functions assign `name`, as they do an `initialized` flag."""
    functions = [value for value in namespace.values() if type(value) is FunctionType]
    return any(name in find_code_names(function.__code__).stored_globals for function in functions)


class _LibraryVariables(NamedTuple):
    """The public scalar variables of the imported libraries, in parallel lists."""

    module_names: list[str]
    namespaces: list[dict[str, object]]
    names: list[str]


@lru_cache(maxsize=1)
def _list_library_variables(module_count: int) -> _LibraryVariables:
    """Scan the imported libraries. `module_count` is the cache key, so the scan is repeated after an import."""
    variables = _LibraryVariables([], [], [])
    for module_name, module in sys.modules.copy().items():
        package_name = get_package_name(module_name)
        if is_runtime_package(package_name):
            continue
        namespace = get_instance_dict(module)
        if "._" in f".{module_name}" or not is_installed_path(namespace.get("__file__") or ""):
            continue
        for name, value in namespace.copy().items():
            if type(value) in SCALAR_TYPES and not name.startswith("_"):
                variables.module_names.append(module_name)
                variables.namespaces.append(namespace)
                variables.names.append(name)
    return variables


class SettingsTracker:
    """Reads the settings of this process."""

    def __init__(self) -> None:
        self._accessor_values: dict[int, object] = {}
        self._variables = _LibraryVariables([], [], [])
        self._variable_values: list[object] = []

    def collect_changes(self) -> Settings | None:
        """Return the settings that have changed since the previous call, which at first is all of them."""
        settings = Settings(dict(self._iter_changed_values()), self._collect_changed_variables())
        if any(settings):
            return settings
        return None

    def _iter_changed_values(self) -> Iterable[tuple[int, bytes]]:
        for index, accessor in enumerate(_ACCESSORS):
            try:
                value = accessor.get_value(sys.modules[accessor.module_name])
            except KeyError, AttributeError:  # the module is not imported, or another thread is importing it
                continue
            if index not in self._accessor_values or self._accessor_values[index] != value:
                yield index, serialization.dumps(value)
                self._accessor_values[index] = value

    def _collect_changed_variables(self) -> dict[str, dict[str, object]]:
        variables = _list_library_variables(len(sys.modules))
        values = list(map(dict.get, variables.namespaces, variables.names, strict=False))
        if variables is self._variables and all(map(is_, values, self._variable_values, strict=False)):
            return {}
        previous_keys = zip(self._variables.module_names, self._variables.names, strict=True)
        previous_values = dict(zip(previous_keys, self._variable_values, strict=True))
        changes: dict[str, dict[str, object]] = {}
        for module_name, name, value in zip(variables.module_names, variables.names, values, strict=True):
            if type(value) in SCALAR_TYPES and previous_values.get((module_name, name), ...) is not value:
                changes.setdefault(module_name, {})[name] = value
        self._variables = variables
        self._variable_values = values
        return changes
