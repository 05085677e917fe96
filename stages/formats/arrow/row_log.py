"""Append-only storage of Arrow tables, from which a shuffle buffer reads random rows: a `RowLog`.

One `pa.Table` would be slow, because `Table.take` concatenates all of its chunks on every call.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from pipeline.extension import Columns, IntArray, RowLog
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import (
    is_list_type,
    is_text_dictionary_type,
    is_text_type,
    make_index_array,
)
from stages.formats.arrow.matrix_table import MatrixTable, Table, to_arrow_table, to_matrix_table
from stages.formats.arrow.number_log import NumberLog
from stages.formats.arrow.table_layout import get_layout

_MAX_MEAN_ROW_BYTES = 4 * 2**10  # copying larger rows costs more than making Python objects of them
_MAX_SEGMENT_LOG_BYTES = 2**30  # keeps 32-bit offsets from overflowing


class ArrowRowLog(RowLog):
    """Stores tables of `schema`. Dictionary-encoded text is stored as plain text.

    `unwrap_columns` returns the table of an input, or None if its schema differs. `wrap_table` is its inverse.
    """

    def __init__(
        self,
        schema: pa.Schema,
        unwrap_columns: Callable[[Columns], Table | None],
        wrap_table: Callable[[Table], Columns],
    ) -> None:
        self._unwrap_columns = unwrap_columns
        self._wrap_table = wrap_table
        self._layout = get_layout(pa.schema(map(_decode_field, schema), schema.metadata))
        self._row_count = 0
        self._segment_log = _SegmentLog()
        self._number_log = NumberLog(self._layout.groups)

    def __len__(self) -> int:
        return self._row_count

    def append(self, columns: Columns) -> bool:
        table = self._unwrap_columns(columns)
        if table is None:
            return False
        matrix_table = to_matrix_table(table)
        if matrix_table is None:
            if not self._append_segment(to_arrow_table(table)):
                return False
        else:
            if self._layout.other_indices and not self._append_segment(matrix_table.other_columns):
                return False
            self._number_log.append(matrix_table.matrices, matrix_table.selection)
        self._row_count += len(columns)
        return True

    def _append_segment(self, table: pa.Table) -> bool:
        try:
            table = table.cast(pa.schema(map(_decode_field, table.schema), table.schema.metadata))
        except ValueError, pa.ArrowCapacityError:
            return False
        return self._segment_log.append(table)

    def take(self, rows: IntArray) -> Columns:
        other_columns = pa.Table.from_arrays([], [])
        if self._layout.other_indices:
            other_columns = self._segment_log.take(rows)
        if not self._layout.groups:
            return self._wrap_table(other_columns)
        matrices = self._number_log.take(rows)
        return self._wrap_table(MatrixTable(self._layout, matrices, other_columns))

    def retain(self, rows: IntArray) -> None:
        if self._layout.groups:
            self._number_log.retain(rows)
        if self._layout.other_indices:
            self._segment_log.retain(rows)
        self._row_count = len(rows)


class _SegmentLog:
    """Variable-width columns, in segments: contiguous tables, each with over twice the rows of the next."""

    def __init__(self) -> None:
        self._segments: list[pa.Table] = []
        self._nbytes = 0

    def append(self, table: pa.Table) -> bool:
        """Add the rows of `table`, or return False if they are too large."""
        nbytes = table.nbytes
        if nbytes > len(table) * _MAX_MEAN_ROW_BYTES or self._nbytes + nbytes > _MAX_SEGMENT_LOG_BYTES:
            return False
        self._nbytes += nbytes
        while self._segments and len(self._segments[-1]) <= 2 * len(table):
            table = pa.concat_tables([self._segments.pop(), table])
        self._segments.append(table.combine_chunks())
        return True

    def take(self, rows: IntArray) -> pa.Table:
        if len(self._segments) == 1:
            return self._segments[0].take(make_index_array(rows))
        order = rows.argsort()
        output_rows = np.empty_like(order)
        output_rows[order] = np.arange(len(order))
        return self._take_ascending(rows[order]).take(make_index_array(output_rows))

    def retain(self, rows: IntArray) -> None:
        table = self._take_ascending(rows).combine_chunks()
        self._segments = [table]
        self._nbytes = table.nbytes

    def _take_ascending(self, rows: IntArray) -> pa.Table:
        starts = list(accumulate(map(len, self._segments[:-1]), initial=0))
        row_groups = np.split(rows, rows.searchsorted(starts[1:]))
        return pa.concat_tables(
            segment.take(make_index_array(segment_rows - start))
            for segment, start, segment_rows in zip(self._segments, starts, row_groups, strict=True)
            if len(segment_rows)
        )


def can_store_schema(schema: pa.Schema) -> bool:
    """Return whether an `ArrowRowLog` supports all columns of `schema`."""
    return len(schema) > 0 and all(_can_store_type(_decode_field(field).type) for field in schema)


def _can_store_type(arrow_type: pa.DataType) -> bool:
    if is_list_type(arrow_type):
        return _can_store_type(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        return all(_can_store_type(field.type) for field in arrow_type)
    return pa.types.is_primitive(arrow_type) or pa.types.is_decimal(arrow_type) or is_text_type(arrow_type)


def _decode_field(field: pa.Field) -> pa.Field:
    """Return `field` without dictionary encoding, as joined dictionaries would grow without bound."""
    if is_text_dictionary_type(field.type):
        return field.with_type(field.type.value_type)
    return field
