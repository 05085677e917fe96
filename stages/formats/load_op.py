"""The op that converts the records of a streamed file source to samples."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.extension import (
    ChunkKernel,
    Op,
    Options,
    RowKernel,
    SampleContext,
    Samples,
    ShardOp,
    SourceHints,
    SourceOp,
    Trait,
    infer_stream_properties,
)
from stages.formats.base import CorruptRecord, Format
from stages.formats.extents import read_extent
from stages.formats.file_reader import RECORD_POSITION_BITS, UNKNOWN_POSITION
from stages.formats.index.builder import SourceFiles
from stages.formats.index.parsing import ParserCache
from stages.formats.index.range_reading import RawRecord
from stages.formats.index.unread_records import UnreadRecord
from stages.formats.record_op import RecordConversionOp
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning


class LoadOp(RecordConversionOp):
    """The op as it is composed. It is lowered, so that workers receive the listing only if they read files."""

    def __init__(
        self, format: Format, listing: Listing, partitioning: Partitioning, options: Options
    ) -> None:
        super().__init__(format.kind, options)
        self._files = SourceFiles(format, listing, partitioning, versions=[])
        if replace(options, name=None) == Options():
            self.traits |= Trait.DEFERRABLE

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        if _follows_streamed_shard(earlier_ops):
            return (_ReadAndLoadOp(self._files, self.options),)
        return (_LoweredLoadOp(self._files.format, self.options),)


def _follows_streamed_shard(earlier_ops: Sequence[Op]) -> bool:
    """Return whether the last source in `earlier_ops` is followed by a `shard` that it can't apply itself."""
    source_index = max(index for index, op in enumerate(earlier_ops) if isinstance(op, SourceOp))
    ops = earlier_ops[source_index:]
    return any(
        isinstance(op, ShardOp) and not op.can_push_down(infer_stream_properties(ops[:index]))
        for index, op in enumerate(ops)
    )


class _LoweredLoadOp(RecordConversionOp):
    def __init__(self, format: Format, options: Options) -> None:
        super().__init__(format.kind, options)
        self._format = format

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        return replace(hints, is_sharded_before_load=False)

    def is_single_sample(self, position: int) -> bool:
        return bool(position % 2**RECORD_POSITION_BITS != UNKNOWN_POSITION)

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        load_record = self._format.load_record
        if not self.options.skips_failures:
            return ChunkKernel(self._format.load_records, RowKernel(load_record))

        # Only a source that skips failures passes corrupt records on to this op.
        def load_or_raise(record: object) -> object:
            if type(record) is CorruptRecord:
                raise record.error
            return load_record(record)

        return ChunkKernel(self._load_valid_records, RowKernel(load_or_raise))

    def _load_valid_records(self, records: Samples) -> Samples | None:
        if isinstance(records, list) and CorruptRecord in map(type, records):
            return None
        return self._format.load_records(records)


class _ReadAndLoadOp(_LoweredLoadOp):
    """Also accepts an `UnreadRecord`, which the source yields in place of a large record."""

    def __init__(self, files: SourceFiles, options: Options) -> None:
        super().__init__(files.format, options)
        self._parsers = ParserCache(files)

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._load_in_memory_records, RowKernel(self._read_and_load_record))

    def _load_in_memory_records(self, records: Samples) -> Samples | None:
        if isinstance(records, list) and UnreadRecord in map(type, records):
            return None
        return self._format.load_records(records)

    def _read_and_load_record(self, record: object) -> object:
        if type(record) is not UnreadRecord:
            return self._format.load_record(record)
        data, _ = read_extent(record.extent)
        return self._parsers.parse_record(RawRecord(record.file_index, record.position, [data]))
