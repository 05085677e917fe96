"""Collation of flat dicts with many fields, whose cost would otherwise be a Python statement for each cell."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import compress, starmap
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pipeline.extension import SampleCopier

MIN_RECORD_FIELD_COUNT = 16
# The `struct` codes of the numeric field types, which become bool, int64 and float64.
_NUMBER_CODES: dict[type, str] = {bool: "?", int: "q", float: "d"}
_FIELD_TYPES = frozenset({*_NUMBER_CODES, str, bytes})


class RecordReader:
    """Collects dicts that have the keys and value types of the first. Their values are all immutable."""

    def __init__(self, first_sample: dict[Any, Any], copier: SampleCopier) -> None:
        """The size of the collected text is added to `copier.nbytes`."""
        self._copier = copier
        self._names = tuple(first_sample)
        self._field_types = list(map(type, first_sample.values()))
        self._packing = _plan_packing(tuple(self._field_types))
        self._rows: list[tuple[Any, ...]] = []

    @staticmethod
    def is_supported(sample: object) -> bool:
        """Return whether `sample` is a plain dict with many values, all Python numbers or text."""
        if type(sample) is not dict or len(sample) < MIN_RECORD_FIELD_COUNT:
            return False
        return _FIELD_TYPES.issuperset(map(type, sample.values()))

    def __len__(self) -> int:
        return len(self._rows)

    def read_samples(self, samples: Iterator[Any]) -> list[Any]:
        """Collect `samples` up to the first that differs, and return a list of that sample, if any."""
        get_values = itemgetter(*self._names)
        field_types = self._field_types
        text_indices = self._packing.text_indices
        for sample in samples:
            if type(sample) is not dict or len(sample) != len(field_types):
                return [sample]
            try:
                values = get_values(sample)
            except KeyError:
                return [sample]
            if list(map(type, values)) != field_types:
                return [sample]
            self._rows.append(values)
            if text_indices:
                self._copier.nbytes += sum(map(len, map(values.__getitem__, text_indices)))
        return []

    def iter_samples(self) -> Iterator[dict[Any, Any]]:
        """Yield a copy of each collected sample."""
        return (dict(zip(self._names, row, strict=True)) for row in self._rows)

    def make_batches(self, bounds: list[tuple[int, int]]) -> list[Any] | None:
        """Return the batch for each `(start, end)` in `bounds`, or None if an int exceeds int64."""
        try:
            columns = self._make_columns()
        except struct.error:
            return None
        return [
            dict(zip(self._names, map(itemgetter(slice(start, end)), columns), strict=True))
            for start, end in bounds
        ]

    def _make_columns(self) -> list[Any]:
        packing = self._packing
        number_rows = self._rows
        if packing.text_indices:
            number_rows = [tuple(compress(row, packing.is_number)) for row in self._rows]
        table = np.ndarray(len(self._rows), packing.dtype, b"".join(starmap(packing.pack_row, number_rows)))
        columns: list[Any] = [table[name].copy() for name in packing.dtype.names or ()]
        for index in packing.text_indices:
            columns.insert(index, list(map(itemgetter(index), self._rows)))
        return columns


class _Packing(NamedTuple):
    """The conversion of a row's numbers to one element of a structured array."""

    pack_row: Callable[..., bytes]
    dtype: np.dtype
    is_number: list[bool]  # for each field
    text_indices: list[int]


@lru_cache(maxsize=64)
def _plan_packing(field_types: tuple[type, ...]) -> _Packing:
    is_number = [field_type in _NUMBER_CODES for field_type in field_types]
    number_types = list(compress(field_types, is_number))
    row_format = "=" + "".join(map(_NUMBER_CODES.__getitem__, number_types))
    dtype = np.dtype([("", number_type) for number_type in number_types])
    text_indices = [index for index, flag in enumerate(is_number) if not flag]
    return _Packing(struct.Struct(row_format).pack, dtype, is_number, text_indices)
