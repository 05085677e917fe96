"""The ops that all file sources share.

`_ScanOp` splits the files into records, reading several files concurrently on threads. `LoadOp`
converts records to samples. `LoadOp` is fused with the next stage, so that it runs in that stage's workers.
"""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Unpack

from pipeline.extension import (
    Bitmap,
    ChunkStream,
    IntArray,
    Length,
    Op,
    OptionKeywords,
    Options,
    Pipeline,
    PlanContext,
    Samples,
    SavedStage,
    Signature,
    SourceOp,
    StageContext,
    StreamProperties,
    StreamSourceOp,
    Trait,
    UnsupportedChangeError,
    hash_values,
    infer_stream_properties,
)
from stages.formats.base import Format
from stages.formats.file_reader import RECORD_POSITION_BITS, format_record_position
from stages.formats.file_sharding import FileSharder
from stages.formats.index.builder import SourceFiles
from stages.formats.index.options import NO_INDEX_OPTIONS, IndexOptions, pop_index_options
from stages.formats.index.random_access import require_offsets
from stages.formats.index.source import make_indexed_source_ops
from stages.formats.index.source_index import SourceIndex
from stages.formats.index.store import open_index
from stages.formats.index.subset import SubsetFormat
from stages.formats.load_op import LoadOp
from stages.formats.preview import preview_table
from stages.formats.scan_pass import ScanPass
from stages.storage.cache_options import CacheDirectoryArgument, add_file_cache
from stages.storage.discovery import list_files
from stages.storage.job_output import exclude_job_metadata
from stages.storage.listed_source import ListedSourceOp
from stages.storage.listing import Listing, StorageOptions
from stages.storage.partitions import Partitioning
from stages.storage.paths import Pattern, normalize_patterns
from stages.storage.remote.retry import make_retry_policy

_MAX_FILE_COUNT = 2 ** (63 - RECORD_POSITION_BITS)


class FileKeywords(OptionKeywords, total=False):
    """The keyword arguments that every file source accepts."""

    storage_options: StorageOptions
    cache_directory: CacheDirectoryArgument
    cache_bytes: int | None
    index: bool
    index_directory: str | os.PathLike[str] | None


def make_file_source(format: Format, pattern: Pattern, **keywords: Unpack[FileKeywords]) -> Pipeline[Any]:
    """Return the pipeline that reads the files matching `pattern` in `format`."""
    option_keywords: dict[str, Any] = dict(keywords)
    storage_options = option_keywords.pop("storage_options", None)
    cache_directory = option_keywords.pop("cache_directory", None)
    cache_bytes = option_keywords.pop("cache_bytes", None)
    index_options = pop_index_options(option_keywords)
    options = Options(**option_keywords)
    patterns = normalize_patterns(pattern)
    listing = list_files(patterns, storage_options, make_retry_policy(option_keywords))
    listing = exclude_job_metadata(
        listing, patterns, is_table=format.is_table, keeps_empty_markers=format.accepts_empty_files
    )
    listing = add_file_cache(listing, cache_directory, cache_bytes)
    return scan_listing(format, listing, patterns, options, index_options)


def scan_listing(
    format: Format,
    listing: Listing,
    patterns: list[str],
    options: Options,
    index_options: IndexOptions = NO_INDEX_OPTIONS,
) -> Pipeline[Any]:
    """Return the pipeline that reads `listing`, the matches of `patterns`, in `format`."""
    if len(listing.paths) > _MAX_FILE_COUNT:
        raise ValueError(f"{format.kind} reads at most {_MAX_FILE_COUNT:,} files, not {len(listing.paths):,}")
    partitioning = Partitioning(listing.paths if format.is_table else [], patterns)
    format.inspect_files(listing, partitioning)
    scan_op = _ScanOp(format, listing, partitioning, options, index_options)
    if options.replaces_failures:
        return Pipeline(*scan_op.make_indexed([], LoadOp(format, listing, partitioning, options)))
    if index_options.is_index_requested and scan_op.get_index().has_offsets:
        return Pipeline(*scan_op.make_random_access_ops())
    if format.has_load_step or options.has_error_or_rate_options:
        return Pipeline(scan_op, LoadOp(format, listing, partitioning, options))
    return Pipeline(scan_op)


