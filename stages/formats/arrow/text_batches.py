"""Batches whose text stays in Arrow's memory until they are iterated.

The thread that uses the `str` objects then also allocates and frees them, while they are in its CPU cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from pipeline.extension import Allocator, Columns, estimate_nbytes

type Batch = dict[str, Any]


@dataclass(slots=True, eq=False)
class TextBatches(Columns):
    """Each sample is one of `batches`, with its Arrow fields `text_names` converted to lists."""

    batches: list[Batch]
    text_names: list[str]

    @property
    def nbytes(self) -> int:
        return estimate_nbytes(self.batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.batches:
            yield batch | {name: batch[name].to_pylist() for name in self.text_names}

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.batches[rows], self.text_names)

    def __reduce__(self) -> tuple[Callable[[list[Batch]], list[Batch]], tuple[list[Batch]]]:
        return list, (list(self),)  # Arrow's pickle of a slice contains the whole array

    def to_batches(self, ends: list[int], allocate: Allocator) -> None:
        return None
