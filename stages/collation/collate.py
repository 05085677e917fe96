"""The default collation rules, applied one column at a time.

numpy's assignment truncates and broadcasts silently, so every column is validated before it is written.
"""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from pipeline.extension import (
    TEXT_TYPES,
    Allocator,
    ContainerKind,
    FieldPath,
    RowError,
    copy_sample,
    format_path,
    get_container_kind,
    get_field_names,
    rebuild_mapping,
    rebuild_structure,
    stable_name,
)
from stages.collation.padding import LengthAxis, Pad, Padder, conform_empty_arrays, validate_padding
from stages.collation.row_errors import raise_null_error, raise_row_error, require_uniform

_PYTHON_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_PARAMETRIC_SCALAR_TYPES = (np.datetime64, np.timedelta64, np.void)  # each has many dtypes
_BUFFER_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")
_MAX_EXACT_FLOAT64_INT = 2**53
_PAD_HINT = ": pass pad= to batch ragged samples"
_get_shape = attrgetter("shape")
_get_dtype = attrgetter("dtype")
_get_keys = methodcaller("keys")


@stable_name("stages.collation", "collate")
def collate(
    samples: Iterable[Any], *, pad: Pad = None, lengths: bool = False, length_axis: LengthAxis = None
) -> Any:
    """Stack samples into one batch, preserving their structure and dtypes.

    Tuples, mappings and dataclasses keep their type and are collated field by field. Arrays, tensors
    and numpy scalars are stacked along a new first axis. Python ints become int64, and floats float64.
    A list of numbers is one field, and a list of arrays is a tuple of fields. `str`, `bytes` and all
    other objects are collected in a list, which may contain None.

    Args:
        samples: One or more samples with the same structure.
        pad: The value that fills each ragged field up to its largest shape, or a dict of such values
            by field name. With None, a ragged field is an error.
        lengths: Whether to add the unpadded length of each padded field, as int64. A mapping gets a
            `<field>_lengths` entry. Any other batch becomes `(*fields, *lengths)`.
        length_axis: The axis of a sample's field that `lengths` measures, or a dict of axes by field. It is
            required if an axis other than the first is padded. A field with one axis ignores it.

    Returns:
        The batch. Its arrays share no memory with the samples.

    Raises:
        TypeError: `samples` is a mapping or a string, `pad` is not numeric, or a numeric field is None.
        ValueError: `samples` is empty, `lengths` is set without `pad`, the samples differ in structure,
            dtype or unpadded shape, or a dtype can't represent a value. The message names the sample's
            index and the field.

    Example:
        >>> import stages as st
        >>> st.collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
        {'x': array([1, 2]), 'name': ['a', 'b']}
        >>> tokens, lengths = st.collate([[7], [8, 9]], pad=0, lengths=True)
        >>> tokens.tolist(), lengths.tolist()
        ([[7, 0], [8, 9]], [1, 2])
    """
    validate_padding(pad, lengths, length_axis)
    if isinstance(samples, Mapping | str | bytes):
        raise TypeError(f"collate takes a list of samples, not a {type(samples).__name__}")
    samples = list(samples)
    if not samples:
        raise ValueError("collate needs at least one sample")
    try:
        return Collator(np.empty, pad, lengths, length_axis).collate_batch(samples)
    except RowError as error:
        cause = error.__cause__ or error
        raise type(cause)(f"sample {error.row} of the batch: {cause}") from None


class _Category(StrEnum):
    """A group of types that one collation rule handles. The values appear in error messages."""

    NONE = "None"
    NUMBER = "number"
    ARRAY = "array"
    TENSOR = "tensor"
    LIST = "list"
    MAPPING = "dict"
    TUPLE = "tuple"
    DATACLASS = "dataclass"
    OBJECT = "object"


