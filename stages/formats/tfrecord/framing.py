"""Splits a TFRecord file into payloads, and verifies their checksums.

A record is an 8-byte length, a 4-byte checksum of the length, the payload, and a 4-byte checksum of the
payload. Integers are little-endian, and a checksum is a masked CRC-32C.
"""

import struct
from collections.abc import Iterator

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import MAX_RECORD_BYTES, Block, RecordRanges, make_error_block
from stages.formats.buffer_pool import ByteBuffer, get_shared_pool
from stages.formats.extents import EXTENT_BLOCK_BYTES, MIN_EXTENT_BYTES, Extent, ExtentFactory, read_extent
from stages.formats.forward_reader import ForwardReader
from stages.formats.input_file import InputFile
from stages.formats.tfrecord.checksums import CHECKSUM_BYTES, are_checksums_valid, compute_checksum
from stages.formats.tfrecord.payloads import Payloads
from stages.formats.tfrecord.spans import ByteSpans, read_uint32s
from stages.formats.zlib_reader import has_zlib_header

_LENGTH_BYTES = 8
_HEADER_BYTES = _LENGTH_BYTES + CHECKSUM_BYTES
_FRAMING_BYTES = _HEADER_BYTES + CHECKSUM_BYTES
_SPAN_OFFSETS_BYTES = 16
_READ_AHEAD_GROWTH_FACTOR = 16  # each buffer is a block, and small blocks are slow to parse
_CHECKSUM_MESSAGE = "the record is corrupt: its checksum does not match its data"
_unpack_length = struct.Struct("<Q").unpack_from


def correct_compression(file: InputFile) -> None:
    """Set `file.compression` where its signature alone is misleading."""
    if _is_valid_header(file.first_bytes):
        file.compression = None  # a record length can look like the gzip signature
    elif has_zlib_header(file.first_bytes):
        file.compression = "zlib"  # its signature is too short to be detected in other formats


def read_record_blocks(file: InputFile, offset: int) -> Iterator[Block]:
    """Yield the records from `offset` on. A corrupt payload is one bad record; a corrupt length raises."""
    correct_compression(file)
    reader = ForwardReader(file, offset, _READ_AHEAD_GROWTH_FACTOR)
    extent_factory = ExtentFactory(file) if file.is_random_access else None
    pool = get_shared_pool()
    while reader.fill_buffer(1):
        offset = reader.tell()
        record_bytes = _FRAMING_BYTES + _peek_payload_length(reader)
        if extent_factory:
            block = _read_extent_block(reader, extent_factory)
            if block is not None:
                yield block
                continue
        if extent_factory and record_bytes <= MIN_EXTENT_BYTES:
            nbytes = min(file.block_bytes, max(extent_factory.file_size - offset, record_bytes))
            buffer = pool.read_buffer(file.open_stream(offset), nbytes)
        else:
            _require_bytes(reader, record_bytes)
            buffer = bytearray(memoryview(reader.buffer)[reader.buffer_index :])
        if len(buffer) < record_bytes:
            raise _make_truncation_error(offset)
        blocks, consumed_bytes = _split_records(buffer, offset)
        reader.skip_to(offset + consumed_bytes)
        yield from blocks


def scan_record_ranges(file: InputFile) -> Iterator[RecordRanges]:
    """Yield the range of each record, with its framing. Lengths are verified, and payloads are not."""
    reader = ForwardReader(file, 0, _READ_AHEAD_GROWTH_FACTOR)
    while reader.fill_buffer(1):
        offset = reader.tell()
        record_bytes = _FRAMING_BYTES + _peek_payload_length(reader)
        if record_bytes >= MIN_EXTENT_BYTES:
            bounds = np.array([offset, offset + record_bytes])
            reader.skip_to(offset + record_bytes - 1)
            if not reader.read(1):
                raise _make_truncation_error(offset)
        else:
            _require_bytes(reader, record_bytes)
            bounds = offset + _find_verified_bounds(reader.buffer[reader.buffer_index :])
            reader.skip_to(int(bounds[-1]))
        yield RecordRanges(np.column_stack([bounds[:-1], bounds[1:]]), None, bounds[:-1])


def extract_payload(record: bytes) -> bytes:
    """Return the payload of a `record` with its framing, or raise ValueError if its checksum does not match."""
    return _verify_payload(record[_HEADER_BYTES:-CHECKSUM_BYTES], record[-CHECKSUM_BYTES:])


def read_record_extent(extent: Extent) -> bytes:
    """Return the payload at `extent`, or raise ValueError if its checksum does not match."""
    return _verify_payload(*read_extent(extent, CHECKSUM_BYTES))


def _verify_payload(payload: bytes, checksum: bytes) -> bytes:
    if compute_checksum(payload) != int.from_bytes(checksum, "little"):
        raise ValueError(_CHECKSUM_MESSAGE)
    return payload


def _is_valid_header(header: bytes) -> bool:
    checksum = compute_checksum(header[:_LENGTH_BYTES])
    return checksum.to_bytes(CHECKSUM_BYTES, "little") == header[_LENGTH_BYTES:_HEADER_BYTES]


def _require_bytes(reader: ForwardReader, nbytes: int) -> None:
    """Buffer the first `nbytes` bytes of the next record, or raise ValueError."""
    if not reader.fill_buffer(nbytes):
        raise _make_truncation_error(reader.tell())


