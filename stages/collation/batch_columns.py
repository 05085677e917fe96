"""Collated batches as `Columns` (samples stored by field), so that `unbatch` needs no Python object per row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import Allocator, Columns, IntArray, Samples, estimate_nbytes, split_batch
from stages.collation.layout import allocate_column

type _Field = NDArray[Any] | list[str]

_MAX_ROW_BYTES = 2**10  # in one field. For larger rows, a view of each row costs less than a copy


@dataclass(slots=True)
class BatchColumns(Columns):
    """The rows of `batch`: a field, or a dict or tuple of fields. A field holds numbers or strings."""

    batch: Any
    row_count: int

    @classmethod
    def join_batches(cls, batches: list[Any]) -> tuple[Self, list[int]] | None:
        """Return a copy of the rows of `batches` and each one's row count, or None if their fields differ."""
        first_batch = batches[0]
        if len(set(map(type, batches))) > 1:
            return None
        if type(first_batch) is dict and len(set(map(tuple, batches))) > 1:
            return None
        field_lists = list(map(_list_fields, batches))
        if not field_lists[0] or len(set(map(len, field_lists))) > 1:
            return None
        parts_by_field = list(zip(*field_lists, strict=True))
        if not all(map(_can_join_parts, parts_by_field)):
            return None
        row_counts = list(map(len, parts_by_field[0]))
        if any(list(map(len, parts)) != row_counts for parts in parts_by_field):
            return None
        batch = _replace_fields(first_batch, list(map(_join_parts, parts_by_field)))
        return cls(batch, sum(row_counts)), row_counts

    @property
    def nbytes(self) -> int:
        return estimate_nbytes(self.batch)

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[object]:
        if not self.row_count:
            return iter(())
        return iter(split_batch(self.batch))

    def __getitem__(self, rows: slice) -> Self:
        return self._map_fields(lambda field: field[rows], len(range(self.row_count)[rows]))

    def take(self, rows: IntArray) -> Self:
        return self._map_fields(lambda field: _take_rows(field, rows), len(rows))

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[object]:
        columns = self._map_fields(lambda field: _copy_field(field, ends[0], allocate), self.row_count)
        bounds = list(pairwise([0, *ends]))
        fields = [[field[start:end] for start, end in bounds] for field in _list_fields(columns.batch)]
        return [_replace_fields(self.batch, values) for values in zip(*fields, strict=True)]

    def concat(self, others: Sequence[Samples]) -> Self | None:
        batches = [other.batch for other in others if isinstance(other, BatchColumns)]
        if len(batches) < len(others):
            return None
        joined = self.join_batches([self.batch, *batches])
        if joined is None:
            return None
        return joined[0]

    def _map_fields(self, function: Callable[[_Field], _Field], row_count: int) -> Self:
        fields = list(map(function, _list_fields(self.batch)))
        return type(self)(_replace_fields(self.batch, fields), row_count)


def _list_fields(batch: Any) -> Sequence[Any]:
    if type(batch) is dict:
        return list(batch.values())
    if type(batch) is tuple:
        return batch
    return [batch]


def _replace_fields(batch: object, fields: Sequence[_Field]) -> object:
    if type(batch) is dict:
        return dict(zip(batch, fields, strict=True))
    if type(batch) is tuple:
        return tuple(fields)
    return fields[0]


def _can_join_parts(parts: Sequence[Any]) -> bool:
    """Return whether `parts`, one field of several batches, all have rows of the same supported type."""
    part_types = set(map(type, parts))
    if part_types == {list}:
        return all(parts) and set(map(type, chain.from_iterable(parts))) == {str}
    if part_types != {np.ndarray} or not all(part.ndim and part.size for part in parts):
        return False
    layouts = {(part.dtype, part.shape[1:]) for part in parts}
    dtype, row_shape = layouts.pop()
    is_small = prod(row_shape) * dtype.itemsize <= _MAX_ROW_BYTES
    return not layouts and is_small and dtype.kind in "biufc" and dtype.isnative


def _join_parts(parts: Sequence[Any]) -> _Field:
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    return np.ascontiguousarray(np.concatenate(parts))


def _take_rows(field: _Field, rows: IntArray) -> _Field:
    if isinstance(field, list):
        return list(map(field.__getitem__, rows.tolist()))
    return field.take(rows, 0)


def _copy_field(field: _Field, batch_size: int, allocate: Allocator) -> _Field:
    if isinstance(field, list):
        return field  # each batch is a slice, which is a copy
    output: NDArray[Any] = allocate_column(field[0, ...], len(field), batch_size, allocate)
    output[...] = field
    return output
