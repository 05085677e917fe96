"""Reads one CSV file as blocks, with a corrupt record for each malformed row."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.extension import IntArray
from stages.formats.arrow import pa
from stages.formats.arrow.partitions import add_constant_columns
from stages.formats.arrow.table import ArrowTable
from stages.formats.base import Block, Cursor, make_error_block
from stages.formats.column_names import format_names
from stages.formats.csv.cells import parse_column, split_cells
from stages.formats.csv.dialect import MISQUOTED_MESSAGE
from stages.formats.csv.header import SKIP_ROWS_HINT, Header, read_header
from stages.formats.csv.long_cells import split_rows_with_long_cells
from stages.formats.csv.rows import RowBuffer, iter_row_buffers
from stages.formats.csv.settings import CsvSettings
from stages.formats.input_file import InputFile
from stages.formats.parallel_map import map_in_threads
from stages.formats.text import find_byte_offsets, make_decode_error
from stages.storage.partitions import PartitionValue

_DUPLICATE_HEADER_MESSAGE = "the row duplicates the header row: the file may be a concatenation of CSV files"
_STRAY_QUOTE_MESSAGE = (
    "a quoted cell spans several lines that are each a complete row: to read quotes as text, pass quote=None; "
    'if the cell does span them, pass escape="double"'
)
# Prose contains these, so the lines of a quoted cell can resemble rows by chance.
_PUNCTUATION_DELIMITERS = b",; "
_MAX_SHOWN_ROW_CHARS = 200


def read_csv_blocks(file: InputFile, cursor: Cursor, settings: CsvSettings) -> Iterator[Block]:
    """Yield the blocks from `cursor` on. Several buffers are parsed at once, on threads."""
    header = read_header(file, settings)
    if header is None:
        return
    offset, row_number = cursor or header.data_cursor
    buffers = iter_row_buffers(file, header.dialect, offset, row_number, file.block_bytes)
    parser = RowParser(header, settings, file.partition_values)
    map_buffers = map if file.is_interleaved else map_in_threads
    for blocks in map_buffers(parser.parse_buffer, buffers):
        yield from blocks


def _parse_partition_values(
    values: Mapping[str, PartitionValue], header: Header, settings: CsvSettings
) -> dict[str, pa.Scalar]:
    """Return the partition columns that the file doesn't store, as strings unless `types` names them."""
    scalars = {}
    for name, value in values.items():
        if name in header.column_names:
            continue
        column = pa.chunked_array([[value.text]], pa.string())
        dtype_name = settings.types.get(name, "str")
        if dtype_name != "str":
            column = parse_column(column, name, np.dtype(dtype_name), ".")
        scalars[name] = column[0]
    return scalars


