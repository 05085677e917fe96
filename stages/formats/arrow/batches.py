"""Collation of Arrow columns, with no Python object for each number."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from pipeline.extension import Allocator, Samples
from stages.collation.layout import allocate_column
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import (
    flatten_lists,
    has_numpy_dtype,
    is_list_type,
    is_text_dictionary_type,
    is_text_type,
    to_numpy,
)
from stages.formats.arrow.rows import zip_to_dicts
from stages.formats.arrow.text_batches import TextBatches

type BatchBounds = list[tuple[int, int]]  # the start and end row of each batch

# In one field of a batch. For less, the pyarrow calls for each batch cost more than `TextBatches` saves.
_MIN_DEFERRED_TEXT_BYTES = 64 * 2**10


def collate_table(table: pa.Table, bounds: BatchBounds, allocate: Allocator) -> Samples | None:
    """Return the result of `collate_columns` for `table`, as `TextBatches` if a column has much text."""
    fields: list[Sequence[object]] = []
    text_names = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_text_type(column.type) and column.nbytes >= len(bounds) * _MIN_DEFERRED_TEXT_BYTES:
            text_names.append(name)
            fields.append([column.slice(start, end - start) for start, end in bounds])
        elif (field := collate_column(column, bounds, allocate)) is not None:
            fields.append(field)
        else:
            return None
    batches = zip_to_dicts(table.column_names, fields, len(bounds))
    if text_names:
        return TextBatches(batches, text_names)
    return batches


def collate_columns(
    names: list[str], columns: list[pa.ChunkedArray], bounds: BatchBounds, allocate: Allocator
) -> list[dict[str, object]] | None:
    """Return a dict for each batch, or None if `collate` might reject a column or give another result."""
    fields = []
    for column in columns:
        field = collate_column(column, bounds, allocate)
        if field is None:
            return None
        fields.append(field)
    return zip_to_dicts(names, fields, len(bounds))


def collate_column(
    column: pa.ChunkedArray, bounds: BatchBounds, allocate: Allocator
) -> Sequence[object] | None:
    """Return the field of each batch, or None if `collate` might reject `column` or give another result."""
    arrow_type = column.type
    if has_numpy_dtype(arrow_type):
        if column.null_count:
            return None
        return _join_values(column.chunks, [], len(column), bounds, allocate)
    if is_text_dictionary_type(arrow_type):
        values = list(chain.from_iterable(map(_decode_dictionary, column.chunks)))
        return [values[start:end] for start, end in bounds]
    if is_text_type(arrow_type) or pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        values = column.to_pylist()
        return [values[start:end] for start, end in bounds]
    if column.null_count:
        return None
    if pa.types.is_struct(column.type):
        return collate_columns(column.type.names, column.flatten(), bounds, allocate)
    return _collate_numbers(column, bounds, allocate)


def _collate_numbers(
    column: pa.ChunkedArray, bounds: BatchBounds, allocate: Allocator
) -> Sequence[object] | None:
    """Return an array for each batch, if all rows are numbers or nested lists of numbers of one shape."""
    arrow_type = column.type
    arrays = [array for array in column.chunks if len(array)]
    row_shape: list[int] = []
    while is_list_type(arrow_type):
        flattened = list(map(flatten_lists, arrays))
        arrays = [items for items, _ in flattened]
        lengths = np.concatenate([np.diff(offsets) for _, offsets in flattened])
        is_rectangular = 0 < lengths.min() == lengths.max()
        if not is_rectangular or any(array.null_count for array in arrays):
            return None
        arrow_type = arrow_type.value_type
        row_shape.append(int(lengths[0]))
    if not has_numpy_dtype(arrow_type):
        return None
    return _join_values(arrays, row_shape, len(column), bounds, allocate)


def _decode_dictionary(array: pa.Array) -> list[object]:
    values: list[object] = array.dictionary_decode().to_pylist()
    return values


def _join_values(
    arrays: list[pa.Array], row_shape: list[int], row_count: int, bounds: BatchBounds, allocate: Allocator
) -> Sequence[object]:
    """Copy the numbers in `arrays` into `row_count` rows of `row_shape`, and return each batch's rows."""
    flat_values = list(map(to_numpy, arrays))
    row_template = np.empty(row_shape, flat_values[0].dtype)
    batch_size = bounds[0][1]
    output = allocate_column(row_template, row_count, batch_size, allocate)
    np.concatenate(flat_values, out=output.reshape(-1))
    return split_batches(output, bounds)


def split_batches(column: np.ndarray, bounds: BatchBounds) -> Sequence[object]:
    """Return the rows of `column` for each batch."""
    if len(bounds) == 1:
        return [column]
    return [column[start:end] for start, end in bounds]
