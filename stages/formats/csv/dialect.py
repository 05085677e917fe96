"""CSV syntax: delimiters, quoting and row boundaries."""

import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.extension import IntArray
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.csv.settings import Escape
from stages.formats.text import find_byte_offsets, find_lone_cr_ends

MISQUOTED_MESSAGE = (
    "a quote is never closed, or text follows a closing quote: to read quotes as text, pass quote=None; "
    'if a backslash escapes quotes, pass escape="backslash"'
)
# The escape character of the rows that pyarrow parses. Any ASCII byte would do, and this one is rare.
ARROW_ESCAPE = b"\x1b"
# For shorter cells, pyarrow's parser is faster than a search for the delimiters.
_MIN_MEAN_CELL_BYTES = 32
_CELL_SAMPLE_BYTES = 32 * 2**10
_LONE_CR = rb"\r(?!\n)"
_UNESCAPED_LONE_CR_PATTERN = re.compile(rb"(?<!%b)((?:%b)*+)%b" % (ARROW_ESCAPE, 2 * ARROW_ESCAPE, _LONE_CR))


class CellSyntax(NamedTuple):
    """The offsets of the bytes that delimit cells, in text whose quoting follows RFC 4180."""

    quote_offsets: IntArray
    delimiter_offsets: IntArray  # outside quotes


class RowScan(NamedTuple):
    """The structure of a buffer of CSV text."""

    row_ends: IntArray  # the end offset of each complete row
    misquoted_indices: list[int]
    cell_syntax: CellSyntax | None  # None unless cells are long and the quoting follows RFC 4180


