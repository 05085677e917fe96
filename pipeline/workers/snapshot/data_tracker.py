"""Following references from containers, arrays and instances, and choosing a watch for each.

A watch detects changes to one object, and returns a `Patch` that repeats them on a worker's copy. Records are the
elements of a long container.
"""

import io
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from itertools import batched
from pathlib import PurePath
from random import Random
from types import BuiltinMethodType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np

from pipeline.data.copying import is_tensor
from pipeline.util.change_detection import compute_checksum
from pipeline.util.code_owners import OWN_PACKAGES
from pipeline.workers.mapped_files import get_mapped_file
from pipeline.workers.snapshot import array_watches, watches
from pipeline.workers.snapshot.pickler import find_method_package
from pipeline.workers.snapshot.record_watches import RecordWatch, group_by_type, iter_contents
from pipeline.workers.snapshot.reduction_watches import ReductionWatch, has_custom_pickling, watch_reduction
from pipeline.workers.snapshot.reference_graph import ReferenceGraph
from pipeline.workers.snapshot.user_code import get_package_name
from pipeline.workers.snapshot.watches import AttributeWatch, Pollable, ValueWatch

_MAX_UNSHARED_ARRAY_BYTES = 64 * 1024
_RECORDS_PER_WATCH = 1024
# Unless changes are tracked, only the type of the first item of a longer container is followed.
_MAX_SEARCHED_LENGTH = 1000
_MAX_MEAN_TUPLE_LENGTH = 8  # above it, skipping repeated tuples costs less than reading them again
_CONTAINER_TYPES = (*watches.MUTABLE_CONTAINER_TYPES, tuple, frozenset)
_DATA_TYPES = frozenset({dict, list, tuple, np.ndarray})
_IMMUTABLE_TYPES = (
    *(PurePath, UUID, re.Pattern, Decimal, Fraction, date, time, timedelta, tzinfo),
    *(np.number, np.bool_, np.character, np.datetime64, np.dtype),
)
_IMMUTABLE_DATA_PACKAGES = frozenset({"pyarrow", "jax", "jaxlib"})


