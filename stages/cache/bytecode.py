"""What the bytecode of the user's functions reads, modifies and imports.

A disk cache uses this to choose the values whose change makes it stale.
"""

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from types import CodeType, FunctionType
from typing import NamedTuple

_GLOBAL_LOOKUP_NAMES = frozenset({"globals", "eval"})
# The methods that the engine or a library calls on a stage's object, besides its special methods.
_ENTRY_METHODS = frozenset({"set_epoch", "forward"})
_SETUP_METHODS = frozenset({"__init__", "__post_init__", "__setstate__", "__setattr__", "__setitem__"})
_MUTATING_METHODS = frozenset(
    "add append appendleft clear discard extend insert move_to_end pop popitem popleft put remove "  # noqa: SIM905
    "setdefault update write".split()
)
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_VARIABLE_STORES = ("STORE_GLOBAL", "STORE_DEREF")


class ImportStatement(NamedTuple):
    name: str
    from_names: tuple[str, ...] | None
    level: int


@dataclass
class NameUsage:
    """The names in the code that runs for each sample.

    A value that this code modifies is the stage's own state, such as a counter or a lazily opened file.
    """

    used_names: set[str] = field(default_factory=set)
    modified_variables: set[str] = field(default_factory=set)  # globals and closure variables
    modified_attributes: set[str] = field(default_factory=set)

    def is_reachable(self, method_name: str) -> bool:
        if method_name.startswith("__"):
            return method_name not in _SETUP_METHODS
        return method_name in _ENTRY_METHODS or method_name in self.used_names

    def is_reachable_code(self, code: CodeType) -> bool:
        return not _is_method(code) or self.is_reachable(code.co_name)


def analyze_name_usage(functions: Sequence[FunctionType], bound_method_names: set[str]) -> NameUsage:
    """Return the usage of `functions`, except for methods whose name no reachable code uses."""
    usage = NameUsage(used_names=set(bound_method_names))
    remaining = set(functions)
    while reachable := {f for f in remaining if not _is_method(f.__code__) or usage.is_reachable(f.__name__)}:
        remaining -= reachable
        for function in reachable:
            for code in iter_code_objects(function.__code__):
                usage.used_names.update(code.co_names)
                _add_modified_names(code, usage)
    return usage


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of its nested functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def iter_imports(function: FunctionType) -> Iterator[ImportStatement]:
    for code in iter_code_objects(function.__code__):
        instructions = _get_instructions(code)
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, from_names = instructions[index - 2 : index]
                yield ImportStatement(instruction.argval, from_names.argval, level.argval)


def _is_method(code: CodeType) -> bool:
    scope = code.co_qualname.rpartition(".")[0]
    return bool(scope) and not scope.endswith(">")


@lru_cache(maxsize=4096)
def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def _add_modified_names(code: CodeType, usage: NameUsage) -> None:
    # The last variable or attribute loaded by the expression that starts at each line and column.
    # For `self.table[key] = value` and `self.table.update(items)`, that is `table`.
    loads_by_start: dict[object, dis.Instruction] = {}
    for instruction in _get_instructions(code):
        operation = instruction.opname
        start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
        is_mutating_call = operation == "LOAD_ATTR" and instruction.argval in _MUTATING_METHODS
        if operation == "STORE_ATTR":
            usage.modified_attributes.add(instruction.argval)
        elif operation in _VARIABLE_STORES and instruction.argval not in code.co_cellvars:
            usage.modified_variables.add(instruction.argval)
        elif (operation == "STORE_SUBSCR" or is_mutating_call) and start in loads_by_start:
            container = loads_by_start[start]
            if container.opname == "LOAD_ATTR":
                usage.modified_attributes.add(container.argval)
            else:
                usage.modified_variables.add(container.argval)
        elif operation == "LOAD_ATTR" or operation in _VARIABLE_LOADS:
            loads_by_start[start] = instruction


def searches_own_module(function: FunctionType) -> bool:
    """Return whether `function` calls `globals` or `eval` or reads `sys.modules[__name__]`."""
    code_objects = list(iter_code_objects(function.__code__))
    names = {name for code in code_objects for name in code.co_names}
    if {"modules", "__name__"} <= names:
        return True
    # `model.eval()` has the same name as the builtin, but does not load it as a global.
    instructions = chain.from_iterable(map(dis.get_instructions, code_objects))
    return bool(names & _GLOBAL_LOOKUP_NAMES) and any(
        instruction.opname == "LOAD_GLOBAL" and instruction.argval in _GLOBAL_LOOKUP_NAMES
        for instruction in instructions
    )
