"""A fixed subset of the records of files that have no random access."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.extension import Bitmap, Samples, Signature, iter_block_ranges, take_samples
from stages.formats.base import Block, Cursor, Format
from stages.formats.change_detector import FILE_CHANGED_MESSAGE
from stages.formats.index.builder import check_local_version
from stages.formats.index.source_index import SourceIndex
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing
from stages.storage.partitions import PartitionValue


def _compute_checksum(mask: Bitmap) -> int:
    checksum = 0
    for start, stop in iter_block_ranges(len(mask)):
        checksum = zlib.crc32(np.packbits(mask.unpack_mask(start, stop)).tobytes(), checksum)
    return checksum


class SubsetFormat(Format):
    """Reads the records of `format` at which `mask` is true.

    Its cursor is the number of the file's records before the cursor of `format`, followed by that cursor.

    Args:
        format: The format of the files.
        listing: The files.
        index: Their index.
        mask: One flag for each record of each file, in order.
        selection: The settings that determine `mask`, as JSON values.
    """

    def __init__(
        self,
        format: Format,
        listing: Listing,
        index: SourceIndex,
        mask: Bitmap,
        selection: Signature,
    ) -> None:
        self.kind = format.kind
        self.position_unit = format.position_unit
        self.reads_whole_files = format.reads_whole_files
        self.has_load_step = format.has_load_step
        self.is_table = format.is_table
        self._format = format
        # The mask also depends on the number of records in all files.
        self._selection = selection | {"records": len(mask), "mask": _compute_checksum(mask)}
        self._is_local = not listing.is_remote
        self._mask = mask
        self._file_starts = np.cumulative_sum(index.counts, dtype=np.int64, include_initial=True)
        self.counts = np.diff(mask.count_before(self._file_starts))
        self._versions = index.versions
        self._indices_by_name: dict[str, int] = {}
        for file_index in range(len(self.counts)):
            name = listing.get_name(file_index)
            if name in self._indices_by_name:
                raise ValueError(f"the parts of split would overlap, because {name} is listed twice")
            self._indices_by_name[name] = file_index

    def get_settings(self) -> dict[str, object]:
        settings = self._format.get_settings()
        key = "split"
        while key in settings:
            key = f"split of {key}"
        return settings | {key: self._selection}

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        return False

    def can_match_partition(self, partition_values: Mapping[str, PartitionValue]) -> bool:
        return self._format.can_match_partition(partition_values)

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        file_index = self._indices_by_name[file.name]
        file_start, file_stop = self._file_starts[file_index : file_index + 2].tolist()
        if self._is_local:
            check_local_version(file.raw.fileno(), self._versions[file_index])
        cursor = cursor or (0,)
        stop = cursor[0]
        for block in self._format.read_blocks(file, cursor[1:]):
            start = stop
            stop += len(block.positions)
            if file_start + stop > file_stop:
                raise OSError(FILE_CHANGED_MESSAGE)
            if block.cursor != cursor[1:]:
                cursor = (start, *block.cursor)
            rows = np.flatnonzero(self._mask.unpack_mask(file_start + start, file_start + stop))
            if len(rows):
                nbytes = block.nbytes * len(rows) // (stop - start)
                yield Block(
                    cursor,
                    take_samples(block.records, rows),
                    block.positions[rows],
                    nbytes,
                    block.column_types,
                )

    def load_record(self, record: object) -> object:
        return self._format.load_record(record)

    def load_records(self, records: Samples) -> Samples | None:
        return self._format.load_records(records)
