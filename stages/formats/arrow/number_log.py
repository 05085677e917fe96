"""Storage for columns of numbers from which random rows are read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.arrow.number_matrix import NumberMatrix, allocate_array, list_row_blocks
from stages.formats.arrow.table_layout import ColumnGroup

_DISCARD_SLOT = 0  # receives the rows that a selection vector omits, which is cheaper than skipping them


class NumberLog:
    """Stores the columns of `groups`, with the methods of a `RowLog`. New rows reuse the slots of taken ones."""

    def __init__(self, groups: list[ColumnGroup]) -> None:
        self._stores = list(map(_GroupStore, groups))
        self._slot_count = _DISCARD_SLOT + 1
        self._free_slots: list[IntArray] = []
        self._slots_by_row = np.empty(0, np.int64)
        self._row_count = 0

    def append(self, matrices: list[NumberMatrix], selection: IntArray | None) -> None:
        """Add the rows of `matrices` at the distinct indices `selection`, or all rows if that is None."""
        input_count = matrices[0].values.shape[1]
        if selection is None:
            selection = np.arange(input_count)
        new_slots = self._allocate_slots(len(selection))
        end_row = self._row_count + len(new_slots)
        if end_row > len(self._slots_by_row):
            self._slots_by_row = np.resize(self._slots_by_row, 2 * end_row)
        self._slots_by_row[self._row_count : end_row] = new_slots
        self._row_count = end_row
        slots = np.full(input_count, _DISCARD_SLOT)
        slots[selection] = new_slots
        for store, matrix in zip(self._stores, matrices, strict=True):
            store.write(slots, matrix, self._slot_count)

    def take(self, rows: IntArray) -> list[NumberMatrix]:
        slots = self._slots_by_row[rows]
        self._free_slots.append(slots)
        return [store.read(slots) for store in self._stores]

    def retain(self, rows: IntArray) -> None:
        self._slots_by_row[: len(rows)] = self._slots_by_row[rows]
        self._row_count = len(rows)

    def _allocate_slots(self, count: int) -> IntArray:
        """Return `count` unused slots. The last freed ones come first, as they may be in the CPU cache."""
        parts = []
        while count and self._free_slots:
            free_slots = self._free_slots.pop()
            if len(free_slots) > count:
                self._free_slots.append(free_slots[count:])
            parts.append(free_slots[:count])
            count -= len(parts[-1])
        parts.append(np.arange(self._slot_count, self._slot_count + count))
        self._slot_count += count
        return np.concatenate(parts)


class _GroupStore:
    """The values and the validity of the columns of `group`, by slot."""

    def __init__(self, group: ColumnGroup) -> None:
        self._values = np.empty((0, len(group.column_indices)), f"u{group.arrow_type.byte_width}")
        self._validity: NDArray[np.bool_] | None = None  # created at the first null

    def write(self, slots: IntArray, matrix: NumberMatrix, slot_count: int) -> None:
        """Store the rows of `matrix` at `slots`, which are below `slot_count`."""
        if self._validity is None and matrix.validity is not None:
            self._validity = np.ones(self._values.shape, bool)
        self._values = _ensure_row_count(self._values, slot_count)
        _scatter_rows(matrix.values, slots, self._values)
        if self._validity is not None:
            self._validity = _ensure_row_count(self._validity, slot_count)
            _scatter_rows(matrix.get_validity(), slots, self._validity)

    def read(self, slots: IntArray) -> NumberMatrix:
        if self._validity is None:
            return NumberMatrix(_gather_rows(self._values, slots), None)
        return NumberMatrix(_gather_rows(self._values, slots), _gather_rows(self._validity, slots))


def _ensure_row_count(storage: NDArray[Any], min_row_count: int) -> NDArray[Any]:
    if len(storage) >= min_row_count:
        return storage
    grown = np.empty((2 * min_row_count, storage.shape[1]), storage.dtype)
    grown[: len(storage)] = storage
    return grown


def _scatter_rows(columns: NDArray[Any], slots: IntArray, storage: NDArray[Any]) -> None:
    """Write `columns`, of shape (columns, rows), to the rows `slots` of `storage`.

    Each row is contiguous there, so reading a random one misses the CPU cache once, not once for each column.
    """
    row_bytes = storage.shape[1] * storage.itemsize
    row_dtype = np.dtype((np.void, row_bytes))
    stored_rows = storage.view(row_dtype)[:, 0]
    for block in list_row_blocks(len(slots), row_bytes):
        # Without the first copy, this is 4x slower if the stride maps all columns to one cache set.
        rows = columns[:, block].copy("K").T.copy()
        stored_rows[slots[block]] = rows.view(row_dtype)[:, 0]


def _gather_rows(storage: NDArray[Any], slots: IntArray) -> NDArray[Any]:
    """Return the rows `slots` of `storage`, as an array of shape (columns, rows)."""
    output = allocate_array((len(slots), storage.shape[1]), storage.dtype)
    # The default mode would write to a temporary copy of `output`.
    return storage.take(slots, 0, output, mode="clip").T
