"""Finds a CSV file's header row, and detects the dialect from it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from stages.formats.base import Cursor
from stages.formats.column_names import format_names, require_columns
from stages.formats.csv.cells import split_cells
from stages.formats.csv.dialect import MISQUOTED_MESSAGE, Dialect
from stages.formats.csv.layout import HEAD_BYTES, detect_escape, detect_trailing_cells
from stages.formats.csv.rows import iter_row_buffers
from stages.formats.csv.settings import CsvSettings
from stages.formats.input_file import InputFile
from stages.formats.text import make_decode_error

SKIP_ROWS_HINT = "if a title precedes the header, pass skip_rows="
_MAX_COLUMN_COUNT = 100_000
_CANDIDATE_DELIMITERS = b",;\t|"
_EXCEL_DELIMITER_ROW = re.compile(rb"sep=([\t -~])[\r\n]*")
_MAX_LOOKAHEAD_ROWS = 100
_BUFFER_BYTES = 64 * 2**10


class Header(NamedTuple):
    """The dialect and columns of one file."""

    dialect: Dialect
    column_names: list[str]
    cell_count: int  # of each row: the columns, and any empty trailing cells
    selected_columns: dict[str, int]  # name to index, in output order, without partition columns
    raw_row: bytes  # without its line ending; b"" if `names=` replaces the header
    data_cursor: Cursor  # of the first row after the header


class _Row(NamedTuple):
    offset: int
    number: int
    data: bytes


def read_header(file: InputFile, settings: CsvSettings) -> Header | None:
    """Return the header of `file`, or None if it has no non-blank row after `skip_rows`."""
    delimiters = (settings.delimiter or "").encode() or _CANDIDATE_DELIMITERS
    initial_dialect = Dialect(delimiters, (settings.quote or "").encode(), escape=settings.escape or "double")
    rows = _iter_nonblank_rows(file, initial_dialect, settings)
    first_row = next(rows, None)
    if first_row and (declaration := _EXCEL_DELIMITER_ROW.fullmatch(first_row.data)):
        settings = replace(settings, delimiter=settings.delimiter or declaration[1].decode())
        first_row = next(rows, None)
    if first_row is None:
        return None
    dialect = _detect_dialect(first_row, rows, initial_dialect, settings)
    if settings.names:
        column_names = settings.names
        raw_row = b""
        data_cursor = (first_row.offset, first_row.number)
    else:
        column_names = _parse_column_names(first_row, dialect, settings.encoding)
        column_names = _match_letter_case(column_names, [*(settings.columns or ()), *settings.types])
        raw_row = first_row.data.rstrip(b"\r\n")
        data_cursor = (first_row.offset + len(first_row.data), first_row.number + 1)
    head = file.read_head(HEAD_BYTES, data_cursor[0])
    if settings.escape is None:
        dialect = detect_escape(head, dialect, len(column_names))
    column_names, cell_count = detect_trailing_cells(head, dialect, column_names)
    partition_names = [name for name in file.partition_values if name not in column_names]
    selected_columns = _select_columns(column_names, partition_names, first_row.number, settings)
    return Header(dialect, column_names, cell_count, selected_columns, raw_row, data_cursor)


def _iter_nonblank_rows(file: InputFile, dialect: Dialect, settings: CsvSettings) -> Iterator[_Row]:
    """Yield the non-blank rows after `skip_rows`."""
    for buffer in iter_row_buffers(file, dialect, offset=0, row_number=1, buffer_bytes=_BUFFER_BYTES):
        for index in buffer.find_nonblank_rows(dialect, settings.keep_empty).tolist():
            row_number = buffer.first_row_number + index
            if row_number > settings.skip_rows:
                yield _Row(buffer.offset + int(buffer.row_offsets[index]), row_number, buffer.get_row(index))


def _detect_dialect(
    first_row: _Row, later_rows: Iterator[_Row], initial_dialect: Dialect, settings: CsvSettings
) -> Dialect:
    if settings.delimiter:
        delimiter = settings.delimiter.encode()
    else:
        delimiter = _detect_delimiter(first_row, later_rows, initial_dialect)
    skip_spaces = settings.skip_spaces
    if skip_spaces is None:
        delimiter_count = first_row.data.count(delimiter)
        skip_spaces = not settings.names and 0 < delimiter_count == first_row.data.count(delimiter + b" ")
    splits_at_cr = not first_row.data.endswith(b"\n")
    return replace(initial_dialect, delimiters=delimiter, skip_spaces=skip_spaces, splits_at_cr=splits_at_cr)


def _detect_delimiter(first_row: _Row, later_rows: Iterator[_Row], dialect: Dialect) -> bytes:
    delimiters = dialect.find_delimiters(first_row.data)
    if len(delimiters) > 1:
        raise ValueError(
            f"row {first_row.number} contains several possible delimiters, {list(delimiters.decode())}: "
            f"pass delimiter=, or {SKIP_ROWS_HINT}"
        )
    if delimiters:
        return delimiters
    # A row with no delimiter is either the header of a single column or a title.
    for row in islice(later_rows, _MAX_LOOKAHEAD_ROWS):
        if delimiters := dialect.find_delimiters(row.data):
            raise ValueError(
                f"row {first_row.number} has one cell, but row {row.number} contains "
                f"{list(delimiters.decode())}: {SKIP_ROWS_HINT}; "
                "if the file has one column, pass a delimiter= that occurs in no cell"
            )
    return b","


def _parse_column_names(row: _Row, dialect: Dialect, encoding: str) -> list[str]:
    if dialect.is_misquoted(row.data):
        raise ValueError(f"in the header, row {row.number}, {MISQUOTED_MESSAGE}")
    column_count = dialect.count_cells(row.data)
    if column_count > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"the header has {column_count:,} cells, which exceeds the limit of {_MAX_COLUMN_COUNT:,}"
        )
    try:
        utf8_row = row.data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        raise make_decode_error(error) from None
    return list(_split_header_row(utf8_row, dialect, column_count))


@lru_cache(maxsize=8)  # a source's files usually have the same header
def _split_header_row(utf8_row: bytes, dialect: Dialect, column_count: int) -> tuple[str, ...]:
    columns = split_cells(utf8_row, dialect, column_count, range(column_count))
    return tuple(column[0].as_py().strip() for column in columns)


def _match_letter_case(column_names: list[str], requested_names: list[str]) -> list[str]:
    """Rename each column that is the only match of a missing requested name, ignoring letter case."""
    names = list(column_names)
    for requested_name in sorted(set(requested_names).difference(column_names)):
        indices = [index for index, name in enumerate(names) if name.casefold() == requested_name.casefold()]
        if len(indices) == 1 and names[indices[0]] not in requested_names:
            names[indices[0]] = requested_name
    return names


def _select_columns(
    column_names: list[str], partition_names: list[str], header_row_number: int, settings: CsvSettings
) -> dict[str, int]:
    """Return the index of each column to read, by name."""
    selected_names = settings.columns or column_names
    hint = f"select other columns with columns=, or pass names= with skip_rows={header_row_number}"
    # The first name may be empty: pandas and R write their index column that way.
    if not settings.columns and not settings.names and "" in column_names[1:]:
        raise ValueError(
            f"the header {format_names(column_names)} has a column with no name: {SKIP_ROWS_HINT}; "
            f"otherwise {hint}"
        )
    require_columns([*selected_names, *settings.types], [*column_names, *partition_names], hint)
    index_by_name = {name: index for index, name in enumerate(column_names)}
    return {name: index_by_name[name] for name in selected_names if name in index_by_name}
