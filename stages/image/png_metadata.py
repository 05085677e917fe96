"""Removal of compressed PNG metadata that exceeds Pillow's limit, a global setting that is left unchanged."""

import struct
import zlib
from collections.abc import Callable

from PIL import PngImagePlugin

_SIGNATURE_BYTES = 8
_CHUNK_HEADER = struct.Struct(">I4s")  # the payload's size and the chunk's type
_CHECKSUM_BYTES = 4
_XMP_KEYWORD = b"XML:com.adobe.xmp"


def retry_without_large_metadata[T](decode: Callable[[bytes], T], data: bytes) -> T:
    """Return `decode(data)`. If Pillow rejects the size of the metadata, remove it and call `decode` again."""
    try:
        return decode(data)
    except ValueError as error:
        if "MAX_TEXT_CHUNK" not in str(error):
            raise
    return decode(_remove_large_metadata(data))


def _remove_large_metadata(data: bytes) -> bytes:
    """Return the PNG `data` without oversized profiles and text. Of XMP, the start is kept for its orientation."""
    parts = [data[:_SIGNATURE_BYTES]]
    offset = _SIGNATURE_BYTES
    while offset + _CHUNK_HEADER.size <= len(data):
        payload_bytes, chunk_type = _CHUNK_HEADER.unpack_from(data, offset)
        stop = offset + _CHUNK_HEADER.size + payload_bytes + _CHECKSUM_BYTES
        chunk = data[offset:stop]
        if chunk_type in (b"iCCP", b"zTXt", b"iTXt"):
            chunk = _limit_chunk(chunk_type, chunk)
        parts.append(chunk)
        offset = stop
    return b"".join(parts)


def _limit_chunk(chunk_type: bytes, chunk: bytes) -> bytes:
    """Return `chunk` if it is within the limit, and else its replacement, which may be empty."""
    keyword, _, fields = chunk[_CHUNK_HEADER.size : -_CHECKSUM_BYTES].partition(b"\0")
    compressed = fields[1:]  # after the compression method
    if chunk_type == b"iTXt":
        if fields.startswith(b"\0"):  # not compressed
            return chunk
        compressed = fields[2:].split(b"\0", 2)[-1]  # after the language and the translated keyword
    decompressor = zlib.decompressobj()
    try:
        text = decompressor.decompress(compressed, PngImagePlugin.MAX_TEXT_CHUNK)
    except zlib.error:
        return chunk
    if not decompressor.unconsumed_tail:
        return chunk
    if keyword != _XMP_KEYWORD:
        return b""
    payload = keyword + bytes(5) + text  # uncompressed, with no language
    checksum = zlib.crc32(b"iTXt" + payload).to_bytes(_CHECKSUM_BYTES)
    return _CHUNK_HEADER.pack(len(payload), b"iTXt") + payload + checksum