def _make_truncation_error(record_offset: int) -> ValueError:
    return ValueError(f"the file is truncated in the record at byte {record_offset}")


def _peek_payload_length(reader: ForwardReader) -> int:
    """Return the verified payload length of the next record, without consuming its header."""
    _require_bytes(reader, _HEADER_BYTES)
    header = reader.peek(_HEADER_BYTES)
    if not _is_valid_header(header):
        raise ValueError(
            f"the file is corrupt at byte {reader.tell()}: expected a TFRecord length and its checksum"
        )
    length: int = _unpack_length(header)[0]
    if length > MAX_RECORD_BYTES:
        raise ValueError(
            f"the record at byte {reader.tell()} declares {length:,} bytes, and the limit is "
            f"{MAX_RECORD_BYTES // 2**30} GiB"
        )
    return length


def _read_extent_block(reader: ForwardReader, extent_factory: ExtentFactory) -> Block | None:
    """Skip consecutive large records with valid headers, and return their byte ranges, or None if none."""
    start = reader.tell()
    offset = start
    extents: list[Extent] = []
    while offset < start + EXTENT_BLOCK_BYTES:
        header = reader.peek(_HEADER_BYTES)
        if len(header) < _HEADER_BYTES:
            break
        length = _unpack_length(header)[0]
        max_length = min(MAX_RECORD_BYTES, extent_factory.file_size - offset - _FRAMING_BYTES)
        if not MIN_EXTENT_BYTES <= length <= max_length or not _is_valid_header(header):
            break
        extents.append(extent_factory.create_extent(offset + _HEADER_BYTES, length))
        offset += _FRAMING_BYTES + length
        reader.skip_to(offset)
    if not extents:
        return None
    record_offsets = np.array([extent.offset - _HEADER_BYTES for extent in extents])
    return Block((start,), extents, record_offsets, offset - start)


def _split_records(buffer: bytearray, offset: int) -> tuple[list[Block], int]:
    """Return the complete records of `buffer` up to the first invalid header, and their total size.

    `buffer` starts at `offset` in the file, with a complete record that has a valid header.
    """
    cursor = (offset,)
    bounds = _find_record_bounds(buffer)
    starts = bounds[:-1]
    ends = bounds[1:]
    payloads = ByteSpans(buffer, starts + _HEADER_BYTES, ends - CHECKSUM_BYTES)
    record_count = len(payloads)
    corrupt_indices = []
    checksum_offsets = np.column_stack([starts + _LENGTH_BYTES, payloads.ends]).ravel()
    if not are_checksums_valid(buffer, checksum_offsets):
        record_count = _count_valid_headers(ByteSpans(buffer, starts, payloads.starts))
        corrupt_indices = _find_corrupt_payloads(payloads[:record_count])
    file_offsets = offset + starts
    blocks = []
    start = 0
    for end in [*corrupt_indices, record_count]:
        if start < end:
            nbytes = int(ends[end - 1] - starts[start]) + _SPAN_OFFSETS_BYTES * (end - start)
            records = Payloads.from_spans(payloads[start:end])
            blocks.append(Block(cursor, records, file_offsets[start:end], nbytes))
        if end < record_count:
            blocks.append(make_error_block(cursor, int(file_offsets[end]), ValueError(_CHECKSUM_MESSAGE)))
        start = end + 1
    return blocks, int(ends[record_count - 1])


def _find_record_bounds(buffer: ByteBuffer) -> IntArray:
    """Return 0 and the end of each complete record, without verifying their lengths."""
    offset = 0
    bounds = [offset]
    buffer_bytes = len(buffer)
    max_offset = buffer_bytes - _FRAMING_BYTES
    while offset <= max_offset:
        offset += _unpack_length(buffer, offset)[0] + _FRAMING_BYTES
        if offset > buffer_bytes:
            break
        bounds.append(offset)
    return np.array(bounds, np.int64)


def _find_verified_bounds(buffer: bytes) -> IntArray:
    """Return 0 and the end of each complete record before the first invalid header."""
    bounds = _find_record_bounds(buffer)
    lengths, length_indices = np.unique(np.diff(bounds) - _FRAMING_BYTES, return_inverse=True)
    encoded_lengths = (length.to_bytes(_LENGTH_BYTES, "little") for length in lengths.tolist())
    expected_checksums = np.fromiter(map(compute_checksum, encoded_lengths), np.uint32)[length_indices]
    invalid_indices = np.flatnonzero(read_uint32s(buffer, bounds[:-1] + _LENGTH_BYTES) != expected_checksums)
    if len(invalid_indices):
        return bounds[: invalid_indices[0] + 1]
    return bounds


def _count_valid_headers(headers: ByteSpans) -> int:
    """Return the number of records before the first whose length does not match its checksum."""
    for index, header in enumerate(headers):
        if not _is_valid_header(header):
            return index
    return len(headers)


def _find_corrupt_payloads(payloads: ByteSpans) -> list[int]:
    """Return the indices of the payloads that do not match the checksum after them."""
    checksums = np.fromiter(map(compute_checksum, payloads), np.uint32)
    return np.flatnonzero(checksums != read_uint32s(payloads.buffer, payloads.ends)).tolist()
