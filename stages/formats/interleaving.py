"""Merging several streams of file parts, so that a shuffle buffer fills from all of them at once.

The streams take turns, and each turn is a slice of `slice_length` records. Record `i` of stream `s` is therefore
in turn `i // slice_length * stream_count + s`. The order depends on nothing else, such as block sizes, and a
stream that has ended passes its turns.
"""

from collections.abc import Callable
from contextlib import ExitStack, aclosing, closing
from functools import partial
from typing import Any

import numpy as np

from pipeline.extension import Chunk, ChunkStream, IntArray, State, concat_chunks, take_samples
from stages.formats.base import BLOCK_BYTES
from stages.formats.file_parts import FilePart
from stages.formats.file_reader import FileScan, ResumePosition
from stages.formats.part_reader import PartReader, read_in_sequence

_CHUNK_BYTES = 4 * BLOCK_BYTES
_MAX_CHUNK_RECORD_COUNT = 2**16
# A chunk of several rounds must be permuted, which copies each record. A round of this size is a chunk by itself.
_MIN_ROUND_CHUNK_BYTES = 2**20

# The number of records that a stream has yielded, followed by the fields of its `ResumePosition`.
type StreamEntry = list[Any]
# Returns the state of the source, given the entry of each stream.
type MakeState = Callable[[list[StreamEntry]], State]
# Returns a stream's entry after the given number of its records in a chunk.
type _EntryFn = Callable[[int], StreamEntry]


class _Stream:
    """The records of one `PartReader`. An error is kept until its turn comes."""

    def __init__(self, scan: FileScan, parts: list[FilePart], entry: StreamEntry) -> None:
        self.output_count: int = entry[0]
        self.error: Exception | None = None
        self._state_key = scan.context.state_key
        self._get_entry: Callable[[], StreamEntry] = entry.copy
        self._reader = PartReader(scan, parts, ResumePosition(*entry[1:]), len(parts))
        self._chunk: Chunk | None = None  # the rest of the last chunk of the reader
        self._has_ended = False

    async def peek_chunk(self) -> Chunk | None:
        """Return the next records without taking them, or None at the end or at an error."""
        if self._chunk is None and not self._has_ended:
            try:
                if await self._reader.wait_for_chunk():
                    self._chunk = self._reader.take_chunk()
            except Exception as error:
                self.error = error
            self._has_ended = self._chunk is None
        return self._chunk

    async def take_records(self, max_count: int) -> tuple[Chunk | None, _EntryFn]:
        """Take `max_count` records, or fewer if the stream ends."""
        chunks = []
        while max_count > 0 and (chunk := await self.peek_chunk()):
            chunks.append(chunk.slice(0, max_count))
            self._chunk = chunk.slice(max_count) if max_count < len(chunk) else None
            max_count -= len(chunk)
        get_entry = self._get_entry
        if not chunks:
            return None, lambda _: get_entry()
        chunk = concat_chunks(chunks)
        get_entry_at = partial(_get_stream_entry, self._state_key, self.output_count, chunk.get_state_at)
        self.output_count += len(chunk)
        self._get_entry = partial(get_entry_at, len(chunk))
        return chunk, get_entry_at

    def close(self) -> None:
        self._reader.close()


def _get_stream_entry(
    state_key: str, start_count: int, get_state_at: Callable[[int], State], offset: int
) -> StreamEntry:
    """Return a stream's entry at `offset` of a chunk that follows `start_count` records."""
    return [start_count + offset, *get_state_at(offset)[state_key]]


async def read_single_stream(
    scan: FileScan, parts: list[FilePart], entry: StreamEntry, make_state: MakeState
) -> ChunkStream:
    """Yield the records of `parts` in sequence, starting at `entry`."""
    record_count = entry[0]
    async with aclosing(read_in_sequence(scan, parts, ResumePosition(*entry[1:]))) as chunks:
        async for chunk in chunks:
            get_entry_at = partial(
                _get_stream_entry, scan.context.state_key, record_count, chunk.get_state_at
            )
            record_count += len(chunk)
            yield chunk.with_state_fn(partial(_get_single_state, make_state, get_entry_at))


def _get_single_state(make_state: MakeState, get_entry_at: _EntryFn, offset: int) -> State:
    return make_state([get_entry_at(offset)])