class RowParser:
    """Parses the row buffers of one file. It is immutable, so threads can share it."""

    def __init__(
        self, header: Header, settings: CsvSettings, partition_values: Mapping[str, PartitionValue]
    ) -> None:
        self._constants = _parse_partition_values(partition_values, header, settings)
        self._header = header
        self._settings = settings

    def parse_buffer(self, buffer: RowBuffer) -> list[Block]:
        """Return blocks that have one record, valid or corrupt, for each non-blank row."""
        indices = buffer.find_nonblank_rows(self._header.dialect, self._settings.keep_empty)
        error_messages = dict.fromkeys(buffer.misquoted_indices, MISQUOTED_MESSAGE)
        error_messages |= dict.fromkeys(self._find_duplicate_headers(buffer), _DUPLICATE_HEADER_MESSAGE)
        error_messages |= dict.fromkeys(self._find_merged_rows(buffer), _STRAY_QUOTE_MESSAGE)
        blocks: list[Block] = []
        start = 0
        for index, message in sorted(error_messages.items()):
            end = int(indices.searchsorted(index))
            blocks += self._parse_rows(buffer, indices[start:end])
            blocks.append(
                make_error_block(buffer.cursor, buffer.first_row_number + index, ValueError(message))
            )
            start = end + 1
        blocks += self._parse_rows(buffer, indices[start:])
        return blocks

    def _find_duplicate_headers(self, buffer: RowBuffer) -> list[int]:
        """Return the indices of the rows that equal the header. With one column, such a row may be data."""
        raw_header = self._header.raw_row
        if len(self._header.column_names) < 2 or not raw_header:
            return []
        extra_bytes = np.diff(buffer.row_offsets) - len(raw_header)  # 0 to 2 for a line ending
        is_candidate = (buffer.get_first_bytes() == raw_header[0]) & (extra_bytes >= 0) & (extra_bytes <= 2)
        candidates = np.flatnonzero(is_candidate).tolist()
        return [index for index in candidates if buffer.get_row(index).rstrip(b"\r\n") == raw_header]

    def _find_merged_rows(self, buffer: RowBuffer) -> list[int]:
        """Return the indices of the rows in which literal quotes have probably joined several real rows."""
        dialect = self._header.dialect
        delimiter_count = self._header.cell_count - 1
        if self._settings.escape or dialect.delimiters in _PUNCTUATION_DELIMITERS or not delimiter_count:
            return []
        if not dialect.quote or dialect.quote not in buffer.data:
            return []
        line_ending = b"\r" if dialect.splits_at_cr else b"\n"
        ending_offsets = find_byte_offsets(buffer.data, line_ending)
        ending_counts = ending_offsets.searchsorted(buffer.row_offsets[1:] - 2)
        ending_counts -= ending_offsets.searchsorted(buffer.row_offsets[:-1])
        merged_indices = []
        for index in np.flatnonzero(ending_counts > 0).tolist():
            lines = [line for line in buffer.get_row(index).split(line_ending) if line.strip()]
            if len(lines) > 1 and all(line.count(dialect.delimiters) == delimiter_count for line in lines):
                merged_indices.append(index)
        return merged_indices

    def _parse_rows(self, buffer: RowBuffer, indices: IntArray) -> Iterator[Block]:
        """Yield the rows at `indices` as one block. If that fails, bisect to isolate the malformed rows."""
        if not len(indices):
            return
        row_numbers = buffer.first_row_number + indices
        try:
            table = self._parse_table(buffer, indices)
        except ValueError as error:
            if len(indices) == 1:
                row_error = self._explain_error(error, buffer.get_row(indices[0]))
                yield make_error_block(buffer.cursor, row_numbers[0], row_error)
                return
        else:
            if len(table) != len(indices):
                raise ValueError(f"the row boundaries are ambiguous from row {row_numbers[0]} on")
            nbytes = int((buffer.row_offsets[indices + 1] - buffer.row_offsets[indices]).sum())
            yield Block(buffer.cursor, table, row_numbers, nbytes)
            return
        for half in np.array_split(indices, 2):
            yield from self._parse_rows(buffer, half)

    def _parse_table(self, buffer: RowBuffer, indices: IntArray) -> ArrowTable:
        header = self._header
        settings = self._settings
        # A table needs one column to have a row count, even if only partition columns are selected.
        selected_columns = header.selected_columns or {header.column_names[0]: 0}
        trailing_indices = range(len(header.column_names), header.cell_count)
        arrays = self._split_cells(buffer, indices, [*selected_columns.values(), *trailing_indices])
        for array in arrays[len(selected_columns) :]:
            if any(map(str.strip, array.unique().to_pylist())):
                raise ValueError(f"the row has a value after its last column, {header.column_names[-1]!r}")
        columns = dict(zip(selected_columns, arrays, strict=False))
        for name, dtype_name in settings.types.items():
            if dtype_name != "str" and name in columns:
                columns[name] = parse_column(columns[name], name, np.dtype(dtype_name), settings.decimal)
        table = pa.Table.from_arrays(list(columns.values()), list(columns))
        return ArrowTable(add_constant_columns(table, self._constants, settings.columns))

    def _split_cells(
        self, buffer: RowBuffer, indices: IntArray, column_indices: list[int]
    ) -> list[pa.ChunkedArray]:
        dialect = self._header.dialect
        cell_count = self._header.cell_count
        if self._settings.encoding != "utf-8":
            data = buffer.join_rows(indices).decode(self._settings.encoding).encode()
            return split_cells(data, dialect, cell_count, column_indices)
        if arrays := split_rows_with_long_cells(buffer, indices, dialect, cell_count, column_indices):
            return arrays
        return split_cells(buffer.join_rows(indices), dialect, cell_count, column_indices)

    def _explain_error(self, error: ValueError, row: bytes) -> ValueError:
        """Return a clearer error if `row` has the wrong encoding or cell count, and otherwise `error`."""
        try:
            text = row.decode(self._settings.encoding).rstrip("\r\n")
        except UnicodeDecodeError as decode_error:
            return make_decode_error(decode_error)
        names = self._header.column_names
        cell_count = self._header.dialect.count_cells(row)
        if cell_count == self._header.cell_count:
            return error
        dialect = self._header.dialect
        message = (
            f"expected {self._header.cell_count} cells, for {format_names(names)}, and found {cell_count} in "
            f"{text[:_MAX_SHOWN_ROW_CHARS]!r}: quote cells that contain {dialect.delimiters.decode()!r}, "
            f"or {SKIP_ROWS_HINT}"
        )
        if dialect.quote and dialect.quote in row:
            message += "; to read quotes as text, pass quote=None"
        if b"\\" in row:
            message += "; if a backslash is an escape character, pass escape="
        return ValueError(message)
