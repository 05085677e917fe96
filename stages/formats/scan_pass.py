"""One pass of a streamed file source: this rank's share, read in sequence or interleaved.

The source's state entry is a `ResumePosition` if it reads whole files in sequence. Otherwise it is a dict with
"ranges", which says whether the share is a range of records, and "streams", with a `StreamEntry` for each stream.
"""

import os
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

from pipeline.extension import CheckpointMismatch, ChunkStream, Options, StageContext, State, hash_values
from stages.formats.base import BLOCK_BYTES, Format, RowGroups
from stages.formats.buffer_pool import get_shared_pool
from stages.formats.change_detector import ChangeDetector
from stages.formats.file_parts import FilePart, divide_parts, read_row_groups, split_at_row_groups
from stages.formats.file_reader import FileScan, ReadLimits, ResumePosition
from stages.formats.file_sharding import FileSharder, RankShare
from stages.formats.interleaving import StreamEntry, interleave_streams, read_single_stream
from stages.formats.part_reader import read_in_sequence
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning

# These three values decide the order of records, so a change would break saved states.
_MIN_SLICES_PER_BUFFER = 4
_MAX_DECODER_BYTES = 128 * 2**20  # of all open row groups together
_MIN_ROW_GROUP_STREAM_COUNT = 2

_READ_AHEAD_BYTES = 2 * BLOCK_BYTES  # of each file that is read in sequence
_INTERLEAVED_BLOCK_BYTES = 4 * BLOCK_BYTES  # of one block of every stream together
_MIN_BLOCK_BYTES = 2**16
_MAX_SHARING_PARTITION_COUNT = 16  # more partitions than this are assumed to be on several ranks
_MAX_LOCAL_THREAD_COUNT = 8
_START_ENTRY: StreamEntry = [0, 0, [], 0, 0]


