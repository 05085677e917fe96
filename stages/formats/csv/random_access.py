"""The byte ranges of a CSV file's rows, and the parser of those ranges."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np

from pipeline.extension import IntArray, Samples
from stages.formats.base import BLOCK_BYTES, RecordParser, RecordRanges, find_corrupt_record
from stages.formats.csv.dialect import MISQUOTED_MESSAGE
from stages.formats.csv.header import Header, read_header
from stages.formats.csv.reader import RowParser
from stages.formats.csv.rows import RowBuffer, iter_row_buffers
from stages.formats.csv.settings import CsvSettings
from stages.formats.input_file import InputFile

# An LF after a backslash or a lone CR would change the meaning of that byte.
_FINAL_BYTES = (b"\n", b"\r", b"\\")
_STALE_INDEX_MESSAGE = "the row is not where the index says: delete the index to rebuild it"
_shared_parsers: WeakValueDictionary[str, _IndexedRowParser] = WeakValueDictionary()


def scan_rows(file: InputFile, settings: CsvSettings) -> Iterator[RecordRanges]:
    """Yield the non-blank rows after the header, with their line endings. No cell is parsed.

    A misquoted row has an empty range, because it may be well-formed without the lines that follow it.
    """
    header = read_header(file, settings)
    if header is None:
        return
    # The constructor raises for an invalid partition value, which ends the file, as in a stream.
    RowParser(header, settings, file.partition_values)
    offset, row_number = header.data_cursor
    for buffer in iter_row_buffers(file, header.dialect, offset, row_number, BLOCK_BYTES):
        offsets = buffer.offset + buffer.row_offsets
        ranges = np.column_stack([offsets[:-1], offsets[1:]])
        ranges[buffer.misquoted_indices, 1] = ranges[buffer.misquoted_indices, 0]
        indices = buffer.find_nonblank_rows(header.dialect, settings.keep_empty)
        yield RecordRanges(ranges[indices], None, buffer.first_row_number + indices)


def make_row_parser(file: InputFile, settings: CsvSettings) -> RecordParser:
    """Return the parser for the rows that `scan_rows` found in `file`.

    Files with equal headers and partition values share a parser, so that their rows are parsed in one call.
    """
    header = read_header(file, settings)
    if header is None:
        raise ValueError(_STALE_INDEX_MESSAGE)
    parser = _IndexedRowParser(header, RowParser(header, settings, file.partition_values))
    parser_key = repr([header._replace(data_cursor=()), settings, file.partition_values])
    return _shared_parsers.setdefault(parser_key, parser)


class _IndexedRowParser:
    """Joins rows from anywhere in their files into one buffer, and parses that as a stream does."""

    def __init__(self, header: Header, parser: RowParser) -> None:
        self._dialect = header.dialect
        self._parser = parser

    def __call__(self, records: list[list[bytes]], positions: IntArray) -> Samples:
        rows = [row for (row,) in records]
        if not all(rows):
            raise ValueError(MISQUOTED_MESSAGE)
        # A file's last row may have no line ending.
        rows[:-1] = [row if row.endswith(_FINAL_BYTES) else row + b"\n" for row in rows[:-1]]
        data = b"".join(rows)
        row_offsets = np.cumsum([0, *map(len, rows)])
        row_ends, misquoted_indices, cell_syntax = self._dialect.scan_rows(data, is_final=True)
        if not np.array_equal(row_ends, row_offsets[1:]):
            raise ValueError(_STALE_INDEX_MESSAGE)
        buffer = RowBuffer(0, int(positions[0]), data, row_offsets, misquoted_indices, cell_syntax)
        blocks = self._parser.parse_buffer(buffer)
        for block in blocks:
            if corrupt_record := find_corrupt_record(block.records):
                raise corrupt_record.error
        if sum(len(block.positions) for block in blocks) != len(rows):
            raise ValueError(_STALE_INDEX_MESSAGE)
        if len(blocks) == 1:
            return blocks[0].records
        return [row for block in blocks for row in block.records]
