"""Padding of variable-length fields: the options `pad`, `lengths` and `length_axis`."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Number
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import (
    Allocator,
    Columns,
    FieldPath,
    IntArray,
    cast_exactly,
    format_path,
    get_children,
    get_field_names,
    iter_leaves,
    validate_bool,
)
from stages.collation.row_errors import raise_row_error, require_uniform

type PadValue = complex | np.generic
type Pad = PadValue | Mapping[Any, PadValue] | None
type LengthAxis = int | Mapping[Any, int] | None

_get_size = attrgetter("size")


def validate_padding(pad: Pad, lengths: bool, length_axis: LengthAxis) -> None:
    """Raise TypeError or ValueError unless `pad`, `lengths` and `length_axis` are valid together."""
    if pad is not None:
        pad_values = pad.values() if isinstance(pad, Mapping) else [pad]
        if not all(isinstance(value, Number | np.bool_) for value in pad_values):
            raise TypeError(f"pad must be a number, or a dict of numbers by field, not {pad!r}")
    validate_bool("lengths", lengths)
    if lengths and pad is None:
        raise ValueError("lengths=True adds the lengths of padded fields: pass pad= too")
    if length_axis is None:
        return
    axes = length_axis.values() if isinstance(length_axis, Mapping) else [length_axis]
    if not all(isinstance(axis, Integral) and not isinstance(axis, bool) for axis in axes):
        raise TypeError(f"length_axis must be an int, or a dict of ints by field, not {length_axis!r}")
    if not lengths:
        raise ValueError("length_axis selects the axis that lengths=True measures: pass lengths=True too")


def conform_empty_arrays(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Give each empty array the dtype and the missing axes of the first array that has elements.

    An array that is made from an empty list has one axis and the default dtype, whatever its field holds.
    """
    if all(map(_get_size, arrays)):
        return arrays
    template = next(filter(_get_size, arrays), None)
    if template is None:
        template = max(arrays, key=np.ndim)
    return [
        array if array.size else np.empty(array.shape + template.shape[array.ndim :], template.dtype)
        for array in arrays
    ]


