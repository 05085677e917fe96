"""A parser for the marker segments that precede a JPEG's first scan."""

import struct
from typing import NamedTuple

from stages.image.geometry import UPRIGHT_ORIENTATION

JPEG_MAGIC = b"\xff\xd8\xff"
END_MARKER = b"\xff\xd9"
LIBJPEG_MAX_SIDE_PIXELS = 65_500
ORIENTATION_TAG = 0x0112

_MARKER_PREFIX = 0xFF
_APP1_MARKER = 0xE1
_SCAN_MARKER = 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_PROGRESSIVE_MARKER = 0xC2
_MARKERS_WITHOUT_SEGMENT = frozenset({0x00, 0x01, *range(0xD0, 0xDA), _MARKER_PREFIX})
_MAX_MARKER_COUNT = 10_000
_MIN_FRAME_BYTES = 9
_FULL_RESOLUTION_SAMPLING = 0x11
_COMMON_LUMA_SAMPLINGS = (0x11, 0x21, 0x12, 0x22)  # 4:4:4, 4:2:2, 4:4:0 and 4:2:0
_EXIF_BYTE_ORDERS = {b"Exif\0\0II*\0": "<", b"Exif\0\0MM\0*": ">"}
_ORIENTATION_ENTRY = (ORIENTATION_TAG, 3, 1)  # the tag, the type SHORT, and the value count


class JpegHeader(NamedTuple):
    height: int
    width: int
    size_offset: int  # of the height and the width in the frame header
    scan_offset: int  # of the entropy-coded data
    is_baseline: bool  # 8 bits, 1 or 3 components, common sampling, Huffman coding, a single scan
    supports_dct_scaling: bool  # false for a lossless JPEG
    is_subsampled: bool
    orientation: int | None  # None if the metadata may hold one in a form that only Pillow parses
    has_end_marker: bool


def parse_header(data: bytes) -> JpegHeader:
    """Parse the segments of `data` up to the first scan.

    Raises:
        ValueError: The header is truncated or corrupt.
    """
    offset = 2
    frame = b""
    frame_marker = 0
    has_padding = False
    app1_segment: bytes | None = None
    for _ in range(_MAX_MARKER_COUNT):
        offset = data.find(_MARKER_PREFIX, offset)  # decoders skip extraneous bytes between segments
        if not 0 <= offset < len(data) - 3:
            raise ValueError("the JPEG is truncated within its header")
        marker = data[offset + 1]
        if marker in _MARKERS_WITHOUT_SEGMENT:
            offset += 1
            has_padding = True
            continue
        payload_offset = offset + 4
        segment_bytes = data[offset + 2] << 8 | data[offset + 3]
        offset += 2 + max(segment_bytes, 2)
        if marker == _SCAN_MARKER:
            break
        if marker in _FRAME_MARKERS:
            frame = data[payload_offset:offset]
            frame_marker = marker
            size_offset = payload_offset + 1
        elif marker == _APP1_MARKER and app1_segment is None:
            app1_segment = data[payload_offset:offset]
    else:
        raise ValueError(f"the JPEG has more than {_MAX_MARKER_COUNT:,} markers before its first scan")
    if offset >= len(data):
        raise ValueError("the JPEG is truncated within its header")
    if len(frame) < _MIN_FRAME_BYTES:
        raise ValueError("the JPEG is corrupt: no frame header precedes its first scan")

    bit_depth, height, width, component_count, luma_sampling = struct.unpack_from(">BHHBxB", frame)
    chroma_samplings = frame[10::3]
    scan_component_count = data[payload_offset]
    is_sequential = frame_marker in _SEQUENTIAL_MARKERS
    is_baseline = (
        is_sequential
        and not has_padding
        and bit_depth == 8
        and (component_count == 1 or (component_count == 3 and chroma_samplings == b"\x11\x11"))
        and luma_sampling in _COMMON_LUMA_SAMPLINGS
        and scan_component_count == component_count
        and max(height, width) <= LIBJPEG_MAX_SIDE_PIXELS
    )
    supports_dct_scaling = is_sequential or frame_marker == _PROGRESSIVE_MARKER
    is_subsampled = luma_sampling != _FULL_RESOLUTION_SAMPLING
    orientation = UPRIGHT_ORIENTATION if app1_segment is None else _parse_orientation(app1_segment)
    # The search starts at the scan, because a thumbnail in the header has an end marker too.
    has_end_marker = data.rfind(END_MARKER, offset) >= 0
    return JpegHeader(
        height,
        width,
        size_offset,
        offset,
        is_baseline,
        supports_dct_scaling,
        is_subsampled,
        orientation,
        has_end_marker,
    )


def _parse_orientation(segment: bytes) -> int | None:
    """Return the orientation if `segment` is EXIF and its first directory has it as one SHORT."""
    byte_order = _EXIF_BYTE_ORDERS.get(segment[:10])
    if byte_order is None:
        return None
    try:
        directory_offset = 6 + struct.unpack_from(byte_order + "I", segment, 10)[0]
        entry_count = struct.unpack_from(byte_order + "H", segment, directory_offset)[0]
        entries = segment[directory_offset + 2 : directory_offset + 2 + 12 * entry_count]
        for tag, value_type, value_count, value in struct.iter_unpack(byte_order + "HHIH2x", entries):
            if (tag, value_type, value_count) == _ORIENTATION_ENTRY:
                return int(value)
    except struct.error:
        pass
    return None