@lru_cache(maxsize=1024)
def _classify_type(value_type: type) -> _Category:
    if value_type is type(None):
        return _Category.NONE
    if issubclass(value_type, str | bytes):
        return _Category.OBJECT
    if issubclass(value_type, int | float | complex | np.generic):
        return _Category.NUMBER
    if value_type is np.ndarray or value_type is np.memmap:
        return _Category.ARRAY
    if issubclass(value_type, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _Category.TENSOR
    match get_container_kind(value_type):
        case ContainerKind.LIST if issubclass(value_type, list):  # a deque keeps its type, as an object
            return _Category.LIST
        case ContainerKind.MAPPING:
            return _Category.MAPPING
        case ContainerKind.TUPLE:
            return _Category.TUPLE
        case ContainerKind.DATACLASS:
            return _Category.DATACLASS
    return _Category.OBJECT


def _classify_value(value: Any) -> _Category:
    return _classify_type(value.__class__)


class Collator:
    """Collates lists of samples into arrays from `allocate`, and raises RowError for an invalid sample.

    Arrays and numbers are always copied. With `copy_objects`, so are the objects in a batch's lists.
    """

    def __init__(
        self,
        allocate: Allocator,
        pad: Pad = None,
        lengths: bool = False,
        length_axis: LengthAxis = None,
        *,
        copy_objects: bool = False,
    ) -> None:
        self._allocate = allocate
        self._padder = Padder(allocate, pad, lengths, length_axis)
        self._copy_objects = copy_objects

    def collate_batches(self, samples: list[Any], ends: list[int], first_row: int = 0) -> Iterator[Any]:
        """Collate each complete batch in `samples`. See `get_batch_bounds` for `ends` and `first_row`."""
        bounds = get_batch_bounds(ends, first_row, len(samples))
        numbers = stack_uniform_numbers(samples)
        if numbers is not None:
            return iter([numbers[start:end] for start, end in bounds])
        return (self.collate_batch(samples[start:end], first_row + start) for start, end in bounds)

    def collate_batch(self, samples: list[Any], first_row: int = 0) -> Any:
        """Collate `samples` into one batch. A RowError counts rows from `first_row`."""
        padder = self._padder
        padder.pending_lengths.clear()
        try:
            batch = self.collate_column(samples, ())
            if padder.is_enabled:
                padder.validate_field_keys(samples[0])
        except RowError as error:
            error.sample = samples[error.row]
            error.row += first_row
            raise
        if padder.pending_lengths:
            return padder.append_lengths(batch)
        return batch

    def collate_column(self, values: Sequence[Any], path: FieldPath) -> Any:
        """Collate `values`, which are the field at `path` of each sample."""
        value_types = set(map(type, values))
        categories = set(map(_classify_type, value_types))
        if _Category.NONE in categories:
            _require_nullable(values, categories - {_Category.NONE}, path)
            return self._collect_objects(values)
        if len(categories) > 1:
            require_uniform(values, _classify_value, "the type", path)
        match categories.pop():
            case _Category.NUMBER:
                return _stack_numbers(values, value_types, path)
            case _Category.ARRAY:
                return self._stack_arrays(values, path)
            case _Category.TENSOR:
                return self._stack_tensors(values, path)
            case _Category.LIST:
                return self._collate_lists(values, path)
            case _Category.OBJECT:
                if value_types <= TEXT_TYPES:
                    return list(values)
                return self._collect_objects(values)
            case _Category.MAPPING:
                return self._collate_mappings(values, path)
            case _Category.TUPLE:
                require_uniform(values, len, "length", path)
                if len(value_types) > 1:
                    require_uniform(values, get_field_names, "the fields", path)
                return self._collate_children(values[0], zip(*values, strict=True), path)
            case _:
                require_uniform(values, type, "the type", path)
                columns = [list(map(attrgetter(name), values)) for name in get_field_names(values[0]) or ()]
                return self._collate_children(values[0], columns, path)

    def _collect_objects(self, values: Sequence[object]) -> list[object]:
        if self._copy_objects:
            return list(map(copy_sample, values))
        return list(values)

    def _collate_children(self, template: object, columns: Iterable[Sequence[Any]], path: FieldPath) -> Any:
        named_columns = zip(get_field_names(template) or (), columns, strict=True)
        children = [self.collate_column(column, (*path, name)) for name, column in named_columns]
        return rebuild_structure(template, children)

    def _collate_mappings(self, mappings: Sequence[Mapping[Any, Any]], path: FieldPath) -> Any:
        require_uniform(mappings, _get_keys, "the fields", path)
        fields = {
            key: self.collate_column([mapping[key] for mapping in mappings], (*path, key))
            for key in mappings[0]
        }
        if self._padder.pending_lengths:
            self._padder.add_length_fields(fields, path)
        return rebuild_mapping(mappings[0], fields)

    def _stack_arrays(self, arrays: Sequence[np.ndarray], path: FieldPath) -> np.ndarray:
        if self._padder.is_enabled:
            padded = self._padder.pad_vectors(arrays, path)
            if padded is not None:
                return padded
            arrays = conform_empty_arrays(arrays)
        dtype = require_uniform(arrays, _get_dtype, "dtype", path)
        if self._padder.is_enabled and arrays[0].ndim:
            shapes = list(map(_get_shape, arrays))
            rank = require_uniform(shapes, len, "rank", path)
            pad_value = self._padder.get_pad_value(path)
            if pad_value is not None:
                self._padder.record_lengths(path, arrays, rank)
                if shapes.count(shapes[0]) < len(shapes):
                    return self._padder.pad_arrays(arrays, pad_value, path)
        shape = require_uniform(arrays, _get_shape, "shape", path, _PAD_HINT)
        if not shape:
            return np.array(arrays, dtype)
        column = self._allocate((len(arrays), *shape), dtype)
        np.concatenate(arrays, out=column.reshape(len(arrays) * shape[0], *shape[1:]))
        return column

    def _stack_tensors(self, tensors: Sequence[Any], path: FieldPath) -> Any:
        try:
            arrays = [tensor.numpy() for tensor in tensors]
        except TypeError, RuntimeError:  # on a device, requiring a gradient, or of a dtype that numpy lacks
            return self._stack_with_torch(list(tensors), path)
        return sys.modules["torch"].from_numpy(self._stack_arrays(arrays, path))

    def _stack_with_torch(self, tensors: list[Any], path: FieldPath) -> Any:
        require_uniform(tensors, _get_dtype, "dtype", path)
        torch = sys.modules["torch"]
        pad_value = self._padder.get_pad_value(path)
        if pad_value is None or not tensors[0].ndim:
            require_uniform(tensors, lambda tensor: tuple(tensor.shape), "shape", path)
            return torch.stack(tensors)
        require_uniform(tensors, lambda tensor: tuple(tensor.shape[1:]), "trailing shape", path)
        self._padder.record_lengths(path, tensors, tensors[0].ndim)
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=pad_value)

    def _collate_lists(self, lists: Sequence[list[Any]], path: FieldPath) -> Any:
        elements, element_types, depth = _flatten_lists(lists)
        categories = set(map(_classify_type, element_types))
        if depth == 1 and categories & {_Category.ARRAY, _Category.TENSOR}:
            return self.collate_column(list(map(tuple, lists)), path)
        if categories - {_Category.NUMBER, _Category.NONE} or categories == {_Category.NONE}:
            if _Category.NUMBER in categories:
                require_uniform(lists, _describe_elements, "a list of", path)
            return self._collect_objects(lists)
        try:
            if categories == {_Category.NUMBER}:
                numbers = _stack_numbers(elements, element_types, path)
            else:
                numbers = self.collate_column(elements, path) if elements else np.empty(0, np.int64)
        except RowError as error:
            error.row = _find_row_of_element(lists, depth, error.row)
            raise
        if depth == 1:
            return self._split_into_rows(numbers, lists, path)
        arrays = [_convert_nested_list(value, numbers.dtype, row, path) for row, value in enumerate(lists)]
        return self._stack_arrays(arrays, path)

    def _split_into_rows(
        self, numbers: np.ndarray, lists: Sequence[list[Any]], path: FieldPath
    ) -> np.ndarray:
        """Reshape `numbers`, the concatenation of `lists`, to one row for each list."""
        lengths = list(map(len, lists))
        pad_value = self._padder.get_pad_value(path)
        if pad_value is not None:
            self._padder.record_lengths(path, lists, rank=1)
            if min(lengths) < max(lengths):
                return self._padder.pad_concatenated(numbers, lengths, pad_value, path)
        require_uniform(lengths, lambda length: (length,), "shape", path, _PAD_HINT)
        return numbers.reshape(len(lists), lengths[0])


