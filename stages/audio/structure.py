"""Checks of a file's structure. libsndfile and FFmpeg decode a truncated file as a shorter one."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from stages.media.structure import DamageError, validate_end_offset

MAX_OGG_PAGE_BYTES = 27 + 255 + 255 * 255

# Writers that can't seek back store one of these: FFmpeg, SoX, arecord and others.
_UNKNOWN_WAV_SIZES = frozenset({0xFFFFFFFF, 0x7FFFF000, 0x7FFFEFFC, 0x7FFFEFFF, 0x80000000, 0x7FFFFFFF})
_MAX_WAV_CHUNK_COUNT = 1000
_CHUNK_ID_PATTERN = re.compile(rb"[ -~]{4}")
_MP4_MEDIA_BOXES = (b"moov", b"mdat", b"moof")
_OGG_END_OF_STREAM_FLAG = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_CRC8_POLYNOMIAL = 0x107
_FLAC_TAIL_BYTES = 1 << 16
_FLAC_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read up to `size` bytes at `offset`, and keep the position of `file`, which a decoder may be using."""
    position = file.tell()
    file.seek(offset)
    data = file.read(size)
    file.seek(position)
    return data


def get_file_size(file: BinaryIO) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def _read_tail(file: BinaryIO, size: int) -> bytes:
    """Return the last `size` bytes of `file`, or all of a shorter one."""
    return read_at(file, max(get_file_size(file) - size, 0), size)


def is_wav_header(header: bytes) -> bool:
    return header.startswith((b"RIFF", b"RF64")) and header[8:12] == b"WAVE"


def validate_file_size(file: BinaryIO) -> None:
    """Raise ValueError if the size of a WAV, MP4 or Ogg file contradicts its headers."""
    header = read_at(file, 0, 36)
    file_size = get_file_size(file)
    if is_wav_header(header):
        _validate_wav_data_size(file, header, file_size)
    elif header[4:8] == b"ftyp":
        _validate_mp4_box_sizes(file, file_size)
    elif header.startswith(b"OggS"):
        last_page = read_last_ogg_page(file)
        if not last_page or not last_page[5] & _OGG_END_OF_STREAM_FLAG:
            raise DamageError("it has no Ogg end-of-stream page")


def _validate_wav_data_size(file: BinaryIO, header: bytes, file_size: int) -> None:
    data_offset, data_size = _find_wav_data(file)
    if header.startswith(b"RF64"):
        data_size = int.from_bytes(header[28:36], "little")
    elif data_size in _UNKNOWN_WAV_SIZES:
        return
    data_end = data_offset + data_size
    validate_end_offset(data_end, file_size)
    # Some writers omit the padding byte after an odd size.
    if not any(_is_wav_chunk_boundary(file, data_end + padding, file_size) for padding in (data_size % 2, 0)):
        raise DamageError(f"{file_size - data_end} bytes follow the declared end of its samples")


def _find_wav_data(file: BinaryIO) -> tuple[int, int]:
    """Return the offset and the declared size of the samples."""
    offset = 12
    for _ in range(_MAX_WAV_CHUNK_COUNT):
        chunk_header = read_at(file, offset, 8)
        if len(chunk_header) < 8:
            break
        chunk_id, size = struct.unpack("<4sI", chunk_header)
        if chunk_id == b"data":
            return offset + 8, size
        offset += 8 + size + size % 2
    raise DamageError("it has no WAV data chunk")


def _is_wav_chunk_boundary(file: BinaryIO, offset: int, file_size: int) -> bool:
    chunk_header = read_at(file, offset, 8)
    if len(chunk_header) < 8 or chunk_header.startswith((b"ID3", b"TAG")):
        return True
    size = int.from_bytes(chunk_header[4:], "little")
    return _CHUNK_ID_PATTERN.match(chunk_header) is not None and offset + size <= file_size


def _validate_mp4_box_sizes(file: BinaryIO, file_size: int) -> None:
    offset = 0
    while offset < file_size:
        box_header = read_at(file, offset, 16)
        size = int.from_bytes(box_header[:4])
        if size == 1:
            size = int.from_bytes(box_header[8:])
        if size < 8:  # 0 means that the box extends to the end of the file
            return
        offset += size
        # Some cameras append data that is not a box.
        if box_header[4:8] in _MP4_MEDIA_BOXES:
            validate_end_offset(offset, file_size)


def read_last_ogg_page(file: BinaryIO) -> bytes:
    """Return the last valid page, or no bytes if there is none near the end of `file`."""
    return next(_iterate_last_ogg_pages(file), b"")


