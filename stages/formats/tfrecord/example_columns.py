"""Parses many small `tf.train.Example` records into columns.

Reading a message's fields from Python costs ten times as much as parsing it. So `wire_format` locates
each feature in all the records, and a few calls convert it.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import Allocator, Columns, IntArray, estimate_nbytes
from stages.formats.tfrecord.example import convert_feature
from stages.formats.tfrecord.messages import build_message_classes
from stages.formats.tfrecord.spans import ByteSpans
from stages.formats.tfrecord.wire_format import (
    FIELD_1_TAG,
    FIELD_2_TAG,
    FIELD_3_TAG,
    decode_short_varints,
    find_features,
    read_fields,
)

type Column = NDArray[Any] | list[Any]  # an array has one row for each record

_MIN_RECORD_COUNT = 16  # for fewer records, the numpy calls cost more than they save
# Surrounds each integer list: a Feature whose only value is the sentinel, which is unlikely in real data.
_SENTINEL_INTEGER = -0x5EED_0FF5_E7C0_FFEE
_SEPARATOR_FEATURE = bytes.fromhex("1a0c0a0a9280fcc1a181bc89a101")
_BYTES_LIST_TAG = FIELD_1_TAG
_FLOAT_LIST_TAG = FIELD_2_TAG
_INT64_LIST_TAG = FIELD_3_TAG
_FLOAT_BYTES = 4


@dataclass(slots=True)
class ExampleColumns(Columns):
    """Examples that have the same features, stored by feature."""

    columns: dict[str, Column]
    row_count: int

    @property
    def nbytes(self) -> int:
        return sum(map(estimate_nbytes, self.columns.values()))

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[dict[str, object]]:
        rows = zip(*map(_iter_column_values, self.columns.values()), strict=True)
        return (dict(zip(self.columns, row, strict=True)) for row in rows)

    def __getitem__(self, rows: slice) -> Self:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return type(self)(columns, len(range(self.row_count)[rows]))

    def take(self, rows: IntArray) -> Self:
        columns = {name: _take_column_rows(column, rows) for name, column in self.columns.items()}
        return type(self)(columns, len(rows))

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[dict[str, Column]] | None:
        for column in self.columns.values():
            if type(column) is list and set(map(type, column)) != {bytes}:
                return None
        return [self[start:end].columns for start, end in pairwise([0, *ends])]


def _take_column_rows(column: Column, rows: IntArray) -> Column:
    if isinstance(column, list):
        return list(map(column.__getitem__, rows.tolist()))
    return column[rows]


def _iter_column_values(column: Column) -> Iterable[object]:
    if type(column) is list:
        return column
    return map(np.ndarray.copy, column)  # a view would keep the whole column alive


def concat_examples(parts: list[ExampleColumns]) -> ExampleColumns | None:
    """Return a copy of the rows of `parts`, or None unless they have the same feature names."""
    if not parts or any(part.columns.keys() != parts[0].columns.keys() for part in parts):
        return None
    columns = {name: _concat_column([part.columns[name] for part in parts]) for name in parts[0].columns}
    return ExampleColumns(columns, sum(map(len, parts)))


def _concat_column(parts: list[Column]) -> Column:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(array.dtype, array.shape[1]) for array in arrays}) == 1:
        return np.concatenate(arrays)
    values = list(chain.from_iterable(parts))
    if set(map(type, values)) == {bytes}:
        return values
    return list(map(copy, values))


def parse_examples(records: ByteSpans, list_features: frozenset[str]) -> ExampleColumns | None:
    """Return what `parse_example` would for each record, or None if their feature names differ."""
    if len(records) < _MIN_RECORD_COUNT:
        return None
    features_by_name = find_features(records)
    if features_by_name is None:
        return None
    columns = {
        name: _parse_column(name, features, name in list_features)
        for name, features in features_by_name.items()
    }
    return ExampleColumns(columns, len(records))


def _parse_column(name: str, features: ByteSpans, as_list: bool) -> Column:
    """Parse one serialized `Feature` of each record: in bulk if possible, and otherwise one at a time."""
    if not as_list:
        column = _parse_uniform_column(features)
        if column is not None:
            return column
    parse_feature = build_message_classes().Feature.FromString
    return [convert_feature(name, parse_feature(feature), as_list) for feature in features]


def _parse_uniform_column(features: ByteSpans) -> Column | None:
    """Parse features that are all one byte string, or all one packed list of a type. Otherwise return None."""
    lists = read_fields(features.buffer, features.starts)
    kind_tag = int(lists.tags[0])
    if not lists.match_all(kind_tag, features.ends):
        return None
    payloads = read_fields(features.buffer, lists.starts)
    has_one_payload = (payloads.tags == FIELD_1_TAG) & (payloads.ends == features.ends)
    if kind_tag == _BYTES_LIST_TAG and has_one_payload.all():
        return ByteSpans(features.buffer, payloads.starts, features.ends).to_list()
    is_empty = lists.starts == features.ends
    if not (has_one_payload | is_empty).all():
        return None
    packed_lists = ByteSpans(
        features.buffer, np.where(is_empty, features.ends, payloads.starts), features.ends
    )
    if kind_tag == _INT64_LIST_TAG:
        if varints := decode_short_varints(packed_lists):
            return _split_rows(*varints, separator_length=0)
        return _parse_integer_column(features)
    if kind_tag == _FLOAT_LIST_TAG:
        return _parse_float_column(packed_lists)
    return None


def _parse_integer_column(features: ByteSpans) -> Column | None:
    """Parse integer lists as one message, into which protobuf merges them. Return None if one has the sentinel."""
    merged = build_message_classes().Feature.FromString(_SEPARATOR_FEATURE.join([b"", *features, b""]))
    numbers = np.asarray(merged.int64_list.value, np.int64)
    sentinel_indices = np.flatnonzero(numbers == _SENTINEL_INTEGER)
    if len(sentinel_indices) != len(features) + 1:
        return None
    return _split_rows(numbers[1:], np.diff(sentinel_indices) - 1, separator_length=1)


def _parse_float_column(payloads: ByteSpans) -> Column | None:
    """Parse packed float lists, or return None if one is truncated."""
    payload_sizes = payloads.ends - payloads.starts
    if (payload_sizes % _FLOAT_BYTES).any():
        return None
    numbers = payloads.concatenate().view("<f4")
    return _split_rows(numbers, payload_sizes // _FLOAT_BYTES, separator_length=0)


def _split_rows(numbers: NDArray[Any], row_lengths: IntArray, separator_length: int) -> Column:
    """Split `numbers` into rows, where `separator_length` values follow each. Equal lengths give an array."""
    first_length = row_lengths[0]
    if (row_lengths == first_length).all():
        return numbers.reshape(len(row_lengths), first_length + separator_length)[:, :first_length]
    bounds = pairwise([0, *np.cumsum(row_lengths + separator_length).tolist()])
    return [numbers[start : end - separator_length].copy() for start, end in bounds]
