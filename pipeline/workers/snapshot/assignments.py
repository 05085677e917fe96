"""Searching the user's source code for statements that replace a variable of another module."""

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pipeline.workers.snapshot.user_code import get_instance_dict, is_project_module

type _Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Target(NamedTuple):
    path: list[object]  # the names and constant keys of the assigned expression
    is_top_level: bool  # it is outside all functions


class _Call(NamedTuple):
    function_name: str
    constant_arguments: list[object]
    is_top_level: bool


class _SourceSummary(NamedTuple):
    """The assignments, calls and functions of one source text."""

    targets: list[_Target]  # without those that an `if` tests
    calls: list[_Call]
    setters: list[tuple[str, set[object]]]  # the function's name, and the names that it always assigns


def find_setter_names(modules: Iterable[ModuleType], name: object) -> set[str]:
    """Return the functions of `modules` that have parameters and always assign `name`."""
    return {
        function_name
        for module in modules
        for source in _list_sources(module)
        for function_name, assigned_names in _parse_source(source).setters
        if name in assigned_names
    }


def find_assigning_modules(
    owner: object, name: object, setter_names: set[str], defining_modules: list[ModuleType]
) -> list[str | None]:
    """Return an entry for each statement outside `defining_modules` that assigns `name` of `owner` or calls a setter.

    The entry is the module's name if importing that module repeats the assignment, and otherwise None.
    """
    entries = []
    for module_name, module in sys.modules.copy().items():
        is_script = module_name == "__main__"
        if module in defining_modules or not (is_script or is_project_module(module)):
            continue
        for source in _list_sources(module):
            if not any(str(identifier) in source for identifier in (name, *setter_names)):
                continue
            summary = _parse_source(source)
            top_level_flags = [
                is_top_level
                for (*path, last_name), is_top_level in summary.targets
                if last_name == name and _resolve_path(module, path) is owner
            ]
            for function_name, constants, is_top_level in summary.calls:
                # A setter of a dict, such as `register(key, value)`, may assign another entry.
                if function_name in setter_names and (not isinstance(owner, dict) or name in constants[:1]):
                    top_level_flags.append(is_top_level)
            entries += [
                module_name if is_top_level and not is_script else None for is_top_level in top_level_flags
            ]
    return entries


def _resolve_path(value: object, path: list[Any]) -> object:
    for name in path:
        value = (value if isinstance(value, dict) else get_instance_dict(value)).get(name)
    return value


def _list_sources(module: ModuleType) -> list[str]:
    """Return the text of the file of `module`, or of the cells that a notebook has run."""
    variables = get_instance_dict(module)
    if path := variables.get("__file__"):
        return [_read_source(path)]
    return list(variables.get("_ih", ()))


@lru_cache(maxsize=1024)
def _read_source(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


@lru_cache(maxsize=256)
def _parse_source(source: str) -> _SourceSummary:
    summary = _SourceSummary([], [], [])
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        return summary
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    nested_nodes = {node for function in functions for node in ast.walk(function)}
    tests = [node.test for node in nodes if isinstance(node, ast.If)]
    tested_paths = [path for test in tests for node in ast.walk(test) if (path := _get_path(node))]
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            path = _get_path(node)
            is_lazy = path in tested_paths or (isinstance(node, ast.Subscript) and path[:-1] in tested_paths)
            if path and not is_lazy:
                summary.targets.append(_Target(path, is_top_level=node not in nested_nodes))
        elif isinstance(node, ast.Call) and (path := _get_path(node.func)):
            constants = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
            summary.calls.append(_Call(str(path[-1]), [*constants], is_top_level=node not in nested_nodes))
    summary.setters.extend((function.name, set(_iter_assigned_names(function))) for function in functions)
    return summary


def _get_path(node: ast.AST) -> list[object]:
    """Return the parts of an expression such as `config.HANDLES["train"]`, or an empty list for any other."""
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=parent, attr=name) if path := _get_path(parent):
            return [*path, name]
        case ast.Subscript(value=parent, slice=ast.Constant(value=key)) if path := _get_path(parent):
            return [*path, key]
    return []


def _iter_assigned_names(function: _Function) -> Iterator[object]:
    """Yield the globals, attributes and containers that `function` assigns before any statement can return.

    The name of a container ends with `[]`.
    """
    parameter_names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    if function.name == "__init__" or parameter_names <= {"self", "cls"}:
        return
    global_names = set()
    for statement in function.body:
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
        if isinstance(statement, ast.Global):
            global_names.update(statement.names)
        for target in statement.targets if isinstance(statement, ast.Assign) else ():
            if isinstance(target, ast.Subscript):
                yield from (f"{name}[]" for name in _get_path(target.value)[-1:])
            elif isinstance(target, ast.Attribute):
                yield target.attr
            elif isinstance(target, ast.Name) and target.id in global_names:
                yield target.id
