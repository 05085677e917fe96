"""Scanning the data files of a source, several at once, to write its index."""

import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing, suppress
from itertools import islice
from typing import IO, NamedTuple

import numpy as np

from pipeline.extension import DaemonThreadPool, format_exception, logger
from stages.formats.base import BLOCK_BYTES, Format, RecordRanges, is_corruption_error, start_record_scan
from stages.formats.change_detector import FILE_CHANGED_MESSAGE, read_file_version
from stages.formats.compression import has_compression_suffix
from stages.formats.file_reader import UNKNOWN_POSITION
from stages.formats.index.file_format import (
    HAS_OFFSETS,
    HAS_SCATTERED_RECORDS,
    ROW_WORD_COUNT,
    WORD,
    FileEntry,
    IndexFile,
    IndexWriter,
)
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning

_MAX_LOCAL_THREAD_COUNT = 8
_REMOTE_THREAD_COUNT = 8
_REMOTE_BUFFER_BYTES = 4 * BLOCK_BYTES
_SPOOL_BYTES = 2**20  # a larger section waits in an unnamed temporary file
_PROGRESS_INTERVAL_SECONDS = 5.0


class SourceFiles(NamedTuple):
    """The data files of a source, and how they are read."""

    format: Format
    listing: Listing
    partitioning: Partitioning
    versions: list[tuple[int, str]]

    def check_version(self, file_index: int, descriptor: int) -> None:
        """Raise OSError if the open local file differs from the version in `versions`."""
        check_local_version(descriptor, self.versions[file_index])


def check_local_version(descriptor: int, version: tuple[int, str]) -> None:
    """Raise OSError if the open file differs from `version`, an element of `Listing.read_versions`."""
    size, modification_time = read_file_version(descriptor)
    if (size, str(modification_time)) != version:
        raise OSError(f"{FILE_CHANGED_MESSAGE}: create the source again, which updates its index")


class _Section:
    """The section of one data file, buffered until all earlier sections are written."""

    def __init__(self, directory: str) -> None:
        self.record_count = 0
        self.has_offsets = True
        self.has_scattered_records = False
        self.message: str | None = None
        self._pair_count = 0
        self._rows: IO[bytes] = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=directory)  # noqa: SIM115
        self._pairs: IO[bytes] = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=directory)  # noqa: SIM115

    def add_records(self, records: RecordRanges) -> None:
        ranges, range_counts, positions, has_scattered_records = records
        self.has_scattered_records |= has_scattered_records
        rows = np.empty((len(positions), ROW_WORD_COUNT), WORD)
        rows[:, 2] = positions
        if range_counts is None or len(ranges) == len(positions):
            rows[:, :2] = ranges
        else:
            rows[:, 0] = -range_counts
            rows[:, 1] = self._pair_count + range_counts.cumsum() - range_counts
            self._pairs.write(ranges.astype(WORD).tobytes())
            self._pair_count += len(ranges)
        self._rows.write(rows.tobytes())
        self.record_count += len(rows)

    def add_failure(self, error: Exception) -> None:
        """Add the corrupt record that stands for the unreadable rest of the file."""
        self.message = str(error) if isinstance(error, ValueError) else format_exception(error)
        self.add_records(RecordRanges(np.zeros((1, 2), np.int64), None, np.array([UNKNOWN_POSITION])))

    def make_entry(self, digest: bytes) -> FileEntry:
        flags = HAS_OFFSETS * self.has_offsets | HAS_SCATTERED_RECORDS * self.has_scattered_records
        return FileEntry(digest, self.record_count, flags, self.message)

    def iter_buffers(self) -> Iterator[bytes]:
        if not self.has_offsets:
            return
        for stream in (self._rows, self._pairs):
            stream.seek(0)
            while buffer := stream.read(_SPOOL_BYTES):
                yield buffer

    def close(self) -> None:
        for stream in (self._rows, self._pairs):
            with suppress(OSError):  # on a full disk, flushing fails again, but the file is closed
                stream.close()


