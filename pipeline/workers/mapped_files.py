"""Referring to a memory-mapped array by its file."""

import mmap
import os
import socket
from typing import Literal

import numpy as np

type _MapMode = Literal["r", "r+"]


def get_mapped_file(array: np.ndarray) -> tuple[str, _MapMode, int] | None:
    """Return the path, mode and byte offset of a view of a memory-mapped file.

    Return None for another array, and if the file was deleted, renamed or replaced after it was mapped.
    """
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    base: object = root.base
    if not isinstance(root, np.memmap) or not isinstance(base, mmap.mmap) or not array.size:
        return None
    if root.mode == "c" or not root.filename or not _is_mapping_of(base, os.fspath(root.filename)):
        return None  # the file's contents may differ from the array's
    # The `offset` attribute of a slice is that of its parent.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    mode: _MapMode = "r" if root.mode == "r" else "r+"
    return os.fspath(root.filename), mode, offset


def _is_mapping_of(mapping: mmap.mmap, path: str) -> bool:
    if not os.path.exists(path):
        return False
    start = np.frombuffer(mapping, np.uint8).ctypes.data
    end = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        mapped_path = os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")
    except OSError:  # only Linux names the file of a mapping
        return mapping.size() == os.path.getsize(path)
    return os.path.exists(mapped_path) and os.path.samefile(mapped_path, path)


def reduce_mapped_array(array: np.ndarray) -> tuple[object, ...] | None:
    """Return a `__reduce__` tuple that maps the file of `array` again, or None if `array` must be copied."""
    mapped_file = get_mapped_file(array)
    if mapped_file is None:
        return None
    path, mode, offset = mapped_file
    file = _MappedFile(path, mode, socket.gethostname(), os.stat(path).st_ino)
    return np.ndarray, (array.shape, array.dtype, file, offset, array.strides)


class _MappedFile:
    """Unpickles as the bytes of the file at `path`."""

    def __init__(self, path: str, mode: _MapMode, hostname: str, inode: int) -> None:
        self._arguments = (path, mode, hostname, inode)

    def __reduce__(self) -> tuple[object, ...]:
        return _map_file, self._arguments


def _map_file(path: str, mode: _MapMode, hostname: str, inode: int) -> np.ndarray:
    contents = np.memmap(path, np.uint8, mode)
    if hostname == socket.gethostname() and inode != os.stat(path).st_ino:
        raise OSError(
            f"the memory-mapped file {path} was replaced before a worker mapped it: create a new loader"
        )
    return contents
