"""Reporting the use of an unpicklable value that a variable of a module or class has received since its import.

A worker's own import gives that variable another value, and using it would give wrong samples. No record of the
imported value exists in the user's process, so a replacement is inferred from the source code and from a
comparison of the two values' descriptions.
"""

import io
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from pipeline.workers.snapshot.assignments import find_assigning_modules, find_setter_names
from pipeline.workers.snapshot.user_code import get_instance_dict
from pipeline.workers.snapshot.watches import write_attributes


class UnsentVariable:
    """Replaces the variable `qualified_name` in workers, and raises an error when it is used."""

    def __init__(self, qualified_name: str) -> None:
        self._message = (
            f"the script assigned {qualified_name} a value that can't be pickled, so workers don't have it. "
            "Build it in each worker with per_worker(factory, *args), or assign it when its module is imported"
        )

    def __getattr__(self, name: str) -> NoReturn:
        # Unpickling looks up `__setstate__` before `_message` exists.
        raise AttributeError(vars(self).get("_message", name))

    def _raise_error(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError(self._message)

    __call__ = __getitem__ = __iter__ = __next__ = __len__ = __enter__ = __exit__ = _raise_error


class _Description(NamedTuple):
    """What can be compared between an unpicklable value and its counterpart in another process."""

    kind: str
    length: int | None = None
    file_name: str | None = None  # of a file that is open only for reading


class VariableCheck(NamedTuple):
    """What a worker needs to decide whether its own value of the variable `name` can replace the user's."""

    name: Any
    qualified_name: str
    description: _Description
    assigning_modules: list[str | None]  # as from `find_assigning_modules`
    is_assigned_by_stages: bool


class UnpicklableVariable(NamedTuple):
    """The variable or dict key `name` of `owner`. Functions of `modules` may be its setters."""

    owner: object
    name: Any
    value: object
    qualified_name: str
    modules: list[ModuleType]

    def make_check(
        self, mentioned_names: set[str], assigned_names: set[str], container_names: set[str]
    ) -> VariableCheck:
        """Return the worker's check, from the names that the stages mention, assign and may modify in place."""
        variable_name = self.name
        target_name = self.name
        if isinstance(self.owner, dict):
            variable_name = self.qualified_name.partition("[")[0].rpartition(".")[2]
            target_name = f"{variable_name}[]"
        setter_names = find_setter_names(self.modules, target_name) - mentioned_names
        # A mention in code that fills some container suggests an assignment only if this is a container or an item.
        may_be_filled = isinstance(self.owner, dict) or type(self.value) is list
        return VariableCheck(
            self.name,
            self.qualified_name,
            _describe_value(self.value),
            find_assigning_modules(self.owner, self.name, setter_names, self.modules),
            self.name in assigned_names or (may_be_filled and variable_name in container_names),
        )


def _describe_value(value: Any) -> _Description:
    value_type = type(value)
    if issubclass(value_type, io.IOBase):  # its class may depend on the process, as that of `sys.stdout` does
        is_read_only = getattr(value, "mode", None) in ("r", "rb")
        return _Description("file", file_name=str(getattr(value, "name", None)) if is_read_only else None)
    if value_type is FunctionType:
        return _Description(value.__code__.co_qualname)
    return _Description(value_type.__qualname__, len(value) if value_type in (list, tuple) else None)


def replace_stale_variable(owner: Any, check: VariableCheck) -> None:
    """In a worker, assign an `UnsentVariable` to the variable if its value differs from the user's."""
    if isinstance(owner, dict):
        if _is_stale(check, owner):
            owner[check.name] = UnsentVariable(check.qualified_name)
    elif _is_stale(check, get_instance_dict(owner)):
        with suppress(AttributeError):  # the worker has no `owner`
            write_attributes(owner, {check.name: UnsentVariable(check.qualified_name)})


def _is_stale(check: VariableCheck, variables: dict[str, Any]) -> bool:
    is_reassigned = any(name is None or name not in sys.modules for name in check.assigning_modules)
    if check.name not in variables:
        return is_reassigned
    description = _describe_value(variables[check.name])
    if description == check.description:
        return is_reassigned and description.file_name is None
    return is_reassigned or not check.is_assigned_by_stages
