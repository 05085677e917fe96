"""`pack(split=False, window=...)`: best-fit bin packing with a bounded number of open rows."""

from bisect import bisect_left, insort
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.extension import (
    Buffer,
    BufferingOp,
    BufferOutput,
    Columns,
    IntArray,
    PlanContext,
    RowError,
    Signature,
    SkipTrait,
    StageContext,
    StreamProperties,
    get_read_only_samples,
)
from stages.transforms.pack_fields import ROW_ITEM_TEMPLATE, FieldArrays, FieldLayout, PackPad
from stages.transforms.pack_rows import build_rows

# A resume reads the input again from the oldest open row. So that row is closed, however empty it is, once the
# inputs since its first sample exceed this multiple of the number of buffered samples.
_MAX_AGE_RATIO = 16
_get_free_count = itemgetter(0)


class BestFitPackOp(BufferingOp):
    kind = "pack"

    def __init__(self, row_length: int, pad: PackPad, window: int) -> None:
        self._row_length = row_length
        self._pad = pad
        self._window = window

    def get_skip_traits(self) -> SkipTrait:
        return super().get_skip_traits() | SkipTrait.COMBINES_SAMPLES

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return super().infer_properties(upstream).with_item_template(ROW_ITEM_TEMPLATE)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"length": self._row_length, "split": False, "window": self._window}

    def get_identity(self) -> object:
        return [self._row_length, False, self._pad, self._window]

    def make_buffer(self, context: StageContext) -> Buffer:
        return _BestFitBuffer(self._row_length, self._pad, self._window)

    def combine_samples(self, samples: Any) -> object:
        """The buffer has built the row already. It passes on an error in its place, to keep stream order."""
        if isinstance(samples, RowError):
            raise samples
        return samples


# The free token count, and the ordinal (index in the input stream) and fields of each sample.
# Rows sort by free space, and then by age.
type _Row = tuple[int, list[int], list[FieldArrays]]


class _BestFitBuffer(Buffer):
    """A resume passes only the samples of the rows that were open, which rebuilds those rows.

    The best fit among all rows is also the best among those that remain, and a sample that fitted no row
    fits none of those. For the same reason, the choice of the row to close depends only on the open rows.
    """

    def __init__(self, row_length: int, pad: PackPad, window: int) -> None:
        self._row_length = row_length
        self._window = window
        self._layout = FieldLayout(row_length, pad)
        self._rows: list[_Row] = []  # sorted
        self._first_ordinals: dict[int, None] = {}  # of the open rows, oldest first
        self._sample_count = 0

    def add_samples(self, ordinals: IntArray, samples: list[object]) -> BufferOutput:
        converted, cause = self._layout.convert_samples(samples)
        output = self._make_output(self._insert_samples(ordinals[: len(converted)], converted))
        if cause:
            error = RowError(0, samples[len(converted)])
            error.__cause__ = cause
            assert output.ends is not None
            output.ordinals.append(int(ordinals[len(converted)]))
            output.items.append(error)
            output.ends.append(len(output.ordinals))
        return output

    def add_columns(self, ordinals: IntArray, columns: Columns) -> BufferOutput:
        return self.add_samples(ordinals, get_read_only_samples(columns))

    def drain(self) -> BufferOutput:
        # A row without tokens has only empty samples.
        return self._make_output([row for row in self._rows if row[0] < self._row_length])

    def _insert_samples(self, ordinals: IntArray, samples: list[FieldArrays]) -> list[_Row]:
        """Add each sample to the row that fits it best, and return the rows that this closes."""
        rows = self._rows
        closed_rows = []
        for ordinal, arrays in zip(ordinals.tolist(), samples, strict=True):
            token_count = len(arrays[0])
            index = bisect_left(rows, token_count, key=_get_free_count)
            if index < len(rows):
                free_count, row_ordinals, row_samples = rows.pop(index)
            else:
                if len(rows) == self._window:
                    closed_rows.append(rows.pop(self._choose_row_to_close(ordinal)))
                    self._forget_row(closed_rows[-1])
                free_count = self._row_length
                row_ordinals = []
                row_samples = []
                self._first_ordinals[ordinal] = None
            row_ordinals.append(ordinal)
            row_samples.append(arrays)
            self._sample_count += 1
            row = (free_count - token_count, row_ordinals, row_samples)
            if free_count > token_count:
                insort(rows, row)
            else:
                closed_rows.append(row)
                self._forget_row(row)
        return closed_rows

    def _choose_row_to_close(self, ordinal: int) -> int:
        """Return the index of the fullest row, or of the oldest if it has reached the age limit."""
        oldest_ordinal = next(iter(self._first_ordinals))
        if ordinal - oldest_ordinal <= _MAX_AGE_RATIO * self._sample_count:
            return 0
        return [ordinals[0] for _, ordinals, _ in self._rows].index(oldest_ordinal)

    def _forget_row(self, row: _Row) -> None:
        _, ordinals, _ = row
        del self._first_ordinals[ordinals[0]]
        self._sample_count -= len(ordinals)

    def _make_output(self, rows: list[_Row]) -> BufferOutput:
        if not rows:
            return BufferOutput([], [], [])
        free_counts, ordinal_lists, sample_lists = zip(*rows, strict=True)
        samples = list(chain.from_iterable(sample_lists))
        sample_counts = list(map(len, sample_lists))
        lengths = np.array([len(arrays[0]) for arrays in samples])
        earlier_pad_counts = np.cumsum([0, *free_counts[:-1]])
        sample_ends = lengths.cumsum() + earlier_pad_counts.repeat(sample_counts)
        row_bounds = np.arange(len(rows) + 1) * self._row_length
        sample_starts = np.append(sample_ends - lengths, row_bounds[-1])
        views = build_rows(self._layout, samples, sample_starts, sample_ends, row_bounds)
        # A view that a later stage buffers would keep all of these rows in memory.
        items = [{name: field.copy() for name, field in row.items()} for row in views]
        return BufferOutput(list(chain.from_iterable(ordinal_lists)), items, list(accumulate(sample_counts)))