def get_batch_bounds(ends: list[int], first_row: int, row_count: int) -> list[tuple[int, int]]:
    """Return `(start, end)` of each complete batch in the `row_count` rows, counted from `first_row`.

    `ends` has the exclusive end row of every batch in the task (the samples that a worker processes at once).
    """
    included_ends = ends[bisect_right(ends, first_row) : bisect_right(ends, first_row + row_count)]
    return list(pairwise([0, *(end - first_row for end in included_ends)]))


def stack_uniform_numbers(values: list[Any]) -> np.ndarray | None:
    """Return `values` as one array if they are numbers of one type, or else None.

    Their dtype then doesn't depend on the batch boundaries, so each batch can be a slice of the array.
    """
    if not values or _classify_value(values[0]) is not _Category.NUMBER:
        return None
    value_types = set(map(type, values))
    if len(value_types) > 1:
        return None
    try:
        return _stack_numbers(values, value_types, ())
    except RowError:
        return None


def _require_nullable(values: Sequence[Any], categories: set[_Category], path: FieldPath) -> None:
    """Raise RowError for the first None in `values`, unless the field is collected in a list.

    `categories` are those of the other values.
    """
    if categories == {_Category.LIST}:
        _, element_types, _ = _flatten_lists([value for value in values if value is not None])
        stacked_categories = {_Category.NUMBER, _Category.ARRAY, _Category.TENSOR}
        is_nullable = stacked_categories.isdisjoint(map(_classify_type, element_types))
    elif categories:
        is_nullable = categories == {_Category.OBJECT}
    else:
        is_nullable = bool(path)  # if all samples are None, a function probably lacks a return statement
    if not is_nullable:
        row = next(row for row, value in enumerate(values) if value is None)
        raise_null_error(row, path)


