"""Detecting changes to an object that customizes its pickling.

Only its reduction (the result of `__reduce_ex__`) shows what a worker receives. A part of the reduction is retained if
each call returns the same object, which then has a watch of its own. A temporary part is compared by checksum.
"""

import pickle
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from operator import is_
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pipeline.util.change_detection import compute_checksum
from pipeline.workers import serialization
from pipeline.workers.snapshot import watches
from pipeline.workers.snapshot.pickler import find_method_package
from pipeline.workers.snapshot.user_code import SCALAR_TYPES
from pipeline.workers.snapshot.watches import Patch

_REDUCER_NAMES = ("__reduce_ex__", "__reduce__")
# The standard reducers of these types pass on the attributes and items unchanged.
_PLAIN_TYPES = (*watches.MUTABLE_CONTAINER_TYPES, *watches.BUFFER_TYPES, frozenset, SimpleNamespace)
_STATE_INDEX = 2  # in a reduction
_MAX_EXPANDED_LENGTH = 256  # a longer temporary container is not compared item by item


class _Container(NamedTuple):
    """The pattern of a temporary container. The pattern of a retained part is the part itself."""

    container_type: type[Collection[object]]
    patterns: list[object]


class _Checksum(NamedTuple):
    """The pattern of any other temporary part. `value` is None if it differs in each reduction."""

    value: bytes | None


class ReductionWatch:
    """Compares the reductions of `instance`. Without `computes_checksums`, it only finds the retained parts.

    Raises:
        Exception: Any error of the instance's pickling methods.
    """

    def __init__(self, instance: object, *, computes_checksums: bool) -> None:
        self.instance = instance
        self._computes_checksums = computes_checksums
        self._capture_reduction()

    def has_changed(self) -> bool:
        """Return whether the reduction differs, apart from in-place changes to its retained parts."""
        if not _matches_pattern(_reduce_instance(self.instance), self._pattern):
            return True
        return self._attribute_checksum is not None and self._attribute_checksum != self._hash_attributes()

    def make_patch(self) -> Patch:
        """Return a patch that restores the current state, and update `retained_values` and `retained_records`.

        Raises:
            UnpatchableChangeError: A worker has to construct a new instance.
        """
        if self._has_opaque_parts or not _can_restore_state(type(self.instance)):
            return watches.reject_change(self.instance)
        previous_names = self._state_names
        state = self._capture_reduction()
        if state is None or self._has_opaque_parts or not previous_names <= self._state_names:
            return watches.reject_change(self.instance)
        if isinstance(state, dict):  # it may be the `__dict__`, which a pickler sends only once
            state = state.copy()
        return Patch(_write_state, self.instance, state)

    def _capture_reduction(self) -> object:
        """Remember the current reduction, and return its state."""
        self.retained_values: list[object] = []
        self.retained_records: list[list[object]] = []  # the items of each long temporary container
        self._attribute_checksum: bytes | None = None
        self._has_opaque_parts = False  # they may contain objects that workers have and no watch updates
        reduction = _reduce_instance(self.instance)
        self._pattern = self._make_pattern(reduction, _reduce_instance(self.instance))
        state = reduction[_STATE_INDEX]
        self._state_names = frozenset(state if isinstance(state, dict) else ())
        return state

    def _make_pattern(self, part: Any, repeated_part: Any) -> object:
        """Return a pattern for the same part of two consecutive reductions."""
        if part is repeated_part:
            self.retained_values.append(part)
            return part
        part_type = type(part)
        if part_type in (dict, list, tuple, set) and part_type is type(repeated_part):
            items = watches.list_items(part)
            repeated_items = watches.list_items(repeated_part)
            if len(items) == len(repeated_items):
                if len(part) <= _MAX_EXPANDED_LENGTH:
                    patterns = map(self._make_pattern, items, repeated_items, strict=True)
                    return _Container(part_type, list(patterns))
                if all(map(is_, items, repeated_items, strict=True)):
                    self.retained_records.append(items)
                    return _Container(part_type, items)
        return self._make_checksum(part, repeated_part)

    def _make_checksum(self, part: Any, repeated_part: object) -> _Checksum:
        if not self._computes_checksums:
            return _Checksum(None)
        is_numeric_array = type(part) is np.ndarray and not part.dtype.hasobject
        if type(part) not in SCALAR_TYPES and not is_numeric_array:
            self._has_opaque_parts = True
        checksum = compute_checksum(part, self.retained_values.append)
        if checksum == compute_checksum(repeated_part):
            return _Checksum(checksum)
        # A part such as a timestamp or a new lambda would count as a change in every epoch.
        self._attribute_checksum = self._hash_attributes()
        return _Checksum(None)

    def _hash_attributes(self) -> bytes:
        return compute_checksum(watches.read_attributes(self.instance))


def watch_reduction(instance: object, *, computes_checksums: bool) -> ReductionWatch | None:
    """Return a watch of `instance`, or None if it can't be reduced, which pickling reports."""
    with suppress(Exception):
        return ReductionWatch(instance, computes_checksums=computes_checksums)
    return None


def has_custom_pickling(cls: type) -> bool:
    """Return whether a copy of an instance of `cls` may have other attributes or items than the original."""
    if cls in serialization.Pickler.dispatch_table:
        return True
    reducer_package = find_method_package(cls, *_REDUCER_NAMES)
    if reducer_package and not (reducer_package in sys.stdlib_module_names and issubclass(cls, _PLAIN_TYPES)):
        return True
    packages = {find_method_package(cls, name) for name in ("__getstate__", "__setstate__")}
    return not packages <= {None, "dataclasses"}


def _reduce_instance(instance: Any) -> list[object]:
    """Return the reduction of `instance`, with an entry for the state and with lists instead of iterators."""
    if reducer := serialization.Pickler.dispatch_table.get(type(instance)):
        reduction = reducer(instance)
    else:
        reduction = instance.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if isinstance(reduction, str):  # the name of a global
        reduction = (None, reduction)
    parts = [*reduction[: _STATE_INDEX + 1], None]
    if not isinstance(instance, watches.MUTABLE_CONTAINER_TYPES):  # whose items have a watch already
        parts += [list(items) for items in reduction[_STATE_INDEX + 1 :] if isinstance(items, Iterator)]
    return parts


def _matches_pattern(part: Any, pattern: object) -> bool:
    if part is pattern:
        return True
    if type(pattern) is _Checksum:
        return pattern.value is None or pattern.value == compute_checksum(part)
    if type(pattern) is not _Container or type(part) is not pattern.container_type:
        return False
    items = watches.list_items(part)
    if len(items) != len(pattern.patterns):
        return False
    if all(map(is_, items, pattern.patterns, strict=True)):
        return True
    return all(map(_matches_pattern, items, pattern.patterns, strict=True))


def _can_restore_state(cls: type) -> bool:
    """Return whether the state is all that unpickling uses, and can be applied to an existing instance."""
    if cls in serialization.Pickler.dispatch_table:
        return False
    if find_method_package(cls, *_REDUCER_NAMES, "__getnewargs__", "__getnewargs_ex__"):
        return False
    # A native `__setstate__` may be a constructor, which ignores a second call.
    return not hasattr(cls, "__setstate__") or isinstance(cls.__setstate__, FunctionType)


def _write_state(instance: Any, state: Any) -> None:
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else [state]:  # a tuple is (dict, slots)
        watches.write_attributes(instance, attributes or {})
