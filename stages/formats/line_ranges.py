"""The byte ranges of the lines of a text file, for its index. A range excludes the line ending."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import RecordRanges
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.input_file import InputFile
from stages.formats.text import (
    find_byte_offsets,
    find_lone_cr_ends,
    has_cr_line_endings,
    iter_line_buffers,
    strip_byte_order_mark,
)

# With one-character lines, the arrays of a buffer are about 30 times its size.
_BUFFER_BYTES = 2**20


class ScannedBuffer(NamedTuple):
    """Complete lines of a file."""

    offset: int  # of `data` in the file
    data: ByteBuffer
    lines: RecordRanges  # the positions are line numbers


def iter_line_ranges(file: InputFile) -> Iterator[ScannedBuffer]:
    """Yield all lines of the uncompressed `file`, as `lines` splits them."""
    splits_at_cr = has_cr_line_endings(file)
    offset = 0
    line_number = 1
    for data in iter_line_buffers(file, 0, splits_at_cr, _BUFFER_BYTES):
        first_start = 0
        if offset == 0:
            first_start = len(data) - len(strip_byte_order_mark(data))
        ranges = _find_line_ranges(data, first_start, splits_at_cr)
        ranges += offset
        line_numbers = np.arange(line_number, line_number + len(ranges))
        yield ScannedBuffer(offset, data, RecordRanges(ranges, None, line_numbers))
        offset += len(data)
        line_number += len(ranges)


def _find_line_ranges(data: ByteBuffer, first_start: int, splits_at_cr: bool) -> IntArray:
    endings = find_byte_offsets(data, b"\n")
    if splits_at_cr:
        endings = np.union1d(endings, find_lone_cr_ends(data) - 1)
    byte_values = np.frombuffer(data, np.uint8)
    is_crlf = (byte_values[endings] == ord("\n")) & (byte_values[np.maximum(endings - 1, 0)] == ord("\r"))
    ranges = np.empty((len(endings) + 1, 2), np.int64)
    ranges[0, 0] = first_start
    ranges[1:, 0] = endings + 1
    ranges[:-1, 1] = endings - is_crlf
    ranges[-1, 1] = len(data)
    if ranges[-1, 0] == len(data):  # no text follows the last line ending
        return ranges[:-1]
    return ranges


def iter_nonblank_line_ranges(file: InputFile, encoding: str) -> Iterator[RecordRanges]:
    """Yield the lines of `file` that have more than whitespace. An undecodable line is one of them."""
    for offset, data, (ranges, _, line_numbers, _) in iter_line_ranges(file):
        first_bytes = np.frombuffer(data, np.uint8)[ranges[:, 0] - offset]
        # A line that starts with a printable ASCII character needs no decoding.
        has_content = (first_bytes > ord(" ")) & (first_bytes <= ord("~"))
        if has_content.all():
            yield RecordRanges(ranges, None, line_numbers)
            continue
        rows = np.flatnonzero(~has_content & (ranges[:, 1] > ranges[:, 0]))
        has_content[rows] = [
            not data[start:stop].decode(encoding, "replace").isspace()
            for start, stop in (ranges[rows] - offset).tolist()
        ]
        yield RecordRanges(ranges[has_content], None, line_numbers[has_content])
