"""Ranges of rows in the arrays that workers have filled, and concatenating them with as little copying as possible."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.extension import Allocator


@dataclass(slots=True)
class RowSpan:
    """The rows `buffer[start:stop]`, with the number of unused rows directly before and after them."""

    buffer: Any  # an array or a list
    start: int
    stop: int
    spare_before: int = 0
    spare_after: int = 0

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> Any:
        return self.buffer[self.start : self.stop]

    def slice_rows(self, start: int, stop: int) -> RowSpan:
        """Return the rows from `start` to `stop`. The range may extend beyond either end."""
        span = RowSpan(self.buffer, self.start + max(start, 0), min(self.start + stop, self.stop))
        if span.start == self.start:
            span.spare_before = self.spare_before
        if span.stop == self.stop:
            span.spare_after = self.spare_after
        return span


def join_spans(spans: list[RowSpan], allocate: Allocator) -> np.ndarray:
    """Return the rows of `spans` as one array, in the longest span's buffer if the others fit its spare rows."""
    spans = _merge_adjacent_spans(spans)
    lengths = list(map(len, spans))
    longest_index = lengths.index(max(lengths))
    longest = spans[longest_index]
    count_before = sum(lengths[:longest_index])
    count_after = sum(lengths[longest_index + 1 :])
    if count_before > longest.spare_before or count_after > longest.spare_after:
        return copy_spans(spans, allocate)
    joined: np.ndarray = longest.buffer[longest.start - count_before : longest.stop + count_after]
    offset = 0
    for span in spans:
        if span is not longest:
            joined[offset : offset + len(span)] = span.rows
        offset += len(span)
    return joined


def copy_spans(spans: list[RowSpan], allocate: Allocator) -> np.ndarray:
    """Return the rows of `spans` in a new array."""
    first_buffer = spans[0].buffer
    joined = allocate((sum(map(len, spans)), *first_buffer.shape[1:]), first_buffer.dtype)
    return np.concatenate([span.rows for span in spans], out=joined)


def _merge_adjacent_spans(spans: list[RowSpan]) -> list[RowSpan]:
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        if last.buffer is span.buffer and last.stop == span.start:
            merged[-1] = RowSpan(last.buffer, last.start, span.stop, last.spare_before, span.spare_after)
        else:
            merged.append(span)
    return merged
