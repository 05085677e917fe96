"""Following references from modules, classes and functions, and finding the variables to assign in workers.

A project module is a module of the user's that workers import.
"""

import sys
from collections import defaultdict
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from pipeline.util.code_owners import OWN_PACKAGES
from pipeline.workers.snapshot import watches
from pipeline.workers.snapshot.pickler import CACHED_FUNCTION_TYPE, PicklingContext
from pipeline.workers.snapshot.reference_graph import ReferenceGraph
from pipeline.workers.snapshot.unsent_variables import UnpicklableVariable, replace_stale_variable
from pipeline.workers.snapshot.user_code import (
    SCALAR_TYPES,
    find_code_names,
    get_instance_dict,
    get_package_name,
    is_importable_definition,
    is_installed_path,
    is_project_module,
)
from pipeline.workers.snapshot.variables import Namespace, make_assignment, select_data, write_globals
from pipeline.workers.snapshot.watches import AttributeWatch, Patch, Pollable


class DefinitionTracker:
    """Visits the definitions in `graph`, and adds the values that their code can reach to it."""

    def __init__(self, graph: ReferenceGraph, context: PicklingContext) -> None:
        self.watches: list[Pollable] = []
        self._graph = graph
        self._context = context
        # The keys are the ids of a module's globals, or of the owner.
        self._imported_namespaces: dict[int, Namespace] = {}
        self._copied_namespaces: dict[int, Namespace] = {}  # the globals of functions pickled by value
        self._mentioned_names: set[str] = set()
        self._assigned_names: set[str] = set()
        self._container_names: set[str] = set()  # those in code that modifies some container
        self._unchecked_variables: list[tuple[object, UnpicklableVariable]] = []  # each with a patch's target
        # A module's functions, classes and submodules are followed only once some code mentions their names.
        self._unmentioned_definitions: defaultdict[str, list[object]] = defaultdict(list)

    def visit_definition(self, value: Any) -> None:
        """Follow the references of `value`, for which `is_definition` is true."""
        is_imported = type(value) is _Imported
        if is_imported:
            value = value.definition
            if not self._graph.mark_visited(value):
                return
        value_type = type(value)
        if issubclass(value_type, ModuleType):
            self._visit_module(value)
        elif issubclass(value_type, type):
            self._visit_class(value, is_imported=is_imported or is_importable_definition(value))
        elif value_type is FunctionType:
            self._visit_function(value, is_imported=is_imported or is_importable_definition(value))
        elif value_type is CACHED_FUNCTION_TYPE and is_importable_definition(value):
            self._graph.enqueue_values(map(_Imported, _list_definitions(value)))
        else:
            self._graph.enqueue_values(_list_definitions(value))

    def poll_variables(self) -> list[Patch]:
        """Return assignments for the variables that have changed or were found since the previous call."""
        patches: list[Patch] = []
        while True:
            namespace_count = len(self._imported_namespaces)
            for namespace in list(self._imported_namespaces.values()):
                if variables := namespace.poll_changes():
                    patches += self._assign_imported(namespace, variables)
            for namespace in self._copied_namespaces.values():
                if namespace.values.get("__name__") in self._context.project_modules:
                    continue
                if variables := namespace.poll_changes():
                    patches.append(Patch(write_globals, namespace.owner, variables))
                    self._graph.enqueue_values(variables.values())
            if self._graph.has_queued_values() or namespace_count == len(self._imported_namespaces):
                return patches

    def make_variable_checks(self) -> list[Patch]:
        """Return a check for each newly found unpicklable variable. Call this once all code has been visited."""
        patches = []
        for target, variable in self._unchecked_variables:
            check = variable.make_check(self._mentioned_names, self._assigned_names, self._container_names)
            patches.append(Patch(replace_stale_variable, target, check))
        self._unchecked_variables.clear()
        return patches

    def _assign_imported(self, namespace: Namespace, variables: dict[str, object]) -> list[Patch]:
        data, unpicklable_variables, part_namespaces = select_data(namespace, variables, self._context)
        self._unchecked_variables += [(namespace.owner, variable) for variable in unpicklable_variables]
        for part_namespace in part_namespaces:
            self._imported_namespaces.setdefault(id(part_namespace.values), part_namespace)
            self._graph.enqueue_values([_Imported(type(part_namespace.original_owner))])
        for name, value in variables.items():
            definitions = _list_definitions(value)
            referents = [data[name]] if name in data else list(map(_Imported, definitions))
            if definitions and isinstance(namespace.owner, ModuleType) and name not in self._mentioned_names:
                self._unmentioned_definitions[name] += referents
            else:
                self._graph.enqueue_values(referents)
        if not data:
            return []
        return [make_assignment(namespace.owner, data)]

    def _get_module_namespace(self, module: ModuleType) -> Namespace:
        """Return the namespace of a project module, which workers then import."""
        variables = get_instance_dict(module)
        if id(variables) not in self._imported_namespaces:
            self._context.project_modules[module.__name__] = None
            self._imported_namespaces[id(variables)] = Namespace(variables, module)
            if copied_namespace := self._copied_namespaces.get(id(variables)):
                self._imported_namespaces[id(variables)].add_names(copied_namespace.used_names)
        return self._imported_namespaces[id(variables)]

    def _visit_module(self, module: ModuleType) -> None:
        if is_project_module(module):
            self._get_module_namespace(module).uses_all_names = True

    def _visit_class(self, cls: type, *, is_imported: bool) -> None:
        module = sys.modules.get(cls.__module__)
        if not is_imported:
            self.watches.append(AttributeWatch(cls, watches.read_class_attributes, watches.write_attributes))
            self._graph.enqueue_values(watches.read_class_attributes(cls).values())
        elif module and is_project_module(module):
            self._get_module_namespace(module)
            for value in list(vars(cls).values()):
                self._graph.enqueue_values(map(_Imported, _list_definitions(value)))
            if is_importable_definition(cls) and not issubclass(cls, Enum):
                namespace = Namespace(vars(cls), cls)
                namespace.uses_all_names = True
                self._imported_namespaces[id(cls)] = namespace
        else:
            return
        self._graph.enqueue_values(cls.__bases__)

    def _visit_function(self, function: FunctionType, *, is_imported: bool) -> None:
        closure = watches.read_closure(function)
        if is_imported:
            for value in closure.values():  # a decorator's wrapper refers to the original function
                self._graph.enqueue_values(map(_Imported, _list_definitions(value)))
        else:
            if closure:
                self.watches.append(AttributeWatch(function, watches.read_closure, watches.write_closure))
            self._graph.enqueue_values([*closure.values(), function.__defaults__, function.__kwdefaults__])
        module_name = function.__globals__.get("__name__", "")
        if is_installed_path(function.__code__.co_filename) or get_package_name(module_name) in OWN_PACKAGES:
            return
        self._visit_globals(function, is_imported=is_imported)
        if is_imported and is_importable_definition(function):
            self._visit_defaults(function)

    def _visit_globals(self, function: FunctionType, *, is_imported: bool) -> None:
        names = find_code_names(function.__code__)
        variables = function.__globals__
        module = sys.modules.get(variables.get("__name__", ""))
        has_imported_globals = is_imported or id(variables) in self._imported_namespaces
        if module and is_project_module(module) and has_imported_globals:
            namespace = self._get_module_namespace(module)
            namespace.uses_all_names |= "globals" in names.loaded_globals
            # A flag that the function tests and sets means that an initialization has run in this process.
            assigned_names = names.stored_globals.intersection(names.loaded_globals)
            namespace.excluded_names.update(name for name in assigned_names if variables.get(name) is True)
        elif is_imported:
            return
        else:
            namespace = self._copied_namespaces.setdefault(id(variables), Namespace(variables, function))
        namespace.add_names(names.loaded_globals)
        self._mentioned_names |= names.mentioned_names
        if function.__name__ != "__init__":
            self._assigned_names |= names.assigned_names
            if names.modifies_container:
                self._container_names |= names.mentioned_names
        for name in [name for name in self._unmentioned_definitions if name in names.mentioned_names]:
            self._graph.enqueue_values(self._unmentioned_definitions.pop(name))
        for module_name in names.imported_modules:
            self._graph.enqueue_values(_find_imported_modules(module_name, variables.get("__package__")))

    def _visit_defaults(self, function: FunctionType) -> None:
        """Send mutable default arguments, because they may be module variables that are replaced."""
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not SCALAR_TYPES.issuperset(map(type, values)):
            defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
            namespace = Namespace(defaults, function)
            namespace.uses_all_names = True
            self._imported_namespaces[id(function)] = namespace


