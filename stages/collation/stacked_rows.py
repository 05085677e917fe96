"""Samples that a worker stacks field by field before the batch boundaries are known, as after a filter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from pipeline.extension import (
    MIN_SLAB_ARRAY_BYTES,
    Allocator,
    Columns,
    FieldPath,
    IntArray,
    RowError,
    SampleCopier,
    Samples,
    estimate_nbytes,
)
from stages.collation.collate import Collator
from stages.collation.layout import (
    Layout,
    LeafInfo,
    LeafKind,
    allocate_column,
    build_samples,
    infer_layout,
    slice_column,
    split_column,
    wrap_array,
)
from stages.collation.row_span import RowSpan, copy_spans, join_spans
from stages.collation.row_writer import MAX_GENERATED_LEAF_COUNT, SampleRun, make_row_writer


def stack_samples(
    samples: Iterator[object], max_count: int, max_bytes: int, spare_count: int, allocate: Allocator
) -> tuple[Samples, list[object]]:
    """Stack the leading samples that have the first one's structure, shapes and dtypes.

    Return them, and a list with the sample that was read but not stacked, if any. Up to `spare_count` unused
    rows are allocated on each side, so that `join_spans` can complete a batch in place.
    """
    first_samples = list(islice(samples, 1))
    if not first_samples:
        return [], []
    first_sample = first_samples[0]
    leaves: list[LeafInfo] = []
    layout = infer_layout(first_sample, (), leaves)
    if len(leaves) > MAX_GENERATED_LEAF_COUNT or all(array is None for _, _, array in leaves):
        return [], first_samples

    capacity = min(max_count, max_bytes // (estimate_nbytes(first_sample) + 1) + 1)
    spans = [_allocate_span(array, capacity, spare_count, allocate) for _, _, array in leaves]
    columns = [
        span.buffer if kind == "other" else span.rows
        for (kind, _, _), span in zip(leaves, spans, strict=True)
    ]
    copier = SampleCopier()

    def is_full() -> bool:
        return copier.nbytes > max_bytes

    def iter_runs() -> Iterator[SampleRun]:
        yield first_samples, None
        if capacity > 1 and not is_full():
            yield samples, capacity

    row_count, rejected = make_row_writer(layout)(iter_runs(), copier.copy_sample, *columns, is_full=is_full)
    fields = [
        StackedField(kind, path, [_truncate_span(span, row_count)])
        for (kind, path, _), span in zip(leaves, spans, strict=True)
    ]
    return StackedRows(layout, fields, row_count), rejected


def _allocate_span(array: np.ndarray | None, capacity: int, spare_count: int, allocate: Allocator) -> RowSpan:
    if array is None or capacity * array.nbytes < MIN_SLAB_ARRAY_BYTES:
        spare_count = 0
    spare_count = min(spare_count, capacity // 2)
    buffer = allocate_column(array, capacity + 2 * spare_count, capacity, allocate)
    return RowSpan(buffer, spare_count, spare_count + capacity, spare_count, spare_count)


def _truncate_span(span: RowSpan, row_count: int) -> RowSpan:
    stop = span.start + row_count
    return replace(span, buffer=span.buffer[: stop + span.spare_after], stop=stop)


@dataclass(slots=True)
class StackedField:
    """The values of one field, such as `sample["image"]`, in consecutive samples."""

    kind: LeafKind
    path: FieldPath
    parts: list[RowSpan]  # of arrays, or of lists if `kind` is "other"

    @property
    def row_type(self) -> tuple[np.dtype, tuple[int, ...]] | None:
        """The dtype and shape of each sample's array."""
        if self.kind == "other":
            return None
        buffer = self.parts[0].buffer
        return buffer.dtype, buffer.shape[1:]

    def slice_rows(self, start: int, stop: int) -> StackedField:
        parts = []
        for part in self.parts:
            if start < len(part) and stop > 0:
                parts.append(part.slice_rows(start, stop))
            start -= len(part)
            stop -= len(part)
        return StackedField(self.kind, self.path, parts or [self.parts[0].slice_rows(0, 0)])

    def take_rows(self, rows: IntArray) -> StackedField:
        column: Any
        if self.kind == "other":
            values = self.list_values()
            column = [values[row] for row in rows.tolist()]
        else:
            column = copy_spans(self.parts, np.empty).take(rows, 0)
        return StackedField(self.kind, self.path, [RowSpan(column, 0, len(rows))])

    def list_values(self) -> list[Any]:
        values: list[Any] = []
        for part in self.parts:
            values += split_column(self.kind, part.rows, len(part))
        return values

    def make_batches(self, bounds: list[tuple[int, int]], allocate: Allocator) -> list[Any]:
        column: Any
        if self.kind == "other":
            column = self.list_values()
        elif self.parts[0].buffer[:1].nbytes * bounds[0][1] < MIN_SLAB_ARRAY_BYTES:
            column = copy_spans(self.parts, np.empty)  # too small to keep a slab (pooled buffer) in use
        else:
            batch_spans = [self.slice_rows(start, end).parts for start, end in bounds]
            return [wrap_array(self.kind, join_spans(spans, allocate)) for spans in batch_spans]
        return slice_column(self.kind, self.path, column, bounds, Collator(allocate))


@dataclass(slots=True)
class StackedRows(Columns):
    """Samples that are stored as one array or list for each field.

    A batch whose rows one worker task stacked is a view. `join_spans` joins the rows of several tasks.
    """

    layout: Layout
    fields: list[StackedField]
    row_count: int

    @property
    def nbytes(self) -> int:
        return sum(estimate_nbytes(part.rows) for field in self.fields for part in field.parts)

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[Any]:
        return iter(build_samples(self.layout, map(StackedField.list_values, self.fields), self.row_count))

    def __getitem__(self, rows: slice) -> Self:
        start, stop, _ = rows.indices(self.row_count)
        fields = [field.slice_rows(start, stop) for field in self.fields]
        return replace(self, fields=fields, row_count=max(stop - start, 0))

    def take(self, rows: IntArray) -> Self:
        return replace(self, fields=[field.take_rows(rows) for field in self.fields], row_count=len(rows))

    def split_tags(self) -> tuple[list[Any], Self]:
        """Return the tags and the samples of rows that are `(tag, sample)`."""
        assert not isinstance(self.layout, str)
        _, _, (tag_layout, sample_layout) = self.layout
        tag_values = (field.list_values() for field in self.fields if field.path[0] == 0)
        tags = build_samples(tag_layout, tag_values, self.row_count)
        fields = [replace(field, path=field.path[1:]) for field in self.fields if field.path[0] == 1]
        return tags, replace(self, layout=sample_layout, fields=fields)

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[Any] | None:
        bounds = list(pairwise([0, *ends]))
        try:
            leaf_values = [field.make_batches(bounds, allocate) for field in self.fields]
        except RowError:
            return None  # collating row by row yields the batches before the invalid sample, and then raises
        return build_samples(self.layout, iter(leaf_values), len(bounds))

    def concat(self, others: Sequence[Samples]) -> Self | None:
        fields = [replace(field, parts=list(field.parts)) for field in self.fields]
        for other in others:
            if not isinstance(other, StackedRows) or other.layout != self.layout:
                return None
            for field, other_field in zip(fields, other.fields, strict=True):
                if field.row_type != other_field.row_type:
                    return None
                field.parts += other_field.parts
        return replace(self, fields=fields, row_count=self.row_count + sum(map(len, others)))