class Padder:
    """Pads the fields of one batch at a time and, with `with_lengths`, records their original lengths."""

    def __init__(self, allocate: Allocator, pad: Pad, with_lengths: bool, length_axis: LengthAxis) -> None:
        self._allocate = allocate
        self._pad = pad
        self._with_lengths = with_lengths
        self._length_axis = length_axis
        self.is_enabled = pad is not None
        self.pending_lengths: dict[FieldPath, NDArray[np.int64]] = {}  # not yet added to the batch

    def get_pad_value(self, path: FieldPath) -> PadValue | None:
        """Return the pad value for the field at `path`, or None if that field is not padded."""
        return _get_field_option(self._pad, path)

    def validate_field_keys(self, sample: object) -> None:
        """Raise RowError if `pad` or `length_axis` has a key that matches no field of `sample`."""
        _validate_field_keys("pad", self._pad, sample)
        _validate_field_keys("length_axis", self._length_axis, sample)

    def pad_arrays(self, arrays: Sequence[np.ndarray], pad_value: PadValue, path: FieldPath) -> np.ndarray:
        """Stack `arrays`, which have one rank and dtype, padding each axis to its maximum size."""
        max_shape = map(max, zip(*[array.shape for array in arrays], strict=True))
        column = self._allocate_filled((len(arrays), *max_shape), arrays[0].dtype, pad_value, path)
        if column.ndim == 2:
            for row, array in zip(column, arrays, strict=True):
                row[: len(array)] = array
        else:
            for row, array in zip(column, arrays, strict=True):
                row[tuple(map(slice, array.shape))] = array
        return column

    def pad_vectors(self, arrays: Sequence[np.ndarray], path: FieldPath) -> np.ndarray | None:
        """Pad 1-D `arrays` of one numeric dtype and record their lengths. Return None for any other input."""
        dtype = arrays[0].dtype
        pad_value = self.get_pad_value(path)
        if pad_value is None or arrays[0].ndim != 1 or dtype.kind not in "biuf" or not dtype.isnative:
            return None
        if _cast_pad_value(pad_value, dtype) is None:
            return None
        try:
            lengths = list(map(len, arrays))
            max_length = max(lengths)
            if min(lengths) == max_length:
                return None
            column = self._allocate_filled((len(arrays), max_length), dtype, pad_value, path)
            # A memoryview checks the rank and the dtype as it copies, in half of numpy's time.
            view = column.reshape(-1).data
            start = 0
            for array, length in zip(arrays, lengths, strict=True):
                view[start : start + length] = array
                start += max_length
        except TypeError, ValueError:
            return None
        if self._with_lengths:
            self.pending_lengths[path] = np.array(lengths, np.int64)
        return column

    def pad_concatenated(
        self, numbers: np.ndarray, lengths: list[int] | IntArray, pad_value: PadValue, path: FieldPath
    ) -> np.ndarray:
        """Split the 1-D array `numbers` into rows of `lengths`, padded to the maximum length."""
        row_lengths = np.asarray(lengths)
        max_length = int(row_lengths.max())
        column = self._allocate_filled((len(lengths), max_length), numbers.dtype, pad_value, path)
        column[np.arange(max_length) < row_lengths[:, None]] = numbers
        return column

    def record_lengths(self, path: FieldPath, rows: Sequence[Any], rank: int) -> None:
        """Record the length of each of `rows`, the unpadded values with `rank` axes of the field at `path`."""
        if not self._with_lengths:
            return
        if rank == 1:
            self.pending_lengths[path] = np.fromiter(map(len, rows), np.int64)
            return
        shapes = [tuple(row.shape) for row in rows]
        axis = self._get_length_axis(path, shapes)
        self.pending_lengths[path] = np.array([shape[axis] for shape in shapes], np.int64)

    def set_lengths(self, path: FieldPath, lengths: IntArray) -> None:
        """Record a copy of `lengths`, the unpadded lengths of the field at `path`."""
        if self._with_lengths:
            self.pending_lengths[path] = lengths.astype(np.int64)

    def _get_length_axis(self, path: FieldPath, shapes: list[tuple[int, ...]]) -> int:
        axis = _get_field_option(self._length_axis, path)
        if axis is None:
            hint = ": pass length_axis= to select the axis that lengths=True measures"
            require_uniform(shapes, lambda shape: shape[1:], "the trailing shape", path, hint)
            return 0
        if not -len(shapes[0]) <= axis < len(shapes[0]):
            message = f"length_axis={axis} is out of range for {format_path(path)}, of shape {shapes[0]}"
            raise_row_error(0, ValueError(message))
        return axis

    def add_length_fields(self, fields: dict[Any, Any], path: FieldPath) -> None:
        """Add `<name>_lengths` to `fields`, the mapping at `path`, for each of its padded fields."""
        for name in list(fields):
            lengths = self.pending_lengths.pop((*path, name), None)
            if lengths is None:
                continue
            lengths_name = f"{name}_lengths"
            if lengths_name in fields:
                message = f"lengths=True would overwrite {format_path((*path, lengths_name))}: rename it"
                raise_row_error(0, ValueError(message))
            fields[lengths_name] = lengths

    def append_lengths(self, batch: object) -> tuple[Any, ...]:
        """Return `(*fields, *lengths)`, with the lengths of the padded fields that are not in a mapping."""
        fields = [batch] if get_field_names(batch) is None else get_children(batch)
        return (*fields, *self.pending_lengths.values())

    def _allocate_filled(
        self, shape: tuple[int, ...], dtype: np.dtype, pad_value: PadValue, path: FieldPath
    ) -> np.ndarray:
        fill_value = _cast_pad_value(pad_value, dtype)
        if fill_value is None:
            message = f"{format_path(path)} is {dtype}, which can't represent pad={pad_value!r}"
            raise_row_error(0, ValueError(message))
        column = self._allocate(shape, dtype)
        column[...] = fill_value
        return column


class PaddableColumns(Columns):
    """Columns whose variable-length fields can be padded without a Python object for each row."""

    @abstractmethod
    def to_padded_batches(self, ends: list[int], allocate: Allocator, padder: Padder) -> list[Any] | None:
        """Like `to_batches`, with the padding that `padder` specifies."""


@lru_cache(maxsize=64)
def _cast_pad_value(pad_value: PadValue, dtype: np.dtype) -> np.ndarray | None:
    if dtype.kind not in "biufc":
        return None
    return cast_exactly(np.asarray(pad_value), dtype)


def _get_field_option[T](option: T | Mapping[Any, T], path: FieldPath) -> T | None:
    """Return the value that `option`, one value or a dict by field name, sets for the field at `path`."""
    if not isinstance(option, Mapping):
        return option
    return next((option[key] for key in _list_field_keys(path) if key in option), None)


def _validate_field_keys(option_name: str, option: object, sample: object) -> None:
    if not isinstance(option, Mapping):
        return
    valid_keys = {key for path, _ in iter_leaves(sample) for key in _list_field_keys(path)}
    unknown_keys = [key for key in option if key not in valid_keys]
    if unknown_keys:
        names = list(get_field_names(sample) or ())
        message = f"{option_name} has the keys {unknown_keys}, but the fields are {names}"
        raise_row_error(0, ValueError(message))


def _list_field_keys(path: FieldPath) -> list[Hashable]:
    """Return the dict keys that match `path`, most specific first: `["a.b", "b", "a"]` for `("a", "b")`."""
    return [".".join(map(str, path)), *reversed(path)]
