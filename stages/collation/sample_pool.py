"""Storage for the samples that a stage buffers. Those that a task has stacked stay stacked."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.extension import IntArray, Samples
from stages.collation.row_span import RowSpan
from stages.collation.stacked_rows import StackedRows, stack_samples


class SamplePool:
    """Stores each sample at a free index of its arrays, until it is popped.

    There is an array for each field while all samples have one layout, and otherwise one array of objects.
    """

    def __init__(self) -> None:
        self._template: StackedRows | None = None  # has no rows, and is None while the samples are objects
        self._arrays: list[np.ndarray] = [np.empty(0, object)]
        self._free_indices = np.empty(0, np.int64)  # a stack, whose top is at `_free_count`
        self._free_count = 0
        self._remaining_delay = 0  # the number of samples to store before the next attempt to stack

    @property
    def capacity(self) -> int:
        """An upper bound, exclusive, of the indices in use."""
        return len(self._free_indices)

    def put_samples(self, samples: Samples) -> IntArray:
        """Store `samples`, and return their indices."""
        if not len(samples):
            return np.empty(0, np.int64)
        self._remaining_delay -= len(samples)
        if self._template is None and isinstance(samples, StackedRows) and self._remaining_delay <= 0:
            self._convert_to_fields(samples)
        stacked = None
        if self._template is not None:
            stacked = _stack_like(self._template, samples)
            if stacked is None:
                self._convert_to_objects()
        indices = self._allocate_indices(len(samples))
        if stacked is None:
            self._arrays[0][indices] = _make_object_array(list(samples))
        else:
            self._write_fields(indices, stacked)
        return indices

    def pop_samples(self, indices: IntArray) -> Samples:
        """Remove and return the samples at the distinct `indices`, in that order."""
        if not len(indices):
            return []
        samples = self._read_samples(indices)
        for array in self._arrays:
            if array.dtype.hasobject:
                array[indices] = None
        self._free_indices[self._free_count : self._free_count + len(indices)] = indices
        self._free_count += len(indices)
        return samples

    def _allocate_indices(self, count: int) -> IntArray:
        if count > self._free_count:
            capacity = self.capacity
            added_count = max(count - self._free_count, capacity // 4)
            new_capacity = capacity + added_count
            self._arrays = [extend_array(array, new_capacity) for array in self._arrays]
            free_indices = np.append(
                np.arange(capacity, new_capacity), self._free_indices[: self._free_count]
            )
            self._free_indices = extend_array(free_indices, new_capacity)
            self._free_count += added_count
        self._free_count -= count
        return self._free_indices[self._free_count : self._free_count + count].copy()

    def _read_samples(self, indices: IntArray) -> Samples:
        columns = [array.take(indices, 0) for array in self._arrays]
        values: list[Any] = [column.tolist() if column.dtype.hasobject else column for column in columns]
        if self._template is None:
            return list(values[0])
        fields = [
            replace(field, parts=[RowSpan(column, 0, len(indices))])
            for field, column in zip(self._template.fields, values, strict=True)
        ]
        return replace(self._template, fields=fields, row_count=len(indices))

    def _write_fields(self, indices: IntArray, stacked: StackedRows) -> None:
        for array, field in zip(self._arrays, stacked.fields, strict=True):
            start = 0
            for part in field.parts:
                rows = _make_object_array(part.rows) if field.row_type is None else part.rows
                array[indices[start : start + len(part)]] = rows
                start += len(part)

    def _find_used_indices(self) -> IntArray:
        return np.delete(np.arange(self.capacity), self._free_indices[: self._free_count])

    def _convert_to_fields(self, example: StackedRows) -> None:
        """Store the samples by field, if they all have the layout of `example`."""
        indices = self._find_used_indices()
        self._remaining_delay = len(indices)  # amortizes the cost of the conversion
        template = example[:0].take(indices[:0])  # a slice alone would keep the arrays of `example` alive
        stacked = _stack_like(template, self._read_samples(indices) or template)
        if stacked is None:
            return
        self._template = template
        row_types = [field.row_type or (np.dtype(object), ()) for field in template.fields]
        self._arrays = [np.empty((self.capacity, *shape), dtype) for dtype, shape in row_types]
        self._write_fields(indices, stacked)

    def _convert_to_objects(self) -> None:
        indices = self._find_used_indices()
        self._remaining_delay = len(indices)
        objects = np.empty(self.capacity, object)
        objects[indices] = _make_object_array(list(self._read_samples(indices)))
        self._template = None
        self._arrays = [objects]


def _stack_like(template: StackedRows, samples: Samples) -> StackedRows | None:
    """Return `samples` stacked, or None unless all have the structure, shapes and dtypes of `template`."""
    if isinstance(samples, list):
        # The first sample is checked alone, so that a list of large samples is not copied in vain.
        first_row, _ = stack_samples(iter(samples), 1, sys.maxsize, 0, np.empty)
        if template.concat([first_row]) is None:
            return None
        samples, rejected = stack_samples(iter(samples), len(samples), sys.maxsize, 0, np.empty)
        if rejected:
            return None
    return template.concat([samples])


def _make_object_array(values: list[object]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def extend_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array` with uninitialized rows up to `length`."""
    extended = np.empty((length, *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    return extended
