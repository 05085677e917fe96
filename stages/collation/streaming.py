"""Streaming collation: each array is written into its row of the batch as soon as its sample is produced.

That takes one copy, where buffering the samples would take two. A sample that doesn't match the layout of
the first falls back to `Collator`, which defines the rules and the error messages.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise, repeat
from typing import Any

from pipeline.extension import (
    SCALAR_TYPES,
    Allocator,
    Ownership,
    RowError,
    SampleCopier,
    estimate_nbytes,
)
from stages.collation.collate import Collator, get_batch_bounds
from stages.collation.layout import (
    Layout,
    LeafInfo,
    allocate_column,
    build_samples,
    infer_layout,
    slice_column,
    split_column,
)
from stages.collation.records import RecordReader
from stages.collation.row_writer import MAX_GENERATED_LEAF_COUNT, make_row_writer

_MAX_GROUP_BYTES = 4 * 1024 * 1024


def group_into_lists(samples: Iterator[Any], ends: list[int], *, copy: bool) -> Iterator[list[Any]]:
    """Yield the samples of each complete batch as a list. `ends` has the exclusive end row of each batch."""
    copier = SampleCopier()
    for start, end in pairwise([0, *ends]):
        rows = islice(samples, end - start)
        batch = _copy_samples(rows, copier) if copy else list(rows)
        if len(batch) < end - start:
            return
        yield batch


def collate_rows(
    samples: Iterator[Any], ends: list[int], allocate: Allocator, ownership: Ownership
) -> Iterator[Any]:
    """Yield each complete batch of `samples`, collated. `ends` has the exclusive end row of each batch."""
    copier = SampleCopier()
    collator = Collator(allocate)
    next_row = 0
    for first_sample in samples:
        group = _BatchGroup(first_sample, ends, next_row, copier, collator)
        yield from group.collate_samples(samples, allocate, ownership)
        next_row = group.end_row


class _BatchGroup:
    """Consecutive batches that share one set of columns, which amortizes the setup cost of small batches."""

    def __init__(
        self, first_sample: Any, ends: list[int], first_row: int, copier: SampleCopier, collator: Collator
    ) -> None:
        self._first_sample = first_sample
        self._ends = ends
        self._first_row = first_row
        self._copier = copier
        self._collator = collator
        self._leaves: list[LeafInfo] = []
        self._layout: Layout = "other"
        self._batch_size = ends[bisect_right(ends, first_row)] - first_row
        row_budget = _MAX_GROUP_BYTES // (estimate_nbytes(first_sample) + 1)
        last_batch = max(bisect_right(ends, first_row + row_budget) - 1, 0)
        self._max_row_count = max(self._batch_size, ends[last_batch] - first_row)
        self._nbytes_limit = copier.nbytes + _MAX_GROUP_BYTES
        # The exclusive end row of the last batch that has been started.
        self.end_row = first_row + self._batch_size

    def collate_samples(
        self, samples: Iterator[Any], allocate: Allocator, ownership: Ownership
    ) -> Iterable[Any]:
        """Read the rest of the group from `samples`, and return its batches."""
        read_samples = iter([self._first_sample])
        read_count = 1
        if RecordReader.is_supported(self._first_sample):
            reader = RecordReader(self._first_sample, self._copier)
            mismatched = reader.read_samples(chain(read_samples, self._iter_unread(samples, read_count)))
            bounds = get_batch_bounds(self._ends, self._first_row, len(reader))
            if not mismatched and (batches := reader.make_batches(bounds)) is not None:
                return batches
            self._first_sample = next(reader.iter_samples())  # user code may have refilled the original
            read_samples = chain(reader.iter_samples(), mismatched)
            read_count = len(reader) + len(mismatched)
        return self._write_rows(read_samples, read_count, samples, allocate, ownership)

    def _write_rows(
        self,
        read_samples: Iterator[Any],
        read_count: int,
        samples: Iterator[Any],
        allocate: Allocator,
        ownership: Ownership,
    ) -> Iterable[Any]:
        """Return the batches of the `read_count` samples in `read_samples` and the rest of the group."""
        self._layout = infer_layout(self._first_sample, (), self._leaves)
        if self._layout == "other" or len(self._leaves) > MAX_GENERATED_LEAF_COUNT:
            rows = chain(read_samples, self._iter_unread(samples, read_count))
            is_exclusive = ownership == Ownership.EXCLUSIVE
            buffered = list(rows) if is_exclusive else _copy_samples(rows, self._copier)
            return self._collator.collate_batches(buffered, self._ends, self._first_row)

        columns = [
            allocate_column(array, self._max_row_count, self._batch_size, allocate)
            for _, _, array in self._leaves
        ]
        runs = chain([(read_samples, None)], zip(repeat(samples), self._iter_batch_ends(read_count)))
        row_count, mismatched = make_row_writer(self._layout)(runs, self._copier.copy_sample, *columns)
        if not mismatched:
            try:
                return self._slice_columns(columns, row_count)
            except RowError:
                pass  # the fallback yields the batches before the invalid sample, and then raises
        buffered = self._read_back_samples(columns, row_count)
        unread_samples = self._iter_unread(samples, max(read_count, row_count + len(mismatched)))
        buffered += _copy_samples(chain(mismatched, read_samples, unread_samples), self._copier)
        return self._collator.collate_batches(buffered, self._ends, self._first_row)

    def _iter_unread(self, samples: Iterator[Any], read_count: int) -> Iterator[Any]:
        """Return an iterator over the samples of the group after the first `read_count`."""
        bounds = pairwise(chain([read_count], self._iter_batch_ends(read_count)))
        return chain.from_iterable(islice(samples, end - start) for start, end in bounds)

    def _iter_batch_ends(self, read_count: int) -> Iterator[int]:
        """Yield the group's row count at the end of each batch that has samples after the first `read_count`.

        Stop early if the samples are larger than the first one predicted.
        """
        ends = self._ends
        first_index = bisect_right(ends, self._first_row + read_count)
        for end in ends[first_index : bisect_right(ends, self._first_row + self._max_row_count)]:
            if end > self.end_row and self._copier.nbytes > self._nbytes_limit:
                return
            self.end_row = max(self.end_row, end)
            yield end - self._first_row

    def _slice_columns(self, columns: list[Any], row_count: int) -> list[Any]:
        """Return the complete batches in the first `row_count` rows of `columns`."""
        bounds = get_batch_bounds(self._ends, self._first_row, row_count)
        leaf_values = [
            slice_column(kind, path, column, bounds, self._collator)
            for (kind, path, _), column in zip(self._leaves, columns, strict=True)
        ]
        return build_samples(self._layout, iter(leaf_values), len(bounds))

    def _read_back_samples(self, columns: list[Any], row_count: int) -> list[Any]:
        leaf_values = [
            split_column(kind, column, row_count)
            for (kind, _, _), column in zip(self._leaves, columns, strict=True)
        ]
        return build_samples(self._layout, iter(leaf_values), row_count)


def _copy_samples(samples: Iterator[Any], copier: SampleCopier) -> list[Any]:
    return [sample if type(sample) in SCALAR_TYPES else copier.copy_sample(sample) for sample in samples]
