"""Finding the arrays, tensors and containers that the samples of a batch share."""

import ctypes
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import repeat, zip_longest
from operator import is_not
from typing import Any, NamedTuple

from numpy import ndarray
from torch import Tensor

from pipeline.extension import get_children, get_container_kind, get_instance_attributes, is_rebuildable
from stages.torch.dataloader.buffer_copy import (
    IMMUTABLE_TYPES,
    MAX_NESTING_DEPTH,
    are_buffers_equal,
    is_plain_instance,
    is_read_only,
    is_strided_buffer,
)

# In numpy's C ABI, the data pointer follows the object header. `ndarray.ctypes.data` is ten times slower.
_ARRAY_POINTERS = ctypes.memoryview_at(object.__basicsize__, sys.maxsize - 7, readonly=True).cast("P")
_FIELD_GETTERS: dict[type, Callable[[Any], Iterable[object]]] = {tuple: iter, list: iter, dict: dict.values}
_MAX_USUAL_DEPTH = 4
_MAX_RECORD_FIELD_COUNT = 256  # a longer container of numbers or strings is assumed to hold only those


class Alias(NamedTuple):
    """A value that samples with different indices share."""

    value: Any
    address: int  # of a buffer's first element, or else the `id` of `value`
    path: tuple[int, ...]  # the field's position in each enclosing container
    rows: list[int]


def find_aliases(samples: Sequence[Any], indices: Sequence[object], dataset: object) -> list[Alias]:
    """Return each mutable value that is in the same field of samples with different `indices`.

    It processes one field of all samples at a time, which is several times faster than traversing each sample.
    """
    if _are_distinct(samples):
        return []
    aliases: list[Alias] = []
    visited_ids = {id(dataset)}  # ends a reference cycle
    columns: list[tuple[tuple[int, ...], Sequence[Any]]] = [((), samples)]
    for path, column in columns:
        for value_type in set(map(type, column)) - IMMUTABLE_TYPES:
            rows = [row for row, value in enumerate(column) if type(value) is value_type]
            for address, alias_rows in _group_by_address(column, rows).items():
                largest_value = max([column[row] for row in alias_rows], key=get_nbytes)
                alias = Alias(largest_value, address, path, alias_rows)
                if alias.value is not dataset and _can_overwrite(alias, column, indices):
                    aliases.append(alias)
            first_value = column[rows[0]]
            if len(path) < MAX_NESTING_DEPTH and id(first_value) not in visited_ids:
                visited_ids.add(id(first_value))
                fields = enumerate(_transpose(column, first_value))
                columns += [
                    ((*path, position), field) for position, field in fields if not _are_distinct(field)
                ]
    return aliases


def list_children(value: object) -> list[Any]:
    """Return the items of a container or the attributes of a plain instance. Other values have no children."""
    if get_container_kind(type(value)) is not None and is_rebuildable(value):
        return get_children(value)
    if is_plain_instance(value):
        return list(get_instance_attributes(value).values())
    return []


def get_address(value: object) -> int:
    """Return the address of a buffer's first element, or else the `id` of `value`."""
    return _list_addresses([value])[0]


def _is_opaque_buffer(value: object) -> bool:
    """Return whether `value` has elements whose address is unknown, as a PIL image or a sparse tensor does."""
    is_buffer = isinstance(value, Tensor) or hasattr(type(value), "__array_interface__")
    return is_buffer and not is_strided_buffer(value)


def are_samples_equal(sample: object, copy: object) -> bool:
    """Return whether `copy` has the values of `sample`. Objects that `BufferCopier` doesn't copy are ignored."""
    visited: dict[int, object] = {}
    pairs: list[tuple[Any, Any]] = [(sample, copy)]
    for value, other in pairs:
        if type(value) is not type(other):
            return False
        if not has_children(value):
            if not _are_leaves_equal(value, other):
                return False
        elif visited.get(id(other)) is not value:
            visited[id(other)] = value
            children = list_children(value)
            other_children = list_children(other)
            if len(children) != len(other_children):
                return False
            if any(map(is_not, children, other_children, strict=True)):
                pairs += [pair for pair in zip(children, other_children, strict=True) if is_not(*pair)]
    return True


