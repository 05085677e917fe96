"""Columns of one numeric type as a matrix, so that one numpy call processes all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import to_numpy

_BLOCK_BYTES = 128 * 2**10  # a block of rows is transposed within the CPU cache
_MIN_BLOCK_ROW_COUNT = 16


class NumberMatrix(NamedTuple):
    """Arrays of shape (columns, rows) in either memory order, which are never modified."""

    values: NDArray[Any]  # the bits of the numbers, as unsigned integers
    validity: NDArray[np.bool_] | None  # False at each null. None if there are no nulls.

    def slice_rows(self, rows: slice) -> NumberMatrix:
        if self.validity is None:
            return NumberMatrix(self.values[:, rows], None)
        return NumberMatrix(self.values[:, rows], self.validity[:, rows])

    def select_columns(self, indices: list[int]) -> NumberMatrix:
        if self.validity is None:
            return NumberMatrix(self.values[indices], None)
        return NumberMatrix(self.values[indices], self.validity[indices])

    def take_rows(self, rows: IntArray) -> NumberMatrix:
        if self.validity is None:
            return NumberMatrix(_take_rows(self.values, rows), None)
        return NumberMatrix(_take_rows(self.values, rows), _take_rows(self.validity, rows))

    def get_validity(self) -> NDArray[np.bool_]:
        if self.validity is None:
            return np.broadcast_to(True, self.values.shape)
        return self.validity

    def find_null_columns(self) -> list[int]:
        """Return the indices of the columns that have a null."""
        if self.validity is None:
            return []
        return np.flatnonzero(~self.validity.all(axis=1)).tolist()

    def fill_nulls(self, bits_by_column: dict[int, int]) -> NumberMatrix:
        """Replace the nulls in each column of `bits_by_column` with the number that has those bits."""
        if self.validity is None or not bits_by_column:
            return self
        columns = list(bits_by_column)
        row_count = self.values.shape[1]
        # Arithmetic has no branches to mispredict, which makes it several times faster than `np.where`.
        values = np.multiply(self.values, self.validity, out=_allocate_like(self.values, row_count))
        if any(bits_by_column.values()):
            fill_bits = np.zeros((len(values), 1), values.dtype)
            fill_bits[columns, 0] = list(bits_by_column.values())
            values |= np.multiply(fill_bits, ~self.validity, out=_allocate_like(values, row_count))
        if bits_by_column.keys() >= set(self.find_null_columns()):
            return NumberMatrix(values, None)
        validity = self.validity.copy()
        validity[columns] = True
        return NumberMatrix(values, validity)

    def to_arrays(self, arrow_type: pa.DataType) -> list[pa.Array]:
        """Return each column as an array of `arrow_type`."""
        column_count, row_count = self.values.shape
        bitmaps: list[pa.Buffer | None] = [None] * column_count
        if self.validity is not None:
            packed_bits = np.packbits(to_column_major(self.validity), axis=1, bitorder="little")
            bitmaps = list(map(pa.py_buffer, np.ascontiguousarray(packed_bits)))
        buffers = map(pa.py_buffer, to_column_major(self.values))
        return [
            pa.Array.from_buffers(arrow_type, row_count, [bitmap, buffer])
            for bitmap, buffer in zip(bitmaps, buffers, strict=True)
        ]


def stack_columns(columns: Sequence[pa.ChunkedArray]) -> NumberMatrix:
    """Copy `columns`, which have one numeric type and at least one row, into a matrix."""
    array = pa.concat_arrays([chunk for column in columns for chunk in column.chunks])
    bitmap, buffer = array.buffers()
    shape = (len(columns), len(columns[0]))
    values = np.ndarray(shape, f"u{array.type.byte_width}", buffer)
    if bitmap is None:
        return NumberMatrix(values, None)
    is_valid = pa.Array.from_buffers(pa.bool_(), len(array), [None, bitmap])
    return NumberMatrix(values, to_numpy(is_valid).reshape(shape))


def concat_matrices(matrices: Sequence[NumberMatrix]) -> NumberMatrix:
    values = _concat_rows([matrix.values for matrix in matrices])
    if all(matrix.validity is None for matrix in matrices):
        return NumberMatrix(values, None)
    return NumberMatrix(values, _concat_rows([matrix.get_validity() for matrix in matrices]))


def to_column_major(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array`, of shape (columns, rows), or a copy of it in which each column is contiguous."""
    if _is_column_major(array):
        return array
    output = allocate_array(array.shape, array.dtype)
    for block in list_row_blocks(array.shape[1], len(array) * array.itemsize):
        output[:, block] = array[:, block]
    return output


def list_row_blocks(row_count: int, row_bytes: int) -> list[slice]:
    """Divide `row_count` rows into blocks that fit in the CPU cache."""
    step = max(_BLOCK_BYTES // row_bytes, _MIN_BLOCK_ROW_COUNT)
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def allocate_array(shape: tuple[int, int], dtype: np.dtype) -> NDArray[Any]:
    """Return an uninitialized array from Arrow's memory pool, which reuses pages that `malloc` would unmap."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(shape[0] * shape[1] * dtype.itemsize))


def _allocate_like(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `row_count` uninitialized rows with the columns and the memory order of `array`."""
    if _is_column_major(array):
        return allocate_array((len(array), row_count), array.dtype)
    return allocate_array((row_count, len(array)), array.dtype).T


def _is_column_major(array: NDArray[Any]) -> bool:
    return bool(array.strides[1] == array.itemsize)


def _take_rows(array: NDArray[Any], rows: IntArray) -> NDArray[Any]:
    if _is_column_major(array):
        # `take` would first copy a slice, as it is not contiguous.
        return array[:, rows]
    selected_rows: NDArray[Any] = array.T.take(rows, 0)
    return selected_rows.T


def _concat_rows(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    output = _allocate_like(arrays[0], sum(array.shape[1] for array in arrays))
    return np.concatenate(arrays, axis=1, out=output)
