"""Parses the member headers of ustar, GNU and pax archives.

`tarfile` treats a truncated or corrupt archive as one that has ended, and is many times slower.
"""

import io
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from zlib import adler32

from stages.formats.forward_reader import ForwardReader

HEADER_BYTES = 512
_MAX_EXTENDED_HEADER_BYTES = 2**20
_MAX_MEMBER_BYTES = 2**60
_MAX_PAX_SIZE_DIGITS = 19
_END_MARKER_READ_BYTES = 64 * 2**10
_ADLER_MODULUS = 65521
_BASE_256_MARKER = 0x80

# Values of a header's one-byte type flag.
_FILE_FLAGS = b"0\x007"
_LINK_FLAGS = b"12"
_NO_CONTENT_FLAGS = b"123456"  # links, devices, directories and FIFOs
_EXTENDED_HEADER_FLAGS = b"xL"  # pax, and GNU long name
_UNSUPPORTED_FLAGS = b"SM"  # GNU sparse, and GNU multi-volume

_unpack_header = struct.Struct("100s24x12s12x8sc100x6s82x155s12x").unpack
_PAX_RECORD_PATTERN = re.compile(rb"(\d{1,9}) ([^=]+)=")
_METADATA_NAME_PATTERN = re.compile(r"__[^/]*__($|/)")


class BytesReader(io.BytesIO):
    """Reads a part of an archive that is already in memory."""

    skip_to = io.BytesIO.seek


type ArchiveReader = ForwardReader | BytesReader
# (offset, content offset, name, index of the dot that ends the key, size, is_link). The offset is that of the
# member's first header, which may be an extended header.
type Member = tuple[int, int, str, int, int, bool]


def iter_members(reader: ArchiveReader, stop_offset: int | None = None) -> Iterator[Member]:
    """Yield each file or link that belongs to a sample, with `reader` positioned at its content.

    The members end at `stop_offset`, or else at the archive's end marker.
    """
    overrides: dict[bytes, bytes] = {}  # from the extended headers of the next member
    header_offset = reader.tell()
    member_offset = header_offset
    while stop_offset is None or header_offset < stop_offset:
        header = reader.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise ValueError(
                f"the archive is truncated in or after the member at byte {member_offset}: "
                "a tar file must end with two blocks of zeros"
            )
        name, size_field, checksum_field, type_flag, magic, prefix = _unpack_header(header)
        try:
            if adler32(header, 0) & 0xFFFF != _get_expected_byte_sum(checksum_field):
                raise ValueError("header checksum mismatch")
            size = _parse_number(size_field)
        except ValueError:
            if any(header) or overrides:
                raise ValueError(
                    f"the archive is corrupt at byte {header_offset}: expected a tar header"
                ) from None
            _check_end_marker(reader, header_offset)
            return
        if not overrides:
            member_offset = header_offset
        if type_flag in _EXTENDED_HEADER_FLAGS:
            overrides |= _read_extended_header(reader, type_flag, size, header_offset)
        else:
            if type_flag in _UNSUPPORTED_FLAGS or b"GNU.sparse" in overrides:
                raise ValueError(
                    f"the member at byte {member_offset} is sparse or continues another volume: "
                    "recreate the archive without tar's --sparse and --multi-volume"
                )
            name = name.partition(b"\0")[0]
            if prefix[0] and magic == b"ustar\0":
                name = prefix.partition(b"\0")[0] + b"/" + name
            if overrides:
                name = overrides.get(b"path", name)
                size = int(overrides.get(b"size", size))
                overrides = {}
            if type_flag in _NO_CONTENT_FLAGS:
                size = 0
            if type_flag in _FILE_FLAGS or type_flag in _LINK_FLAGS:
                path = name.decode("utf-8", "surrogateescape")
                base_name_index = path.rfind("/") + 1
                dot_index = path.find(".", base_name_index)
                # Skip names with no extension, hidden files such as macOS's `._a.jpg`, and shard metadata.
                if dot_index > base_name_index and not (
                    path[0] == "_" and _METADATA_NAME_PATTERN.match(path)
                ):
                    is_link = type_flag in _LINK_FLAGS
                    yield member_offset, header_offset + HEADER_BYTES, path, dot_index, size, is_link
        if size > _MAX_MEMBER_BYTES:
            raise ValueError(
                f"the archive is corrupt at byte {header_offset}: the member declares {size:,} bytes"
            )
        padding_bytes = -size % HEADER_BYTES
        header_offset += HEADER_BYTES + size + padding_bytes
        reader.skip_to(header_offset)


@lru_cache(maxsize=4096)
def _get_expected_byte_sum(checksum_field: bytes) -> int:
    """Return the sum of a valid header's bytes, modulo 65521, which is the low half of its Adler-32.

    The stored checksum counts its own field as spaces.
    """
    return (_parse_number(checksum_field) - sum(b" " * 8) + sum(checksum_field)) % _ADLER_MODULUS


@lru_cache(maxsize=4096)
def _parse_number(field: bytes) -> int:
    """Parse an octal or GNU base-256 header field."""
    if field[0] == _BASE_256_MARKER:
        return int.from_bytes(field[1:])
    number = int(field.partition(b"\0")[0].strip() or b"0", 8)
    if number < 0:
        raise ValueError("negative number in a tar header")
    return number


def _read_extended_header(
    reader: ArchiveReader, type_flag: bytes, size: int, offset: int
) -> dict[bytes, bytes]:
    """Return the fields of the next member that a GNU long name or a pax header overrides."""
    if size > _MAX_EXTENDED_HEADER_BYTES:
        raise ValueError(
            f"the extended header at byte {offset} declares {size:,} bytes, and the limit is "
            f"{_MAX_EXTENDED_HEADER_BYTES // 2**20} MiB"
        )
    data = reader.read(size)
    if type_flag == b"L":
        return {b"path": data.partition(b"\0")[0]}
    overrides = {b"": b""}  # never empty, so that the caller requires a member to follow
    end = 0
    while end < size:
        # A pax record is b"<length> <key>=<value>\n", and the length counts all of it.
        match = _PAX_RECORD_PATTERN.match(data, end)
        if match:
            end += int(match[1])
        if not match or end <= match.end() or data[end - 1 : end] != b"\n":
            raise ValueError(f"the pax header at byte {offset} is corrupt or truncated")
        key = match[2]
        value = data[match.end() : end - 1]
        if key == b"size" and not (value.isdigit() and len(value) <= _MAX_PAX_SIZE_DIGITS):
            raise ValueError(f"the pax header at byte {offset} is corrupt: its size is not a valid number")
        if key in (b"path", b"size"):
            overrides[key] = value
        elif key.startswith(b"GNU.sparse."):
            overrides[b"GNU.sparse"] = value
    return overrides


def _check_end_marker(reader: ArchiveReader, offset: int) -> None:
    """Raise ValueError unless the file from `offset` on is all zeros, and at least two blocks long."""
    while data := reader.read(_END_MARKER_READ_BYTES):
        if data.count(0) < len(data):
            raise ValueError(
                f"the archive has an end marker at byte {offset} and data after it: it is corrupt, or is a "
                "concatenation of archives (merge those with tar --concatenate)"
            )
    if reader.tell() < offset + 2 * HEADER_BYTES:
        raise ValueError(
            f"the archive is truncated at byte {reader.tell()}, in the two blocks of zeros that end a tar file"
        )
