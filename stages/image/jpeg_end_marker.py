"""Distinguishing a JPEG that lacks only its end marker from a truncated one.

libjpeg decodes both without an error once the marker is appended. The file is complete if its scans cover
every coefficient, and if bytes that are appended to the last scan don't change the pixels.
"""

import io
import re

from PIL import Image

from stages.image.jpeg_header import END_MARKER, JpegHeader

_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
# Huffman tables, quantization tables, a restart interval or a scan header
_MARKERS_BETWEEN_SCANS = (b"\xff\xc4", b"\xff\xdb", b"\xff\xdd", b"\xff\xda")
_COEFFICIENT_COUNT = 64
_MAX_TRAILING_ZERO_BYTES = 16
_FILLER = bytes(range(0x55, 0xD5))
# A scan that stops just before a restart marker reads only the bytes that follow such a marker.
_PROBE_SUFFIX = _FILLER + b"".join(bytes((0xFF, marker)) + _FILLER for marker in range(0xD0, 0xD8))


def append_end_marker(data: bytes, header: JpegHeader) -> bytes:
    """Return the JPEG `data` with an end marker. Raise ValueError if more than the marker is missing."""
    content = _strip_padding(data)
    if _covers_all_coefficients(content, header):
        terminated = content + END_MARKER
        if _decode_pixels(terminated) == _decode_pixels(content + _PROBE_SUFFIX + END_MARKER):
            return terminated
    raise ValueError(
        f"the JPEG is truncated: its {len(data):,} bytes end before the image does. "
        "To decode the available part of an image, pass allow_truncated=True"
    )


def terminate_truncated_jpeg(data: bytes, header: JpegHeader) -> bytes:
    """Return the JPEG `data` with an end marker, so that libjpeg decodes the available scan data."""
    content = _strip_padding(data)
    segment_offset = max(content.rfind(marker, header.scan_offset) for marker in _MARKERS_BETWEEN_SCANS)
    if segment_offset >= 0:
        length_field = content[segment_offset + 2 : segment_offset + 4]
        if len(length_field) < 2 or segment_offset + 2 + int.from_bytes(length_field) > len(content):
            content = content[:segment_offset]  # libjpeg would read the end marker as part of the segment
    return content + END_MARKER


def _strip_padding(data: bytes) -> bytes:
    """Remove half of an end marker, or the zeros of a preallocated file, which would decode as pixels."""
    if not data.endswith(bytes(_MAX_TRAILING_ZERO_BYTES)):
        return data.removesuffix(b"\xff")
    content = data.rstrip(b"\0")
    if content.endswith(b"\xff"):
        return content + b"\0"  # within a scan, 0xFF is escaped by a zero
    return content


def _covers_all_coefficients(data: bytes, header: JpegHeader) -> bool:
    """Return whether the scan headers declare the last bit of each coefficient of each component."""
    coefficients: set[tuple[int, int]] = set()
    for scan in _SCAN_HEADER.finditer(data, header.size_offset):
        components_end = scan.end() + 2 * scan[1][0]
        if len(data) < components_end + 3:
            return False
        first_index, last_index, bit_positions = data[components_end : components_end + 3]
        if bit_positions & 0x0F == 0:
            for component in data[scan.end() : components_end : 2]:
                coefficients.update((component, index) for index in range(first_index, last_index + 1))
    component_count = data[header.size_offset + 4]
    return len(coefficients) == component_count * _COEFFICIENT_COUNT


def _decode_pixels(data: bytes) -> bytes:
    return Image.open(io.BytesIO(data)).tobytes()
