"""The interface of samples that are stored by column."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from pipeline.data.keys import IntArray
from pipeline.data.slab_pool import Allocator

type Samples = list[Any] | Columns


class Columns(ABC):
    """Samples stored field by field, which become batches without a Python object for each cell."""

    @property
    def nbytes(self) -> int:
        """The memory that these rows hold exclusively."""
        return 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def __getitem__(self, rows: slice) -> Self: ...

    @abstractmethod
    def to_batches(self, ends: list[int], allocate: Allocator) -> Samples | None:
        """Return the batches that end at the row indices `ends`, or None if rows must be collated singly."""

    def find_null_batch(self, ends: list[int]) -> tuple[int, str] | None:
        """Return the first row and the column name of the first batch in which a numeric column is all null."""
        return None

    def take(self, rows: IntArray) -> Samples:
        """Return the rows at the indices `rows`, in that order: as columns if possible, or else as a list."""
        return take_samples(list(self), rows)

    def concat(self, others: Sequence[Samples]) -> Self | None:
        """Return these rows followed by `others`, or None if the result cannot stay columnar."""
        return None

    def protect_rows(self, max_bytes: int) -> Self | None:
        """Return these rows in a form that later stages can't mutate, or None. See `protect_samples`."""
        return None

    def make_row_log(self) -> RowLog | None:
        """Return empty shuffle buffer storage for these columns, or None if rows must be buffered as objects."""
        return None


class RowLog(ABC):
    """Appendable columns for a shuffle buffer. The cost of reading rows does not depend on how many are stored."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def append(self, columns: Columns) -> bool:
        """Add the rows of `columns`, or return False and add none if they cannot be stored."""

    @abstractmethod
    def take(self, rows: IntArray) -> Samples:
        """Return one or more rows, at the distinct indices `rows`. They can't be taken again or retained."""

    @abstractmethod
    def retain(self, rows: IntArray) -> None:
        """Number the rows that have not been taken from 0. `rows` are their ascending indices."""


class RowBlock(ABC):
    """Preallocated columns for `capacity` samples of one layout. One thread may write while another pops.

    `write_row(sample, row_count)` copies `sample` into the next row, after which the caller increments
    `row_count`. It returns False if the block is full, or if `sample` has another layout or can't be copied.
    """

    def __init__(self, capacity: int, write_row: Callable[[object, int], bool]) -> None:
        self.capacity = capacity
        self.write_row = write_row
        self.row_count = 0

    @abstractmethod
    def pop_rows(self, max_count: int) -> Columns:
        """Remove and return up to `max_count` of the written rows, oldest first."""


def take_samples(samples: Samples, rows: IntArray) -> Samples:
    """Return the samples at the indices `rows`, in that order. Columns stay columnar if they can."""
    if isinstance(samples, Columns):
        return samples.take(rows)
    return [samples[row] for row in rows.tolist()]
