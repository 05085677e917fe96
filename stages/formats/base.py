"""The interface that a file format implements. `scan` provides the rest of a file source."""

import gzip
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.extension import IntArray, Samples
from stages.formats.input_file import BLOCK_BYTES as BLOCK_BYTES
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning, PartitionValue

# A format-specific resume position in one file; () is the start. Checkpoints store cursors.
type Cursor = tuple[int, ...]

MAX_RECORD_BYTES = 2**30


class Block(NamedTuple):
    """Consecutive records of one file. Adjacent blocks may have the same cursor."""

    cursor: Cursor  # reading from this cursor restarts at the first block that has the same cursor
    records: Samples
    positions: IntArray  # of each record, in `Format.position_unit`
    nbytes: int
    column_types: Mapping[str, str] | None = None  # must be equal in all files of a source


@dataclass(slots=True)
class CorruptRecord:
    """Placeholder for a record that could not be read."""

    error: BaseException


def make_error_block(cursor: Cursor, position: int, error: BaseException) -> Block:
    """Return a block of one `CorruptRecord`. The format may yield more blocks after it."""
    return Block(cursor, [CorruptRecord(error)], np.array([position]), 0)


def find_corrupt_record(records: Samples) -> CorruptRecord | None:
    """Return the record of a block from `make_error_block`, or None for any other block."""
    if isinstance(records, list) and isinstance(records[0], CorruptRecord):
        return records[0]
    return None


class RecordRanges(NamedTuple):
    """The byte ranges of consecutive records of one file. A corrupt record is listed like any other."""

    ranges: IntArray  # (m, 2): the start and the stop of each range, in the order of the records
    range_counts: IntArray | None  # the number of ranges of each record, at least 1; None if each has one
    positions: IntArray  # of each record, in `Format.position_unit`
    has_scattered_records: bool = False  # whether a stream splits a record, because its ranges are apart


class RecordCount(NamedTuple):
    """The result of counting a file that has no random access."""

    record_count: int
    has_scattered_records: bool = False  # as in `RecordRanges`


# Converts records to samples, given the bytes of each record's ranges, and each record's position.
type RecordParser = Callable[[list[list[bytes]], IntArray], Samples]


def is_corruption_error(error: Exception) -> bool:
    """Return whether `error` is caused by a file's content, so that every read of the file would raise it."""
    if isinstance(error, OSError):
        return isinstance(error, gzip.BadGzipFile) or str(error) == "Invalid data stream"  # from `bz2`
    return not isinstance(error, MemoryError | ImportError | RuntimeError)


def count_block_records(file: InputFile, blocks: Iterator[Block | RecordRanges]) -> int:
    """Return the number of records in `blocks`, plus 1 if the rest of `file` is corrupt."""
    record_count = 0
    try:
        for block in blocks:
            record_count += len(block.positions)
        file.verify_checksum()
    except Exception as error:
        if not is_corruption_error(error):
            raise
        record_count += 1
    return record_count


class RowGroups(NamedTuple):
    """The parts of a file that can be read separately."""

    cursors: list[Cursor]
    positions: list[int]  # of the first record of each
    decoder_bytes: int  # the estimated memory of reading one, besides its blocks


class Format:
    """Splits a file into records, and converts records to samples."""

    kind = ""  # the source's name, which is part of its stage id
    position_unit = "byte"  # the unit of `Block.positions`: "byte", "line" or "row"
    reads_whole_files = True  # False if only some byte ranges are needed, as for some columns of Parquet
    has_load_step = False  # whether records need `load_record`, which runs in the next stage's workers
    is_table = False  # whether samples get the columns that Hive partition directories define
    accepts_empty_files = True
    index_reads_whole_files = True  # False if indexing needs only some byte ranges, such as a footer
    index_depends_on_settings = True  # False if `get_settings` affects only the parsing of records
    has_row_groups = False  # whether a footer lists them, which also makes counting fast
    has_consecutive_positions = False  # whether each record's position is its index in the file

    def inspect_files(self, listing: Listing, partitioning: Partitioning) -> None:
        """Infer what must be equal for all files, ranks and epochs. Runs once, when the source is created."""

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        """Return whether a disk cache written by release 0.1.0 holds the samples that `listing` gives now."""
        return True

    def get_settings(self) -> dict[str, object]:
        """Return the arguments that determine the samples, as JSON values. Checkpoints store them."""
        return {}

    def can_match_partition(self, partition_values: Mapping[str, PartitionValue]) -> bool:
        """Return False if a file with `partition_values` has no records to read, so that it is not opened."""
        return True

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        """Yield the blocks of `file` from `cursor` on. Runs on a thread; an exception ends the file."""
        raise NotImplementedError

    def read_row_groups(self, file: InputFile) -> RowGroups | None:
        """Return the row groups of `file`, or None if it can only be read from its start."""
        return None

    def make_cursor(self, offset: int, position: int) -> Cursor:
        """Return the cursor of the record that `scan_records` found at byte `offset`, with `position`."""
        if self.position_unit == "byte":
            return (position,)
        return (offset, position)

    def load_record(self, record: Any) -> object:
        """Convert one record to a sample."""
        return record

    def load_records(self, records: Samples) -> Samples | None:
        """Convert many records at once. If this returns None or raises, `load_record` is used for each."""
        if self.has_load_step:
            return None
        return records

    def count_records(self, file: InputFile) -> RecordCount:
        """Return the number of records that a stream has for `file`. A corrupt record counts as one.

        So does the unreadable rest of a corrupt file. If this method raises for corruption, the count is 1.
        """
        return RecordCount(count_block_records(file, self.read_blocks(file, ())))

    def correct_compression(self, file: InputFile) -> None:
        """Set `file.compression` if its signature is misleading in this format. Runs before a file is indexed."""

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges] | None:
        """Return the byte ranges of the records of an uncompressed file, or None if it has no random access.

        The iterator runs on a thread. If it raises for corruption, the index keeps the earlier records,
        followed by one corrupt record that reports the exception.
        """
        return None

    def make_record_parser(self, file: InputFile) -> RecordParser:
        """Return the parser for the ranges that `scan_records` found in `file`.

        The parser is kept after `file` is closed, and several threads may call it. It returns the samples
        that a stream has, as `Columns` if it can. It raises if a record is corrupt, and is then called for
        each record separately.
        """
        raise NotImplementedError


def start_record_scan(format: Format, file: InputFile) -> Iterator[RecordRanges] | None:
    """Return the byte ranges of the records of `file`, or None if it is compressed or has no random access."""
    format.correct_compression(file)
    if file.compression:
        return None
    return format.scan_records(file)