@dataclass(unsafe_hash=True)  # its fields are never assigned
class Dialect:
    """The syntax of one file.

    Attributes:
        delimiters: Each of these bytes ends a cell. There is exactly one, except during delimiter detection.
        quote: The quote character, or b"" if cells are never quoted.
        skip_spaces: Whether a cell's leading spaces are removed.
        splits_at_cr: Whether a lone CR (one that no LF follows) ends a row. Otherwise it is data.
        escape: Where a backslash escapes: nowhere ("double"), in quoted cells ("backslash") or in all cells.
    """

    delimiters: bytes
    quote: bytes
    skip_spaces: bool = False
    splits_at_cr: bool = True
    escape: Escape = "double"

    def __post_init__(self) -> None:
        self._may_adjoin_quote = np.zeros(256, bool)  # indexed by byte value
        self._may_adjoin_quote[list(self.delimiters + self.quote + b"\r\n")] = True

        delimiter_set = re.escape(self.delimiters)
        # Without a quote, the patterns that contain it are not used.
        quote_char = re.escape(self.quote or b"\n")
        spaces = b" *+" if self.skip_spaces else b""
        row_ending = rb"(?:\r?\n|\Z)"
        cell_end_set = delimiter_set + rb"\n"
        unquoted_parts = [rb"[^%b\r\n]++" % delimiter_set]
        quoted_parts = [rb"[^%b]++" % quote_char]
        escapable_set = quote_char + rb"\\"
        if self.splits_at_cr:
            row_ending = rb"(?:\r\n?|\n|\Z)"
            cell_end_set += rb"\r"
        if self.escape != "double":
            quoted_parts = [rb"[^%b\\]++" % quote_char, rb"\\[\s\S]"]
        if self.escape == "backslash_all":
            escapable_set += delimiter_set + rb"\r\n"
            unquoted_parts = [rb"[^%b\r\n\\]++" % delimiter_set, rb"\\[%b]?" % escapable_set]
        if not self.splits_at_cr:
            unquoted_parts.append(_LONE_CR)

        unclosed_cell = rb"%b(?:%b|%b)*+" % (quote_char, b"|".join(quoted_parts), 2 * quote_char)
        quoted_cell = unclosed_cell + quote_char
        cell = rb"(?:%b)*+" % b"|".join(unquoted_parts)
        if self.quote:
            cell = rb"(?:%b|(?!%b)%b)" % (quoted_cell, quote_char, cell)
        leading_cells = rb"(?:%b%b[%b])*+" % (spaces, cell, delimiter_set)
        cell_start = rb"(?<![^%b])" % cell_end_set
        optional_quoted_cell = rb"(?:%b)?" % quoted_cell if self.quote else b""
        self._row_pattern = re.compile(leading_cells + spaces + cell + row_ending)
        self._incomplete_row_pattern = re.compile(leading_cells + spaces + unclosed_cell + rb"\Z")
        self._line_pattern = re.compile(rb".*?" + row_ending)
        self._quoted_cell_pattern = re.compile(cell_start + spaces + quoted_cell)
        # This pattern captures a quoted cell, so that spaces after a delimiter inside the quotes are kept.
        self._leading_spaces_pattern = re.compile(cell_start + rb" *+(%b)" % optional_quoted_cell)
        self._escape_pattern = re.compile(rb"\\([%b])" % escapable_set)

    def strip_leading_spaces(self, rows: ByteBuffer) -> ByteBuffer:
        """Remove the leading spaces of each cell, if the dialect has `skip_spaces`."""
        if not self.skip_spaces:
            return rows
        return self._leading_spaces_pattern.sub(rb"\1", rows)

    def convert_escapes(self, rows: ByteBuffer) -> ByteBuffer | None:
        """Return `rows` with `ARROW_ESCAPE` before each lone CR and in place of each escaping backslash.

        Return None if there are neither.
        """
        has_lone_cr = not self.splits_at_cr and len(find_lone_cr_ends(rows)) > 0
        has_backslash = self.has_backslash_escapes(rows)
        if not has_lone_cr and not has_backslash:
            return None
        rows = rows.replace(ARROW_ESCAPE, 2 * ARROW_ESCAPE)
        replace_escapes = partial(self._escape_pattern.sub, ARROW_ESCAPE + rb"\1")
        if self.escape == "backslash_all":
            rows = replace_escapes(rows)
        elif has_backslash:
            rows = self._quoted_cell_pattern.sub(lambda cell: replace_escapes(cell[0]), rows)
        if has_lone_cr:
            rows = _UNESCAPED_LONE_CR_PATTERN.sub(rb"\1" + ARROW_ESCAPE + b"\r", rows)
        return rows

    def has_backslash_escapes(self, data: ByteBuffer) -> bool:
        return self.escape != "double" and b"\\" in data

    def is_misquoted(self, row: bytes) -> bool:
        return bool(self.quote) and not self._row_pattern.fullmatch(row)

    def count_cells(self, row: bytes) -> int:
        return self._remove_quoted_cells(row).count(self.delimiters) + 1

    def find_delimiters(self, row: bytes) -> bytes:
        """Return those of `delimiters` that occur in `row` outside quotes."""
        unquoted = self._remove_quoted_cells(row)
        return bytes(delimiter for delimiter in self.delimiters if delimiter in unquoted)

    def scan_rows(self, data: ByteBuffer, is_final: bool) -> RowScan:
        """Find the complete rows in `data`, and their cells if those are long, in one search.

        `is_final` means that the file ends with `data`, so that an open quote is an error.
        """
        if self.has_backslash_escapes(data):
            return self._match_each_row(data, is_final)
        has_long_cells = self._has_long_cells(data)
        characters = b"\n" + self.quote
        if has_long_cells:
            characters += self.delimiters
        offsets = find_byte_offsets(data, characters)
        if self.splits_at_cr:
            offsets = np.sort(np.concatenate([offsets, find_lone_cr_ends(data) - 1]))
        byte_values = np.frombuffer(data, np.uint8)
        quote_offsets = offsets[:0]
        if self.quote and self.quote in data:
            is_quote = byte_values.take(offsets) == self.quote[0]
            quote_offsets = offsets.compress(is_quote)
            has_unclosed_quote = is_final and len(quote_offsets) % 2 == 1
            if has_unclosed_quote or not self._has_rfc4180_quoting(data, quote_offsets):
                return self._match_each_row(data, is_final)
            is_quoted = np.logical_xor.accumulate(is_quote) | is_quote
            offsets = offsets.compress(~is_quoted)
        cell_syntax = None
        if has_long_cells:
            is_delimiter = byte_values.take(offsets) == self.delimiters[0]
            cell_syntax = CellSyntax(quote_offsets, offsets.compress(is_delimiter))
            offsets = offsets.compress(~is_delimiter)
        row_ends = offsets + 1
        has_unterminated_row = not len(row_ends) or row_ends[-1] < len(data)
        if has_unterminated_row and len(quote_offsets) % 2 == 0:
            row_ends = np.append(row_ends, len(data))
        return RowScan(row_ends, [], cell_syntax)

    def _has_long_cells(self, data: ByteBuffer) -> bool:
        """Estimate from the start of `data` whether its mean cell has `_MIN_MEAN_CELL_BYTES`."""
        if len(self.delimiters) > 1:
            return False
        sample = data[:_CELL_SAMPLE_BYTES]
        cell_count = sample.count(self.delimiters) + sample.count(b"\n")
        return cell_count * _MIN_MEAN_CELL_BYTES <= len(sample)

    def _remove_quoted_cells(self, row: bytes) -> bytes:
        if self.escape == "backslash_all":
            row = self._escape_pattern.sub(b"_", row)
        if not self.quote:
            return row
        return self._quoted_cell_pattern.sub(b"", row)

    def _has_rfc4180_quoting(self, data: ByteBuffer, quote_offsets: IntArray) -> bool:
        """Return whether every quote opens a cell, closes a cell or is doubled."""
        adjacent_offsets = quote_offsets + 1
        adjacent_offsets[::2] -= 2  # the byte before an opening quote
        byte_values = np.frombuffer(data, np.uint8)
        # At either end of `data`, this reads the quote itself, which may adjoin a quote.
        adjacent_bytes = byte_values.take(adjacent_offsets, mode="clip")
        if not self.splits_at_cr:
            cr_offsets = adjacent_offsets[adjacent_bytes == ord("\r")]
            if (byte_values.take(cr_offsets + 1, mode="clip") != ord("\n")).any():
                return False
        return bool(self._may_adjoin_quote.take(adjacent_bytes).all())

    def _ends_with_escaped_newline(self, row: bytes) -> bool:
        if self.escape != "backslash_all":
            return False
        return not self._escape_pattern.sub(b"_", row).endswith((b"\n", b"\r"))

    def _match_each_row(self, data: ByteBuffer, is_final: bool) -> RowScan:
        """The slow path of `scan_rows`, for any input."""
        row_ends: list[int] = []
        misquoted_indices: list[int] = []
        offset = 0
        while offset < len(data):
            match = self._row_pattern.match(data, offset)
            if not match:
                if not is_final and self._incomplete_row_pattern.match(data, offset):
                    break
                # Reject one line only, so that an unclosed quote does not consume valid rows.
                misquoted_indices.append(len(row_ends))
                match = self._line_pattern.match(data, offset)
                assert match
            elif not is_final and match.end() == len(data) and self._ends_with_escaped_newline(match[0]):
                break
            offset = match.end()
            row_ends.append(offset)
        return RowScan(np.array(row_ends, np.int64), misquoted_indices, None)
