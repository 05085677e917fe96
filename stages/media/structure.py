"""Detects truncation and damage that FFmpeg's demuxers skip without an error."""

import io
import os
import struct
from typing import BinaryIO

_BOX_HEADER = struct.Struct(">I4sQ")
_MIN_BOX_BYTES = 8
_TS_SYNC_BYTE = 0x47
_TS_PACKET_SIZES_BYTES = (188, 204)
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_EBML_HEADER_ID = 0x1A45DFA3
_SEGMENT_ID = 0x18538067
_CLUSTER_ID = 0x1F43B675
_SEGMENT_CHILD_IDS = (0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367)
_CLUSTER_CHILD_IDS = (0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF)
_VOID_AND_CHECKSUM_IDS = (0xEC, 0xBF)
_SKIPPED_IDS = frozenset((_EBML_HEADER_ID, *_SEGMENT_CHILD_IDS, *_CLUSTER_CHILD_IDS, *_VOID_AND_CHECKSUM_IDS))
_MAX_ELEMENT_HEADER_BYTES = 12


class DamageError(ValueError):
    """A file is truncated or damaged. The argument is the evidence."""

    def __str__(self) -> str:
        return f"the file is truncated or damaged ({self.args[0]}): replace or remove it"


def validate_end_offset(end_offset: int, file_bytes: int) -> None:
    """Raise ValueError if the file declares data up to `end_offset`, but is shorter."""
    if end_offset > file_bytes:
        raise DamageError(f"expected at least {end_offset:,} bytes, got {file_bytes:,}")


def validate_structure(source: str | bytes) -> None:
    """Raise ValueError if the chunks of an AVI, Matroska, MPEG-TS or fragmented MP4 file do not fit together."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        magic_number = file.read(4)
        box_type = file.read(4)
        file_bytes = file.seek(0, os.SEEK_END)
        if magic_number == b"RIFF":
            _validate_riff_chunks(file, file_bytes)
        elif int.from_bytes(magic_number) == _EBML_HEADER_ID:
            _validate_matroska_elements(file, file_bytes)
        elif box_type == b"ftyp":
            _validate_mp4_boxes(file, 0, file_bytes, parent_type=None)
        elif magic_number[0] == _TS_SYNC_BYTE and all(file_bytes % size for size in _TS_PACKET_SIZES_BYTES):
            raise DamageError("it ends inside an MPEG-TS packet")


def _validate_mp4_boxes(file: BinaryIO, offset: int, end_offset: int, parent_type: bytes | None) -> None:
    """Check the boxes from the first fragment on. A file without fragments may end with a vendor's data."""
    is_fragmented = parent_type is not None
    while offset < end_offset:
        file.seek(offset)
        size, box_type, large_size = _BOX_HEADER.unpack(file.read(_BOX_HEADER.size).ljust(_BOX_HEADER.size))
        if size == 1:
            size = large_size
        elif size == 0:
            size = end_offset - offset
        is_fragmented |= box_type == b"moof"
        if not (box_type.isalnum() and _MIN_BOX_BYTES <= size <= end_offset - offset):
            if is_fragmented:
                raise DamageError(f"invalid MP4 box at byte {offset:,}")
            return
        if (parent_type, box_type) in ((None, b"moof"), (b"moof", b"traf")):
            _validate_mp4_boxes(file, offset + _MIN_BOX_BYTES, offset + size, box_type)
        offset += size


def _validate_riff_chunks(file: BinaryIO, file_bytes: int) -> None:
    file.seek(0)
    while file.read(4) == b"RIFF":
        size = int.from_bytes(file.read(4), "little")
        if size == _UNKNOWN_RIFF_SIZE:
            return
        validate_end_offset(file.seek(size, os.SEEK_CUR), file_bytes)


def _validate_matroska_elements(file: BinaryIO, file_bytes: int) -> None:
    offset = 0
    segment_end = file_bytes
    while offset < segment_end:
        file.seek(offset)
        header = file.read(_MAX_ELEMENT_HEADER_BYTES).ljust(_MAX_ELEMENT_HEADER_BYTES, b"\0")
        # The leading zero bits of a variable-length integer give its length.
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        element_id = int.from_bytes(header[:id_length])
        size_mask = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & size_mask
        is_parent = element_id in (_SEGMENT_ID, _CLUSTER_ID)
        if size_length > 8 or not (is_parent or element_id in _SKIPPED_IDS):
            raise DamageError(f"invalid Matroska element at byte {offset:,}")
        offset += id_length + size_length
        if is_parent and size == size_mask:  # A live recording has no sizes.
            continue
        validate_end_offset(offset + size, file_bytes)
        if element_id == _SEGMENT_ID:
            segment_end = offset + size
        if not is_parent:
            offset += size
