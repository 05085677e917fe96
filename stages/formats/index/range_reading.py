"""Reading the bytes of indexed records, with one read for each run of nearly adjacent ranges."""

import os
from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import CorruptRecord
from stages.formats.file_reader import UNKNOWN_POSITION
from stages.formats.index.builder import SourceFiles
from stages.formats.index.source_index import SourceIndex

# A gap is read along with its neighbors if it is at most this long, or this fraction of the next range.
_MAX_GAP_BYTES = 16
_MAX_GAP_RATIO = 0.25
_MAX_SPAN_BYTES = 2**20  # ranges that start in different windows of this size are read separately


class RawRecord(NamedTuple):
    """A record that has been read, but not parsed."""

    file_index: int
    position: int  # in `Format.position_unit`
    parts: list[bytes]  # the content of each of its ranges


type ReadResult = RawRecord | CorruptRecord


class Span(NamedTuple):
    """One read, which covers the ranges from `first_range` to `stop_range` of a `ReadPlan`."""

    file_index: int
    start: int
    stop: int
    first_range: int
    stop_range: int


class ReadPlan:
    """The `spans` to read for the records at the global `positions`, in the order of files and offsets."""

    def __init__(self, index: SourceIndex, positions: IntArray) -> None:
        self._index = index
        self._file_indices = index.find_files(positions)
        ranges, self._range_counts, self._positions, _ = index.get_ranges(positions)
        range_files = self._file_indices
        if self._range_counts is not None:
            range_files = range_files.repeat(self._range_counts)
        self._order = np.lexsort((ranges[:, 0], range_files))
        self._ranges = ranges[self._order]
        self.spans = _merge_ranges(range_files[self._order], self._ranges)

    def make_records(self, contents: list[bytes | Exception]) -> list[ReadResult]:
        """Return the records, given the content of each span, or the error of reading it."""
        sorted_parts: list[bytes | Exception] = []
        ranges = self._ranges.tolist()
        has_errors = False
        for span, content in zip(self.spans, contents, strict=True):
            _, offset, _, first_range, stop_range = span
            if isinstance(content, Exception):
                has_errors = True
                sorted_parts += [content] * (stop_range - first_range)
            elif stop_range - first_range == 1:
                sorted_parts.append(content)
            else:
                span_ranges = ranges[first_range:stop_range]
                sorted_parts += [content[start - offset : stop - offset] for start, stop in span_ranges]
        parts = [sorted_parts[index] for index in self._order.argsort().tolist()]
        records = list(
            map(
                RawRecord,
                self._file_indices.tolist(),
                self._positions.tolist(),
                self._group_parts(parts),
                strict=True,
            )
        )
        if has_errors or (self._positions == UNKNOWN_POSITION).any():
            return list(map(self._replace_failure, records))
        return list(records)

    def _group_parts(self, parts: list[Any]) -> list[list[bytes]]:
        if self._range_counts is None:
            return [[part] for part in parts]
        return [parts[start:stop] for start, stop in pairwise([0, *self._range_counts.cumsum().tolist()])]

    def _replace_failure(self, record: RawRecord) -> ReadResult:
        if record.position == UNKNOWN_POSITION:
            return CorruptRecord(ValueError(self._index.get_error_message(record.file_index)))
        parts: Sequence[object] = record.parts
        for part in parts:
            if isinstance(part, Exception):
                return CorruptRecord(part)
        return record


def _merge_ranges(file_indices: IntArray, ranges: IntArray) -> list[Span]:
    """Return the spans that cover `ranges`, which are sorted by file and start."""
    starts = ranges[:, 0]
    stops = ranges[:, 1]
    starts_span = np.ones(len(ranges), bool)
    max_gaps = np.maximum(_MAX_GAP_BYTES, (stops[1:] - starts[1:]) * _MAX_GAP_RATIO)
    starts_span[1:] = starts[1:] - stops[:-1] > max_gaps
    starts_span[1:] |= file_indices[1:] != file_indices[:-1]
    starts_span[1:] |= starts[1:] // _MAX_SPAN_BYTES != starts[:-1] // _MAX_SPAN_BYTES
    first_ranges = np.flatnonzero(starts_span)
    stop_ranges = np.append(first_ranges[1:], len(ranges))
    span_stops = np.maximum.reduceat(stops, first_ranges)
    columns = (file_indices[first_ranges], starts[first_ranges], span_stops, first_ranges, stop_ranges)
    return list(map(Span, *(column.tolist() for column in columns), strict=True))


def read_local_records(files: SourceFiles, index: SourceIndex, positions: IntArray) -> list[ReadResult]:
    """Return the records at the global `positions` of local files."""
    plan = ReadPlan(index, positions)
    contents: list[bytes | Exception] = []
    for file_index, group in groupby(plan.spans, attrgetter("file_index")):
        spans = list(group)
        try:
            contents += _read_spans(files, file_index, spans)
        except OSError as error:
            contents += [error] * len(spans)
    return plan.make_records(contents)


def _read_spans(files: SourceFiles, file_index: int, spans: list[Span]) -> list[bytes]:
    descriptor = os.open(files.listing.paths[file_index], os.O_RDONLY)
    try:
        contents = [os.pread(descriptor, span.stop - span.start, span.start) for span in spans]
        # The check follows the reads, so that it also detects a write during them.
        files.check_version(file_index, descriptor)
    finally:
        os.close(descriptor)
    return contents