def count_last_ogg_page_samples(file: BinaryIO) -> int:
    """Return an upper bound on the number of samples in the last page of a Vorbis stream."""
    positions = (int.from_bytes(page[6:14], "little", signed=True) for page in _iterate_last_ogg_pages(file))
    last_position = next(positions, 0)
    return last_position - next(positions, 0)


def _iterate_last_ogg_pages(file: BinaryIO) -> Iterator[bytes]:
    tail = _read_tail(file, 2 * MAX_OGG_PAGE_BYTES)
    offset = len(tail)
    # The capture pattern can also occur within a page.
    while (offset := tail.rfind(b"OggS\0", 0, offset)) >= 0:
        if page := _parse_ogg_page(tail, offset):
            yield page


def validate_ogg_pages(file: BinaryIO, start: int, stop: int) -> None:
    """Raise ValueError if a page between the byte offsets `start` and `stop` is damaged or missing."""
    first_offset = max(start - MAX_OGG_PAGE_BYTES, 0)
    data = read_at(file, first_offset, stop - first_offset + MAX_OGG_PAGE_BYTES)
    offset = 0
    while first_offset + offset < start and not _parse_ogg_page(data, offset):
        offset = data.find(b"OggS\0", offset + 1)
        if offset < 0:
            offset = len(data)
    expected_number = None
    while first_offset + offset < stop:
        page = _parse_ogg_page(data, offset)
        if page is None:
            raise DamageError(f"no valid Ogg page at byte {first_offset + offset}")
        page_number = int.from_bytes(page[18:22], "little")
        if expected_number not in (None, page_number):
            raise DamageError(f"Ogg page {expected_number} is missing")
        if page[5] & _OGG_END_OF_STREAM_FLAG:
            return
        expected_number = page_number + 1
        offset += len(page)


def _parse_ogg_page(data: bytes, offset: int) -> bytes | None:
    """Return the page at `offset`, or None if its checksum is wrong."""
    table_offset = offset + 27
    if table_offset > len(data) or not data.startswith(b"OggS", offset):
        return None
    body_offset = table_offset + data[table_offset - 1]
    page = data[offset : body_offset + sum(data[table_offset:body_offset])]
    # Ogg's CRC has zlib's polynomial, with the opposite bit order and without the inversions.
    message = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(message, 0xFFFFFFFF) ^ 0xFFFFFFFF
    if checksum.to_bytes(4).translate(_REVERSED_BITS) != page[22:26]:
        return None
    return page


def is_flac_length_complete(file: BinaryIO) -> bool:
    """Return whether the header declares a length, and no frame lies past it."""
    header = read_at(file, 0, 26)
    block_size = int.from_bytes(header[10:12])
    sample_count = int.from_bytes(header[21:26]) & ((1 << 36) - 1)
    max_frame_bytes = int.from_bytes(header[15:18])
    tail = _read_tail(file, max(max_frame_bytes, _FLAC_TAIL_BYTES))
    # Only the frames of a stream with a fixed block size have this sync code.
    offset = len(tail)
    while (offset := tail.rfind(b"\xff\xf8", 0, offset)) >= 0:
        frame_end = _parse_flac_frame_end(tail[offset : offset + 16], block_size)
        if frame_end is not None:
            return frame_end <= sample_count
    return False


def _parse_flac_frame_end(frame: bytes, block_size: int) -> int | None:
    """Return the index after the last sample of `frame`, or None if it has no valid header."""
    frame = frame.ljust(16, b"\0")
    size_code, rate_code = divmod(frame[2], 16)
    # The frame number is coded as in UTF-8.
    leading_one_count = 8 - (frame[4] ^ 0xFF).bit_length()
    if size_code == 0 or leading_one_count in (1, 7, 8):
        return None
    offset = 4 + max(leading_one_count, 1)
    frame_number = frame[4] & (0x7F >> leading_one_count)
    for byte in frame[5:offset]:
        frame_number = (frame_number << 6) | (byte & 0x3F)
    size_length = {6: 1, 7: 2}.get(size_code, 0)
    frame_size = _FLAC_BLOCK_SIZES[size_code] or int.from_bytes(frame[offset : offset + size_length]) + 1
    offset += size_length + {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
    if frame_size > block_size or _compute_crc8(frame[:offset]) != frame[offset]:
        return None
    return frame_number * block_size + frame_size


def _compute_crc8(data: bytes) -> int:
    checksum = 0
    for byte in data:
        checksum ^= byte
        for _ in range(8):
            checksum = (checksum << 1) ^ (_CRC8_POLYNOMIAL * (checksum >> 7))
    return checksum
