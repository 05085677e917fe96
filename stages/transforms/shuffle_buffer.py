"""The buffer of `shuffle`. Its output order is the same whether samples arrive as a list or as `Columns`."""

import numpy as np

from pipeline.extension import (
    Buffer,
    ColumnOutput,
    Columns,
    IntArray,
    RowLog,
    Samples,
    hash_values,
    splitmix64,
)
from stages.collation.sample_pool import SamplePool

_EMPTY_SLOT = -1


class ShuffleBuffer(Buffer):
    """Stores each sample in a slot that its ordinal determines, and releases the slot's previous sample.

    Columns that have their own `RowLog` stay in it until the first input that it cannot store.
    """

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity = capacity
        self._seed = seed
        self._slots: _Slots | None = None

    def add_samples(self, ordinals: IntArray, samples: Samples) -> ColumnOutput:
        if not len(samples):
            return ColumnOutput(ordinals, [])
        if self._slots is None:
            log = samples.make_row_log() if isinstance(samples, Columns) else None
            self._slots = _Slots(_SampleLog() if log is None else log)
        slot_indices = self._choose_slots(ordinals)
        while (output := self._slots.replace_rows(slot_indices, ordinals, samples)) is None:
            self._slots = self._slots.move_to_sample_log()
        return output

    def add_columns(self, ordinals: IntArray, columns: Columns) -> ColumnOutput:
        return self.add_samples(ordinals, columns)

    def drain(self) -> ColumnOutput:
        slots = self._slots or _Slots(_SampleLog())
        self._slots = None
        return slots.read_slots(self._shuffle_slots(slots.find_used_slots()))

    def _choose_slots(self, ordinals: IntArray) -> IntArray:
        random_indices = (splitmix64(ordinals, self._seed) % np.uint64(self._capacity)).view(np.int64)
        return np.where(ordinals < self._capacity, ordinals, random_indices)

    def _shuffle_slots(self, slot_indices: IntArray) -> IntArray:
        return slot_indices[splitmix64(slot_indices, hash_values(self._seed)).argsort()]


class _Slots:
    """Slots that refer to rows of `log`, an append-only table. It is compacted once most rows are released."""

    def __init__(self, log: RowLog) -> None:
        self._log = log
        self._log_rows = np.empty(0, np.int64)  # for each slot
        self._ordinals = np.empty(0, np.int64)  # for each row of the log
        self._held_count = 0

    def replace_rows(
        self, slot_indices: IntArray, ordinals: IntArray, samples: Samples
    ) -> ColumnOutput | None:
        """Store each row in its slot and return the evicted rows, or None if the log rejects `samples`."""
        first_row = len(self._log)
        if not self._append_samples(samples):
            return None
        end_row = len(self._log)
        self._ordinals = _ensure_length(self._ordinals, end_row)
        self._ordinals[first_row:end_row] = ordinals
        evicted_rows = self._assign_slots(slot_indices, first_row)
        output = self._read_rows(evicted_rows)
        self._held_count += len(slot_indices) - len(evicted_rows)
        if end_row > 2 * self._held_count:
            self._delete_released_rows()
        return output

    def find_used_slots(self) -> IntArray:
        return np.flatnonzero(self._log_rows != _EMPTY_SLOT)

    def read_slots(self, slot_indices: IntArray) -> ColumnOutput:
        return self._read_rows(self._log_rows[slot_indices])

    def move_to_sample_log(self) -> _Slots:
        """Return slots with the same samples, in a log that accepts any sample."""
        slots = _Slots(_SampleLog())
        slot_indices = self.find_used_slots()
        if len(slot_indices):
            output = self.read_slots(slot_indices)
            slots.replace_rows(slot_indices, output.ordinals, output.items)
        return slots

    def _append_samples(self, samples: Samples) -> bool:
        if isinstance(self._log, _SampleLog):
            return self._log.append(samples)
        return isinstance(samples, Columns) and self._log.append(samples)

    def _read_rows(self, rows: IntArray) -> ColumnOutput:
        if not len(rows):
            return ColumnOutput(rows, [])
        return ColumnOutput(self._ordinals[rows], self._log.take(rows))

    def _assign_slots(self, slot_indices: IntArray, first_row: int) -> IntArray:
        """Point the slots at consecutive rows from `first_row`. Return the replaced rows, in that order."""
        max_slot_index = int(slot_indices.max())
        self._log_rows = _ensure_length(self._log_rows, max_slot_index + 1)
        replaced_rows = self._log_rows[slot_indices]
        # The smallest dtype gets numpy's radix sort.
        order = slot_indices.astype(np.min_scalar_type(max_slot_index)).argsort(kind="stable")
        sorted_slots = slot_indices[order]
        is_reassigned = sorted_slots[:-1] == sorted_slots[1:]
        replaced_rows[order[1:][is_reassigned]] = first_row + order[:-1][is_reassigned]
        is_final = np.append(~is_reassigned, True)
        self._log_rows[sorted_slots[is_final]] = first_row + order[is_final]
        return replaced_rows[replaced_rows != _EMPTY_SLOT]

    def _delete_released_rows(self) -> None:
        slot_indices = self.find_used_slots()
        held_rows = self._log_rows[slot_indices]
        is_held = np.zeros(len(self._log), bool)
        is_held[held_rows] = True
        self._log_rows[slot_indices] = is_held.cumsum()[held_rows] - 1
        rows = np.flatnonzero(is_held)
        self._ordinals[: len(rows)] = self._ordinals[rows]
        self._log.retain(rows)


class _SampleLog(RowLog):
    """A log that accepts any samples."""

    def __init__(self) -> None:
        self._pool = SamplePool()
        self._pool_indices = np.empty(0, np.int64)  # for each row of the log
        self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    def append(self, samples: Samples) -> bool:
        first_row = self._row_count
        self._row_count += len(samples)
        self._pool_indices = _ensure_length(self._pool_indices, self._row_count)
        self._pool_indices[first_row : self._row_count] = self._pool.put_samples(samples)
        return True

    def take(self, rows: IntArray) -> Samples:
        return self._pool.pop_samples(self._pool_indices[rows])

    def retain(self, rows: IntArray) -> None:
        self._pool_indices[: len(rows)] = self._pool_indices[rows]
        self._row_count = len(rows)


def _ensure_length(array: IntArray, min_length: int) -> IntArray:
    """Return `array`, extended with `_EMPTY_SLOT` if it is shorter than `min_length`."""
    if len(array) >= min_length:
        return array
    return np.append(array, np.full(max(min_length - len(array), len(array)), _EMPTY_SLOT))
