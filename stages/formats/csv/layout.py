"""Detects from the first data rows what the header can't show: backslash escapes and trailing delimiters."""

from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise

from stages.formats.csv.dialect import Dialect

HEAD_BYTES = 256 * 2**10  # the size of `head`, which is the start of the data rows
_MAX_COUNTED_ROWS = 100


def detect_escape(head: bytes, dialect: Dialect, cell_count: int) -> Dialect:
    """Return `dialect`, with backslash escapes if the rows in `head` are well-formed only with them."""
    escaped_bytes = dialect.quote + dialect.delimiters
    if b"\\" not in head or not any(b"\\%c" % byte in head for byte in escaped_bytes):
        return dialect
    for candidate in (
        dialect,
        replace(dialect, escape="backslash"),
        replace(dialect, escape="backslash_all"),
    ):
        rows = _split_rows(head, candidate)
        if not any(candidate.is_misquoted(row) or candidate.count_cells(row) != cell_count for row in rows):
            return candidate
    return dialect


def detect_trailing_cells(head: bytes, dialect: Dialect, names: list[str]) -> tuple[list[str], int]:
    """Return `names` without trailing empty names, and the cell count of a row, including trailing cells.

    Most rows of `head` must agree, because in a single row an extra cell suggests an unquoted delimiter.
    """
    name_count = len(names)
    while name_count > 1 and not names[name_count - 1]:
        name_count -= 1
    if name_count == len(names) and not _has_trailing_delimiter(head, dialect):
        return names, len(names)
    rows = _split_rows(head, dialect, _MAX_COUNTED_ROWS)
    if not rows:
        return names[:name_count], len(names)
    cell_counts = Counter(
        dialect.count_cells(row) for row in rows if _count_filled_cells(row, dialect) <= name_count
    )
    for cell_count, row_count in cell_counts.items():
        if cell_count >= name_count and 2 * row_count > len(rows):
            return names[:name_count], cell_count
    return names, len(names)


def _has_trailing_delimiter(head: bytes, dialect: Dialect) -> bool:
    """Return whether the first row ends with a delimiter, which avoids counting cells in most files."""
    return any(row.rstrip(b" \r\n").endswith(dialect.delimiters) for row in _split_rows(head, dialect, 1))


def _count_filled_cells(row: bytes, dialect: Dialect) -> int:
    return dialect.count_cells(row.rstrip(b" \r\n" + dialect.delimiters))


def _split_rows(head: bytes, dialect: Dialect, max_row_count: int | None = None) -> list[bytes]:
    """Return the complete, non-blank rows of `head`."""
    is_whole_file = len(head) < HEAD_BYTES
    row_ends = dialect.scan_rows(head, is_final=is_whole_file).row_ends
    if not is_whole_file:
        row_ends = row_ends[row_ends < len(head)]
    rows = (head[start:end] for start, end in pairwise([0, *row_ends.tolist()]))
    return list(islice(filter(bytes.strip, rows), max_row_count))
