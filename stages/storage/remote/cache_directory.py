"""The directory in which the processes of a machine keep copies of remote files.

An entry is named `<hash of the URL>.<hash of the size and tag>`. Its download is written to `<entry>.part`, which
the downloading process keeps locked, and is renamed when it is complete. The file `usage` has the total size of
both kinds, and its lock guards their creation and removal. The operating system releases the locks of a
killed process.
"""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b

with suppress(ImportError):  # Windows lacks it, and `cache_directory` is refused there
    import fcntl

from stages.storage.remote.response import FileVersion
from stages.storage.remote.urls import redact_url, remove_query_credentials

_ROOT_NAME = "headrace-files-1"  # the number is the format version
_PART_SUFFIX = ".part"
_SUBDIRECTORY_CHARACTERS = 3
_USAGE_FILE_BYTES = 20
_MIN_FREE_FRACTION = 0.05
_MAX_RESERVED_FREE_BYTES = 2**30


class EntryBusyError(Exception):
    """Another process or task is downloading the entry. `args[0]` is the time of its last write."""


class CacheDirectory:
    """Admits files until they total `max_bytes`, and evicts only outdated versions. Its methods block."""

    def __init__(self, directory: str, max_bytes: int | None) -> None:
        self.root = os.path.join(directory, _ROOT_NAME)
        self._max_bytes = max_bytes
        self._has_counted = False

    def get_entry_path(self, url: str, version: FileVersion) -> str:
        url_hash = _hash_text(f"{redact_url(url)}?{remove_query_credentials(url)}")
        name = f"{url_hash}.{_hash_text(f'{version.size} {version.tag}')}"
        return os.path.join(self.root, name[:_SUBDIRECTORY_CHARACTERS], name)

    def open_entry(self, path: str, size: int) -> io.BufferedReader | None:
        """Return the entry, unless it is missing, unreadable or doesn't have `size` bytes."""
        try:
            file = open(path, "rb")  # noqa: SIM115
        except OSError:
            return None
        if os.fstat(file.fileno()).st_size == size:
            return file
        file.close()
        return None

    def reserve_entry(self, path: str, size: int) -> io.FileIO | None:
        """Return the locked file to download the entry into, or None if the entry exists or doesn't fit.

        Raises:
            EntryBusyError: The entry is being downloaded.
        """
        with self._lock_usage() as usage_descriptor:
            if not self._has_counted:  # the user may have deleted files, or a process may have been killed
                _write_usage(usage_descriptor, self._count_usage())
                self._has_counted = True
            if entry := self.open_entry(path, size):
                entry.close()
                return None
            usage = max(_read_usage(usage_descriptor) - _remove_versions(path), 0)
            _write_usage(usage_descriptor, usage)
            with suppress(FileNotFoundError):
                raise EntryBusyError(os.stat(path + _PART_SUFFIX).st_mtime)
            if not self._has_space(usage, size):
                return None
            os.makedirs(os.path.dirname(path), exist_ok=True)
            part_file = io.FileIO(path + _PART_SUFFIX, "x")
            try:
                fcntl.flock(part_file, fcntl.LOCK_EX)
                part_file.truncate(size)
                _write_usage(usage_descriptor, usage + size)
            except BaseException:
                part_file.close()
                raise
            return part_file

    def publish_entry(self, path: str, part_file: io.FileIO) -> None:
        """Make the complete download `part_file` the entry `path`."""
        os.fsync(part_file.fileno())
        with self._lock_usage():
            os.replace(path + _PART_SUFFIX, path)

    def release_entry(self, path: str, part_file: io.FileIO) -> None:
        """Close `part_file`, and remove it unless it has been published."""
        with part_file, suppress(OSError), self._lock_usage() as usage_descriptor:
            stat = os.fstat(part_file.fileno())
            if os.path.samestat(stat, os.stat(path + _PART_SUFFIX)):
                os.unlink(path + _PART_SUFFIX)
                _write_usage(usage_descriptor, max(_read_usage(usage_descriptor) - stat.st_size, 0))

    @contextmanager
    def _lock_usage(self) -> Iterator[int]:
        os.makedirs(self.root, mode=0o700, exist_ok=True)
        descriptor = os.open(os.path.join(self.root, "usage"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock
            os.close(descriptor)

    def _count_usage(self) -> int:
        """Return the total size of the entries and the running downloads, and remove abandoned downloads."""
        usage = 0
        for directory, _, names in os.walk(self.root):
            if directory == self.root:
                continue
            for path in (os.path.join(directory, name) for name in names):
                if path.endswith(_PART_SUFFIX) and not _is_locked(path):
                    os.unlink(path)
                else:
                    usage += os.path.getsize(path)
        return usage

    def _has_space(self, usage: int, size: int) -> bool:
        if self._max_bytes is not None and usage + size > self._max_bytes:
            return False
        disk = shutil.disk_usage(self.root)
        return disk.free - size >= min(disk.total * _MIN_FREE_FRACTION, _MAX_RESERVED_FREE_BYTES)


def _hash_text(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _read_usage(descriptor: int) -> int:
    text = os.pread(descriptor, _USAGE_FILE_BYTES, 0).strip()
    return int(text) if text.isdigit() else 0


def _write_usage(descriptor: int, usage: int) -> None:
    os.pwrite(descriptor, str(usage).ljust(_USAGE_FILE_BYTES).encode(), 0)


def _is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove_versions(entry_path: str) -> int:
    """Remove all files for the URL of `entry_path`, except running downloads. Return their total size."""
    directory, entry_name = os.path.split(entry_path)
    if not os.path.isdir(directory):
        return 0
    url_hash = entry_name.partition(".")[0]
    removed_bytes = 0
    for name in os.listdir(directory):
        path = os.path.join(directory, name)
        if name.startswith(url_hash) and not (name.endswith(_PART_SUFFIX) and _is_locked(path)):
            removed_bytes += os.path.getsize(path)
            os.unlink(path)
    return removed_bytes
