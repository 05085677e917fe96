"""Encodings and line splitting, shared by the text formats."""

import codecs
import os
from collections.abc import Iterator

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import BLOCK_BYTES
from stages.formats.buffer_pool import ByteBuffer, get_shared_pool
from stages.formats.input_file import InputFile

MAX_LINE_BYTES = 64 * 2**20
_SEARCH_WINDOW_BYTES = 2**19  # small enough that its masks stay in the CPU cache
_LINE_END_PROBE_BYTES = 64 * 2**10
_LINE_ENDING_SNIFF_BYTES = (4 * 2**10, 2**20, MAX_LINE_BYTES)


def validate_encoding(encoding: str) -> str:
    """Return the canonical name of `encoding`, which must encode CR and LF as ASCII does."""
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        line_ending = "\r\n".encode(name)
    except LookupError as error:
        raise ValueError(str(error)) from None
    if line_ending != b"\r\n":
        raise ValueError(
            f"encoding={encoding!r} does not encode line endings as ASCII does: convert the files to UTF-8"
        )
    return name


def make_decode_error(error: UnicodeDecodeError) -> ValueError:
    return ValueError(f"the text is not in the expected encoding ({error}): pass the file's encoding=")


def find_byte_offsets(data: ByteBuffer, characters: bytes) -> IntArray:
    """Return the offset of each byte of `data` that is one of `characters`."""
    values = [value for value in characters if value in data]
    if not values:
        return np.empty(0, np.int64)
    byte_values = np.frombuffer(data, np.uint8)
    scratch = np.frombuffer(get_shared_pool().acquire_buffer(max(len(data), 2)), bool)
    window_bytes = min(_SEARCH_WINDOW_BYTES, len(scratch) // 2)  # two masks fit in `scratch`
    offsets_by_window = []
    for start in range(0, len(data), window_bytes):
        window = byte_values[start : start + window_bytes]
        is_match = np.equal(window, values[0], out=scratch[: len(window)])
        for value in values[1:]:
            is_match |= np.equal(window, value, out=scratch[len(window) : 2 * len(window)])
        offsets = is_match.nonzero()[0]
        offsets += start
        offsets_by_window.append(offsets)
    return np.concatenate(offsets_by_window)


def find_lone_cr_ends(data: ByteBuffer) -> IntArray:
    """Return the offset after each CR that no LF follows."""
    cr_ends = find_byte_offsets(data, b"\r") + 1
    next_bytes = np.frombuffer(data, np.uint8).take(cr_ends, mode="clip")
    lone_cr_ends: IntArray = cr_ends[next_bytes != ord("\n")]
    return lone_cr_ends


def strip_byte_order_mark(first_bytes: ByteBuffer) -> ByteBuffer:
    """Return the start of a text file without its UTF-8 byte order mark. Reject UTF-16 and binary data."""
    if b"\0" in first_bytes[:4] or first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("the file is UTF-16 or binary: convert it to UTF-8 text")
    if first_bytes.startswith(codecs.BOM_UTF8):  # `removeprefix` would always copy a bytearray
        return first_bytes[len(codecs.BOM_UTF8) :]
    return first_bytes


def has_cr_line_endings(file: InputFile) -> bool:
    """Return whether a lone CR ends a line, which it does only if the start of `file` has no LF."""
    for nbytes in _LINE_ENDING_SNIFF_BYTES:
        head = file.read_head(nbytes)
        if b"\n" in head:
            return False
        if len(head) < nbytes:
            break
    return b"\r" in head


def iter_line_buffers(
    file: InputFile, offset: int, splits_at_cr: bool, buffer_bytes: int = BLOCK_BYTES
) -> Iterator[ByteBuffer]:
    """Yield the content from `offset` on, in buffers of about `buffer_bytes` that contain complete lines."""
    partial_line: list[ByteBuffer] = []
    if file.is_random_access:
        buffers = _iter_line_aligned_buffers(file, offset, buffer_bytes)
    else:
        buffers = file.iter_buffers(offset, buffer_bytes)
    for buffer in buffers:
        end = buffer.rfind(b"\n") + 1
        if splits_at_cr and not end:
            end = buffer.rfind(b"\r", 0, -1) + 1  # a CR in the last byte may be the first half of a CRLF
        if end:
            data = buffer
            if any(partial_line) or end < len(buffer):
                data = b"".join([*partial_line, memoryview(buffer)[:end]])
            partial_line = [buffer[end:]]
            offset += len(data)
            yield data
            continue
        partial_line.append(buffer)
        if sum(map(len, partial_line)) > MAX_LINE_BYTES:
            raise ValueError(f"the line at byte {offset} exceeds the limit of {MAX_LINE_BYTES // 2**20} MiB")
    if last_line := b"".join(partial_line):
        yield last_line


def _iter_line_aligned_buffers(file: InputFile, offset: int, buffer_bytes: int) -> Iterator[ByteBuffer]:
    """Yield a random-access file in buffers that end at an LF if one is near, so that they need no copy."""
    stream = file.open_stream(offset)
    pool = get_shared_pool()
    file_bytes = os.fstat(file.raw.fileno()).st_size
    probe_bytes = min(_LINE_END_PROBE_BYTES, buffer_bytes // 2)
    probe_start = buffer_bytes - probe_bytes
    while True:
        stream.seek(offset + probe_start)
        probe = stream.read(probe_bytes)
        stream.seek(offset)
        probe_end = probe.rfind(b"\n") + 1
        if len(probe) < probe_bytes or not probe_end:
            probe_end = probe_bytes
        # The content can be longer than `file_bytes`, as in /proc.
        nbytes = min(probe_start + probe_end, max(file_bytes - offset, probe_bytes))
        buffer = pool.read_buffer(stream, nbytes)
        if not buffer:
            return
        offset += len(buffer)
        yield buffer
