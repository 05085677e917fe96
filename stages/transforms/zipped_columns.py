"""The tuples of `zip`, for inputs that are all stored by column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pipeline.extension import Allocator, Columns, Samples


def zip_samples(parts: list[Samples]) -> Samples:
    """Return tuples with one sample from each of `parts`, as columns if every part is."""
    columns = [part for part in parts if isinstance(part, Columns)]
    if len(columns) == len(parts):
        return ZippedColumns(columns)
    return list(zip(*parts, strict=True))


@dataclass(slots=True)
class ZippedColumns(Columns):
    parts: list[Columns]  # one for each element of the tuples

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __iter__(self) -> Iterator[Any]:
        return zip(*self.parts, strict=True)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, parts=[part[rows] for part in self.parts])

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[Any] | None:
        part_batches = []
        for part in self.parts:
            batches = part.to_batches(ends, allocate)
            if batches is None:
                return None
            part_batches.append(batches)
        return list(zip(*part_batches, strict=True))

    def concat(self, others: Sequence[Samples]) -> Self | None:
        other_parts = [other.parts for other in others if isinstance(other, ZippedColumns)]
        if len(other_parts) < len(others) or any(len(parts) != len(self.parts) for parts in other_parts):
            return None
        joined_parts = []
        for part, *following_parts in zip(self.parts, *other_parts, strict=True):
            joined = part.concat(following_parts)
            if joined is None:
                return None
            joined_parts.append(joined)
        return replace(self, parts=joined_parts)
