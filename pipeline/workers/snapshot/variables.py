"""The variables of the user's modules and classes.

A worker imports each project module (the user's own code), which gives each variable its initial value. The worker
then receives the current values. A variable that can't be pickled keeps the value that the import gave it, unless
`unsent_variables` finds it replaced.
"""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from pipeline.workers.snapshot.lazy_initialization import find_guard_names
from pipeline.workers.snapshot.pickler import PicklingContext, can_send_variable
from pipeline.workers.snapshot.unsent_variables import UnpicklableVariable
from pipeline.workers.snapshot.user_code import (
    SCALAR_TYPES,
    get_instance_dict,
    is_importable_definition,
    is_installed_path,
    is_project_module,
)
from pipeline.workers.snapshot.watches import (
    Deleted,
    Patch,
    are_attributes_identical,
    diff_attributes,
    write_attributes,
    write_variables,
)

# How many levels of attributes and items are searched for the picklable parts of an unpicklable variable.
_MAX_PART_DEPTH = 2


class Namespace:
    """The variables in `values` that workers use. `owner` is their module, class or function."""

    def __init__(self, values: Mapping[str, object], owner: object, depth: int = 0) -> None:
        self.values = values
        self.owner = owner
        self.original_owner = owner  # differs if `owner` is a `_PartReference`
        self.depth = depth
        self.modules = _find_defining_modules(owner)  # those whose functions may assign the variables
        self.qualified_name = str(getattr(owner, "__name__", ""))
        self.uses_all_names = False
        self.excluded_names: set[str] = set()
        self.used_names: dict[str, None] = {}
        self._previous: dict[str, object] = {}

    def add_names(self, names: Iterable[str]) -> None:
        """Track `names`, which need not exist yet."""
        self.used_names.update(dict.fromkeys(names))

    def qualify_name(self, name: object) -> str:
        """Return the expression for the variable `name`, for an error message."""
        if isinstance(self.original_owner, dict):
            return f"{self.qualified_name}[{name!r}]"
        return f"{self.qualified_name}.{name}"

    def poll_changes(self) -> dict[str, object]:
        """Return the used variables that have changed since the previous call, or were not used then."""
        values = dict(self.values)
        if not self.uses_all_names:
            values = {name: values[name] for name in self.used_names if name in values}
        previous = self._previous
        if are_attributes_identical(previous, values):
            return {}
        self._previous = values
        changes = diff_attributes(previous, values)
        return {name: value for name, value in changes.items() if name not in self.excluded_names}


def _find_defining_modules(value: object) -> list[ModuleType]:
    """Return `value` if it is a module, or else the project modules that define it or its classes."""
    if isinstance(value, ModuleType):
        return [value]
    cls = value if isinstance(value, type) else type(value)
    modules = [sys.modules.get(base.__module__) for base in cls.__mro__]
    return [module for module in modules if module and is_project_module(module)]


class _PartReference:
    """Unpickles as the worker's own value of the variable `name` of `owner`, or as None."""

    def __init__(self, owner: object, name: str) -> None:
        self._arguments = (owner, name)

    def __reduce__(self) -> tuple[object, ...]:
        return _get_variable, self._arguments


def _get_variable(owner: object, name: str) -> object:
    if isinstance(owner, dict):
        return owner.get(name)
    return getattr(owner, name, None)


def select_data(
    namespace: Namespace, variables: dict[str, object], context: PicklingContext
) -> tuple[dict[str, object], list[UnpicklableVariable], list[Namespace]]:
    """Return the `variables` to send, those that can't be pickled, and namespaces for the parts of the latter."""
    data = {}
    unpicklable_variables = []
    part_namespaces = []
    for name, value in variables.items():
        if value is not Deleted and not _is_data(namespace.owner, name, value):
            continue
        if can_send_variable(value, context):
            data[name] = value
            continue
        namespace.excluded_names |= find_guard_names(namespace.modules, name)
        qualified_name = namespace.qualify_name(name)
        if type(name) in SCALAR_TYPES and not isinstance(namespace.owner, FunctionType):
            unpicklable_variables.append(
                UnpicklableVariable(namespace.original_owner, name, value, qualified_name, namespace.modules)
            )
        if namespace.depth < _MAX_PART_DEPTH and _has_settable_parts(value):
            parts = value if isinstance(value, dict) else get_instance_dict(value)
            part_namespace = Namespace(parts, _PartReference(namespace.owner, name), namespace.depth + 1)
            part_namespace.original_owner = value
            part_namespace.qualified_name = qualified_name
            part_namespace.uses_all_names = True
            part_namespace.modules = [*namespace.modules, *_find_defining_modules(value)]
            part_namespaces.append(part_namespace)
    for name in namespace.excluded_names:
        data.pop(name, None)
    return data, unpicklable_variables, part_namespaces


def _has_settable_parts(value: object) -> bool:
    """A library's object is excluded, because its attributes may describe a connection of this process."""
    module_name = type(value).__module__
    return type(value) is dict or module_name == "types" or is_project_module(sys.modules.get(module_name))


def _is_data(owner: object, name: object, value: Any) -> bool:
    """Return False for a value that the worker's own import is known to provide."""
    value_type = type(value)
    is_script_definition = issubclass(value_type, type | FunctionType) and value.__module__ == "__main__"
    if is_script_definition:
        return True
    if str(name).startswith("__") and not isinstance(owner, FunctionType):
        return False
    if value_type in SCALAR_TYPES:
        return True
    if isinstance(owner, type) and hasattr(value_type, "__get__"):
        return False
    if issubclass(value_type, ModuleType):
        return bool(get_instance_dict(value).get("__name__", "").rpartition(".")[2] != name)
    if issubclass(value_type, type):
        return is_importable_definition(value) and not _is_defined_as(owner, name, value)
    if issubclass(value_type, FunctionType):
        return not _is_defined_as(owner, name, value)
    if get_instance_dict(value).get("__name__") == name:  # a decorated function
        return False
    return not _is_library_variable(name, value)


def _is_defined_as(owner: object, name: object, definition: type | FunctionType) -> bool:
    return definition.__qualname__ == name and definition.__module__ == getattr(owner, "__name__", None)


def _is_library_variable(name: Any, value: object) -> bool:
    """Return whether `value` comes from `from library import name`, so that a copy would lose its identity."""
    for module in sys.modules.copy().values():
        variables = vars(module) if type(module) is ModuleType else {}
        if variables.get(name) is value and is_installed_path(variables.get("__file__") or ""):
            return True
    return False


def make_assignment(owner: object, variables: dict[str, object]) -> Patch:
    """Return a patch that assigns `variables` in a module, a class or a part of a variable."""
    return Patch(_assign_variables, owner, variables)


def _assign_variables(owner: object, variables: dict[str, object]) -> None:
    if isinstance(owner, dict):
        write_variables(owner, variables)
        return
    for name, value in variables.items():
        with suppress(AttributeError):  # it is read-only, so the user has not assigned it either
            write_attributes(owner, {name: value})


def write_globals(function: FunctionType, variables: dict[str, object]) -> None:
    """Assign `variables` in the globals of a function that was pickled by value."""
    write_variables(function.__globals__, variables)