async def interleave_streams(
    scan: FileScan,
    parts_by_stream: list[list[FilePart]],
    entries: list[StreamEntry],
    slice_length: int,
    make_state: MakeState,
) -> ChunkStream:
    """Yield the records of all streams in turns, starting at `entries`."""
    with ExitStack() as stack:
        streams = [
            stack.enter_context(closing(_Stream(scan, parts, entry)))
            for parts, entry in zip(parts_by_stream, entries, strict=True)
        ]
        interleaver = _Interleaver(scan, streams, slice_length, make_state)
        while chunk := await interleaver.read_chunk():
            yield chunk


class _Interleaver:
    def __init__(
        self, scan: FileScan, streams: list[_Stream], slice_length: int, make_state: MakeState
    ) -> None:
        self._streams = streams
        self._slice_length = slice_length
        self._make_state = make_state
        self._max_chunk_bytes = min(_CHUNK_BYTES, scan.context.max_buffer_bytes // 4)

    def _get_next_turn(self, stream_index: int) -> int:
        round_index = self._streams[stream_index].output_count // self._slice_length
        return round_index * len(self._streams) + stream_index

    async def read_chunk(self) -> Chunk | None:
        """Return the records of the next turns, or None at the end."""
        heads = [await stream.peek_chunk() for stream in self._streams]
        indices = [index for index, stream in enumerate(self._streams) if heads[index] or stream.error]
        if not indices:
            return None
        indices.sort(key=self._get_next_turn)
        if error := self._streams[indices[0]].error:
            raise error
        stop_turn = self._get_next_turn(indices[0]) + self._count_turns(list(filter(None, heads)))

        chunks = []
        turns = []
        entry_fns = {}
        # The streams that have ended come last. They give no records, but the state needs their entries.
        for index in [*indices, *sorted(set(range(len(heads))) - set(indices))]:
            stream = self._streams[index]
            start = stream.output_count
            round_count = -((index - stop_turn) // len(heads))
            chunk, entry_fns[index] = await stream.take_records(round_count * self._slice_length - start)
            if chunk:
                chunks.append(chunk)
                turns.append(np.arange(start, stream.output_count) // self._slice_length * len(heads) + index)
        return self._merge_chunks(
            chunks, np.concatenate(turns), [entry_fns[key] for key in sorted(entry_fns)]
        )

    def _count_turns(self, heads: list[Chunk]) -> int:
        """Return how many turns make a chunk, given the next records of each stream that has any."""
        record_bytes = max(sum(head.nbytes for head in heads) / sum(map(len, heads)), 1)
        round_length = self._slice_length * len(heads)
        round_count = min(self._max_chunk_bytes / record_bytes, _MAX_CHUNK_RECORD_COUNT) / round_length
        max_round_count = 1
        if round_length * record_bytes < _MIN_ROUND_CHUNK_BYTES:
            # More rounds than the buffered blocks can fill would delay the chunk.
            max_round_count = max(max(map(len, heads)) // self._slice_length, 1)
        return max(int(min(round_count, max_round_count) * len(self._streams)), 1)

    def _merge_chunks(self, chunks: list[Chunk], turns: IntArray, entry_fns: list[_EntryFn]) -> Chunk:
        """Return the records of `chunks` in the order of their `turns`, up to the first error of a stream."""
        merged = concat_chunks(chunks)
        keys = merged.keys
        items = merged.items
        assert items is not None
        failed_turns = [self._get_next_turn(i) for i, stream in enumerate(self._streams) if stream.error]
        last_turn = min(failed_turns, default=turns.max())
        if last_turn < turns.max() or (turns[1:] < turns[:-1]).any():
            rows = turns.argsort(kind="stable")[: np.count_nonzero(turns <= last_turn)]
            turns = turns[rows]
            keys = keys.take(rows, 0)
            items = take_samples(items, rows)
        stream_indices = (turns % len(entry_fns)).astype(np.min_scalar_type(len(entry_fns)))
        get_state_at = partial(_get_state, self._make_state, entry_fns, stream_indices)
        return Chunk(keys, items, get_state_at, merged.estimate_nbytes(len(keys)))


def _get_state(
    make_state: MakeState, entry_fns: list[_EntryFn], stream_indices: IntArray, offset: int
) -> State:
    counts = np.bincount(stream_indices[:offset], minlength=len(entry_fns)).tolist()
    return make_state([get_entry_at(count) for get_entry_at, count in zip(entry_fns, counts, strict=True)])
