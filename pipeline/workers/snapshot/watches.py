"""Detecting a change to one object, and repeating it on a worker's copy.

A watch remembers an object's contents. Its `poll_change` returns a `Patch` once they differ.
"""

import array as stdlib_array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from operator import is_
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple, Protocol

from pipeline.util.change_detection import compute_checksum
from pipeline.workers.snapshot.user_code import get_instance_dict

MAX_SHORT_LENGTH = 64  # the items of a longer container are processed in bulk
MUTABLE_CONTAINER_TYPES = (dict, list, set, deque)
BUFFER_TYPES = (bytearray, stdlib_array.array)

_NUMBER_TYPES = frozenset({int, float, bool, type(None)})


class UnpatchableChangeError(Exception):
    """An object has changed, and a worker's copy of it can't be updated in place."""


class Patch(NamedTuple):
    """A change that a worker applies with `write(target, value)`, to its own copy of `target`."""

    write: Callable[[Any, Any], None]
    target: object
    value: object


class Pollable(Protocol):
    """A watch of one object."""

    def poll_change(self) -> Patch | None: ...


class Watch:
    """Compares the results of `read(target)`, which is a list of objects, by identity."""

    __slots__ = ("_make_patch", "_read", "_references", "_target")

    def __init__(
        self, target: object, read: Callable[[Any], list[Any]], make_patch: Callable[[Any], Patch]
    ) -> None:
        self._target = target
        self._read = read
        self._make_patch = make_patch
        self._references = read(target)

    def poll_change(self) -> Patch | None:
        """Return a patch if the target has changed since the previous call."""
        references = self._read(self._target)
        if are_items_identical(references, self._references):
            return None
        self._references = references
        return self._make_patch(self._target)


class ValueWatch:
    """Compares the results of `read(target)` by equality."""

    def __init__(
        self, target: object, read: Callable[[Any], object], make_patch: Callable[[Any], Patch]
    ) -> None:
        self._target = target
        self._read = read
        self._make_patch = make_patch
        self._value = read(target)

    def poll_change(self) -> Patch | None:
        """Return a patch if the target has changed since the previous call."""
        value = self._read(self._target)
        if value == self._value:
            return None
        self._value = value
        return self._make_patch(self._target)


class AttributeWatch:
    """Compares the attributes that `read(target)` returns, and patches only those that differ."""

    def __init__(
        self, target: object, read: Callable[[Any], dict[str, object]], write: Callable[[Any, Any], None]
    ) -> None:
        self._target = target
        self._read = read
        self._write = write
        self._attributes = read(target)

    def poll_change(self) -> Patch | None:
        """Return a patch if the target has changed since the previous call."""
        previous = self._attributes
        current = self._read(self._target)
        if are_attributes_identical(previous, current):
            return None
        self._attributes = current
        return Patch(self._write, self._target, diff_attributes(previous, current))


class Deleted:
    """The class itself is the value of a deleted attribute."""


def are_items_identical(first: Collection[object], second: Collection[object]) -> bool:
    """Return whether `first` and `second` hold the same objects in the same order."""
    return len(first) == len(second) and all(map(is_, first, second, strict=False))


def are_attributes_identical(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Return whether `first` and `second` have equal keys in the same order, and the same objects as values."""
    return list(first) == list(second) and are_items_identical(first.values(), second.values())


def diff_attributes(previous: Mapping[str, object], current: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of `current` that differ from `previous`, and `Deleted` for those that it lacks."""
    changes = {name: value for name, value in current.items() if previous.get(name, Deleted) is not value}
    return changes | dict.fromkeys(previous.keys() - current.keys(), Deleted)


def read_attributes(instance: object) -> dict[str, object]:
    """Return the contents of the `__dict__` and of the slots of `instance`."""
    attributes = dict(get_instance_dict(instance))
    if not hasattr(type(instance), "__slots__"):
        return attributes
    for cls in type(instance).__mro__:
        for name, slot in vars(cls).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(instance)
    return attributes


def read_class_attributes(cls: type) -> dict[str, object]:
    """Return the attributes of `cls`, except those that pickling and introspection add."""
    attributes = vars(cls).copy()
    return {name: value for name, value in attributes.items() if callable(value) or not name.startswith("__")}


def write_attributes(target: object, changes: dict[str, object]) -> None:
    """Apply a result of `diff_attributes`, without calling a `__setattr__` that has already run."""
    base: Any = type if isinstance(target, type) else object
    for name, value in changes.items():
        if value is not Deleted:
            base.__setattr__(target, name, value)
            continue
        with suppress(AttributeError):
            base.__delattr__(target, name)


def write_variables(namespace: dict[str, object], changes: dict[str, object]) -> None:
    """Apply a result of `diff_attributes` to a dict."""
    for name, value in changes.items():
        if value is Deleted:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def read_closure(function: FunctionType) -> dict[str, object]:
    """Return the values of the free variables of `function`."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            values[name] = cell.cell_contents
    return values


def write_closure(function: FunctionType, changes: dict[str, object]) -> None:
    """Assign the free variables of `function`."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if changes.get(name, Deleted) is not Deleted:
            cell.cell_contents = changes[name]


def list_items(container: Iterable[object]) -> list[object]:
    """Return the items of `container`, or a dict's keys followed by its values."""
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def watch_container(container: Collection[object]) -> Watch | ValueWatch:
    """Watch the items of `container`."""
    # For numbers, a list of references would take about as much memory as the data.
    if type(container) is list and len(container) > MAX_SHORT_LENGTH and has_only_numbers(container):
        return ValueWatch(container, compute_checksum, make_items_patch)
    return Watch(container, list_items, make_items_patch)


def has_only_numbers(items: Iterable[object]) -> bool:
    return _NUMBER_TYPES.issuperset(map(type, items))


def make_items_patch(container: Iterable[object]) -> Patch:
    """Return a patch that replaces all the items of `container`."""
    if isinstance(container, dict):
        return Patch(_write_items, container, dict(container))
    return Patch(_write_items, container, list(container))


def _write_items(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def watch_buffer(buffer: object) -> ValueWatch:
    """Watch the contents of an instance of `BUFFER_TYPES`."""
    return ValueWatch(buffer, compute_checksum, _make_buffer_patch)


def _make_buffer_patch(buffer: Any) -> Patch:
    return Patch(_write_buffer, buffer, buffer[:])


def _write_buffer(buffer: Any, contents: object) -> None:
    buffer[:] = contents


def reject_change(target: object) -> Patch:
    """Raise UnpatchableChangeError. This is the `make_patch` of an object whose pickled form is opaque."""
    raise UnpatchableChangeError(f"a {type(target).__name__} can't be updated in place")
