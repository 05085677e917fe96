"""The index file of a segment (a data file of cached samples), and the verification of that data file."""

import json
import os
import uuid
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.extension import UNKNOWN_VERSION, IntArray, Keys
from stages.cache.manifest import Manifest
from stages.cache.segment import FileStat, get_file_stat

FORMAT_VERSION = 1
MANIFEST_VERSION = 2

_READ_BLOCK_BYTES = 2**20


class UnknownVersionError(Exception):
    """The index was written by a later release."""


@dataclass(frozen=True)
class SkippedSamples:
    """The failures that a pass over a stream has skipped."""

    retry_keys: Keys = field(default_factory=lambda: np.empty((0, 3), np.int64))
    records: list[Any] = field(default_factory=list)  # JSON, compared with a checkpoint's skips on resume


@dataclass
class SegmentIndex:
    rows: IntArray  # each has a sample's key (source, position, salt), its index and its record's offset
    size: int
    checksum: int
    class_names: list[str]
    manifest: Manifest | None
    skipped: SkippedSamples
    # The times of the data file when it was last verified.
    modification_time_ns: int | None = None
    change_time_ns: int | None = None

    def verify_data(self, data_path: Path) -> FileStat:
        """Return the data file's size, mtime and ctime, and record the times. Raise ValueError if it is corrupt."""
        file_stat = get_file_stat(data_path.stat())
        size, modification_time_ns, change_time_ns = file_stat
        if size < self.size:
            raise ValueError(f"{data_path.name} has {size} bytes, but {self.size} were written")
        # Reading every segment would delay each start, so only a modified or copied file is read.
        is_modified = self.modification_time_ns != modification_time_ns
        is_modified |= self.change_time_ns not in (None, change_time_ns)
        if is_modified and _compute_checksum(data_path, self.size) != self.checksum:
            raise ValueError(f"the CRC-32 of {data_path.name} does not match its index")
        self.modification_time_ns = modification_time_ns
        self.change_time_ns = change_time_ns
        return file_stat


def write_index(path: Path, index: SegmentIndex) -> None:
    """Create or replace the file atomically."""
    assert index.manifest
    metadata = {
        "format": FORMAT_VERSION,
        "size": index.size,
        "crc32": index.checksum,
        "time": index.modification_time_ns,
        "change_time": index.change_time_ns,
        "classes": index.class_names,
        "skip_records": index.skipped.records,
        "manifest_version": MANIFEST_VERSION,
    }
    # As bytes, because a text array takes four bytes for each character.
    manifest = np.frombuffer(json.dumps(vars(index.manifest)).encode(), np.uint8)
    partial_path = path.with_name(f"{uuid.uuid4().hex}.part")
    with partial_path.open("wb") as file:
        retry_keys = index.skipped.retry_keys
        np.savez(file, about=json.dumps(metadata), rows=index.rows, manifest=manifest, retry_keys=retry_keys)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


def read_index(path: Path) -> SegmentIndex:
    """Return the index in the file `path`. A corrupt file may raise any exception.

    Raises:
        UnknownVersionError: A later release wrote the file.
    """
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        metadata = json.loads(arrays["about"].item())
        versions = (metadata["format"], metadata.get("manifest_version", MANIFEST_VERSION))
        if versions not in ((FORMAT_VERSION, 1), (FORMAT_VERSION, MANIFEST_VERSION)):
            raise UnknownVersionError(
                f"{path} has format version {versions[0]} and manifest version {versions[1]}, "
                f"but this release reads {FORMAT_VERSION} and {MANIFEST_VERSION}"
            )
        manifest = None
        skipped = SkippedSamples()
        if "manifest_version" in metadata:
            manifest = Manifest(**json.loads(arrays["manifest"].tobytes()))
            # Manifest version 1 omits environment variables and files read by native code, so it may be stale.
            if metadata["manifest_version"] == 1:
                manifest = replace(manifest, settings_digest=UNKNOWN_VERSION)
            skipped = SkippedSamples(arrays["retry_keys"], metadata["skip_records"])
        return SegmentIndex(
            rows=arrays["rows"],
            size=metadata["size"],
            checksum=metadata["crc32"],
            class_names=metadata["classes"],
            manifest=manifest,
            skipped=skipped,
            modification_time_ns=metadata["time"],
            change_time_ns=metadata.get("change_time"),
        )


def _compute_checksum(path: Path, size: int) -> int:
    """Return the CRC-32 of the first `size` bytes of the file."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(min(size - file.tell(), _READ_BLOCK_BYTES)):
            checksum = zlib.crc32(block, checksum)
    return checksum
