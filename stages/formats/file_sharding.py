"""Dividing the files of a streamed source among ranks: by ranges of records, or else by whole files."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pipeline.extension import IntArray, Length, PipelineError, PlanContext, Ranks, splitmix64
from stages.formats.base import Format
from stages.formats.file_parts import UNBOUNDED, FilePart, read_row_groups, split_at_row_groups
from stages.formats.file_reader import IterUnreadBlocks
from stages.formats.index.source_index import SourceIndex
from stages.formats.index.unread_records import has_contiguous_records, has_large_records, iter_unread_blocks
from stages.formats.preview import read_first_file
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning

SINGLE_RANK = Ranks(0, 1)
MAX_AUTOMATIC_COUNT_BYTES = 10 * 2**30


class MissingCountsError(PipelineError, ValueError):
    """The ranks need equal steps, and the source does not count its records by itself."""


class RankShare(NamedTuple):
    """What one rank reads in one pass."""

    parts: list[FilePart]  # in reading order
    record_ranks: Ranks = SINGLE_RANK  # the ranks that take turns at the records of each part
    record_count: int | None = None  # set if the share is a range of records


class FileSharder:
    """Computes each rank's share of a source. `get_index` opens the index, and builds it if necessary."""

    def __init__(
        self,
        format: Format,
        listing: Listing,
        is_index_requested: bool,
        get_index: Callable[[int], SourceIndex],
    ) -> None:
        self._format = format
        self._listing = listing
        self._is_index_requested = is_index_requested
        self._get_index = get_index
        self._has_large_records: bool | None = None

    def uses_ranges(self, context: PlanContext) -> bool:
        """Return whether each rank gets a range of records. Raise if ranks would take unequal steps."""
        if _get_ranks(context).world_size == 1 or context.request.keeps_format_1_order:
            return False
        if self._is_index_requested:
            return True
        hints = context.source_hints
        if not hints.is_shard_balanced:
            return False
        if self._counts_automatically:
            return True
        if hints.allows_uneven_ranks:
            return False
        files = f"more than {MAX_AUTOMATIC_COUNT_BYTES / 2**30:g} GiB of files"
        if self._listing.is_remote:
            files = "remote files"
        raise MissingCountsError(
            f"shard() needs record counts to give the ranks equal steps, and {self._format.kind} does not "
            f"count {files} by itself. Pass index=True to the source, which reads the files once on each "
            'machine. Or assign whole files to the ranks with shard(remainder="uneven"), lockstep() or an '
            "endless repeat()"
        )

    @cached_property
    def _counts_automatically(self) -> bool:
        if self._format.has_row_groups:
            return True
        return not self._listing.is_remote and sum(self._listing.get_sizes()) <= MAX_AUTOMATIC_COUNT_BYTES

    def _counts_for_later_shard(self, context: PlanContext) -> bool:
        """Return whether a `shard` that this source can't apply, as after `chain`, needs its length."""
        hints = context.source_hints
        if not hints.is_shard_balanced or hints.allows_uneven_ranks or context.request.keeps_format_1_order:
            return False
        return context.get_world_size() > 1 and self._counts_automatically

    def may_defer_reads(self, context: PlanContext) -> bool:
        """Return whether a `shard` that this source can't apply, as after `repeat`, precedes record loading."""
        if not context.source_hints.is_sharded_before_load or context.get_pushed_down_shard():
            return False
        # After a setting change, file indices differ from those of the op that loads the records.
        if context.request.keeps_format_1_order or context.list_setting_changes():
            return False
        if not self._format.has_load_step or not context.source_hints.is_shard_balanced:
            return False
        return context.get_world_size() > 1 and self._counts_automatically

    def plan_deferred_reads(
        self, context: PlanContext, partitioning: Partitioning
    ) -> IterUnreadBlocks | None:
        """Return the function that yields references to the records, or None to read the files. This blocks."""
        if self._has_large_records is None:
            check_file = partial(has_large_records, self._format)
            self._has_large_records = bool(read_first_file(self._listing, partitioning, check_file))
        if not self._has_large_records:
            return None
        index = self._get_index(context.request.epoch)
        if not has_contiguous_records(index):
            return None
        return partial(iter_unread_blocks, self._format, self._listing, index)

    def infer_length(self, context: PlanContext) -> Length | None:
        """Return the number of records of each rank, or None if the files are not counted."""
        rank, world_size = _get_ranks(context)
        is_counted_whole = world_size == 1 and (
            self._is_index_requested or self._counts_for_later_shard(context)
        )
        if not self.uses_ranges(context) and not is_counted_whole:
            return None
        sizes = _divide_count(self._get_validated_index(context).record_count, world_size)
        if context.source_hints.is_shard_balanced:
            return Length(sizes, rank)
        return Length((sizes[rank],))

    def get_share(self, context: PlanContext) -> RankShare:
        """Return this rank's share of the pass. This blocks if `uses_ranges` is true."""
        ranks = _get_ranks(context)
        file_indices = np.arange(len(self._listing.paths))
        shuffled_indices = splitmix64(file_indices, context.seed).argsort()
        is_shuffled = context.source_hints.shuffle_capacity > 0
        if is_shuffled:
            file_indices = shuffled_indices
        if self.uses_ranges(context):
            return self._select_range(file_indices, ranks, self._get_validated_index(context))
        if len(file_indices) < ranks.world_size:
            return RankShare(list(map(FilePart, file_indices.tolist())), ranks)
        file_indices = file_indices[ranks.rank :: ranks.world_size]
        if not is_shuffled and _reassigns_files(context):
            file_indices = np.sort(shuffled_indices[ranks.rank :: ranks.world_size])
        return RankShare(list(map(FilePart, file_indices.tolist())))

    def _get_validated_index(self, context: PlanContext) -> SourceIndex:
        index = self._get_index(context.request.epoch)
        if context.get_world_size() > 1:
            index.require_adjacent_members(self._listing)
        return index

    def _select_range(self, file_indices: IntArray, ranks: Ranks, index: SourceIndex) -> RankShare:
        sizes = _divide_count(index.record_count, ranks.world_size)
        counts = index.counts[file_indices]
        # The rank's range, relative to the first record of each file.
        starts = sum(sizes[: ranks.rank]) - (counts.cumsum() - counts)
        stops = (starts + sizes[ranks.rank]).clip(0, counts)
        starts = starts.clip(0, counts)
        parts = [
            self._make_part(int(file_indices[row]), int(starts[row]), int(stops[row]), index)
            for row in np.flatnonzero(starts < stops)
        ]
        return RankShare(parts, record_count=sizes[ranks.rank])

    def _make_part(self, file_index: int, start: int, stop: int, index: SourceIndex) -> FilePart:
        """Return the part that has the records from `start` to `stop`, with the nearest known cursor."""
        if stop == index.counts[file_index]:
            stop = UNBOUNDED.stop  # the end of a file has its checksum
        records = range(start, stop)
        if records == UNBOUNDED:
            return FilePart(file_index)
        if self._format.has_consecutive_positions:
            # Bounds by position still hold after a corrupt row group, which becomes a single record.
            part = FilePart(file_index, (), records)
            groups = read_row_groups(self._format, self._listing, file_index) if start else None
            return part._replace(cursor=split_at_row_groups(part, groups)[0].cursor)
        # A tar record with several ranges repeats a name, which only reading from the file's start detects.
        if index.has_single_ranges(file_index):
            return self._locate_records(file_index, records, index)
        return FilePart(file_index, record_indices=records)

    def _locate_records(self, file_index: int, records: range, index: SourceIndex) -> FilePart:
        first_record = int(index.counts[:file_index].sum())
        part = FilePart(file_index)
        if records.start:
            located = index.get_ranges(np.array([first_record + records.start]))
            position = int(located.positions[0])
            cursor = self._format.make_cursor(int(located.ranges[0, 0]), position)
            part = FilePart(file_index, cursor, range(position, UNBOUNDED.stop))
        if records.stop == UNBOUNDED.stop:
            return part
        stop_position = int(index.get_ranges(np.array([first_record + records.stop])).positions[0])
        return part._replace(positions=range(part.positions.start, stop_position))


def _get_ranks(context: PlanContext) -> Ranks:
    return context.get_pushed_down_shard() or SINGLE_RANK


def _divide_count(record_count: int, world_size: int) -> tuple[int, ...]:
    min_size, larger_count = divmod(record_count, world_size)
    return (min_size + 1,) * larger_count + (min_size,) * (world_size - larger_count)


def _reassigns_files(context: PlanContext) -> bool:
    """Return whether this pass assigns whole files at random, although they are not shuffled.

    With a fixed assignment, an endless `repeat` would oversample the rank with the fewest records, and
    `lockstep` would drop the same records in every epoch.
    """
    request = context.request
    hints = context.source_hints
    if request.keeps_format_1_order or hints.needs_stable_order or hints.is_cached or hints.is_zipped:
        return False
    return request.epoch > 0 or any(index for _, index in request.pass_path)
