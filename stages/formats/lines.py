"""The `lines` source. Its cursor is (byte offset, line number), and lines are numbered from 1."""

import io
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, Self, Unpack

import numpy as np

from pipeline.extension import Allocator, Columns, IntArray, Pipeline, Samples, estimate_nbytes
from stages.formats.base import Block, Cursor, Format, RecordParser, RecordRanges, make_error_block
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.cache_v1 import has_same_line_breaks
from stages.formats.input_file import InputFile
from stages.formats.line_ranges import iter_line_ranges
from stages.formats.scan import FileKeywords, make_file_source
from stages.formats.text import (
    has_cr_line_endings,
    iter_line_buffers,
    make_decode_error,
    strip_byte_order_mark,
    validate_encoding,
)
from stages.stage_function import stage_function
from stages.storage.listing import Listing
from stages.storage.paths import Pattern

_STR_OVERHEAD_BYTES = 56  # a `str` object's header, and its list entry


@stage_function
def lines(pattern: Pattern, encoding: str = "utf-8", **options: Unpack[FileKeywords]) -> Pipeline[str]:
    r"""Read each line of text files as a `str`, without its LF or CRLF. Blank lines are included.

    A lone CR is data, except in a file that has no LF, where it ends a line.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. Files may be compressed.
        encoding: The files' encoding. It must encode line endings as ASCII does, which excludes UTF-16.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for random access.

    Raises:
        FileNotFoundError: `pattern` matches no file.
        ValueError: `encoding` is unknown or unsupported.
        StageError: During iteration, a line cannot be decoded or exceeds 64 MiB, or a file cannot be read.

    Example:
        >>> import pathlib, tempfile
        >>> import stages as st
        >>> from pipeline import Loader
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = pathlib.Path(directory, "a.txt").write_text("one\n\ntwo\n")
        ...     list(Loader(st.lines(f"{directory}/*.txt")))
        ['one', '', 'two']
    """
    return make_file_source(LinesFormat(encoding), pattern, **options)


class StringColumn(Columns):
    """Samples that are all `str`, so that a batch is a list slice."""

    def __init__(self, strings: list[str]) -> None:
        self.strings = strings

    @property
    def nbytes(self) -> int:
        return estimate_nbytes(self.strings)

    def __len__(self) -> int:
        return len(self.strings)

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.strings[rows])

    def take(self, rows: IntArray) -> Self:
        return type(self)(list(map(self.strings.__getitem__, rows.tolist())))

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[list[str]]:
        return [self.strings[start:end] for start, end in pairwise([0, *ends])]

    def concat(self, others: Sequence[Samples]) -> Self | None:
        if not all(isinstance(other, StringColumn) for other in others):
            return None
        return type(self)(list(chain(self, *others)))


class LineBuffer(NamedTuple):
    """Complete lines of a file, not yet decoded."""

    offset: int
    data: ByteBuffer
    parsed_records: Samples | None = None  # one for each line, if a subclass has parsed and dropped `data`
    parsed_bytes: int = 0  # the size of the text that `parsed_records` replaces


class LinesFormat(Format):
    """A record is a decoded line."""

    kind = "lines"
    position_unit = "line"

    def __init__(self, encoding: str) -> None:
        self._encoding = validate_encoding(encoding)

    def get_settings(self) -> dict[str, object]:
        return {"encoding": self._encoding}

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        return has_same_line_breaks(listing)

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        offset, line_number = cursor or (0, 1)
        for buffer in self._read_buffers(file, offset):
            blocks = self._make_blocks(buffer, line_number)
            line_number += sum(len(block.positions) for block in blocks)
            yield from blocks

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges] | None:
        return (records for _, _, records in iter_line_ranges(file))

    def make_record_parser(self, file: InputFile) -> RecordParser:
        return self._parse_records

    def _parse_records(self, records: list[list[bytes]], positions: IntArray) -> Samples:
        return StringColumn(self._decode_records(records))

    def _decode_records(self, records: list[list[bytes]]) -> list[str]:
        try:
            return [line.decode(self._encoding) for (line,) in records]
        except UnicodeDecodeError as error:
            raise make_decode_error(error) from None

    def _read_buffers(self, file: InputFile, offset: int) -> Iterator[LineBuffer]:
        splits_at_cr = has_cr_line_endings(file)
        for data in iter_line_buffers(file, offset, splits_at_cr, file.block_bytes):
            content = data
            if offset == 0:
                content = strip_byte_order_mark(content)
            if splits_at_cr:
                content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield LineBuffer(offset, content)
            offset += len(data)

    def _make_blocks(self, buffer: LineBuffer, first_line_number: int) -> list[Block]:
        """Return blocks that have one record, valid or corrupt, for each line of `buffer`."""
        cursor = (buffer.offset, first_line_number)
        if buffer.parsed_records is not None:
            line_numbers = first_line_number + np.arange(len(buffer.parsed_records))
            return [Block(cursor, buffer.parsed_records, line_numbers, buffer.parsed_bytes)]
        try:
            return [self._decode_block(cursor, first_line_number, buffer.data)]
        except UnicodeDecodeError:
            return list(self._decode_each_line(cursor, first_line_number, buffer.data))

    def _decode_block(self, cursor: Cursor, first_line_number: int, data: ByteBuffer) -> Block:
        text = data.decode(self._encoding)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        strings = text.split("\n")
        if not strings[-1]:
            strings.pop()
        line_numbers = np.arange(first_line_number, first_line_number + len(strings))
        nbytes = len(data) + _STR_OVERHEAD_BYTES * len(strings)
        return Block(cursor, StringColumn(strings), line_numbers, nbytes)

    def _decode_each_line(self, cursor: Cursor, first_line_number: int, data: ByteBuffer) -> Iterator[Block]:
        for line_number, line in enumerate(io.BytesIO(data), first_line_number):
            try:
                yield self._decode_block(cursor, line_number, line)
            except UnicodeDecodeError as error:
                yield make_error_block(cursor, line_number, make_decode_error(error))
