"""Batching rows that are already stored in arrays, with one gather for each field."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import Allocator, Columns, IntArray
from stages.collation.layout import allocate_column, view_as_array

if TYPE_CHECKING:
    from torch.utils.data import TensorDataset


def gather_batches(
    column: NDArray[Any], positions: IntArray, ends: list[int], allocate: Allocator
) -> list[NDArray[Any]]:
    """Return `column[positions]`, split at the row indices `ends`. All `positions` must be in range."""
    output = allocate_column(column[0, ...], len(positions), ends[0], allocate)
    if column.flags.c_contiguous and column.flags.aligned:  # otherwise `take` first copies the whole array
        column.take(positions, 0, output, "clip")
    else:
        output[...] = column[positions]
    return [output[start:end] for start, end in pairwise([0, *ends])]


@dataclass(slots=True)
class TensorRows(Columns):
    """Rows of a torch `TensorDataset`. Creating a tensor for each row costs far more than copying it."""

    dataset: TensorDataset
    columns: list[NDArray[Any]]
    positions: IntArray

    @classmethod
    def from_dataset(cls, dataset: Any, positions: IntArray | list[Any]) -> Self | None:
        """Return None unless `dataset` is exactly a `TensorDataset` and indexing it cannot fail."""
        if type(dataset) is not getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None):
            return None
        if isinstance(positions, list) and set(map(type, positions)) != {int}:
            return None
        positions = np.ascontiguousarray(positions)
        if positions.min() < 0:
            return None
        max_position = positions.max()
        columns = []
        for tensor in dataset.tensors:
            if type(tensor) is not sys.modules["torch"].Tensor:
                return None
            column = view_as_array(tensor)
            if column is None or max_position >= len(column):
                return None
            columns.append(column)
        return cls(dataset, columns, positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, positions=self.positions[rows])

    def take(self, rows: IntArray) -> Self:
        return replace(self, positions=self.positions[rows])

    def __iter__(self) -> Iterator[object]:
        return map(self.dataset.__getitem__, self.positions.tolist())

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[object]:
        from_numpy = sys.modules["torch"].from_numpy
        fields = [
            map(from_numpy, gather_batches(column, self.positions, ends, allocate)) for column in self.columns
        ]
        return list(zip(*fields, strict=True))