class _Imported:
    """A queued definition that workers get by importing its module, even if it has no importable name."""

    def __init__(self, definition: object) -> None:
        self.definition = definition


def is_definition(value: object) -> bool:
    """Return whether `value` is a module, a class, a function or a wrapper of a function."""
    value_type = type(value)
    if issubclass(value_type, ModuleType | type):
        return True
    return value_type in (FunctionType, CACHED_FUNCTION_TYPE, property, staticmethod, classmethod, _Imported)


def _list_definitions(value: Any) -> list[object]:
    """Return `value` if it is a module, class or function, or else the functions that it wraps."""
    value_type = type(value)
    if issubclass(value_type, (ModuleType, type, FunctionType)):
        return [value]
    if value_type is property:
        return _list_definitions(value.fget)
    if value_type in (staticmethod, classmethod):
        return _list_definitions(value.__func__)
    attributes = get_instance_dict(value)
    wrapped = attributes.get("__wrapped__", attributes.get("func"))  # `cached_property` has `func`
    if type(wrapped) is FunctionType:
        return [wrapped]
    return []


def _find_imported_modules(name: str, package_name: object) -> list[ModuleType]:
    """Return the loaded modules that an import of `name` may bind, whether it is absolute or relative."""
    candidates = [get_package_name(name), name]
    while package_name:
        candidates.append(f"{package_name}.{name}".rstrip("."))
        package_name = str(package_name).rpartition(".")[0]
    return [sys.modules[candidate] for candidate in candidates if candidate in sys.modules]
