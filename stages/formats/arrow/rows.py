"""Conversion of Arrow arrays to one Python object for each row."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from stages.formats.arrow import pa
from stages.formats.arrow.arrays import (
    find_null_indices,
    flatten_lists,
    has_numpy_dtype,
    is_list_type,
    to_numpy,
)


def zip_to_dicts(
    names: list[str], columns: Sequence[Sequence[object]], row_count: int
) -> list[dict[str, object]]:
    """Return a dict for each row of `columns`. `row_count` applies if there are no columns."""
    rows = zip(*columns, strict=True) if columns else repeat((), row_count)
    return list(map(dict, map(zip, repeat(names), rows, strict=False)))


def convert_array(array: pa.Array, is_inside_list: bool = False) -> list[Any]:
    """Return each row's value, with numbers as numpy scalars or arrays. No value references Arrow's memory."""
    arrow_type = array.type
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        return _convert_tensors(array)
    if isinstance(arrow_type, pa.BaseExtensionType) and not arrow_type.extension_name.startswith("arrow."):
        # The result must not depend on whether the library that registers the extension is imported.
        return convert_array(array.storage, is_inside_list)
    values: list[Any]
    if has_numpy_dtype(arrow_type) and not pa.types.is_boolean(arrow_type):
        values = list(to_numpy(array))
    elif pa.types.is_struct(arrow_type):
        values = _convert_structs(array)
    elif is_list_type(arrow_type):
        values = _convert_lists(array, is_inside_list)
    else:
        values = array.to_pylist()
        return values
    for index in find_null_indices(array):
        values[index] = None
    return values


def _convert_structs(array: pa.Array) -> list[Any]:
    fields = list(map(convert_array, array.flatten()))
    return zip_to_dicts(array.type.names, fields, len(array))


def _convert_tensors(array: pa.Array) -> list[object]:
    shape = array.type.shape
    axes = list(array.type.permutation or range(len(shape)))
    flat_rows = convert_array(array.storage)
    return [row if row is None else np.reshape(row, shape).transpose(axes) for row in flat_rows]


def _convert_lists(array: pa.Array, is_inside_list: bool) -> list[object]:
    items, offsets = flatten_lists(array)
    row_slices = list(map(slice, offsets[:-1].tolist(), offsets[1:].tolist(), strict=True))
    # `collate` treats a list of arrays as separate fields, so inner lists stay Python lists.
    if is_inside_list or not has_numpy_dtype(items.type):
        item_values = convert_array(items, is_inside_list=True)
        return list(map(item_values.__getitem__, row_slices))
    numbers = to_numpy(items)
    rows: list[object] = [numbers[row_slice].copy() for row_slice in row_slices]
    # An array cannot hold None, so a row with a null item becomes a list.
    null_item_rows = offsets.searchsorted(find_null_indices(items), "right") - 1
    for index in set(null_item_rows.tolist()):
        rows[index] = convert_array(items[row_slices[index]])
    return rows
