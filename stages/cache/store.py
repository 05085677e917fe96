"""The records of one loader's cache stage, in a directory or in memory.

A record is an encoded sample, and a segment is an append-only file of records.
Methods that acquire the lock may block, and must not be called on the engine's thread.
"""

import errno
import os
import threading
from contextlib import suppress

import numpy as np

from pipeline.extension import POSITION, SALT, FileLog, IntArray, Keys, get_available_memory, logger
from stages.cache.codec import Codec, EncodedSample
from stages.cache.directory import CacheDirectory
from stages.cache.index_file import SkippedSamples
from stages.cache.segment import Segment, SegmentRecord, SegmentWriter

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)

# An index row has the sample's key (source, position, salt), its position in the cache, and its record's offset.
KEY_COLUMNS = slice(3)
POSITION_COLUMN = 3
OFFSET_COLUMN = 4
_COLUMN_COUNT = 5

_MAX_SEGMENT_BYTES = 2**28  # limits the unpublished data that a killed process loses
_MEMORY_CHECK_INTERVAL_BYTES = 2**24
_OFFSET_BITS = 44


class Store:
    """Appends records to segments in `directory`, or in memory if it is None."""

    def __init__(self, directory: CacheDirectory | None) -> None:
        self.codec = directory.codec if directory else Codec(allows_pickle=True)
        self.is_on_disk = directory is not None
        self._directory = directory
        self.file_log: FileLog | None = None  # for the upstream stages of a disk cache
        self._is_writable = True
        self._lock = threading.RLock()
        self._segments: list[Segment] = []
        self._writer: SegmentWriter | None = None
        self._unpublished_rows: list[IntArray] = []
        self._next_memory_check_bytes = 0

    def disable_writes(self, cause: OSError) -> None:
        self._is_writable = False
        logger.warning(
            "the cache has stopped growing, so the remaining samples are recomputed in each epoch: %s", cause
        )

    def load_new_segments(self) -> None:
        """Use the segments that other processes have published."""
        raise NotImplementedError

    def commit_records(self) -> None:
        """Make the records of an incomplete pass durable, if they are usable without the rest."""

    def close(self) -> None:
        with self._lock:
            self._is_writable = False
            if self._writer:
                self._writer.close()
            for segment in self._segments:
                segment.release_file()
            if self._directory:
                self._directory.close()

    def _write_records(
        self, keys: Keys, positions: IntArray, encoded_samples: list[EncodedSample]
    ) -> IntArray | None:
        """Append to the open segment and return the new index rows, or None if there is no space."""
        if not self._is_writable:
            return None
        try:
            writer = self._open_writer()
            if self._directory is None:
                self._check_available_memory(writer.size)
            offsets = np.array(writer.write_records(encoded_samples), np.int64)
        except OSError as error:
            if error.errno not in (*NO_SPACE_ERRNOS, errno.ENOENT):  # or the directory has been removed
                raise
            self.disable_writes(error)
            return None
        index_rows = np.column_stack([keys, positions, offsets])
        self._unpublished_rows.append(index_rows)
        return index_rows

    def _open_writer(self) -> SegmentWriter:
        """Return the writer of the open segment, after starting a segment if there is none."""
        if self._writer is None:
            self._next_memory_check_bytes = 0
            if self._directory:
                self._writer = self._directory.create_writer()
            else:
                self._writer = SegmentWriter(None, self.codec)
        return self._writer

    def _check_available_memory(self, stored_bytes: int) -> None:
        if stored_bytes < self._next_memory_check_bytes:
            return
        self._next_memory_check_bytes = stored_bytes + _MEMORY_CHECK_INTERVAL_BYTES
        if get_available_memory(stored_bytes) < 0:
            raise OSError(errno.ENOMEM, "available memory is low")

    def _publish_segment(self, skipped: SkippedSamples | None) -> IntArray:
        """Return the index rows written since the last call. On disk, also close and publish the segment."""
        index_rows = np.concatenate([np.empty((0, _COLUMN_COUNT), np.int64), *self._unpublished_rows])
        self._unpublished_rows = []
        writer = self._writer
        if self._directory and writer:
            self._writer = None
            try:
                self._directory.publish_segment(writer, index_rows, skipped)
            except OSError as error:
                if self._is_writable:
                    self.disable_writes(error)
            finally:
                writer.close()
        return index_rows


