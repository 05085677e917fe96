"""Detection of local files that are modified during an epoch. Remote downloads have their own check."""

import io
import os
import threading
from contextlib import suppress

import numpy as np

from pipeline.extension import IntArray
from stages.storage.listing import Listing

FILE_CHANGED_MESSAGE = "the file was changed or replaced while it was being read"


type FileVersion = tuple[int, int]  # the size and the modification time


def read_file_version(file: str | int) -> FileVersion:
    """Return the version of `file`, which is a path or a file descriptor."""
    stat = os.stat(file)
    return stat.st_size, stat.st_mtime_ns


def check_mapped_file(path: str, version: FileVersion) -> None:
    """Raise OSError if `path` no longer has `version`. Reading a truncated mapping would raise SIGBUS."""
    with suppress(FileNotFoundError):  # the mapping of a deleted file stays valid
        if read_file_version(path) != version:
            raise OSError(f"{path}: {FILE_CHANGED_MESSAGE}: build the pipeline again")


class ChangeDetector:
    """Records the size and modification time of all files when the first is opened. It is thread-safe."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._versions: IntArray | None = None
        self._lock = threading.Lock()

    def check_file(self, file_index: int, file: io.BufferedReader) -> None:
        """Raise OSError if the open `file` differs from the version that the epoch started with."""
        if self._listing.is_remote:
            return
        with self._lock:
            if self._versions is None:
                self._versions = self._read_versions()
        if tuple(self._versions[file_index].tolist()) != read_file_version(file.fileno()):
            raise OSError(FILE_CHANGED_MESSAGE)

    def _read_versions(self) -> IntArray:
        versions = np.full((len(self._listing.paths), 2), -1, np.int64)
        for file_index, path in enumerate(self._listing.paths):
            with suppress(OSError):  # a missing file is reported when it is opened
                versions[file_index] = read_file_version(path)
        return versions
