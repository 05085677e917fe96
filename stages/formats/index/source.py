"""The ops of a file source with random access.

The source op reads the bytes of the records at the given positions. `_ParseOp` converts them to samples,
and raises the errors of both ops, so that `on_error` applies to all of them. It is fused with the next stage.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.extension import (
    ChunkKernel,
    IntArray,
    Op,
    Options,
    PlanContext,
    ResultOwnership,
    RowKernel,
    SampleContext,
    Samples,
    Signature,
    Trait,
    hash_values,
)
from stages.formats.file_reader import format_record_position
from stages.formats.index.builder import SourceFiles
from stages.formats.index.parsing import ParserCache
from stages.formats.index.range_reading import ReadResult, read_local_records
from stages.formats.index.remote_reading import RemoteRecordReader
from stages.formats.index.source_index import SourceIndex
from stages.formats.index.store import open_index_of_versions
from stages.formats.preview import preview_table
from stages.formats.record_op import RecordConversionOp
from stages.sources.indexed import IndexedSampleOp
from stages.storage.listed_source import IndexedListedSourceOp
from stages.storage.listing import Listing
from stages.transforms.shuffle import shuffle

# The number of remote records in flight is chosen so that they have about this total size.
_REMOTE_BYTES_IN_FLIGHT = 128 * 2**20
_MIN_REMOTE_CONCURRENCY = 4
_MAX_REMOTE_CONCURRENCY = 128


def make_indexed_source_ops(
    files: SourceFiles, index: SourceIndex, directory: str | None, options: Options
) -> tuple[Op, Op]:
    """Return the ops that read `files` through `index`, which has offsets and is stored in `directory`."""
    parse_op = _ParseOp(files, options)
    if files.listing.is_remote:
        return _RemoteReadOp(files, index, directory, options), parse_op
    return _LocalReadOp(files, index, directory, options), parse_op


class _ReadOp(IndexedListedSourceOp, IndexedSampleOp):
    result_ownership = ResultOwnership.AS_INPUT

    def __init__(
        self, files: SourceFiles, index: SourceIndex, directory: str | None, options: Options
    ) -> None:
        self.kind = files.format.kind
        self.options = Options(executor=options.executor, name=options.name)
        self._files = files
        self._index: SourceIndex | None = index
        self._digests = index.digests
        self._directory = directory

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_index": None}

    def get_index(self) -> SourceIndex:
        """Return the index. A worker maps it again, after building it if its machine has none."""
        if self._index is None:
            self._index = open_index_of_versions(self._files, self._digests, self._directory)
        return self._index

    def count_samples(self) -> int:
        return self.get_index().record_count

    def get_listing(self) -> Listing:
        return self._files.listing

    def count_earlier_samples(self, file_indices: IntArray) -> IntArray:
        earlier_counts: IntArray = np.append(0, self.get_index().counts.cumsum())
        return earlier_counts[file_indices]

    def get_signature(self, context: PlanContext) -> Signature:
        sizes_hash = hash_values(*(size for size, _ in self._files.versions))
        signature = super().get_signature(context) | self._files.listing.get_signature()
        return signature | {"sizes": f"{sizes_hash:016x}"} | self._files.format.get_settings()

    def get_identity(self) -> object:
        return self._files.listing, self._files.partitioning.is_integer_by_name

    def make_shuffle_op(self) -> Op:
        return shuffle().ops[0]

    def preview_samples(self) -> Samples:
        return preview_table(self._files.format, self._files.listing, self._files.partitioning)

    def format_position(self, position: int) -> str:
        positions = np.array([position])
        file_name = self._files.listing.get_name(int(self.get_index().find_files(positions)[0]))
        record_position = int(self.get_index().get_ranges(positions).positions[0])
        return format_record_position(self._files.format, file_name, record_position)


class _LocalReadOp(_ReadOp):
    traits = _ReadOp.traits | Trait.RUNS_WITH_NEXT_STAGE

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._read_records, RowKernel(self._read_record))

    def _read_records(self, positions: IntArray) -> Samples:
        return read_local_records(self._files, self.get_index(), positions)

    def _read_record(self, position: int) -> ReadResult:
        return read_local_records(self._files, self.get_index(), np.array([position]))[0]


class _RemoteReadOp(_ReadOp):
    traits = _ReadOp.traits | Trait.OFFLOADABLE
    is_async = True

    def __init__(
        self, files: SourceFiles, index: SourceIndex, directory: str | None, options: Options
    ) -> None:
        super().__init__(files, index, directory, options)
        record_bytes = sum(size for size, _ in files.versions) // max(index.record_count, 1)
        concurrency = _REMOTE_BYTES_IN_FLIGHT // max(record_bytes, 1)
        concurrency = min(max(concurrency, _MIN_REMOTE_CONCURRENCY), _MAX_REMOTE_CONCURRENCY)
        self.options = Options(
            executor="thread", concurrency=options.concurrency or concurrency, name=options.name
        )
        self._readers: dict[asyncio.AbstractEventLoop, RemoteRecordReader] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_readers": {}}

    def make_kernel(self, context: SampleContext) -> RowKernel:
        return RowKernel(self._read_record)

    async def _read_record(self, position: int) -> ReadResult:
        loop = asyncio.get_running_loop()
        if loop not in self._readers:
            self._readers[loop] = self._create_reader(partial(self._readers.pop, loop))
        return await self._readers[loop].read_record(position)

    def _create_reader(self, on_close: Callable[[], object]) -> RemoteRecordReader:
        # This module imports the optional remote libraries.
        from stages.storage.remote.range_reader import make_range_reader

        range_reader = make_range_reader(self._files.listing, self._files.versions)
        return RemoteRecordReader(self.get_index(), range_reader, on_close)


class _ParseOp(RecordConversionOp):
    def __init__(self, files: SourceFiles, options: Options) -> None:
        super().__init__(files.format.kind, options)
        self._parsers = ParserCache(files)
        if self.may_drop_samples:
            self.traits |= Trait.SKIPS_AFTER_INDEXING

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._parsers.parse_records, RowKernel(self._parsers.parse_record))