class IndexedStore(Store):
    """The samples of a random-access pipeline of length `size`, by position."""

    def __init__(self, directory: CacheDirectory | None, size: int) -> None:
        super().__init__(directory)
        # An address is `(segment number << _OFFSET_BITS) + offset`. Numbers start at 1, so 0 is a missing sample.
        self._addresses = np.zeros(size, np.int64)
        self._keys = np.zeros((size, 3), np.int64)  # after `mix`, they differ from the requested keys

    def load_new_segments(self) -> None:
        """Index the segments that other processes have published."""
        if self._directory is None:
            return
        with self._lock:
            for published in self._directory.load_new_segments():
                self._index_records(published.segment, published.index.rows)

    def find_missing_rows(self, positions: IntArray) -> IntArray:
        """Return the indices of the `positions` that have no record."""
        return np.flatnonzero(self._addresses[positions] == 0)

    def get_records(self, positions: IntArray) -> list[object]:
        """Return a `SegmentRecord` for each of `positions`, or None where the sample is missing."""
        segment_numbers, offsets = np.divmod(self._addresses[positions], 1 << _OFFSET_BITS)
        segments = self._segments
        return [
            SegmentRecord(segments[number - 1], offset) if number else None
            for number, offset in zip(segment_numbers.tolist(), offsets.tolist(), strict=True)
        ]

    def get_sample_keys(self, requested_keys: Keys) -> Keys:
        """Return the keys that the requested samples would have without a cache."""
        keys = self._keys[requested_keys[:, POSITION]]
        keys[:, SALT] ^= requested_keys[:, SALT]
        return keys

    def set_sample_keys(self, keys: Keys, positions: IntArray) -> None:
        """Store the `keys` of samples that have no record."""
        with self._lock:
            self._keys[positions] = keys

    def add_records(self, keys: Keys, positions: IntArray, encoded_samples: list[EncodedSample]) -> bool:
        """Return whether the records were stored. Their `keys` are stored in either case."""
        with self._lock:
            self._keys[positions] = keys
            index_rows = self._write_records(keys, positions, encoded_samples)
            if index_rows is None:
                return False
            assert self._writer
            self._index_records(self._writer.segment, index_rows)
            if self._writer.size > _MAX_SEGMENT_BYTES:
                self.commit_records()
            return True

    def commit_records(self) -> None:
        """Make the records added so far durable, and visible to other processes."""
        with self._lock:
            if self._unpublished_rows:
                self._publish_segment(SkippedSamples())

    def close(self) -> None:
        self.commit_records()
        super().close()

    def _index_records(self, segment: Segment, index_rows: IntArray) -> None:
        if segment not in self._segments:
            self._segments.append(segment)
        segment_number = self._segments.index(segment) + 1
        positions = index_rows[:, POSITION_COLUMN]
        self._keys[positions] = index_rows[:, KEY_COLUMNS]
        self._addresses[positions] = (segment_number << _OFFSET_BITS) + index_rows[:, OFFSET_COLUMN]


class SequentialStore(Store):
    """One complete pass over a stream, in a single segment."""

    def __init__(self, directory: CacheDirectory | None) -> None:
        super().__init__(directory)
        self.index_rows: IntArray | None = None  # None until a pass is complete
        self.skipped = SkippedSamples()  # by the complete pass
        self._recording_token: object = None

    def load_new_segments(self) -> None:
        """Use a pass that another process has published, unless this store is complete."""
        with self._lock:
            if self.index_rows is not None or self._directory is None:
                return
            if segments := self._directory.load_new_segments():
                published = min(segments, key=lambda published: len(published.index.skipped.retry_keys))
                self._segments = [published.segment]
                self.index_rows = published.index.rows
                self.skipped = published.index.skipped

    def get_records(self, offsets: IntArray) -> list[SegmentRecord]:
        return [SegmentRecord(self._segments[0], offset) for offset in offsets.tolist()]

    def start_recording(self, token: object) -> None:
        """Discard any incomplete pass. From now on, calls with another `token` are ignored."""
        with self._lock:
            self._discard_segment()
            self._recording_token = token

    def add_records(self, token: object, keys: Keys, encoded_samples: list[EncodedSample]) -> None:
        with self._lock:
            if token is not self._recording_token:
                return
            index_rows = self._write_records(keys, keys[:, POSITION], encoded_samples)
            if index_rows is None:
                self._discard_segment()

    def finish_recording(self, token: object, skipped: SkippedSamples, *, is_shared: bool) -> None:
        """Replace any earlier pass. Other loaders can use this one only if `is_shared`."""
        with self._lock:
            if token is self._recording_token and self._is_writable:
                if self._directory and is_shared:
                    self._directory.unpublish_segments(self._segments)
                self._segments = [self._writer.segment] if self._writer else []
                self.index_rows = self._publish_segment(skipped if is_shared else None)
                self.skipped = skipped

    def cancel_recording(self, token: object) -> None:
        with self._lock:
            if token is self._recording_token:
                self._discard_segment()

    def close(self) -> None:
        with self._lock:
            self._discard_segment()
            super().close()

    def _discard_segment(self) -> None:
        writer = self._writer
        self._writer = None
        self._unpublished_rows = []
        if writer is None:
            return
        writer.close()
        if self._directory:
            with suppress(OSError):
                os.unlink(writer.segment.path)
