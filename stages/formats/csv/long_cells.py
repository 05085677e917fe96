"""Splits rows of long cells with numpy, which searches for delimiters several times as fast as pyarrow parses."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray, import_optional
from stages.formats.arrow import pa
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.csv.dialect import Dialect
from stages.formats.csv.rows import RowBuffer

_compute = import_optional("pyarrow.compute", "tables")
# Below this size, the overhead of each column outweighs the faster scan.
_MIN_COLUMN_BYTES = 16 * 2**10
_MAX_ASCII_VALUE = 127


def split_rows_with_long_cells(
    buffer: RowBuffer, indices: IntArray, dialect: Dialect, column_count: int, column_indices: Sequence[int]
) -> list[pa.ChunkedArray] | None:
    """Return what `split_cells` would, or None if the cells are short or the rows do not follow RFC 4180.

    `indices` selects non-blank rows of `buffer`, in ascending order.
    """
    row_starts = buffer.row_offsets[indices]
    row_ends = buffer.row_offsets[indices + 1]
    start = int(row_starts[0])
    end = int(row_ends[-1])
    if buffer.cell_syntax is None or dialect.skip_spaces or end - start < column_count * _MIN_COLUMN_BYTES:
        return None
    rows = buffer.data
    byte_values = np.frombuffer(rows, np.uint8)
    quote_offsets = _select_range(buffer.cell_syntax.quote_offsets, start, end)
    delimiter_offsets = _select_range(buffer.cell_syntax.delimiter_offsets, start, end)
    bounds = _find_cell_bounds(rows, row_starts, row_ends, delimiter_offsets, column_count)
    if bounds is None:
        return None
    has_doubled_quotes = False
    if len(quote_offsets):
        is_quoted = byte_values.take(bounds[:, :, 0]) == dialect.quote[0]
        bounds[:, :, 0] += is_quoted
        bounds[:, :, 1] -= is_quoted
        has_doubled_quotes = len(quote_offsets) > 2 * int(np.count_nonzero(is_quoted))
    columns = [_copy_strings(rows, bounds[index]) for index in column_indices]
    if byte_values[start:end].max() > _MAX_ASCII_VALUE:
        for column in columns:
            column.validate(full=True)  # invalid UTF-8 raises ValueError
    if has_doubled_quotes:
        quote = dialect.quote.decode()
        columns = [_compute.replace_substring(column, 2 * quote, quote) for column in columns]
    return [pa.chunked_array([column]) for column in columns]


def _select_range(offsets: IntArray, start: int, end: int) -> IntArray:
    """Return those of the ascending `offsets` that are at least `start` and less than `end`."""
    return offsets[offsets.searchsorted(start) : offsets.searchsorted(end)]


def _find_cell_bounds(
    rows: ByteBuffer, row_starts: IntArray, row_ends: IntArray, delimiter_offsets: IntArray, column_count: int
) -> NDArray[np.int32] | None:
    """Return `(start, end)` by column and row, or None unless each row has `column_count` cells and an LF."""
    byte_values = np.frombuffer(rows, np.uint8)
    row_count = len(row_starts)
    newline_offsets = row_ends - 1
    if len(delimiter_offsets) != row_count * (column_count - 1):
        return None
    if (byte_values.take(newline_offsets) != ord("\n")).any():
        return None
    offsets_by_column = delimiter_offsets.reshape(row_count, column_count - 1).T
    bounds = np.empty((column_count, row_count, 2), np.int32)
    bounds[0, :, 0] = row_starts
    bounds[1:, :, 0] = offsets_by_column + 1
    bounds[:-1, :, 1] = offsets_by_column
    bounds[-1, :, 1] = newline_offsets - (byte_values.take(newline_offsets - 1) == ord("\r"))
    # If a row has too few or too many cells, a delimiter is assigned to the wrong row, so a start exceeds its end.
    if (bounds[:, :, 0] > bounds[:, :, 1]).any():
        return None
    return bounds


def _copy_strings(rows: ByteBuffer, bounds: NDArray[np.int32]) -> pa.Array:
    """Return `rows[start:end]` for each pair of `bounds`. The text is not validated."""
    offsets = bounds.ravel()
    # The odd elements are the text between the cells.
    cells_and_gaps = pa.Array.from_buffers(
        pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(rows)]
    )
    index_buffer = pa.py_buffer(np.arange(0, len(offsets), 2, dtype=np.int32))
    return cells_and_gaps.take(pa.Array.from_buffers(pa.int32(), len(bounds), [None, index_buffer]))
