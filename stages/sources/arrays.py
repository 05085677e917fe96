"""`arrays`: the rows of arrays or memory maps."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import (
    Allocator,
    ChunkKernel,
    Columns,
    FieldName,
    IntArray,
    Pipeline,
    ResultOwnership,
    SampleContext,
    Trait,
)
from stages.sources.data_frames import convert_to_array
from stages.sources.gathering import gather_batches
from stages.sources.indexed import IndexedSampleOp
from stages.stage_function import stage_function

type Array = NDArray[Any]
type ColumnNames = tuple[str, ...] | None


@stage_function
def arrays(*columns: ArrayLike, **named: ArrayLike) -> Pipeline[Any]:
    """Read the rows of equally long arrays or memory maps. A batch is one gather for each array.

    Args:
        *columns: Arrays whose rows form tuples. The rows of a single array are not wrapped.
        **named: Arrays whose rows form dicts with these keys.

    Raises:
        TypeError: There is no array, positional and keyword arrays are mixed, or an array is
            masked, has no axis, or is a data frame whose columns differ in dtype.
        ValueError: The arrays differ in length, or an integer column has nulls.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> list(Loader(st.arrays(x=[1, 2, 3], y=[4, 5, 6]) | st.batch(2)))
        [{'x': array([1, 2]), 'y': array([4, 5])}, {'x': array([3]), 'y': array([6])}]
    """
    if columns and named:
        raise TypeError("arrays takes its arrays either all by position or all by name")
    if not columns and not named:
        raise TypeError("arrays needs at least one array")
    arguments: list[tuple[FieldName, ArrayLike]] = [*enumerate(columns), *named.items()]
    converted = {name: _convert_column(name, column) for name, column in arguments}
    row_counts = {name: len(array) for name, array in converted.items()}
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"the arrays must have equally many rows, but their row counts are {row_counts}")
    return Pipeline(ArraysOp(list(converted.values()), tuple(named) or None))


def _convert_column(name: FieldName, column: ArrayLike) -> Array:
    array = convert_to_array(name, column)
    if array.ndim == 0 or np.ma.isMaskedArray(column):
        raise TypeError(f"array {name!r} must be a plain array of rows, not {type(column).__name__}")
    return array


class ArraysOp(IndexedSampleOp):
    kind = "arrays"
    traits = IndexedSampleOp.traits | Trait.RUNS_WITH_NEXT_STAGE
    result_ownership = ResultOwnership.STORED

    def __init__(self, columns: list[Array], names: ColumnNames) -> None:
        self._columns = columns
        self._names = names

    def count_samples(self) -> int:
        return len(self._columns[0])

    def get_identity(self) -> object:
        return [self._columns, self._names]

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._select_rows)

    def _select_rows(self, positions: IntArray) -> Columns:
        return _ArrayRows(self._columns, self._names, np.ascontiguousarray(positions))


class _ArrayRows(Columns):
    """The rows of `columns` at `positions`. Nothing is copied until they are batched."""

    def __init__(self, columns: list[Array], names: ColumnNames, positions: IntArray) -> None:
        self._columns = columns
        self._names = names
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self._columns, self._names, self._positions[rows])

    def take(self, rows: IntArray) -> Self:
        return type(self)(self._columns, self._names, self._positions[rows])

    def __iter__(self) -> Iterator[object]:
        positions = self._positions.tolist()
        fields = [list(map(column.__getitem__, positions)) for column in self._columns]
        return iter(self._zip_fields(fields))

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[object] | None:
        if any(map(_needs_row_collation, self._columns)):
            return None
        fields = [gather_batches(column, self._positions, ends, allocate) for column in self._columns]
        return self._zip_fields(fields)

    def _zip_fields(self, fields: list[list[Any]]) -> list[object]:
        """Return one dict, tuple or single value for each index of the lists in `fields`."""
        if self._names:
            return [dict(zip(self._names, row, strict=True)) for row in zip(*fields, strict=True)]
        if len(fields) == 1:
            return fields[0]
        return list(zip(*fields, strict=True))


def _needs_row_collation(column: Array) -> bool:
    """Return whether `column` holds strings or objects, which are collated into lists."""
    return column.dtype.hasobject or (column.ndim == 1 and column.dtype.kind in "UST")