class _ScanOp(ListedSourceOp, StreamSourceOp):
    execution_summary = "threads, a few files at once"
    traits = Trait.PROPAGATES_EXECUTOR | Trait.COMMUTES_WITH_SHARD

    def __init__(
        self,
        format: Format,
        listing: Listing,
        partitioning: Partitioning,
        options: Options,
        index_options: IndexOptions,
    ) -> None:
        self.kind = format.kind
        self.options = replace(options, ordered=True)
        self._source_options = options
        self._format = format
        self._listing = listing
        self._partitioning = partitioning
        self.is_index_requested = index_options.is_index_requested
        self.index_directory = index_options.directory
        self._index: SourceIndex | None = None
        self._index_epoch: int | None = None  # in which the index was last compared with the files
        self._sharder = FileSharder(format, listing, self.is_index_requested, self._get_current_index)
        self._ops_by_file_ranges: dict[bytes, _ScanOp] = {}

    def get_listing(self) -> Listing:
        return self._listing

    def _select_pass_op(self, context: PlanContext) -> _ScanOp:
        """Return this op for the files of the pass, which differ after `strict=False` has accepted added files."""
        ranges = self.find_file_ranges(context)
        if ranges is None:
            return self
        if ranges.tobytes() not in self._ops_by_file_ranges:
            op = copy(self)
            op._listing = self.select_pass_listing(context)
            op._index = None
            op._sharder = FileSharder(op._format, op._listing, op.is_index_requested, op._get_current_index)
            self._ops_by_file_ranges[ranges.tobytes()] = op
        return self._ops_by_file_ranges[ranges.tobytes()]

    def validate_earlier_files(self, file_indices: IntArray, saved: SavedStage) -> None:
        if isinstance(self._format, SubsetFormat):
            raise UnsupportedChangeError("split would now select other records of the saved files")

    def restore_position(self, position: int, context: PlanContext) -> int:
        file_index, record_position = divmod(position, 1 << RECORD_POSITION_BITS)
        return (self.restore_file_index(file_index, context) << RECORD_POSITION_BITS) + record_position

    def get_index(self) -> SourceIndex:
        """Return the index of the files. The first call opens it, and builds it if necessary."""
        if self._index is None:
            self._index = open_index(self._format, self._listing, self.index_directory, self._partitioning)
        return self._index

    def make_random_access_ops(self) -> tuple[Op, Op]:
        """Return the ops that replace this one and its `LoadOp`, given an index that has offsets."""
        index = self.get_index()
        files = SourceFiles(self._format, self._listing, self._partitioning, index.versions)
        return make_indexed_source_ops(files, index, self.index_directory, self._source_options)

    def make_indexed(self, later_ops: Sequence[Op], consumer: Op) -> tuple[Op, ...]:
        later_ops = [op for op in later_ops if not isinstance(op, LoadOp)]

        def get_usable_index() -> SourceIndex:
            # This raises before the files are scanned if one of `later_ops` ends random access.
            infer_stream_properties([*later_ops, consumer])
            return self.get_index()

        # The files are checked first: moving `consumer` doesn't help if they have no random access.
        require_offsets(self._format, self._listing, self._partitioning, get_usable_index, consumer)
        return (*self.make_random_access_ops(), *later_ops)

    def count_selectable_samples(self) -> int:
        return self.get_index().record_count

    def select_samples(self, mask: Bitmap, selection: Signature) -> SourceOp:
        index = self.get_index()
        index.require_adjacent_members(self._listing)
        subset_format = SubsetFormat(self._format, self._listing, index, mask, selection)
        index_options = IndexOptions(is_index_requested=True, directory=self.index_directory)
        subset = _ScanOp(
            subset_format, self._listing, self._partitioning, self._source_options, index_options
        )
        subset._index = index.with_counts(subset_format.counts)
        return subset

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(f"{self.name}, which reads its files in sequence")
        return replace(properties, allows_shard_pushdown=True)

    def get_index_advice(self) -> str:
        return "pass index=True to the source, with files that are neither Parquet nor compressed"

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if context.list_setting_changes() and context.source_hints.is_repeated:
            return None  # added files join at the next pass, so the passes differ in length
        return self._select_pass_op(context)._sharder.infer_length(context)

    def shards_by_range(self, context: PlanContext) -> bool:
        return self._select_pass_op(context)._sharder.uses_ranges(context)

    def _get_current_index(self, epoch: int) -> SourceIndex:
        """Return the index. Once in each epoch, open it again if a local file has changed."""
        is_unchecked = epoch != self._index_epoch and not self._listing.is_remote
        if self._index and is_unchecked and self._index.versions != self._listing.read_versions():
            self._index = None
        self._index_epoch = epoch
        return self.get_index()

    def get_signature(self, context: PlanContext) -> Signature:
        sizes_hash = hash_values(*self._listing.get_sizes())
        signature = self._listing.get_signature() | {"sizes": f"{sizes_hash:016x}"}
        return signature | self._format.get_settings()

    def get_identity(self) -> object:
        if partition_columns := self._partitioning.is_integer_by_name:
            return self._listing, partition_columns
        return self._listing

    def preview_samples(self) -> Samples:
        return preview_table(self._format, self._listing, self._partitioning)

    def matches_cache_v1_output(self, upstream_ops: Sequence[Op]) -> bool:
        return self._format.matches_cache_v1_output(self._listing)

    def format_position(self, position: int) -> str:
        file_index, record_position = divmod(position, 2**RECORD_POSITION_BITS)
        return format_record_position(self._format, self._listing.get_name(file_index), record_position)

    def read_stream(self, context: StageContext) -> ChunkStream:
        op = self._select_pass_op(context)
        scan_pass = ScanPass(op._format, op._listing, op._partitioning, op.options, op._sharder, context)
        return scan_pass.read_chunks()