class DataTracker:
    """Visits the data in `graph`, and adds the values that it refers to."""

    def __init__(self, graph: ReferenceGraph, *, tracks_changes: bool) -> None:
        self.shared_values: list[object] = []  # large data and built-in ops, to load before the fork
        self.watches: list[Pollable] = []
        self.record_watches: list[RecordWatch] = []
        self.reduction_watches: list[ReductionWatch] = []
        self._graph = graph
        self._tracks_changes = tracks_changes

    def visit_value(self, value: Any) -> None:
        """Watch `value` and follow its references."""
        value_type = type(value)
        if value_type is MethodType:
            self._graph.enqueue_values([value.__self__, value.__func__])
        elif issubclass(value_type, BuiltinMethodType | MethodWrapperType):
            self._graph.enqueue_values([value.__self__])
        elif value_type is partial:
            self._graph.enqueue_values([value.func, value.args, value.keywords])
        elif issubclass(value_type, np.ndarray) or is_tensor(value):
            self._visit_array(value)
        else:
            self._graph.enqueue_values([value_type])
            self._visit_data(value)

    def enqueue_retained_parts(self, watch: ReductionWatch) -> None:
        """Follow the objects that the watched instance passes to the pickler."""
        self._graph.enqueue_values(watch.retained_values)
        for records in watch.retained_records:
            self.enqueue_contents(records)

    def enqueue_contents(self, value: Any) -> None:
        """Follow the items of `value`, if it is a container."""
        if not isinstance(value, _CONTAINER_TYPES):
            return
        if len(value) <= watches.MAX_SHORT_LENGTH:
            self._graph.enqueue_values(watches.list_items(value))
        elif self._tracks_changes:
            self._visit_records(watches.list_items(value))
        elif len(value) <= _MAX_SEARCHED_LENGTH:
            self._graph.enqueue_values(
                item for item in watches.list_items(value) if type(item) not in _DATA_TYPES
            )
        else:
            self._graph.enqueue_values([type(get_first_item(value))])

    def _visit_records(self, records: Iterable[object]) -> None:
        """Follow many values in groups of one type, which builtins process without a Python call for each."""
        pending = [batched(records, _RECORDS_PER_WATCH, strict=False)]
        while pending:
            values = next(pending[-1], None)
            if values is None:
                pending.pop()
                continue
            for record_type, group in group_by_type(values):
                self._graph.enqueue_values([record_type])
                contents = self._visit_group(record_type, group)
                pending.append(batched(contents, _RECORDS_PER_WATCH, strict=False))

    def _visit_group(self, record_type: type, records: Collection[Any]) -> Iterable[object]:
        """Watch `records`, which are instances of `record_type`, and return the values that they refer to."""
        if issubclass(record_type, tuple | frozenset) and not record_type.__dictoffset__:
            if sum(map(len, records)) > _MAX_MEAN_TUPLE_LENGTH * len(records):
                records = self._graph.mark_records_visited(records)
            return iter_contents(record_type, records)
        if record_type is np.ndarray:
            for array in self._graph.mark_records_visited(records):
                self._watch_array(array)
            return ()
        if record_type in (dict, list, set) or _has_default_state(record_type):
            return self._watch_records(record_type, self._graph.mark_records_visited(records))
        if not issubclass(record_type, _IMMUTABLE_TYPES):
            self._graph.enqueue_values(records)
        return ()

    def _watch_records(self, record_type: type, records: list[Any]) -> Iterable[object]:
        """Watch mutable `records`, and return the values that they refer to."""
        if record_type is list:
            other_lists = []
            for record in records:
                if len(record) > watches.MAX_SHORT_LENGTH and watches.has_only_numbers(record):
                    self.watches.append(watches.watch_container(record))
                else:
                    other_lists.append(record)
            records = other_lists
        if not records:
            return ()
        watch = RecordWatch(record_type, records)
        self.record_watches.append(watch)
        return watch.contents

    def _visit_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            is_shared = array.nbytes > _MAX_UNSHARED_ARRAY_BYTES or get_mapped_file(array)
        else:
            is_shared = array.numel() * array.element_size() > _MAX_UNSHARED_ARRAY_BYTES
        if is_shared:
            self.shared_values.append(array)
        if self._tracks_changes:
            self._watch_array(array)

    def _watch_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            if get_mapped_file(array):  # workers map the same file
                return
            if array.dtype == object:
                self._visit_records(array.flat)
        if watch := array_watches.watch_array(array):
            self.watches.append(watch)

    def _visit_data(self, value: Any) -> None:
        value_type = type(value)
        package_name = get_package_name(value_type.__module__)
        is_container = issubclass(value_type, _CONTAINER_TYPES)
        if package_name == "pandas" or (is_container and len(value) > watches.MAX_SHORT_LENGTH):
            self.shared_values.append(value)
        if _is_ignored_type(value_type):
            return
        if is_container:
            self.enqueue_contents(value)
        if self._tracks_changes:
            self._watch_contents(value)
        if _is_pandas_data(value):  # its attributes include caches, and its checksum covers its data
            return
        if package_name in OWN_PACKAGES:
            self._visit_own_instance(value)
        else:
            self._visit_instance(value)

    def _watch_contents(self, value: Any) -> None:
        if issubclass(type(value), watches.MUTABLE_CONTAINER_TYPES):
            self.watches.append(watches.watch_container(value))
        elif issubclass(type(value), watches.BUFFER_TYPES):
            self.watches.append(watches.watch_buffer(value))
        elif _is_pandas_data(value):
            self.watches.append(ValueWatch(value, compute_checksum, watches.reject_change))

    def _visit_own_instance(self, instance: Any) -> None:
        """Headrace's own objects are immutable, so only the user's objects that they refer to are watched."""
        if find_method_package(type(instance), "__reduce__") in OWN_PACKAGES:
            self._graph.enqueue_values(instance.__reduce__()[1])
            return
        if hasattr(type(instance), "__setstate__"):  # it may import libraries, which workers then share
            self.shared_values.append(instance)
        if find_method_package(type(instance), "__getstate__") in OWN_PACKAGES:
            self.enqueue_contents(instance.__getstate__())
        else:
            self._graph.enqueue_values(watches.read_attributes(instance).values())

    def _visit_instance(self, instance: Any) -> None:
        cls = type(instance)
        if has_custom_pickling(cls):
            self._visit_reduction(instance)
            return
        if isinstance(instance, defaultdict):
            self._graph.enqueue_values([instance.default_factory])
        if cls.__dictoffset__ or hasattr(cls, "__slots__"):
            self.watches.append(AttributeWatch(instance, watches.read_attributes, watches.write_attributes))
            self._graph.enqueue_values(watches.read_attributes(instance).values())

    def _visit_reduction(self, instance: object) -> None:
        if not self._tracks_changes and not watches.read_attributes(instance):
            return  # reducing a native object may serialize all of its data
        if watch := watch_reduction(instance, computes_checksums=self._tracks_changes):
            self.reduction_watches.append(watch)
            self.enqueue_retained_parts(watch)


def get_first_item(container: Collection[object]) -> object:
    """Return the first item or dict value of `container`, or None if it is empty."""
    if isinstance(container, dict):
        container = container.values()
    return next(iter(container), None)


def _has_default_state(cls: type) -> bool:
    """Return whether an instance of `cls` consists of its attributes, and is pickled as such."""
    if cls is SimpleNamespace:
        return True
    new_method: object = cls.__new__
    if new_method is not object.__new__ or get_package_name(cls.__module__) in OWN_PACKAGES:
        return False
    return not has_custom_pickling(cls)


def _is_pandas_data(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(type(value), (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def _is_ignored_type(cls: type) -> bool:
    """Return whether workers never need a change to an instance of `cls`."""
    if issubclass(cls, (*_IMMUTABLE_TYPES, Enum, threading.local, io.TextIOWrapper)):
        return True
    if get_package_name(cls.__module__) in _IMMUTABLE_DATA_PACKAGES and has_custom_pickling(cls):
        return True
    # Workers reseed random generators for each sample.
    torch_generator_type = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(cls, (Random, torch_generator_type)) or str(cls.__module__).startswith("numpy.random")
