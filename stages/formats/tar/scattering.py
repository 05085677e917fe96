"""Finding the samples of a streamed shard whose members are apart, before their first members are delivered."""

import os
from contextlib import closing, suppress
from typing import BinaryIO

from stages.formats.input_file import InputFile
from stages.formats.tar.members import HEADER_BYTES
from stages.formats.tar.random_access import scan_samples
from stages.formats.tar.records import Record

_TAIL_BYTES = 2**20
_MAGIC_OFFSET = 257
_NAME_BYTES = 100


def find_incomplete_offsets(file: InputFile, first_records: list[Record]) -> set[int]:
    """Return the offsets of the records of a local `file` that have further members later in it.

    That reads all headers, so it is done only if one of `first_records` has a single member, and the file
    also has members with another extension.
    """
    field_names = {name for record in first_records for name in record} - {"__key__"}
    if file.local_path is None or all(len(record) > 2 for record in first_records):
        return set()
    with open(file.local_path, "rb") as raw:
        if len(field_names) == 1:
            [extension] = field_names
            if file.compression or _read_last_member_name(raw).lower().endswith(f".{extension}"):
                return set()
        raw.seek(0)
        offsets: set[int] = set()
        # The stream reports corruption when it reaches it.
        with closing(InputFile(raw, file.name, file.local_path, {})) as scanned_file, suppress(Exception):
            for records in scan_samples(scanned_file):
                if records.range_counts is not None and records.has_scattered_records:
                    offsets.update(records.positions[records.range_counts > 1].tolist())
        return offsets


def _read_last_member_name(raw: BinaryIO) -> str:
    """Return the name in the last header within the final `_TAIL_BYTES` of `raw`, or an empty string."""
    raw.seek(max(raw.seek(0, os.SEEK_END) - _TAIL_BYTES, 0) // HEADER_BYTES * HEADER_BYTES)
    tail = raw.read()
    for offset in reversed(range(0, len(tail), HEADER_BYTES)):
        if tail.startswith(b"ustar", offset + _MAGIC_OFFSET):
            return tail[offset : offset + _NAME_BYTES].rstrip(b"\0").decode(errors="replace")
    return ""
