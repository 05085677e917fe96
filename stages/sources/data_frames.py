"""Conversion of data frames and their columns (pandas, Polars, pyarrow) without changing a value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import FieldName, is_optional_instance


def is_data_frame(data: object) -> bool:
    return hasattr(type(data), "columns") and hasattr(type(data), "shape")


def is_pandas_series(data: object) -> bool:
    return is_optional_instance(data, "pandas", "Series")


def index_by_position(series: Any) -> object:
    """Return the values of a pandas `series` in an object whose indices are positions and not labels.

    A missing value becomes None, except that NaN in a numpy float column is a value.
    """
    is_numpy_float = isinstance(series.dtype, np.dtype) and series.dtype.kind in "fc"
    if not is_numpy_float and series.hasnans:
        return [
            None if is_null else value for value, is_null in zip(series.array, series.isna(), strict=True)
        ]
    if series.index.dtype.kind in "iu" and np.array_equal(series.index, np.arange(len(series))):
        return series
    return series.reset_index(drop=True)


def convert_to_array(name: FieldName, data: Any) -> NDArray[Any]:
    """Return `np.asarray(data)`, with None for each missing object. `name` is for error messages.

    Raises:
        TypeError: `data` is a data frame whose columns differ in dtype.
        ValueError: `data` is an integer column with nulls, which numpy converts to floats.
    """
    if is_data_frame(data):
        _require_one_dtype(name, data)
    array = np.asarray(data)
    if array.dtype.kind == "f" and _has_integer_type(data):
        raise ValueError(
            f"array {name!r} has integers and nulls, which numpy would convert to {array.dtype}: "
            "fill or drop the nulls first, or use table(frame) | fill_null(value)"
        )
    if array.dtype.hasobject and is_pandas_series(data) and data.hasnans:
        return np.where(data.isna(), None, array)  # type: ignore[call-overload, no-any-return]
    return array


def _has_integer_type(column: object) -> bool:
    column_type = getattr(column, "dtype", getattr(column, "type", ""))  # pyarrow calls it `type`
    return str(column_type).lower().startswith(("int", "uint"))


def _require_one_dtype(name: FieldName, frame: Any) -> None:
    if is_optional_instance(frame, "pandas", "DataFrame"):
        columns = [column for _, column in frame.items()]
    elif hasattr(frame, "get_columns"):
        columns = frame.get_columns()
    else:
        columns = frame.columns
    dtypes = {convert_to_array(name, column).dtype for column in columns}
    if len(dtypes) > 1:
        raise TypeError(
            f"array {name!r} is a data frame with the dtypes {sorted(map(str, dtypes))}, but an array has "
            "only one: use table(frame), which keeps the dtype of each column"
        )
