"""Finding the variables that record whether a resource of this process has been opened.

In `if not self.is_open: self.file = open(path); self.is_open = True`, a worker can't receive `file`. If it
received the guard variable `is_open`, it would never open its own file.
"""

import dis
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType

from pipeline.workers.snapshot.user_code import get_instance_dict


def find_guard_names(modules: Iterable[ModuleType], resource_name: object) -> set[str]:
    """Return the names that a function of `modules` reads and then assigns, if it assigns `resource_name`.

    A name is a global, an attribute or a constant dict key.
    """
    guard_names: set[str] = set()
    if not isinstance(resource_name, str):
        return guard_names
    for module in modules:
        for code in _iter_module_code(module):
            if resource_name in code.co_names or resource_name in code.co_consts:
                guard_names |= _find_code_guard_names(code, resource_name)
    return guard_names - {resource_name}


def _iter_module_code(module: ModuleType) -> Iterator[CodeType]:
    """Yield the code of the functions and methods that `module` defines."""
    values = list(get_instance_dict(module).values())
    for value in values.copy():
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            values += vars(value).values()
    for value in values:
        function = value
        if type(value) in (classmethod, staticmethod):
            function = value.__func__
        elif type(value) is property:
            function = value.fget
        if type(function) is FunctionType and function.__module__ == module.__name__:
            yield function.__code__


def _find_code_guard_names(code: CodeType, resource_name: str) -> set[str]:
    tested_names = set()  # read before a branch, while neither they nor the resource have been assigned
    loaded_names = set()
    stored_names = set()
    for previous, instruction in pairwise(dis.get_instructions(code)):
        is_constant_key = previous.opname == "LOAD_CONST" and isinstance(previous.argval, str)
        if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            stored_names.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR" and is_constant_key:
            stored_names.add(previous.argval)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            loaded_names.add(instruction.argval)
        elif is_constant_key:
            loaded_names.add(previous.argval)
        if instruction.opname.startswith("POP_JUMP") and resource_name not in stored_names:
            tested_names |= loaded_names - stored_names
    if resource_name not in stored_names:
        return set()
    return tested_names & stored_names