@dataclass(frozen=True)
class ScanPass:
    format: Format
    listing: Listing
    partitioning: Partitioning
    options: Options
    sharder: FileSharder
    context: StageContext

    async def read_chunks(self) -> ChunkStream:
        context = self.context
        reads_footers = self.format.has_row_groups and context.source_hints.open_file_count > 1
        if reads_footers or self.sharder.uses_ranges(context):
            share, streams = await context.run_blocking(self._plan_streams, pool_name="plan")
        else:
            share, streams = self._plan_streams()
        iter_unread_blocks = None
        if self.sharder.may_defer_reads(context):
            plan_reads = partial(self.sharder.plan_deferred_reads, context, self.partitioning)
            iter_unread_blocks = await context.run_blocking(plan_reads, pool_name="plan")
        entries = self._load_entries(share, len(streams))
        limits = self._choose_limits(len(streams))
        opener = self.listing.make_opener(
            self._list_prefetched_files(streams, entries),
            limits.download_bytes,
            context,
            self.format.reads_whole_files,
        )
        scan = FileScan(
            self.format,
            self.listing,
            self.partitioning,
            opener,
            ChangeDetector(self.listing),
            share.record_ranks,
            self.options.skips_failures,
            context,
            limits,
            {},
            iter_unread_blocks,
        )
        make_state = partial(_make_state, context.state_key, share.record_count is not None)
        if len(streams) > 1:
            hints = context.source_hints
            slice_length = max(hints.shuffle_capacity // max(len(streams), _MIN_SLICES_PER_BUFFER), 1)
            chunks = interleave_streams(scan, streams, entries, slice_length, make_state)
        elif share.record_count is not None:
            chunks = read_single_stream(scan, streams[0], entries[0], make_state)
        else:
            chunks = read_in_sequence(scan, streams[0], ResumePosition(*entries[0][1:]))

        record_count = sum(entry[0] for entry in entries)
        buffer_pool = get_shared_pool()  # keeps the read buffers for the next file
        with closing(opener):
            async with aclosing(chunks):
                async for chunk in chunks:
                    record_count += len(chunk)
                    yield chunk
        del buffer_pool
        if share.record_count not in (None, record_count) and not self.options.skips_failures:
            raise OSError(
                f"this rank read {record_count:,} records where the index has {share.record_count:,}: "
                "a file has changed since it was counted, so create the source again"
            )

    def _plan_streams(self) -> tuple[RankShare, list[list[FilePart]]]:
        """Return this rank's share, and the parts of each of the one or more streams that read it."""
        context = self.context
        share = self.sharder.get_share(context)
        parts = share.parts
        stream_count = context.source_hints.open_file_count
        if stream_count == 1 or context.request.keeps_format_1_order or not parts:
            return share, [parts]
        first_groups = self._read_row_groups(parts[0])
        if first_groups:
            max_stream_count = _MAX_DECODER_BYTES // max(first_groups.decoder_bytes, 1)
            stream_count = min(stream_count, max(max_stream_count, _MIN_ROW_GROUP_STREAM_COUNT))
        # A skipped read failure loses the rest of a file, which can't be repeated on resume for a part of it.
        if len(parts) >= stream_count or not self.format.has_row_groups or self.options.skips_failures:
            return share, [parts[start::stream_count] for start in range(min(stream_count, len(parts)))]
        groups = chain([first_groups], map(self._read_row_groups, parts[1:]))
        parts = list(chain.from_iterable(map(split_at_row_groups, parts, groups, strict=True)))
        start = hash_values(context.seed) % len(parts)  # so that each pass starts at other row groups
        return share, divide_parts(parts[start:] + parts[:start], stream_count)

    def _read_row_groups(self, part: FilePart) -> RowGroups | None:
        try:
            return read_row_groups(self.format, self.listing, part.file_index)
        except OSError:
            if self.options.skips_failures:
                return None  # reading the file's records reports it
            raise

    def _load_entries(self, share: RankShare, stream_count: int) -> list[StreamEntry]:
        """Return the entry at which each stream starts."""
        saved = self.context.get_saved_state(None)
        if saved is None:
            return [_START_ENTRY] * stream_count
        if isinstance(saved, list):
            saved = {"ranges": False, "streams": [[0, *saved]]}
        saved_layout = _describe_layout(saved["ranges"], len(saved["streams"]))
        layout = _describe_layout(share.record_count is not None, stream_count)
        if saved_layout != layout:
            raise CheckpointMismatch(
                f"the state was saved while {self.format.kind} read {saved_layout}, and it now reads {layout}: "
                "restore index= and the later stages, or continue with set_epoch(loader.epoch + 1)"
            )
        entries: list[StreamEntry] = saved["streams"]
        return entries

    def _choose_limits(self, stream_count: int) -> ReadLimits:
        """Divide the source's memory and threads among its open files."""
        max_bytes = self.context.max_buffer_bytes
        thread_count = self.options.concurrency or self.listing.default_concurrency
        if not self.context.allows_read_ahead:
            thread_count = 1
        block_bytes = self._choose_block_bytes(stream_count)
        if stream_count == 1:
            file_bytes = max_bytes // thread_count
            return ReadLimits(thread_count, min(file_bytes, _READ_AHEAD_BYTES), file_bytes // 2, block_bytes)
        if self.options.concurrency is None and not self.listing.is_remote:
            thread_count = min(os.process_cpu_count() or 1, _MAX_LOCAL_THREAD_COUNT)
        elif self.options.concurrency is None:
            thread_count = stream_count  # they mostly wait for downloads
        file_bytes = max_bytes // stream_count
        return ReadLimits(thread_count, min(file_bytes, block_bytes // 2), file_bytes // 2, block_bytes)

    def _choose_block_bytes(self, stream_count: int) -> int:
        # Each partition has its own open files. The count is that of all ranks, so that the records before a
        # damaged block are the same on every world size.
        partition = self.context.request.ranks
        partition_count = min(partition.world_size, _MAX_SHARING_PARTITION_COUNT) if partition else 1
        block_bytes = _INTERLEAVED_BLOCK_BYTES // (stream_count * partition_count)
        return min(max(block_bytes, _MIN_BLOCK_BYTES), BLOCK_BYTES)

    def _list_prefetched_files(self, streams: list[list[FilePart]], entries: list[StreamEntry]) -> list[int]:
        """Return the indices of the remaining files, in about the order in which they are opened."""
        if not self.context.allows_read_ahead or not self.listing.is_remote:
            return []
        remaining = [parts[entry[1] :] for parts, entry in zip(streams, entries, strict=True)]
        file_indices = [part.file_index for part in chain.from_iterable(zip_longest(*remaining)) if part]
        get_values = self.partitioning.get_values
        paths = self.listing.paths
        return [index for index in file_indices if self.format.can_match_partition(get_values(paths[index]))]


def _make_state(state_key: str, has_ranges: bool, entries: list[StreamEntry]) -> State:
    return {state_key: {"ranges": has_ranges, "streams": entries}}


def _describe_layout(has_ranges: bool, stream_count: int) -> str:
    share = "a range of records" if has_ranges else "whole files"
    return f"{share}, {stream_count} at a time"
