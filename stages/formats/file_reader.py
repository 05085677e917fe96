"""Reading one file of a file source as a stream of chunks."""

import threading
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from pipeline.extension import (
    Chunk,
    ChunkStream,
    IntArray,
    Keys,
    Ranks,
    StageContext,
    State,
    format_exception,
    hash_keys,
    make_key_range,
    with_positions,
)
from stages.formats.base import (
    BLOCK_BYTES,
    Block,
    Cursor,
    Format,
    find_corrupt_record,
    make_error_block,
)
from stages.formats.change_detector import ChangeDetector
from stages.formats.file_parts import FilePart
from stages.formats.input_file import InputFile
from stages.storage.listing import FileOpener, Listing
from stages.storage.partitions import Partitioning

# A sample's key is (source, position, salt). Here its position is the file's index, followed by this many bits for
# the record's byte offset, line or row in the file.
RECORD_POSITION_BITS = 40
UNKNOWN_POSITION = (1 << RECORD_POSITION_BITS) - 1  # marks an error that loses the rest of the file

# Yields references to the records of a file, given the file's index and the index of the first record in it.
type IterUnreadBlocks = Callable[[int, int], Generator[Block]]


class ResumePosition(NamedTuple):
    """A file source's state entry, which a checkpoint stores as a list in this order."""

    file_ordinal: int = 0  # in the order in which the files, or their parts, are read
    cursor: Cursor = ()
    record_count: int = 0  # the records of the file before the cursor
    skip_count: int = 0  # the records after the cursor that were already consumed


class ReadLimits(NamedTuple):
    thread_count: int  # for all files together
    # The others apply to each open file.
    read_ahead_bytes: int
    download_bytes: int
    block_bytes: int = BLOCK_BYTES


class FileScan(NamedTuple):
    """What the readers of all files share during one pass."""

    format: Format
    listing: Listing
    partitioning: Partitioning
    opener: FileOpener
    change_detector: ChangeDetector
    record_ranks: Ranks  # selects this rank's records within each file
    skips_failures: bool
    context: StageContext
    limits: ReadLimits
    column_types: dict[str, str]  # of the chunks so far
    iter_unread_blocks: IterUnreadBlocks | None  # if set, it replaces reading the files

    def can_match_file(self, file_index: int) -> bool:
        """Return False if the file's partition directories exclude all of its records."""
        return self.format.can_match_partition(self.partitioning.get_values(self.listing.paths[file_index]))


def format_record_position(format: Format, file_name: str, position: int) -> str:
    """Return the location of the record at `position`, which is in `format.position_unit`, for a message."""
    if position == UNKNOWN_POSITION:
        return file_name
    return f"{format.position_unit} {position} of {file_name}"


def iter_file_chunks(
    scan: FileScan, part: FilePart, start: ResumePosition, column_types: dict[str, str]
) -> Generator[Chunk]:
    """Yield this rank's records of `part` from `start` on, and record the file's `column_types`."""
    context = scan.context
    file_index = part.file_index
    world_size = scan.record_ranks.world_size
    # Each file starts at another rank, so that the first ranks don't get every file's remainder.
    rank_offset = scan.record_ranks.rank - file_index
    resume_index = start.record_count + start.skip_count
    position = start._replace(cursor=tuple(start.cursor) or part.cursor)
    block_end = start.record_count
    if scan.iter_unread_blocks:
        blocks = scan.iter_unread_blocks(file_index, start.record_count)
    else:
        blocks = _iter_blocks(scan, file_index, position.cursor, column_types)
    with closing(blocks):
        for block in _repeat_read_failure(blocks, scan, file_index, start.record_count):
            block_start = block_end
            block_end += len(block.positions)
            if block.cursor != position.cursor:
                position = ResumePosition(start.file_ordinal, block.cursor, block_start)
            if _is_read_failure(block):  # it affects every rank, whichever record it would resume at
                yield _make_failure_chunk(scan, file_index, block, position, block_start)
                return
            selected = part.select_records(block, block_start)
            first_index = max(selected.start, resume_index)
            if first_index < selected.stop:
                keys = _make_keys(context, file_index, block.positions)
                _raise_if_corrupt(scan, block, keys)
                first_index += (rank_offset - first_index) % world_size
                if record_indices := range(first_index, selected.stop, world_size):
                    rows = slice(first_index - block_start, selected.stop - block_start, world_size)
                    get_state_at = partial(_get_state, context.state_key, position, record_indices)
                    nbytes = block.nbytes * len(record_indices) // len(keys)
                    yield Chunk(keys[rows], block.records[rows], get_state_at, nbytes)
            if block_start < block_end and part.ends_within(block, block_end):
                return


def _raise_if_corrupt(scan: FileScan, block: Block, keys: Keys) -> None:
    corrupt_record = find_corrupt_record(block.records)
    if corrupt_record and not scan.skips_failures:
        raise scan.context.make_error(corrupt_record.error, keys[0])


