"""Looking up records in the index of a file source."""

import copy

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import RecordRanges
from stages.formats.index.file_format import HAS_OFFSETS, HAS_SCATTERED_RECORDS, ROW_WORD_COUNT, IndexFile
from stages.storage.listing import Listing


class SourceIndex:
    """The records of all files of a source. A record's global position counts through the files in order.

    Attributes:
        counts: The number of records in each file.
        record_count: Their sum.
        has_offsets: Whether all files have random access, which `get_ranges` requires.
        versions: The size and the tag of each file, as `Listing.read_versions` gave them for this index.
    """

    def __init__(self, file: IndexFile, versions: list[tuple[int, str]], digests: list[bytes]) -> None:
        self.counts: IntArray = file.entries["record_count"].astype(np.int64)
        self.record_count = int(self.counts.sum())
        self.has_offsets = bool((file.entries["flags"] & HAS_OFFSETS).all())
        self.versions = versions
        self.digests = digests
        self._file = file
        self._first_positions = self.counts.cumsum() - self.counts
        self._first_words = file.entries["first_word"].astype(np.int64)

    def with_counts(self, counts: IntArray) -> SourceIndex:
        """Return an index without offsets for a subset of the records, which has `counts` in each file."""
        subset = copy.copy(self)
        subset.counts = counts
        subset.record_count = int(counts.sum())
        subset.has_offsets = False
        return subset

    def find_file_without_offsets(self) -> int:
        """Return the index of the first file that has no random access. `has_offsets` must be false."""
        return int((self._file.entries["flags"] & HAS_OFFSETS).argmin())

    def require_adjacent_members(self, listing: Listing) -> None:
        """Raise ValueError if a stream of a file of `listing` has incomplete samples.

        A stream detects that only at a sample's later members, which a part of the stream may not include.
        """
        file_indices = np.flatnonzero(self._file.entries["flags"] & HAS_SCATTERED_RECORDS)
        if len(file_indices):
            raise ValueError(
                f"{listing.get_name(int(file_indices[0]))} has a sample whose members are not adjacent, so "
                "reading it in sequence gives incomplete samples. Pass index=True, with all files "
                "uncompressed, or create the archive with tar --sort=name"
            )

    def has_single_ranges(self, file_index: int) -> bool:
        """Return whether each record of the file is one indexed byte range, and the file is readable to its end."""
        if not self.has_offsets or self.get_error_message(file_index) is not None:
            return False
        return bool(self._file.entries["word_count"][file_index] == ROW_WORD_COUNT * self.counts[file_index])

    def get_error_message(self, file_index: int) -> str | None:
        """Return the error of the file's last record, if that stands for the unreadable rest of the file."""
        return self._file.messages.get(file_index)

    def find_files(self, positions: IntArray) -> IntArray:
        """Return the index of the file that has each of the global `positions`."""
        return self._first_positions.searchsorted(positions, side="right") - 1

    def get_ranges(self, positions: IntArray) -> RecordRanges:
        """Return the byte ranges of the records at the global `positions`, each within its own file."""
        file_indices = self.find_files(positions)
        first_words = self._first_words[file_indices]
        row_words = first_words + ROW_WORD_COUNT * (positions - self._first_positions[file_indices])
        rows = self._file.read_rows(row_words, ROW_WORD_COUNT)
        has_pairs = rows[:, 0] < 0
        if not has_pairs.any():
            return RecordRanges(rows[:, :2], None, rows[:, 2])
        range_counts = np.where(has_pairs, -rows[:, 0], 1)
        pair_words = first_words + ROW_WORD_COUNT * self.counts[file_indices] + 2 * rows[:, 1]
        first_range_words = np.where(has_pairs, pair_words, row_words)
        first_ranges = range_counts.cumsum() - range_counts
        range_words = np.repeat(first_range_words - 2 * first_ranges, range_counts)
        range_words += 2 * np.arange(len(range_words))
        return RecordRanges(self._file.read_rows(range_words, 2), range_counts, rows[:, 2])
