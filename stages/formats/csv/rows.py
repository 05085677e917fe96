"""Splits a CSV file into buffers of complete rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.base import Cursor
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.csv.dialect import CellSyntax, Dialect
from stages.formats.input_file import InputFile
from stages.formats.text import MAX_LINE_BYTES, iter_line_buffers, strip_byte_order_mark


class RowBuffer(NamedTuple):
    """Complete, unparsed rows. A row's index counts from the start of the buffer."""

    offset: int  # of `data` in the file
    first_row_number: int
    data: ByteBuffer
    row_offsets: IntArray  # row `i` is `data[row_offsets[i]:row_offsets[i + 1]]`
    misquoted_indices: list[int]
    cell_syntax: CellSyntax | None

    @property
    def cursor(self) -> Cursor:
        return self.offset, self.first_row_number

    def get_row(self, index: int) -> bytes:
        return bytes(self.data[self.row_offsets[index] : self.row_offsets[index + 1]])

    def get_first_bytes(self) -> NDArray[np.uint8]:
        """Return the first byte of each row."""
        return np.frombuffer(self.data, np.uint8).take(self.row_offsets[:-1])

    def join_rows(self, indices: IntArray) -> ByteBuffer:
        """Concatenate the rows at the ascending `indices`, with one slice for each consecutive range."""
        if len(indices) == len(self.row_offsets) - 1 and self.row_offsets[-1] == len(self.data):
            return self.data
        gaps = np.flatnonzero(np.diff(indices) > 1)
        starts = self.row_offsets[[indices[0], *indices[gaps + 1]]]
        ends = self.row_offsets[[*indices[gaps] + 1, indices[-1] + 1]]
        view = memoryview(self.data)
        return b"".join(view[start:end] for start, end in zip(starts, ends, strict=True))

    def find_nonblank_rows(self, dialect: Dialect, keep_empty: bool) -> IntArray:
        """Return the indices of the rows that have content. Delimiters are content only with `keep_empty`."""
        blank_bytes = set(b" \t\r\n" + dialect.delimiters)
        if keep_empty:
            blank_bytes -= set(dialect.delimiters)
        is_content_byte = np.ones(256, bool)
        is_content_byte[list(blank_bytes)] = False
        has_content = is_content_byte.take(self.get_first_bytes())
        for index in np.flatnonzero(~has_content).tolist():
            has_content[index] = not blank_bytes.issuperset(self.get_row(index))
        return np.flatnonzero(has_content)


def iter_row_buffers(
    file: InputFile, dialect: Dialect, offset: int, row_number: int, buffer_bytes: int
) -> Iterator[RowBuffer]:
    """Yield the rows from `offset` on, where row `row_number` starts, in buffers of about `buffer_bytes`."""
    line_buffers = iter_line_buffers(file, offset, dialect.splits_at_cr, buffer_bytes)
    pending: list[ByteBuffer] = []
    min_scan_bytes = 0
    while True:
        lines = next(line_buffers, b"")
        if not lines and not pending:
            return
        if offset == 0 and not pending:
            content = strip_byte_order_mark(lines)
            offset = len(lines) - len(content)
            lines = content
        pending.append(lines)
        if lines and sum(map(len, pending)) < min_scan_bytes:
            continue
        data = pending[0]
        if len(pending) > 1:
            data = b"".join(pending)
        row_ends, misquoted_indices, cell_syntax = dialect.scan_rows(data, is_final=not lines)
        row_offsets = np.concatenate([[0], row_ends])
        consumed_bytes = int(row_offsets[-1])
        if consumed_bytes:
            yield RowBuffer(offset, row_number, data, row_offsets, misquoted_indices, cell_syntax)
        offset += consumed_bytes
        row_number += len(row_ends)
        partial_row = data[consumed_bytes:]
        if len(partial_row) > MAX_LINE_BYTES:
            raise ValueError(
                f"row {row_number} exceeds the limit of {MAX_LINE_BYTES // 2**20} MiB: "
                "check it for a quote that is never closed"
            )
        pending = [partial_row] if partial_row else []
        # Rescan a partial row only once it has doubled, so that a long row takes linear time.
        min_scan_bytes = min(2 * len(partial_row), MAX_LINE_BYTES + 1)
