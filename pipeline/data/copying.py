"""Defensive copies that isolate samples from mutation, and estimates of their size.

A sample is copied when it passes from a source to user code, and when user code returns it. Arrays,
tensors, PIL images and the containers of `pipeline.util.tree` are copied. Other objects are passed by
reference, because their identity may matter, as for a connection or a future. The exceptions are those that
the pipeline's `InstanceCopyFunction` selects.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from enum import IntEnum
from types import CoroutineType, SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray

from pipeline.data.slab_pool import MIN_SLAB_ARRAY_BYTES, Allocator
from pipeline.util.tree import get_children, get_container_kind, is_rebuildable, rebuild_structure

SCALAR_TYPES = frozenset(
    {int, float, bool, complex, type(None)} | set(np.sctypeDict.values()) - {np.void, np.object_}
)
TEXT_TYPES = frozenset({str, bytes})
_ARRAY_TYPES = frozenset({ndarray})

# Approximate memory overheads of CPython objects.
_ARRAY_HEADER_BYTES = 112
ARRAY_FIELD_BYTES = 160  # an array's header and its share of the enclosing container
_TEXT_HEADER_BYTES = 48
_DICT_HEADER_BYTES = 64
_SEQUENCE_HEADER_BYTES = 56
ELEMENT_BYTES = 32

_MAX_MEASURED_CHILD_COUNT = 16
_MAX_OBJECT_DEPTH = 3  # dataclasses and custom containers may have reference cycles

# Receives an object of a type that `SampleCopier` doesn't copy, and `copy_sample`. Returns the object or a copy.
type InstanceCopyFunction = Callable[[Any, Callable[[Any], Any]], Any]

task_instance_copier: ContextVar[InstanceCopyFunction | None] = ContextVar("instance_copier", default=None)


class Ownership(IntEnum):
    """Who else holds a reference to a sample."""

    EXCLUSIVE = 0  # nobody
    SOURCE = 1  # a source, which doesn't mutate it; copy it before user code receives it
    USER = 2  # user code, which may mutate it while it produces the next sample


def is_optional_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance` for a class of an optional library, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_tensor(value: object) -> bool:
    return is_optional_instance(value, "torch", "Tensor")


class SampleCopier:
    """Copies samples and accumulates their approximate size in `nbytes`.

    Arrays of at least `MIN_SLAB_ARRAY_BYTES` are copied into memory from `allocate`, if it is given.
    `copy_instance` defaults to that of the running task.
    """

    __slots__ = ("_allocate", "_copy_instance", "nbytes")

    def __init__(
        self, allocate: Allocator | None = None, copy_instance: InstanceCopyFunction | None = None
    ) -> None:
        self._copy_instance = copy_instance
        self._allocate = allocate
        self.nbytes = 0

    def copy_sample(self, value: Any) -> Any:
        """Return a copy of `value` that shares no array or container with it."""
        # This runs for every sample, so the common exact types are handled inline.
        value_type = type(value)
        if value_type is tuple and len(value) < 16:
            fields = []
            for field in value:
                field_type = type(field)
                if field_type is ndarray:
                    nbytes = field.nbytes
                    if nbytes < MIN_SLAB_ARRAY_BYTES:
                        self.nbytes += nbytes + ARRAY_FIELD_BYTES
                        field = field.copy()
                    else:
                        field = self.copy_sample(field)
                elif field_type not in SCALAR_TYPES:
                    field = self.copy_sample(field)
                fields.append(field)
            return tuple(fields)
        if value_type is list and SCALAR_TYPES.issuperset(map(type, value)):
            self.nbytes += _SEQUENCE_HEADER_BYTES + ELEMENT_BYTES * len(value)
            return value[:]
        if value_type in SCALAR_TYPES:
            return value
        if value_type is ndarray or value_type is np.memmap:
            nbytes = value.nbytes
            self.nbytes += nbytes + _ARRAY_HEADER_BYTES
            if value_type is ndarray and (nbytes < MIN_SLAB_ARRAY_BYTES or self._allocate is None):
                return value.copy()
            array = (self._allocate or np.empty)(value.shape, value.dtype)
            array[...] = value
            return array
        if value_type in TEXT_TYPES:
            self.nbytes += len(value) + _TEXT_HEADER_BYTES
            return value
        if value_type is dict:
            self.nbytes += _DICT_HEADER_BYTES + ELEMENT_BYTES * len(value)
            if len(value) > 8 and SCALAR_TYPES.issuperset(map(type, value.values())):
                return value.copy()
            return {
                key: field if type(field) in SCALAR_TYPES else self.copy_sample(field)
                for key, field in value.items()
            }
        if value_type is list or value_type is tuple:
            self.nbytes += _SEQUENCE_HEADER_BYTES + ELEMENT_BYTES * len(value)
            if value_type is tuple and SCALAR_TYPES.issuperset(map(type, value)):
                return value
            if TEXT_TYPES.issuperset(map(type, value)):
                self.nbytes += sum(map(len, value)) + _TEXT_HEADER_BYTES * len(value)
                return value[:]
            if self._allocate is None and _ARRAY_TYPES.issuperset(map(type, value)):
                elements = [array.copy() for array in value]
                self.nbytes += sum([array.nbytes for array in elements]) + _ARRAY_HEADER_BYTES * len(value)
            else:
                elements = [self.copy_sample(element) for element in value]
            if value_type is list:
                return elements
            return tuple(elements)
        if get_container_kind(value_type) is not None and is_rebuildable(value):
            return rebuild_structure(value, map(self.copy_sample, get_children(value)))
        return self._copy_leaf(value)

    def _copy_leaf(self, value: Any) -> object:
        if is_tensor(value):
            self.nbytes += value.numel() * value.element_size()
            return value.clone()
        if isinstance(value, ndarray | np.void | bytearray | set):
            self.nbytes += sys.getsizeof(value)
            return value.copy()
        if isinstance(value, SimpleNamespace):
            return type(value)(**self.copy_sample(vars(value)))
        if is_optional_instance(value, "PIL.Image", "Image"):
            self.nbytes += value.width * value.height * 4  # Pillow stores RGB in 4 bytes per pixel
            return value.copy()
        if isinstance(value, CoroutineType):
            value.close()
            raise TypeError(
                "the function returned a coroutine: pass the `async def` itself, or a functools.partial of it"
            )
        self.nbytes += sys.getsizeof(value)
        if copy_instance := self._copy_instance or task_instance_copier.get():
            return copy_instance(value, self.copy_sample)
        return value


def copy_sample(value: Any) -> Any:
    """Return a copy of `value` that shares no array or container with it."""
    return SampleCopier().copy_sample(value)


def estimate_nbytes(value: Any, object_depth: int = 0) -> int:
    """Estimate the memory size of a sample or a batch, from evenly spaced children of each container.

    `object_depth` counts the enclosing containers that are not a plain tuple, list or dict.
    """
    value_type = type(value)
    if value_type is ndarray:
        return value.nbytes  # type: ignore[no-any-return]
    if value_type is int or value_type is float or value_type is str:
        return sys.getsizeof(value)
    if value_type is tuple or value_type is list:
        children = value
    elif value_type is dict:
        children = tuple(value.values())
    else:
        nbytes = getattr(value, "nbytes", None)
        if isinstance(nbytes, int):
            return nbytes
        is_leaf = get_container_kind(value_type) is None or not is_rebuildable(value)
        if is_leaf or object_depth == _MAX_OBJECT_DEPTH:
            return sys.getsizeof(value)
        children = get_children(value)
        object_depth += 1
    if not children:
        return sys.getsizeof(children)
    measured = children[:: len(children) // _MAX_MEASURED_CHILD_COUNT + 1]
    measured_nbytes = 0
    for child in measured:
        measured_nbytes += estimate_nbytes(child, object_depth)
    return measured_nbytes * len(children) // len(measured)
