"""The layout of a sample, and the columns that store one leaf of consecutive samples with that layout."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal

import numpy as np

from pipeline.extension import (
    MIN_SLAB_ARRAY_BYTES,
    SCALAR_TYPES,
    Allocator,
    FieldPath,
    get_children,
    get_field_names,
    is_rebuildable,
    is_tensor,
    rebuild_rows,
)
from stages.collation.collate import Collator, stack_uniform_numbers

# A leaf is a value in a sample that is not unpacked further, such as an array or a number.
# A "vector" is a small 1-D numeric array. "other" values are copied into a list and collated later.
type LeafKind = Literal["array", "vector", "tensor", "other"]
# A leaf's kind, or a container's type, field names and child layouts.
type Layout = LeafKind | tuple[type, tuple[Any, ...], tuple[Layout, ...]]
# A leaf's kind, its path, and its value in the first sample as an array (None for "other").
type LeafInfo = tuple[LeafKind, FieldPath, Any]


def allocate_column(array: np.ndarray | None, row_count: int, batch_size: int, allocate: Allocator) -> Any:
    """Return an uninitialized column for `row_count` rows like `array`, or an empty list if that is None."""
    if array is None:
        return []
    shape = (row_count, *array.shape)
    if batch_size * array.nbytes < MIN_SLAB_ARRAY_BYTES:  # too small to keep a slab (pooled buffer) in use
        return np.empty(shape, array.dtype)
    return allocate(shape, array.dtype)


def slice_column(
    kind: str, path: FieldPath, column: Any, bounds: list[tuple[int, int]], collator: Collator
) -> list[Any]:
    """Return the collated field of each batch in `bounds`, from a column that a `RowWriter` has filled."""
    stacked = stack_uniform_numbers(column) if kind == "other" else column
    if stacked is None:
        return [collator.collate_column(column[start:end], path) for start, end in bounds]
    return [wrap_array(kind, stacked[start:end]) for start, end in bounds]


def split_column(kind: str, column: Any, row_count: int) -> list[Any]:
    """Return the first `row_count` rows of a column that a `RowWriter` has filled."""
    if kind == "other":
        return list(column)
    if kind != "tensor" and column.ndim > 1:
        return list(column[:row_count])
    return [wrap_array(kind, column[row, ...]) for row in range(row_count)]


def view_as_array(tensor: Any) -> np.ndarray | None:
    """Return an array that shares the memory of `tensor`, or None if numpy can't represent it."""
    try:
        array: np.ndarray = tensor.numpy()
    except TypeError, RuntimeError:
        return None
    return array


def infer_layout(value: Any, path: FieldPath, leaves: list[LeafInfo]) -> Layout:
    """Return the layout of `value`, and append its leaves to `leaves` in depth-first order.

    Only plain dicts, plain tuples and namedtuples are unpacked. Any other container is an "other" leaf,
    which `SampleCopier` and `Collator` traverse.
    """
    value_type = type(value)
    if value_type is dict or (isinstance(value, tuple) and is_rebuildable(value)):
        names = get_field_names(value) or ()
        named_children = zip(names, get_children(value), strict=True)
        child_layouts = [infer_layout(child, (*path, name), leaves) for name, child in named_children]
        return value_type, names, tuple(child_layouts)
    kind: LeafKind = "other"
    array = None
    if (value_type is np.ndarray or value_type is np.memmap) and not value.dtype.hasobject:
        kind = "vector" if _is_vector(value) else "array"
        array = value
    elif value_type not in SCALAR_TYPES and is_tensor(value):
        array = view_as_array(value)
        if array is not None:
            kind = "tensor"
    leaves.append((kind, path, array))
    return kind


def build_samples(layout: Layout, leaf_values: Iterator[list[Any]], sample_count: int) -> list[Any]:
    """Return `sample_count` values with `layout`. `leaf_values` yields that many values for each leaf."""
    if isinstance(layout, str):
        return next(leaf_values)
    container_type, names, child_layouts = layout
    columns = [build_samples(child, leaf_values, sample_count) for child in child_layouts]
    return rebuild_rows(_make_template(container_type, names), columns, sample_count)


def _make_template(container_type: Any, names: tuple[Any, ...]) -> object:
    """Return a container of `container_type` with the fields `names` and placeholder values."""
    if container_type is dict:
        return dict.fromkeys(names)
    if container_type is tuple:
        return names
    return container_type._make(names)


def wrap_array(kind: str, array: np.ndarray) -> Any:
    if kind == "tensor":
        torch = sys.modules.get("torch") or import_module("torch")  # only a worker may have imported it
        return torch.from_numpy(array)
    return array


def _is_vector(array: np.ndarray) -> bool:
    return (
        array.ndim == 1
        and 0 < array.nbytes < MIN_SLAB_ARRAY_BYTES
        and array.dtype.kind in "biuf"
        and array.dtype.isnative
    )
