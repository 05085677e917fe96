"""A cache's segments: append-only files of records (encoded samples). Workers receive only offsets into them."""

import mmap
import os
import struct
import sys
import uuid
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO

from pipeline.extension import create_shared_file, map_file
from stages.cache.codec import HEADER_BYTES, Codec, EncodedSample, RecordMemory, read_record_size

type FileStat = tuple[int, int, int]  # the size, the modification time and the status change time
type _Reduction = tuple[Callable[..., object], tuple[object, ...]]

# On disk, this follows each record: its offset, a hash of the segment's name, and the file's CRC-32
# before and after the record. An index has each record's offset, so a reader may ignore trailers.
_TRAILER = struct.Struct("<IIII")
_OFFSET_MASK = 2**32 - 1
_FIRST_READ_BYTES = 1024
_MAX_OPEN_FILE_COUNT = 64


class Segment(ABC):
    """The read side of a segment."""

    def __init__(self, path: str, codec: Codec, unique_id: str | None = None) -> None:
        self.path = path
        self.codec = codec
        self.verified_stat: FileStat | None = None  # of a complete file, when it matched its checksum
        # The path is not unique, because /proc/<pid>/fd/<n> may later refer to another file.
        self._unique_id = unique_id or uuid.uuid4().hex

    def __reduce__(self) -> tuple[object, ...]:
        state = {"codec": self.codec, "verified_stat": self.verified_stat}
        return _attach_segment, (type(self), self.path, self._unique_id), state

    @abstractmethod
    def read_record(self, offset: int) -> bytes: ...

    @abstractmethod
    def load_sample(self, offset: int) -> object: ...

    @abstractmethod
    def release_file(self) -> None: ...


class MemorySegment(Segment):
    """Anonymous shared memory. It is mapped on first use, and again when it has grown."""

    descriptor: int | None = None  # set in the process that writes the segment
    _memory: RecordMemory = b""

    def read_record(self, offset: int) -> bytes:
        memory = self._map_record(offset)
        return memory[offset : offset + read_record_size(memory, offset)]

    def load_sample(self, offset: int) -> object:
        return self.codec.decode_sample(self._map_record(offset), offset)

    def release_file(self) -> None:
        self._memory = b""

    def _map_record(self, offset: int) -> RecordMemory:
        """Return a memory map of the segment that includes the whole record at `offset`."""
        memory = self._memory
        if offset + HEADER_BYTES > len(memory) or offset + read_record_size(memory, offset) > len(memory):
            if self.descriptor is None:
                with open(self.path, "rb", buffering=0) as file:
                    memory = map_file(file.fileno(), mmap.ACCESS_READ)
            else:
                memory = map_file(self.descriptor, mmap.ACCESS_READ)
            self._memory = memory
        return memory


class _OpenFile:
    """A descriptor that is closed when no thread refers to it any more."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_retained_files: weakref.WeakSet[_OpenFile] = weakref.WeakSet()


class DiskSegment(Segment):
    """A file that other programs can modify. It is not mapped, because truncation would cause SIGBUS.

    A record is valid if the file's size and times still equal `verified_stat` after the read, or else if the
    checksum in the record's trailer matches.
    """

    _file: _OpenFile | None = None

    def read_record(self, offset: int) -> bytes:
        """Return the record at `offset`, which may be followed by other bytes. Raise OSError if it is corrupt."""
        file = self._file or self._open_file()
        descriptor = file.descriptor
        data = os.pread(descriptor, _FIRST_READ_BYTES, offset)
        if len(data) < HEADER_BYTES:
            raise self._make_corruption_error()
        size = read_record_size(data, 0)
        if size + _TRAILER.size > len(data):
            if offset + size > os.lseek(descriptor, 0, os.SEEK_END):
                raise self._make_corruption_error()
            data = _read_range(descriptor, offset, size + _TRAILER.size)
        if get_file_stat(os.fstat(descriptor)) != self.verified_stat and not self._matches_trailer(
            data, offset
        ):
            raise self._make_corruption_error()
        return data

    def load_sample(self, offset: int) -> object:
        return self.codec.decode_sample(self.read_record(offset), 0)

    def read_small_record(self, offset: int) -> bytes | None:
        """Return None for a large record. The result is valid only if `is_unmodified` is true afterwards."""
        file = self._file or self._open_file()
        data = os.pread(file.descriptor, _FIRST_READ_BYTES, offset)
        return data if read_record_size(data, 0) <= len(data) else None

    def release_file(self) -> None:
        self._file = None

    def is_unmodified(self) -> bool:
        with suppress(OSError):
            return get_file_stat(os.stat(self.path)) == self.verified_stat
        return False

    def _open_file(self) -> _OpenFile:
        try:
            file = _OpenFile(self.path)
        except FileNotFoundError:
            raise self._make_corruption_error() from None
        if len(_retained_files) < _MAX_OPEN_FILE_COUNT:
            _retained_files.add(file)
            self._file = file
        return file

    def _matches_trailer(self, data: bytes, offset: int) -> bool:
        size = read_record_size(data, 0)
        if size + _TRAILER.size > len(data):
            return False
        stored_offset, name_hash, checksum_before, checksum_after = _TRAILER.unpack_from(data, size)
        if stored_offset != offset & _OFFSET_MASK or name_hash != _hash_name(self.path):
            return False
        return bool(zlib.crc32(memoryview(data)[:size], checksum_before) == checksum_after)

    def _make_corruption_error(self) -> OSError:
        return OSError(
            f"the cache file {self.path} was truncated, overwritten or removed during this epoch: "
            "iterate the loader again to recompute its samples"
        )


def get_file_stat(status: os.stat_result) -> FileStat:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_name(path: str) -> int:
    return zlib.crc32(os.fsencode(path.rpartition(os.sep)[2]))


def _read_range(descriptor: int, offset: int, size: int) -> bytes:
    """Return `size` bytes, or fewer at the end of the file. One system call reads at most 2 GiB."""
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (block := os.pread(descriptor, size - len(data), offset + len(data))):
        data += block
    return data


@lru_cache(maxsize=4096)
def _attach_segment(segment_type: type[Segment], path: str, unique_id: str) -> Segment:
    """Return a worker's segment. Reusing its map between epochs saves a page fault for every 64 KiB."""
    return segment_type(path, Codec(allows_pickle=False), unique_id)