def _flatten_lists(lists: Sequence[list[Any]]) -> tuple[list[Any], set[type], int]:
    """Return the innermost elements of `lists`, their types, and their nesting depth."""
    elements: Sequence[Any] = lists
    depth = 0
    while True:
        elements = list(chain.from_iterable(elements))
        element_types = set(map(type, elements))
        depth += 1
        if element_types != {list}:
            return elements, element_types, depth


def _find_row_of_element(lists: Sequence[list[Any]], depth: int, element_index: int) -> int:
    """Map an index into the result of `_flatten_lists` to the index of the list that has that element."""
    sizes = [len(value) if depth == 1 else np.array(value, object).size for value in lists]
    return min(bisect_right(list(accumulate(sizes)), element_index), len(lists) - 1)


def _describe_elements(elements: list[object]) -> str:
    if all(_classify_value(element) is _Category.NUMBER for element in elements):
        return "numbers"
    return "non-numeric values"


def _convert_nested_list(value: list[Any], dtype: np.dtype, row: int, path: FieldPath) -> np.ndarray:
    try:
        return np.array(value, dtype)
    except ValueError:
        raise_row_error(row, ValueError(f"{format_path(path)} is a list of lists of unequal length"))


def _get_number_dtype(number: object) -> np.dtype:
    if isinstance(number, np.generic):
        return number.dtype
    return np.dtype(next(dtype for base, dtype in _PYTHON_NUMBER_DTYPES.items() if isinstance(number, base)))


def _stack_numbers(values: Sequence[Any], value_types: set[type], path: FieldPath) -> np.ndarray:
    dtype: type[np.generic] | np.dtype
    if len(value_types) == 1 and not isinstance(values[0], _PARAMETRIC_SCALAR_TYPES):
        dtype = _PYTHON_NUMBER_DTYPES.get(type(values[0])) or _get_number_dtype(values[0])
    elif int in value_types and value_types <= {int, float, np.float64}:
        _require_exact_float64(values, path)
        dtype = np.float64
    else:
        dtype = require_uniform(values, _get_number_dtype, "dtype", path)
    if len(value_types) == 1 and type(values[0]) in _BUFFER_SCALAR_TYPES:
        return np.frombuffer(b"".join(values), dtype).copy()  # twice as fast as `fromiter`
    try:
        return np.fromiter(values, dtype, len(values))
    except OverflowError:
        row = next(row for row, value in enumerate(values) if not -(2**63) <= value < 2**63)
        raise_row_error(row, ValueError(f"{format_path(path)} is {values[row]}, which int64 can't represent"))


def _require_exact_float64(values: Sequence[float], path: FieldPath) -> None:
    for row, value in enumerate(values):
        if type(value) is not int or -_MAX_EXACT_FLOAT64_INT <= value <= _MAX_EXACT_FLOAT64_INT:
            continue
        if value.bit_length() >= sys.float_info.max_exp or float(value) != value:
            message = f"{format_path(path)} mixes ints and floats, and float64 can't represent {value}"
            raise_row_error(row, ValueError(message))