class IndexBuilder:
    """Scans `files` on threads. Sections that wait to be written are kept in `directory`."""

    def __init__(self, files: SourceFiles, digests: list[bytes], directory: str) -> None:
        self._files = files
        self._digests = digests
        self._directory = directory
        self._is_cancelled = threading.Event()
        self._scanned_bytes = [0] * len(digests)
        self._next_log_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

    def write_index(self, writer: IndexWriter, earlier_indexes: list[IndexFile]) -> None:
        """Write the index. A file that is unchanged since one of `earlier_indexes` is not scanned again."""
        stored_files = {
            digest: (index_file, file_index)
            for index_file in earlier_indexes
            for file_index, digest in enumerate(index_file.entries["digest"].tolist())
        }
        unscanned_indices = (
            index for index, digest in enumerate(self._digests) if digest not in stored_files
        )
        thread_count = min(os.process_cpu_count() or 1, _MAX_LOCAL_THREAD_COUNT)
        if self._files.listing.is_remote:
            thread_count = _REMOTE_THREAD_COUNT
        pool = DaemonThreadPool(thread_count, "headrace-index")
        pending: deque[Future[_Section]] = deque()
        try:
            for file_index, digest in enumerate(self._digests):
                for next_index in islice(unscanned_indices, 2 * thread_count - len(pending)):
                    pending.append(pool.submit(self._scan_file, next_index))
                if digest in stored_files:
                    writer.copy_file(*stored_files[digest])
                    self._scanned_bytes[file_index] = self._files.versions[file_index][0]
                    continue
                with closing(self._wait_for_section(pending[0])) as section:
                    pending.popleft()
                    writer.add_file(section.make_entry(digest), section.iter_buffers())
        finally:
            self._is_cancelled.set()
            for future in pending:
                future.cancel()
                future.add_done_callback(_close_section)
            pool.close(wait=not pending)
        writer.write_trailer()

    def _wait_for_section(self, future: Future[_Section]) -> _Section:
        while True:
            if time.monotonic() >= self._next_log_time:
                self._log_progress()
            if wait([future], self._next_log_time - time.monotonic()).done:
                return future.result()

    def _log_progress(self) -> None:
        # The level is WARNING so that a long wait is explained without any logging configuration.
        logger.warning(
            "indexing %s files: %.1f of %.1f GB scanned",
            self._files.format.kind,
            sum(self._scanned_bytes) / 1e9,
            sum(size for size, _ in self._files.versions) / 1e9,
        )
        self._next_log_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

    def _scan_file(self, file_index: int) -> _Section:
        listing = self._files.listing
        name = listing.get_name(file_index)
        section = _Section(self._directory)
        try:
            # The scan downloads the file anyway. A compressed one may be in the share of another machine.
            if self._files.format.index_reads_whole_files and not has_compression_suffix(name):
                listing.cache_file(file_index)
            with listing.open_file(
                file_index, _REMOTE_BUFFER_BYTES, self._files.format.index_reads_whole_files
            ) as raw_file:
                if not listing.is_remote:
                    self._files.check_version(file_index, raw_file.fileno())
                partition_values = self._files.partitioning.get_values(listing.paths[file_index])
                try:
                    file = InputFile(raw_file, name, listing.get_local_path(file_index), partition_values)
                except EOFError as error:
                    section.add_failure(error)
                    return section
                with closing(file):
                    self._fill_section(section, file, file_index)
                    if not listing.is_remote:
                        self._files.check_version(file_index, raw_file.fileno())
        except BaseException as error:
            section.close()
            error.add_note(f"while indexing {name}")
            raise
        self._scanned_bytes[file_index] = self._files.versions[file_index][0]
        return section

    def _fill_section(self, section: _Section, file: InputFile, file_index: int) -> None:
        format = self._files.format
        try:
            scan = start_record_scan(format, file)
            if scan is None:
                section.has_offsets = False
                section.record_count, section.has_scattered_records = format.count_records(file)
                return
            for records in scan:
                if self._is_cancelled.is_set():
                    raise CancelledError
                section.add_records(records)
                self._scanned_bytes[file_index] = int(records.ranges[-1:].max(initial=0))
        except Exception as error:
            if self._is_cancelled.is_set() or not is_corruption_error(error):
                raise
            section.add_failure(error)


def _close_section(future: Future[_Section]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().close()