class SegmentRecord:
    """A reference to the record at `offset` in `segment`."""

    __slots__ = ("offset", "segment")

    def __init__(self, segment: Segment, offset: int) -> None:
        self.segment = segment
        self.offset = offset

    def __reduce__(self) -> _Reduction:
        # Only Linux lets a process open another process's anonymous file.
        if sys.platform == "linux" or isinstance(self.segment, DiskSegment):
            return SegmentRecord, (self.segment, self.offset)
        return self.reduce_by_value()

    def reduce_by_value(self) -> _Reduction:
        """Pickle the record's bytes, for a process that can't open the segment."""
        return DetachedRecord, (self.segment.read_record(self.offset), self.segment.codec)

    def load_sample(self) -> object:
        return self.segment.load_sample(self.offset)


def load_small_samples(records: list[Any]) -> list[object] | None:
    """Load small disk records with one verification for each segment. Return None for any other records."""
    if {*map(type, records)} != {SegmentRecord}:
        return None
    blocks = []
    for record in records:
        block = record.segment.read_small_record(record.offset)
        if block is None:
            return None
        blocks.append(block)
    if not all(segment.is_unmodified() for segment in {record.segment for record in records}):
        return None
    return [
        record.segment.codec.decode_sample(block, 0) for record, block in zip(records, blocks, strict=True)
    ]


class DetachedRecord:
    """A record that holds its own bytes. It decodes to the same sample as a `SegmentRecord`."""

    __slots__ = ("codec", "data")

    def __init__(self, data: bytes, codec: Codec) -> None:
        self.data = data
        self.codec = codec

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def load_sample(self) -> object:
        return self.codec.decode_sample(self.data, 0)


class SegmentWriter:
    """Appends records to a new segment: the file at `path`, or anonymous shared memory if it is None."""

    def __init__(self, path: str | None, codec: Codec) -> None:
        self._file: BinaryIO
        self.segment: Segment
        if path is None:
            descriptor = create_shared_file(0, "cache")
            self._file = open(descriptor, "wb")  # noqa: SIM115
            self.segment = MemorySegment(_get_descriptor_path(descriptor), codec)
            self.segment.descriptor = descriptor
        else:
            self._file = open(path, "xb")  # noqa: SIM115
            self.segment = DiskSegment(path, codec)
        self.size = 0
        self.checksum = 0

    def write_records(self, encoded_samples: list[EncodedSample]) -> list[int]:
        """Return the offset of each record.

        After an error, the first `size` bytes of the segment are valid, and nothing more may be written.
        """
        offsets = []
        size = self.size
        checksum = self.checksum
        needs_checksum = isinstance(self.segment, DiskSegment)
        name_hash = _hash_name(self.segment.path)
        for buffers in encoded_samples:
            offset = size
            offsets.append(offset)
            for buffer in buffers:
                size += self._file.write(buffer)
            if needs_checksum:
                checksum_before = checksum
                for buffer in buffers:
                    checksum = zlib.crc32(buffer, checksum)
                trailer = _TRAILER.pack(offset & _OFFSET_MASK, name_hash, checksum_before, checksum)
                size += self._file.write(trailer)
                checksum = zlib.crc32(trailer, checksum)
        self._file.flush()
        self.size = size
        self.checksum = checksum
        return offsets

    def sync_file(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # closing flushes the buffer, which fails again on a full disk
            self._file.close()


def _get_descriptor_path(descriptor: int) -> str:
    if sys.platform == "linux":
        return f"/proc/{os.getpid()}/fd/{descriptor}"
    return f"/dev/fd/{descriptor}"
