"""Verified TFRecord payloads. A block is parsed once, however many tasks its records are divided into."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Self

from pipeline.extension import Allocator, Columns, Samples
from stages.formats.tfrecord.example_columns import ExampleColumns, concat_examples, parse_examples
from stages.formats.tfrecord.spans import ByteSpans


class _PayloadBlock:
    """The payloads of one buffer. Threads that race in `parse_once` compute equal results."""

    def __init__(self, spans: ByteSpans) -> None:
        self.spans = spans
        self._examples: ExampleColumns | None = None
        self._is_parsed = False

    def parse_once(self, list_features: frozenset[str]) -> ExampleColumns | None:
        if not self._is_parsed:
            with suppress(Exception):  # `parse_example` reports the record
                self._examples = parse_examples(self.spans, list_features)
            self._is_parsed = True
        return self._examples


class Payloads(Columns):
    """Samples of type `bytes`, as ascending ranges of the records of blocks."""

    def __init__(self, parts: list[tuple[_PayloadBlock, range]]) -> None:
        self._parts = parts
        self._row_count = sum(len(rows) for _, rows in parts)

    @classmethod
    def from_spans(cls, spans: ByteSpans) -> Self:
        return cls([(_PayloadBlock(spans), range(len(spans)))])

    @property
    def nbytes(self) -> int:
        return sum(block.spans[_to_slice(rows)].nbytes for block, rows in self._parts)

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(block.spans[_to_slice(rows)] for block, rows in self._parts)

    def __getitem__(self, rows: slice) -> Self:
        indices = range(self._row_count)[rows]
        parts = []
        part_end = 0
        for block, part_rows in self._parts:
            part_start = part_end
            part_end += len(part_rows)
            if selected := indices[bisect_left(indices, part_start) : bisect_left(indices, part_end)]:
                start = selected.start - part_start
                stop = selected.stop - part_start
                parts.append((block, part_rows[start : stop : selected.step]))
        return type(self)(parts)

    def __reduce__(self) -> tuple[Callable[[list[bytes]], list[bytes]], tuple[list[bytes]]]:
        return list, (list(self),)  # a worker gets only these records, not their blocks

    def to_batches(self, ends: list[int], allocate: Allocator) -> None:
        return None

    def concat(self, others: Sequence[Samples]) -> Self | None:
        parts = list(self._parts)
        for other in others:
            if not isinstance(other, Payloads):
                return None
            parts += other._parts
        return type(self)(parts)

    def parse_blocks(self, list_features: frozenset[str]) -> ExampleColumns | None:
        """Return these records as examples, or None if their blocks cannot or should not be parsed whole."""
        parts = []
        for block, rows in self._parts:
            if rows.step > 1:  # most of the block belongs to other ranks
                return None
            examples = block.parse_once(list_features)
            if examples is None:
                return None
            parts.append(examples[_to_slice(rows)])
        return concat_examples(parts)


def _to_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
