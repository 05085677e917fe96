"""Collation of Arrow tables whose list columns are padded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.extension import Allocator, FieldPath, IntArray, RowError
from stages.collation.padding import Padder, PadValue
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import flatten_lists, has_numpy_dtype, is_list_type, to_numpy
from stages.formats.arrow.batches import BatchBounds, collate_column
from stages.formats.arrow.rows import zip_to_dicts


class _PaddedField(NamedTuple):
    batches: Sequence[object]
    lengths: IntArray  # of each row, before padding


def collate_padded_columns(
    table: pa.Table, bounds: BatchBounds, allocate: Allocator, padder: Padder
) -> list[dict[str, object]] | None:
    """Return a dict for each batch, or None if `collate` might reject a column or give another result."""
    try:
        padder.validate_field_keys(dict.fromkeys(table.column_names, 0))
        return _collate_table(table, bounds, allocate, padder)
    except RowError:  # the rows are collated again, and the error then names its sample
        return None


def _collate_table(
    table: pa.Table, bounds: BatchBounds, allocate: Allocator, padder: Padder
) -> list[dict[str, object]] | None:
    if len(set(table.column_names)) < table.num_columns:
        return None
    fields = []
    lengths_by_path: dict[FieldPath, IntArray] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_struct(column.type):
            return None
        path = (name,)
        pad_value = padder.get_pad_value(path)
        if pad_value is None or not is_list_type(column.type):
            field = collate_column(column, bounds, allocate)
            if field is None:
                return None
            fields.append(field)
            continue
        padded_field = _pad_lists(column, bounds, padder, pad_value, path)
        if padded_field is None:
            return None
        fields.append(padded_field.batches)
        lengths_by_path[path] = padded_field.lengths
    batches = zip_to_dicts(table.column_names, fields, len(bounds))
    for batch, (start, end) in zip(batches, bounds, strict=True):
        for padded_path, lengths in lengths_by_path.items():
            padder.set_lengths(padded_path, lengths[start:end])
        padder.add_length_fields(batch, ())
    return batches


def _pad_lists(
    column: pa.ChunkedArray, bounds: BatchBounds, padder: Padder, pad_value: PadValue, path: FieldPath
) -> _PaddedField | None:
    """Pad each batch of `column`, or return None unless it holds flat lists of numbers without nulls."""
    if column.null_count or not has_numpy_dtype(column.type.value_type):
        return None
    flattened = list(map(flatten_lists, column.chunks))
    if any(items.null_count for items, _ in flattened):
        return None
    numbers = np.concatenate([to_numpy(items) for items, _ in flattened])
    lengths = np.concatenate([np.diff(offsets) for _, offsets in flattened])
    offsets = np.append(0, lengths.cumsum())
    batches = []
    for start, end in bounds:
        batch_numbers = numbers[offsets[start] : offsets[end]]
        if not len(batch_numbers):  # empty Python lists have no dtype, so `collate` decides it
            return None
        batches.append(padder.pad_concatenated(batch_numbers, lengths[start:end], pad_value, path))
    return _PaddedField(batches, lengths)
