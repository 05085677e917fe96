"""Finding the index of a source in the index directory, and building it once for all processes."""

import errno
import glob
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b

from pipeline.extension import logger
from stages.formats.base import Format
from stages.formats.index.builder import IndexBuilder, SourceFiles
from stages.formats.index.file_format import (
    DIGEST_BYTES,
    FORMAT_VERSION,
    IndexFile,
    IndexWriter,
    InvalidIndexError,
    read_index_file,
)
from stages.formats.index.options import get_default_directory
from stages.formats.index.source_index import SourceIndex
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning

_NAME_SUFFIX = f".v{FORMAT_VERSION}.index"
_MAX_RELATED_INDEX_COUNT = 3
_WRITE_ERRNOS = (
    errno.ENOLCK,
    errno.ENOSYS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.ENOTDIR,
    errno.EEXIST,
)


def open_index(
    format: Format, listing: Listing, directory: str | None, partitioning: Partitioning
) -> SourceIndex:
    """Return the index of `listing`. Build it in `directory` if that has no valid, current one.

    Raises:
        OSError: A data file cannot be read, or the index cannot be written.
    """
    files = SourceFiles(format, listing, partitioning, listing.read_versions())
    fingerprints = zip(_get_file_identities(files), files.versions, _read_change_times(listing), strict=True)
    return open_index_of_versions(files, list(map(_hash_value, fingerprints)), directory)


def _read_change_times(listing: Listing) -> list[int | None]:
    """Return each local file's ctime, which also changes if a writer preserves its size and mtime."""
    if listing.is_remote:
        return [None] * len(listing.paths)
    return [os.stat(path).st_ctime_ns for path in listing.paths]


def open_index_of_versions(files: SourceFiles, digests: list[bytes], directory: str | None) -> SourceIndex:
    """Return the index whose files have `digests`. It can be built only while they have `files.versions`."""
    identities = _get_file_identities(files)
    # The name excludes the versions, so that a new index replaces the stale one.
    name = f"{_get_name_prefix(files)}{_hash_value(identities).hex()}{_NAME_SUFFIX}"
    path = os.path.join(directory or get_default_directory(), name)
    index_file = _read_current_index(path, digests)
    if index_file is None:
        try:
            with _lock_index(path):
                index_file = _read_current_index(path, digests) or _build_index(path, files, digests)
        except OSError as error:
            if error.errno not in _WRITE_ERRNOS or _is_data_file(error.filename, files.listing):
                raise
            message = (
                f"the index can't be written to {os.path.dirname(path)} ({error.strerror}): "
                "pass an index_directory= that is writable, has free space and supports file locks"
            )
            raise OSError(error.errno, message) from error
    return SourceIndex(index_file, files.versions, digests)


def _get_name_prefix(files: SourceFiles) -> str:
    """Return the start of the index's name, which stays the same if files are added to the source."""
    listing = files.listing
    data_directory = os.path.dirname(listing.get_local_path(0) or listing.get_name(0))
    return f"{files.format.kind}-{_hash_value(data_directory).hex()[:8]}-"


def _read_related_indexes(files: SourceFiles, directory: str) -> list[IndexFile]:
    """Return the newest valid indexes in `directory` that are likely to have some of `files`."""
    paths = glob.glob(os.path.join(glob.escape(directory), f"{_get_name_prefix(files)}*{_NAME_SUFFIX}"))
    with suppress(FileNotFoundError):  # a user may delete indexes at any time
        paths.sort(key=os.path.getmtime, reverse=True)
    return list(filter(None, map(_read_valid_index, paths[:_MAX_RELATED_INDEX_COUNT])))


def _is_data_file(path: object, listing: Listing) -> bool:
    return any(path == data_path for data_path in listing.paths)


def _get_file_identities(files: SourceFiles) -> list[object]:
    """Return for each file everything but its content that determines its records."""
    listing = files.listing
    format_settings = files.format.get_settings() if files.format.index_depends_on_settings else {}
    settings = [files.format.kind, format_settings, listing.get_signature().get("query")]
    settings_digest = _hash_value(settings)
    return [
        (
            settings_digest,
            listing.get_local_path(index) or listing.get_name(index),
            files.partitioning.get_values(path),
        )
        for index, path in enumerate(listing.paths)
    ]


def _hash_value(value: object) -> bytes:
    return blake2b(ascii(value).encode(), digest_size=DIGEST_BYTES).digest()


def _read_valid_index(path: str) -> IndexFile | None:
    try:
        return read_index_file(path)
    except FileNotFoundError:
        return None
    except (InvalidIndexError, OSError) as error:
        logger.info("the index %s is not used: %s", path, error)
        return None


def _read_current_index(path: str, digests: list[bytes]) -> IndexFile | None:
    """Return the index at `path`, or None if it is missing, invalid, or not for the files with `digests`."""
    index_file = _read_valid_index(path)
    if index_file is None or index_file.entries["digest"].tolist() != digests:
        return None
    return index_file


@contextmanager
def _lock_index(path: str) -> Iterator[None]:
    """Hold the lock for writing the index `path`. The kernel releases it if the process is killed."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if sys.platform == "win32":  # it has no flock, so each process builds its own copy
        yield
        return
    import fcntl

    with open(f"{path}.lock", "ab") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("waiting for another process to build the index %s", path)
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock_file, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock


def _build_index(path: str, files: SourceFiles, digests: list[bytes]) -> IndexFile:
    logger.info("indexing %d %s files into %s", len(digests), files.format.kind, path)
    start_time = time.monotonic()
    directory = os.path.dirname(path)
    # The next build overwrites what a killed one left. On some shared file systems, a lock holds only for one host.
    writer_name = str(os.getpid()) if sys.platform == "win32" else socket.gethostname()
    temporary_path = f"{path}.{_hash_value(writer_name).hex()[:8]}.partial"
    try:
        with open(temporary_path, "wb") as stream:
            builder = IndexBuilder(files, digests, directory)
            builder.write_index(IndexWriter(stream), _read_related_indexes(files, directory))
        index_file = read_index_file(temporary_path)
        os.replace(temporary_path, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
    logger.info("built the index %s in %.1f s", path, time.monotonic() - start_time)
    return index_file