def _make_failure_chunk(
    scan: FileScan, file_index: int, block: Block, position: ResumePosition, record_index: int
) -> Chunk:
    """Return the record that stands for the unreadable rest of a file. The state after it is at the next part."""
    keys = _make_keys(scan.context, file_index, block.positions)
    _raise_if_corrupt(scan, block, keys)
    state_key = scan.context.state_key
    states = [
        _get_state(state_key, position, range(record_index, record_index), 0),
        _get_state(state_key, ResumePosition(position.file_ordinal + 1), range(0), 0),
    ]
    return Chunk(keys, block.records, lambda offset: states[offset].copy())


def _make_keys(context: StageContext, file_index: int, positions: IntArray) -> Keys:
    keys = make_key_range(context.stage_id.source_number, 0, len(positions))
    return with_positions(keys, positions + (file_index << RECORD_POSITION_BITS))


def _is_read_failure(block: Block) -> bool:
    return len(block.positions) == 1 and bool(block.positions[0] == UNKNOWN_POSITION)


def _repeat_read_failure(
    blocks: Iterator[Block], scan: FileScan, file_index: int, record_count: int
) -> Iterator[Block]:
    """Yield `blocks`, which follow `record_count` records of the file.

    If a read failure was skipped before the checkpoint, fail again after the same number of records, so that
    the resumed epoch has the same samples.
    """
    context = scan.context
    # Skipped failures are logged by the op after this source, `LoadOp`, which is the one that drops them.
    log = context.request.skips.find_log(f"{context.state_key}:{scan.format.kind}", context.request.pass_path)
    if log is None:
        yield from blocks
        return
    failure_key = _make_keys(context, file_index, np.array([UNKNOWN_POSITION]))
    key_hash = int(hash_keys(failure_key)[0])
    recorded_count = log.record_counts.get(key_hash)
    for block in blocks:
        corrupt_record = find_corrupt_record(block.records)
        if corrupt_record and _is_read_failure(block):
            if recorded_count is not None and record_count < recorded_count:
                raise context.make_error(corrupt_record.error, failure_key[0])
            log.record_counts[key_hash] = record_count
        elif recorded_count is not None and record_count + len(block.positions) > recorded_count:
            if kept_count := recorded_count - record_count:
                yield block._replace(
                    records=block.records[:kept_count], positions=block.positions[:kept_count]
                )
            error = OSError("the rest of the file could not be read before the checkpoint")
            yield make_error_block(block.cursor, UNKNOWN_POSITION, error)
            return
        record_count += len(block.positions)
        yield block


def _iter_blocks(
    scan: FileScan, file_index: int, cursor: Cursor, column_types: dict[str, str]
) -> Generator[Block]:
    """Yield the blocks of one file. An error that ends the file becomes a final corrupt record."""
    if not scan.can_match_file(file_index):
        return
    listing = scan.listing
    name = listing.get_name(file_index)
    partition_values = scan.partitioning.get_values(listing.paths[file_index])
    local_path = listing.get_local_path(file_index)
    offset_description = "byte 0"
    try:
        with (
            scan.opener.open_file(file_index) as raw_file,
            closing(InputFile(raw_file, name, local_path, partition_values, scan.limits.block_bytes)) as file,
        ):
            try:
                check_unchanged = partial(scan.change_detector.check_file, file_index, raw_file)
                check_unchanged()
                for block in scan.format.read_blocks(file, cursor):
                    check_unchanged()
                    cursor = block.cursor
                    column_types.update(block.column_types or {})
                    yield block
                check_unchanged()
                file.verify_checksum()
            finally:
                offset_description = file.describe_offset()
    except (ValueError, FileNotFoundError, PermissionError) as error:  # their messages need no offset
        yield make_error_block(cursor, UNKNOWN_POSITION, error)
    except Exception as cause:
        read_error = OSError(f"the file can't be read past {offset_description}: {format_exception(cause)}")
        read_error.__cause__ = cause
        yield make_error_block(cursor, UNKNOWN_POSITION, read_error)


def _get_state(state_key: str, position: ResumePosition, record_indices: range, offset: int) -> State:
    """Return the state before sample `offset` of a chunk that holds the file's `record_indices`."""
    next_index = min(record_indices.start + offset * record_indices.step, record_indices.stop)
    skip_count = next_index - position.record_count
    return {state_key: [position.file_ordinal, list(position.cursor), position.record_count, skip_count]}


class ThreadedChunkReader:
    """Advances a blocking generator on other threads. `close` never waits for a read in progress."""

    def __init__(self, chunks: Generator[Chunk]) -> None:
        self._chunks = chunks
        # Holds a chunk only until it is yielded, so that it can be freed during the next read.
        self._ready_chunks: list[Chunk] = []
        self._lock = threading.Lock()
        self._is_closed = False

    async def read_chunks(self, run_blocking: Callable[[Callable[[], bool]], Awaitable[bool]]) -> ChunkStream:
        while await run_blocking(self._read_next_chunk):
            yield self._ready_chunks.pop()

    def _read_next_chunk(self) -> bool:
        try:
            with self._lock:
                self._ready_chunks.extend(islice(self._chunks, 1))
                return bool(self._ready_chunks)
        finally:
            if self._is_closed:
                self.close()

    def close(self) -> None:
        """Close the generator now, or leave that to the thread that is running it."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                self._chunks.close()
            finally:
                self._lock.release()
