"""Classifying modules and definitions, and finding the names that a function uses."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pipeline.util.code_owners import INSTALLATION_DIRECTORY_NAMES, OWN_PACKAGES
from pipeline.workers.serialization import is_importable_module

INSTALLED_PATHS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

_MODIFYING_NAMES = frozenset({"append", "extend", "pop", "setattr", "setdefault", "update"})


class CodeNames(NamedTuple):
    """The names in a code object and in its nested functions."""

    loaded_globals: tuple[str, ...]
    stored_globals: frozenset[str]
    imported_modules: tuple[str, ...]  # without the leading dots of a relative import
    mentioned_names: frozenset[str]  # globals, attributes and string constants
    assigned_names: frozenset[str]  # globals and attributes
    modifies_container: bool  # it may assign an item, or a variable by a computed name


def get_package_name(module_name: object) -> str:
    """Return the top-level package of `module_name`, which may be any value of `__module__`."""
    return str(module_name).partition(".")[0]


def get_instance_dict(value: object) -> dict[str, Any]:
    """Return the `__dict__` of `value` or an empty dict, without triggering a proxy or a lazy import."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


@lru_cache(maxsize=1024)
def is_installed_path(path: str) -> bool:
    """Return whether `path` belongs to the standard library or to an installed package."""
    return path.startswith(INSTALLED_PATHS) or any(name in path for name in INSTALLATION_DIRECTORY_NAMES)


def is_project_module(module: object) -> bool:
    """Return whether `module` is the user's own code, and workers import it instead of receiving a copy."""
    if not issubclass(type(module), ModuleType):
        return False
    variables = get_instance_dict(module)
    name = variables.get("__name__", "")
    path = variables.get("__file__") or next(iter(variables.get("__path__", ())), None)
    if not path or is_installed_path(path) or get_package_name(name) in OWN_PACKAGES:
        return False
    return sys.modules.get(name) is module and is_importable_module(name)


def is_importable_definition(definition: Any) -> bool:
    """Return whether a worker finds the function or class `definition` under its qualified name."""
    if not is_importable_module(definition.__module__):
        return False
    value: object = sys.modules[definition.__module__]
    for name in definition.__qualname__.split("."):
        value = getattr(value, name, None)
    return value is definition


def iter_used_globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each global that `function` or its nested functions read."""
    for name in find_code_names(function.__code__).loaded_globals:
        if name in function.__globals__:
            yield name, function.__globals__[name]


@lru_cache(maxsize=4096)
def find_code_names(code: CodeType) -> CodeNames:
    """Return the names that `code` uses, in the order of its instructions."""
    loaded_globals = []
    stored_globals = set()
    imported_modules = []
    mentioned_names = set(code.co_names)
    assigned_names = set()
    modifies_container = not _MODIFYING_NAMES.isdisjoint(code.co_names)
    for instruction in dis.get_instructions(code):
        match instruction.opname:
            case "LOAD_GLOBAL":
                loaded_globals.append(instruction.argval)
            case "STORE_GLOBAL":
                stored_globals.add(instruction.argval)
            case "STORE_ATTR":
                assigned_names.add(instruction.argval)
            case "STORE_SUBSCR":
                modifies_container = True
            case "IMPORT_NAME":
                imported_modules.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, str):
            mentioned_names.add(constant)
        elif isinstance(constant, CodeType):
            nested = find_code_names(constant)
            loaded_globals += nested.loaded_globals
            stored_globals |= nested.stored_globals
            imported_modules += nested.imported_modules
            mentioned_names |= nested.mentioned_names
            assigned_names |= nested.assigned_names
            modifies_container |= nested.modifies_container
    assigned_names |= stored_globals
    return CodeNames(
        tuple(loaded_globals),
        frozenset(stored_globals),
        tuple(imported_modules),
        frozenset(mentioned_names),
        frozenset(assigned_names),
        modifies_container,
    )
