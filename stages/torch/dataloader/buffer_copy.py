"""Copying each sample before the next is read, for a dataset that may refill and return one buffer.

A large buffer is not copied if the dataset can't write to it.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.utils.data import Dataset

from pipeline.extension import (
    SCALAR_TYPES,
    TEXT_TYPES,
    copy_sample,
    get_children,
    get_container_kind,
    get_instance_attributes,
    is_rebuildable,
    rebuild_structure,
)
from stages.torch._compat import is_sole_storage_owner

IMMUTABLE_TYPES = SCALAR_TYPES | TEXT_TYPES
MAX_NESTING_DEPTH = 32  # linked objects would otherwise exceed the recursion limit

MIN_LARGE_BUFFER_BYTES = 32 * 1024  # copying a smaller buffer costs less than avoiding the copy
_PRIVATE_REFCOUNT = 2  # one container or variable, and the argument of `sys.getrefcount`

type Instance = Any
type Attributes = dict[str, object]


class BufferCopier:
    """Copies the samples of one batch of `dataset`.

    Unlike `copy_sample`, it preserves what a `collate_fn` can observe, such as an array's class and memory
    order. In its methods, `is_shared` is false if only the sample refers to the value.
    """

    def __init__(self, dataset: object = None) -> None:
        self._dataset = dataset
        self._buffer_count = 0
        self._large_copies: dict[int, tuple[Any, Any]] = {}  # a buffer and its latest copy, by `id`
        self._visited: dict[
            int, tuple[object, object]
        ] = {}  # a sample's containers and their copies, by `id`
        self._uncopied: list[tuple[Instance, Attributes]] = []  # a sample's instances that hold no buffer

    def collect_samples(self, samples: Iterable[Any]) -> list[object]:
        """Return `samples`, each with the values that it had when the dataset produced it."""
        collected: list[object] = []
        uncopied_by_row = {}
        for sample in samples:
            # A flat tuple or dict is copied inline, several times faster than by a traversal.
            is_tuple = type(sample) is tuple
            if is_tuple or type(sample) is dict:
                fields = []
                for field in sample if is_tuple else sample.values():
                    field_type = type(field)
                    if field_type is ndarray and field.nbytes < MIN_LARGE_BUFFER_BYTES:
                        fields.append(field.copy("K"))
                    elif field_type in IMMUTABLE_TYPES:
                        fields.append(field)
                    elif field_type is Tensor and not _is_large(field):
                        fields.append(copy_buffer(field))
                    else:
                        del field
                        break
                else:
                    collected.append(tuple(fields) if is_tuple else dict(zip(sample, fields, strict=True)))
                    continue
            collected.append(sample)
            del sample  # the reference count of a local variable depends on the Python version
            is_shared = sys.getrefcount(collected[-1]) > _PRIVATE_REFCOUNT
            collected[-1] = self.copy_sample(collected[-1], is_shared)
            if self._uncopied:
                uncopied_by_row[len(collected) - 1] = self._uncopied
                self._uncopied = []
        for row, uncopied in uncopied_by_row.items():
            if not all(_has_attributes(*pair) for pair in uncopied):
                collected[row] = self._restore_instances(collected[row], uncopied)
        return collected

    def copy_sample(self, sample: object, is_shared: bool = True) -> Any:
        """Return `sample` with a copy of each array, tensor and container that the dataset could modify."""
        copied = self._copy_value(sample, is_shared, 0)
        self._visited.clear()
        return copied

    def _restore_instances(self, sample: object, uncopied: list[tuple[Instance, Attributes]]) -> object:
        """Return `sample` with new instances that have the attributes in `uncopied`, innermost first."""
        for instance, attributes in uncopied:
            restored = _make_instance(type(instance), self._copy_value(attributes, True, 0))
            self._visited[id(instance)] = (instance, restored)
        return self.copy_sample(sample)

    def _copy_value(self, value: Any, is_shared: bool, depth: int) -> Any:
        value_type = type(value)
        if value_type in IMMUTABLE_TYPES:
            return value
        if value_type is tuple:
            return tuple(self._copy_children(value, is_shared, depth))
        if isinstance(value, (np.ndarray, torch.Tensor)):
            self._buffer_count += 1
            if _is_large(value):
                return self._copy_large_buffer(value, is_shared)
            return copy_buffer(value)
        if visited := self._visited.get(id(value)):
            self._buffer_count += visited[1] is not value
            return visited[1]
        if depth >= MAX_NESTING_DEPTH or value is self._dataset:
            return value
        self._visited[id(value)] = (value, value)  # ends a reference cycle
        copied = self._copy_object(value, is_shared, depth + 1)
        self._visited[id(value)] = (value, copied)
        return copied

    def _copy_children(self, children: Iterable[object], is_shared: bool, depth: int) -> list[object]:
        # The counts are listed first, because the loop adds references.
        refcounts = repeat(sys.maxsize) if is_shared else list(map(sys.getrefcount, children))
        return [
            child
            if type(child) in IMMUTABLE_TYPES
            else self._copy_value(child, count > _PRIVATE_REFCOUNT, depth)
            for child, count in zip(children, refcounts, strict=False)
        ]

    def _copy_object(self, value: Any, is_shared: bool, depth: int) -> object:
        value_type = type(value)
        if value_type is dict:
            return dict(zip(value, self._copy_children(value.values(), is_shared, depth), strict=True))
        if value_type is list:
            if IMMUTABLE_TYPES.issuperset(map(type, value)):
                return value.copy()
            return self._copy_children(value, is_shared, depth)
        if get_container_kind(value_type) is not None and is_rebuildable(value):
            return rebuild_structure(value, self._copy_children(get_children(value), True, depth))
        if is_plain_instance(value):
            return self._copy_instance(value, depth)
        if hasattr(value_type, "load_prepare"):  # a copy of a PIL `ImageFile` loses its format and filename
            return value
        copied = copy_sample(value)
        self._buffer_count += copied is not value
        return copied

    def _copy_instance(self, instance: Instance, depth: int) -> object:
        """Return a copy of `instance` if it holds a buffer. Otherwise `collate_fn` may rely on its identity."""
        earlier_buffer_count = self._buffer_count
        attributes = self._copy_value(dict(get_instance_attributes(instance)), True, depth - 1)
        if self._buffer_count > earlier_buffer_count or type(instance) is SimpleNamespace:
            return _make_instance(type(instance), attributes)
        self._uncopied.append((instance, attributes))
        return instance

    def _copy_large_buffer(self, buffer: Any, is_shared: bool) -> object:
        if is_read_only(buffer) or (not is_shared and _owns_memory(buffer)):
            return buffer
        # The samples of a batch share one copy of a constant.
        earlier = self._large_copies.get(id(buffer))
        if earlier and are_buffers_equal(*earlier):
            return earlier[1]
        copied = copy_buffer(buffer)
        self._large_copies[id(buffer)] = (buffer, copied)
        return copied


def iter_samples(dataset: Any, indices: list[object], stop_errors: list[StopIteration]) -> Iterator[object]:
    """Yield the samples. A StopIteration from `dataset` goes to `stop_errors`, or it would truncate the batch."""
    try:
        for index in indices:
            yield dataset[index]
    except StopIteration as error:
        stop_errors.append(error)


def is_plain_instance(value: object) -> bool:
    """Return whether `value` only holds data, and all of it is in its attributes."""
    value_type: Any = type(value)  # mypy doesn't accept a class as `Hashable`
    return _is_plain_class(value_type)


@lru_cache(maxsize=256)
def _is_plain_class(value_type: Any) -> bool:
    if value_type is SimpleNamespace:
        return True
    if value_type.__new__ is not object.__new__ or issubclass(value_type, Dataset):
        return False
    return {"__call__", "__del__", "close"}.isdisjoint(dir(value_type))


def copy_buffer(buffer: Any) -> Any:
    """Return a copy of an array or a tensor, with the same class, memory order and attributes."""
    if isinstance(buffer, np.ndarray):
        if isinstance(buffer, np.memmap) and is_read_only(buffer):  # a copy would read it from the file
            return buffer
        return buffer.copy("K")
    if buffer.requires_grad:  # a clone is not a leaf of the autograd graph, so it couldn't be pickled
        return buffer
    copied = buffer.clone()
    if attributes := buffer.__dict__:
        copied.__dict__.update(attributes)
    return copied


def are_buffers_equal(buffer: Any, other: Any) -> bool:
    """Return whether two arrays or two strided tensors have equal elements. NaN equals NaN."""
    if buffer.shape != other.shape or buffer.dtype != other.dtype:
        return False
    if isinstance(buffer, torch.Tensor):
        if buffer.is_meta:  # it has no elements
            return True
        return bool(torch.equal(buffer, other) or torch.allclose(buffer, other, 0, 0, equal_nan=True))
    if np.array_equal(buffer, other):
        return True
    return bool(buffer.dtype.kind in "fc" and np.array_equal(buffer, other, equal_nan=True))


def is_strided_buffer(value: object) -> bool:
    """Return whether `value` is a numeric array, or a tensor whose elements are at fixed strides."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _is_large(buffer: Any) -> bool:
    try:
        return bool(buffer.nbytes >= MIN_LARGE_BUFFER_BYTES) and is_strided_buffer(buffer)
    except RuntimeError:  # a sparse tensor has no `nbytes`
        return False


def is_read_only(buffer: object) -> bool:
    """Return whether `buffer` is an array that is read-only, as is every array that it is a view of."""
    if not isinstance(buffer, np.ndarray) or buffer.flags.writeable:
        return False
    if isinstance(buffer, np.memmap) and buffer.mode == "r":
        return True
    base: object = buffer.base
    return base is None or type(base) is bytes or is_read_only(base)


def _owns_memory(buffer: Any) -> bool:
    """Return whether the memory of `buffer` is reachable only through `buffer`."""
    if isinstance(buffer, torch.Tensor):
        return type(buffer) is torch.Tensor and is_sole_storage_owner(buffer)
    if isinstance(buffer.base, np.ndarray):
        return sys.getrefcount(buffer.base) <= _PRIVATE_REFCOUNT and _owns_memory(buffer.base)
    return bool(buffer.flags.owndata)


def _make_instance(instance_type: Any, attributes: Attributes) -> object:
    instance = instance_type.__new__(instance_type)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _has_attributes(instance: Instance, attributes: Attributes) -> bool:
    try:
        return get_instance_attributes(instance) == attributes
    except ValueError, RuntimeError:  # an attribute has become an array or a tensor
        return False
