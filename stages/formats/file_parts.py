"""Parts of files: the units that a rank reads, and that an interleaved read divides among its streams."""

from bisect import bisect_left, bisect_right
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stages.formats.base import Block, Cursor, Format, RowGroups, is_corruption_error
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing

UNBOUNDED = range(2**62)
_FOOTER_BUFFER_BYTES = 2**18


class FilePart(NamedTuple):
    """The records of one file, from `cursor` on, whose position and index are within the given ranges."""

    file_index: int
    cursor: Cursor = ()
    positions: range = UNBOUNDED  # in `Format.position_unit`
    record_indices: range = UNBOUNDED  # counted from `cursor`

    def select_records(self, block: Block, block_start: int) -> range:
        """Return the indices of this part's records in `block`, whose first record has index `block_start`."""
        start, stop = block.positions.searchsorted([self.positions.start, self.positions.stop]).tolist()
        return range(
            max(block_start + start, self.record_indices.start),
            min(block_start + stop, self.record_indices.stop),
        )

    def ends_within(self, block: Block, block_end: int) -> bool:
        """Return whether no block after `block`, which ends before index `block_end`, belongs to this part."""
        return block_end >= self.record_indices.stop or int(block.positions[-1]) + 1 >= self.positions.stop


def read_row_groups(format: Format, listing: Listing, file_index: int) -> RowGroups | None:
    """Return the row groups of a file, or None if it can only be read from its start."""
    if not format.has_row_groups:
        return None
    name = listing.get_name(file_index)
    try:
        with (
            listing.open_file(file_index, _FOOTER_BUFFER_BYTES) as raw_file,
            closing(InputFile(raw_file, name, listing.get_local_path(file_index), {})) as file,
        ):
            return format.read_row_groups(file)
    except Exception as error:
        if is_corruption_error(error):
            return None  # reading the file's records reports it
        error.add_note(f"while reading the footer of {name}")
        raise


def split_at_row_groups(part: FilePart, groups: RowGroups | None) -> list[FilePart]:
    """Return one part for each row group that `part` overlaps."""
    if groups is None or not groups.cursors or part.record_indices != UNBOUNDED:
        return [part]
    first_group = bisect_right(groups.positions, part.positions.start) - 1
    stop_group = bisect_left(groups.positions, part.positions.stop)
    bounds = [part.positions.start, *groups.positions[first_group + 1 : stop_group], part.positions.stop]
    return [
        FilePart(part.file_index, cursor, range(start, stop))
        for cursor, start, stop in zip(groups.cursors[first_group:], bounds, bounds[1:], strict=False)
    ]


def divide_parts(parts: list[FilePart], stream_count: int) -> list[list[FilePart]]:
    """Divide `parts` into up to `stream_count` consecutive runs, and join the adjacent parts of each file."""
    streams = []
    for indices in np.array_split(np.arange(len(parts)), min(stream_count, len(parts))):
        joined_parts: list[FilePart] = []
        for part in parts[indices[0] : indices[-1] + 1]:
            if joined_parts and _are_adjacent(joined_parts[-1], part):
                previous = joined_parts.pop()
                part = previous._replace(positions=range(previous.positions.start, part.positions.stop))
            joined_parts.append(part)
        streams.append(joined_parts)
    return streams


def _are_adjacent(first: FilePart, second: FilePart) -> bool:
    return first.file_index == second.file_index and first.positions.stop == second.positions.start
