"""Extents: references to byte ranges of local files, so that the worker that uses a large record reads it."""

import os
from dataclasses import dataclass

from stages.formats.change_detector import FILE_CHANGED_MESSAGE
from stages.formats.input_file import InputFile

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
MIN_EXTENT_BYTES = 32 * 2**10  # smaller records are read at once, while the file is split into records
EXTENT_BLOCK_BYTES = 8 * 2**20  # the total size of the extents in one block
_READ_AHEAD_BYTES = 8 * 2**20

# Path, size and mtime in nanoseconds. No inode, which differs between machines that share a file system.
type FileIdentity = tuple[str, int, int]


@dataclass(slots=True)
class Extent:
    """A byte range of one version of a local file."""

    file_identity: FileIdentity
    offset: int
    nbytes: int


class ExtentFactory:
    """Creates the extents of a random-access file, and asks the kernel to read ahead of them."""

    def __init__(self, file: InputFile) -> None:
        assert file.local_path
        self._descriptor = file.raw.fileno()
        self._file_identity = _get_file_identity(file.local_path, self._descriptor)
        self._read_ahead_end = 0
        self.file_size = self._file_identity[1]

    def create_extent(self, offset: int, nbytes: int) -> Extent:
        if offset + nbytes + _READ_AHEAD_BYTES // 2 > self._read_ahead_end and hasattr(os, "posix_fadvise"):
            start = max(offset, self._read_ahead_end)
            self._read_ahead_end = offset + nbytes + _READ_AHEAD_BYTES
            os.posix_fadvise(self._descriptor, start, self._read_ahead_end - start, os.POSIX_FADV_WILLNEED)
        return Extent(self._file_identity, offset, nbytes)


def read_extent(extent: Extent, trailer_bytes: int = 0) -> tuple[bytes, bytes]:
    """Return the content of `extent`, and the `trailer_bytes` bytes that follow it.

    Raises:
        OSError: The file's size or modification time has changed since `extent` was created.
    """
    path = extent.file_identity[0]
    # A file object would make more system calls, each of which passes the GIL to another thread.
    descriptor = os.open(path, _READ_FLAGS)
    try:
        os.lseek(descriptor, extent.offset, os.SEEK_SET)
        data = _read_bytes(descriptor, extent.nbytes)
        trailer = _read_bytes(descriptor, trailer_bytes)
        if len(data) < extent.nbytes or _get_file_identity(path, descriptor) != extent.file_identity:
            raise OSError(FILE_CHANGED_MESSAGE)
    finally:
        os.close(descriptor)
    return data, trailer


def _read_bytes(descriptor: int, nbytes: int) -> bytes:
    """Read `nbytes` bytes, or fewer at the end of the file. A network file system may return them in parts."""
    data = b""
    while len(data) < nbytes and (part := os.read(descriptor, nbytes - len(data))):
        data += part
    return data


def _get_file_identity(path: str, descriptor: int) -> FileIdentity:
    stat = os.fstat(descriptor)
    return path, stat.st_size, stat.st_mtime_ns
