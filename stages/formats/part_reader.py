"""Reading parts of files in the background, with bounded read-ahead."""

from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice

from pipeline.extension import Channel, Chunk, ChunkStream
from stages.formats.file_parts import FilePart
from stages.formats.file_reader import FileScan, ResumePosition, ThreadedChunkReader, iter_file_chunks

_READ_AHEAD_CHUNK_COUNT = 4


class PartReader:
    """A background task that reads `parts`, from `start` to the ordinal `stop`, into a channel."""

    def __init__(self, scan: FileScan, parts: list[FilePart], start: ResumePosition, stop: int) -> None:
        context = scan.context
        self._scan = scan
        self._file_index = 0  # of the file that is being read
        self._column_types: deque[dict[str, str]] = deque()  # of the file of each chunk that is not taken
        capacity = _READ_AHEAD_CHUNK_COUNT if context.allows_read_ahead else 0
        self._channel = Channel(capacity, scan.limits.read_ahead_bytes, counts_chunks=True)
        run_blocking = partial(
            context.run_blocking,
            describe_sample=self._get_file_name,
            thread_count=scan.limits.thread_count,
            pool_name=str(scan.limits.thread_count),  # a pool keeps the size with which it was created
        )
        reader = ThreadedChunkReader(self._iter_chunks(parts, start, stop))
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(closing(reader))
        self._exit_stack.enter_context(
            context.run_in_background(self._channel.fill_from, reader.read_chunks(run_blocking))
        )

    def _get_file_name(self) -> str:
        return self._scan.listing.get_name(self._file_index)

    def _iter_chunks(self, parts: list[FilePart], start: ResumePosition, stop: int) -> Generator[Chunk]:
        for position in _iter_start_positions(start, stop):
            part = parts[position.file_ordinal]
            self._file_index = part.file_index
            column_types: dict[str, str] = {}
            with closing(iter_file_chunks(self._scan, part, position, column_types)) as chunks:
                for chunk in chunks:
                    self._column_types.append(column_types)
                    yield chunk

    async def wait_for_chunk(self) -> bool:
        """Wait until `take_chunk` can be called. Return False after the last part, or raise its error."""
        await self._channel.wait_readable()
        return bool(self._channel.chunks or self._channel.get_nowait())

    def take_chunk(self) -> Chunk:
        """Return the next chunk. Raise if its column types differ from those of earlier chunks of the pass."""
        chunk = self._channel.get_nowait()
        assert chunk is not None
        # The reading thread may update the dict meanwhile.
        for name, column_type in self._column_types.popleft().copy().items():
            expected_type = self._scan.column_types.setdefault(name, column_type)
            if column_type != expected_type:
                message = f"column {name!r} is {column_type} here, and {expected_type} in earlier files"
                raise self._scan.context.make_error(TypeError(message), chunk.keys[0])
        return chunk

    def close(self) -> None:
        self._exit_stack.close()


async def read_in_sequence(scan: FileScan, parts: list[FilePart], start: ResumePosition) -> ChunkStream:
    """Yield the records of `parts` in order. Each thread reads one part ahead."""
    positions = (
        position
        for position in _iter_start_positions(start, len(parts))
        if scan.can_match_file(parts[position.file_ordinal].file_index)
    )
    readers: deque[PartReader] = deque()
    try:
        while True:
            for position in islice(positions, scan.limits.thread_count - len(readers)):
                readers.append(PartReader(scan, parts, position, position.file_ordinal + 1))
            if not readers:
                return
            while await readers[0].wait_for_chunk():
                yield readers[0].take_chunk()
            readers.popleft().close()
    finally:
        for reader in readers:
            reader.close()


def _iter_start_positions(start: ResumePosition, stop: int) -> Generator[ResumePosition]:
    """Yield the position at which each part from `start` to the ordinal `stop` is opened."""
    if start.file_ordinal < stop:
        yield start
    yield from map(ResumePosition, range(start.file_ordinal + 1, stop))
