"""Streaming references to records instead of their content, so that a rank reads only those that `shard` keeps.

The references have the keys and the resume states of the records, so the order and the checkpoints are unaffected.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from stages.formats.base import Block, Format, start_record_scan
from stages.formats.extents import EXTENT_BLOCK_BYTES, Extent
from stages.formats.index.source_index import SourceIndex
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing

_MIN_MEAN_RECORD_BYTES = 4096  # the kernel reads whole pages, so skipping smaller records saves no I/O


class UnreadRecord(NamedTuple):
    file_index: int
    position: int  # in `Format.position_unit`
    extent: Extent


def has_large_records(format: Format, file: InputFile) -> bool:
    """Return whether `file` has random access, and its first records are worth reading separately."""
    scan = start_record_scan(format, file)
    if scan is None:
        return False
    ranges = next(scan).ranges
    return bool(np.diff(ranges).mean() >= _MIN_MEAN_RECORD_BYTES)


def has_contiguous_records(index: SourceIndex) -> bool:
    """Return whether every record is one byte range. If not, only a sequential read reports the right errors."""
    return all(map(index.has_single_ranges, range(len(index.counts))))


def iter_unread_blocks(
    format: Format, listing: Listing, index: SourceIndex, file_index: int, start_index: int
) -> Generator[Block]:
    """Yield blocks of `UnreadRecord` for a local file, from its record `start_index` on."""
    file_bytes, modification_time = index.versions[file_index]
    identity = (listing.paths[file_index], file_bytes, int(modification_time))
    record_count = int(index.counts[file_index])
    first_record = int(index.counts[:file_index].sum())
    block_length = max(EXTENT_BLOCK_BYTES * record_count // max(file_bytes, 1), 1)
    for block_start in range(start_index, record_count, block_length):
        record_indices = np.arange(block_start, min(block_start + block_length, record_count))
        ranges, _, positions, _ = index.get_ranges(first_record + record_indices)
        records = [
            UnreadRecord(file_index, position, Extent(identity, start, stop - start))
            for position, (start, stop) in zip(positions.tolist(), ranges.tolist(), strict=True)
        ]
        cursor = format.make_cursor(records[0].extent.offset, records[0].position)
        yield Block(cursor, records, positions, int(np.diff(ranges).sum()))