def _are_leaves_equal(value: Any, other: Any) -> bool:
    if is_strided_buffer(value):
        return are_buffers_equal(value, other)
    if isinstance(value, ndarray | Tensor):  # `==` is elementwise or unsupported
        return repr(value) == repr(other)
    if type(value) in IMMUTABLE_TYPES or _is_mutable(value):
        return bool(value == other or value != value)  # NaN differs from itself
    return True


def _are_distinct(column: Sequence[Any], depth: int = 0) -> bool:
    """Return True only if the values in `column` share nothing. It returns False for all but the usual types."""
    value_type = type(column[0])
    if value_type is Tensor:
        try:
            return len(set(map(Tensor.data_ptr, column))) == len(column)
        except TypeError, RuntimeError:  # a value is not a tensor, or is sparse
            return False
    value_types = set(map(type, column))
    if value_types <= IMMUTABLE_TYPES:
        return True
    if len(value_types) > 1 or depth == _MAX_USUAL_DEPTH:
        return False
    if value_type is tuple:
        fields = zip_longest(*column)
    elif len(set(_list_addresses(column))) < len(column):
        return False
    elif value_type is dict:
        fields = zip_longest(*map(dict.values, column))
    elif value_type is list:
        return IMMUTABLE_TYPES.issuperset(map(type, next(filter(None, column), ())))
    else:
        return issubclass(value_type, ndarray | Tensor)
    return all(map(_are_distinct, fields, repeat(depth + 1), strict=False))


def _list_addresses(values: Sequence[Any]) -> list[int]:
    """Return the result of `get_address` for each of `values`, which have one type."""
    if isinstance(values[0], ndarray):
        pointer_bytes = _ARRAY_POINTERS.itemsize
        return [_ARRAY_POINTERS[address // pointer_bytes] for address in map(id, values)]
    if isinstance(values[0], Tensor):
        with suppress(RuntimeError):  # a sparse tensor has no data pointer
            return list(map(Tensor.data_ptr, values))
    return list(map(id, values))


def _group_by_address(column: Sequence[Any], rows: list[int]) -> dict[int, list[int]]:
    """Return the groups of two or more of `rows` whose values in `column` have the same address."""
    addresses = _list_addresses([column[row] for row in rows])
    rows_by_address: dict[int, list[int]] = {
        address: [] for address, count in Counter(addresses).items() if count > 1
    }
    for row, address in zip(rows, addresses, strict=True):
        if address in rows_by_address:
            rows_by_address[address].append(row)
    return rows_by_address


def _can_overwrite(alias: Alias, column: Sequence[Any], indices: Sequence[object]) -> bool:
    """Return whether reading one index of `alias` could have overwritten the value of another."""
    is_empty_buffer = is_strided_buffer(alias.value) and not alias.value.nbytes
    if is_empty_buffer and len({id(column[row]) for row in alias.rows}) == len(alias.rows):
        return False  # all empty tensors have the address 0
    first_index = repr(indices[alias.rows[0]])  # an index may be an array
    return any(repr(indices[row]) != first_index for row in alias.rows) and _is_mutable(alias.value)


def _is_mutable(value: object) -> bool:
    if isinstance(value, tuple):
        return False
    if isinstance(value, ndarray | Tensor | bytearray | set):
        return not is_read_only(value)
    return _is_opaque_buffer(value) or has_children(value)


def get_nbytes(value: Any) -> int:
    """Return the size of a strided buffer, or 0 for any other value."""
    return value.nbytes if is_strided_buffer(value) else 0


def has_children(value: object) -> bool:
    """Return whether `value` is a container that can be rebuilt, or a plain instance."""
    return (get_container_kind(type(value)) is not None and is_rebuildable(value)) or is_plain_instance(value)


def _transpose(column: Sequence[Any], first_value: object) -> Iterable[tuple[Any, ...]]:
    """Return a column for each child position of the values in `column` that have the type of `first_value`."""
    value_type = type(first_value)
    if not has_children(first_value):
        return ()
    children = list_children(first_value)
    is_record = value_type is not list and len(children) <= _MAX_RECORD_FIELD_COUNT
    if children and not is_record and IMMUTABLE_TYPES.issuperset(map(type, children)):
        return ()
    get_fields: Callable[[Any], Iterable[object]] = _FIELD_GETTERS.get(value_type, list_children)
    return zip_longest(*[get_fields(value) if type(value) is value_type else () for value in column])
