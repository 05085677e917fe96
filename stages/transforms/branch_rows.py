"""`branch_rows`, `split_rows` and `merge_rows`: dividing the rows of a batch by a mask."""

import sys
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import (
    IntArray,
    OptionKeywords,
    Options,
    RowFunction,
    Stage,
    copy_sample,
    count_rows,
    format_path,
    get_callable_name,
    is_async,
    is_tensor,
    iter_leaves,
    map_leaves,
    stable_name,
    validate_callable,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import FunctionOp

type Mask = NDArray[np.bool_]
type Column = Any  # a list, a numpy array or a torch tensor, with one entry for each row


@stage_function
def branch_rows(
    mask: RowFunction, if_true: RowFunction, if_false: RowFunction, **options: Unpack[OptionKeywords]
) -> Stage[Any, Any]:
    """Split the rows of each batch by a mask, transform each side as a batch, and merge them in order.

    A function is not called if its side has no rows.

    Args:
        mask: A function that returns a boolean mask of shape (N,) or (N, 1) for a batch of N rows.
        if_true: A function of the rows where the mask is true. It returns one row for each.
        if_false: The same for the other rows. Both results must have the same fields, dtypes and row shapes.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: One of the functions is not callable, or is an `async def`.
        ValueError: An option has an invalid value.

    Example:
        >>> import stages as st
        >>> scale_rows = st.branch_rows(lambda x: x % 2 == 0, lambda x: x * 10, lambda x: -x)
        >>> (st.source(range(1, 5)) | st.batch(4) | scale_rows).peek()
        [array([-1, 20, -3, 40])]
    """
    for name, function in (("mask", mask), ("if_true", if_true), ("if_false", if_false)):
        validate_callable(name, function)
        if is_async(function):
            raise TypeError(f"{name} must be a synchronous function, not an `async def`")

    # Disk cache keys hash this closure's captured variables in alphabetical order, so a rename may change the keys.
    @stable_name("stages.branching", "branch_rows.<locals>.both")
    def transform_batch(batch: object) -> object:
        row_mask = _validate_mask(mask(batch), count_rows(batch))
        if not len(row_mask):
            return batch
        true_rows = _transform_rows("if_true", if_true, batch, row_mask)
        false_rows = _transform_rows("if_false", if_false, batch, ~row_mask)
        return _merge_by_mask(true_rows, false_rows, row_mask)

    transform_batch.__name__ = get_callable_name(mask)  # the label in the stage's name
    return Stage(FunctionOp("branch_rows", transform_batch, Options(**options)))


@stable_name("stages.branching", "split_rows")
def split_rows(batch: object, mask: object) -> tuple[Any, Any]:
    """Return the rows of `batch` where `mask` is true, and the other rows, each as a batch.

    Args:
        batch: An array, tensor or list with N rows, or a nested structure of them.
        mask: A boolean array, tensor or list of shape (N,) or (N, 1).

    Raises:
        TypeError: `mask` is not boolean.
        ValueError: `mask` has the wrong shape, or the fields of `batch` differ in row count.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> st.split_rows({"x": np.arange(3)}, [True, False, True])
        ({'x': array([0, 2])}, {'x': array([1])})
    """
    row_mask = _validate_mask(mask, count_rows(batch))
    return _select_rows(batch, np.flatnonzero(row_mask)), _select_rows(batch, np.flatnonzero(~row_mask))


@stable_name("stages.branching", "merge_rows")
def merge_rows(true: object, false: object, mask: object) -> Any:
    """Interleave the rows of two batches by `mask`. This is the inverse of `split_rows`.

    Args:
        true: The rows for the indices where `mask` is true. It may be None if there are none.
        false: The rows for the other indices. It may be None if there are none.
        mask: A boolean array, tensor or list of shape (N,) or (N, 1).

    Raises:
        TypeError: `mask` is not boolean, or a side is None although `mask` selects rows from it.
        ValueError: A side's row count does not match `mask`, or the sides differ in fields, dtypes or
            row shapes.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> st.merge_rows(np.array([0, 2]), np.array([1]), [True, False, True])
        array([0, 1, 2])
    """
    return _merge_by_mask(true, false, _validate_mask(mask))


def _merge_by_mask(true: object, false: object, row_mask: Mask) -> Any:
    true_count = int(np.count_nonzero(row_mask))
    false_count = len(row_mask) - true_count
    # The index of each output row within the true rows followed by the false rows.
    rows = np.empty(len(row_mask), np.int64)
    rows[(~row_mask).argsort(kind="stable")] = np.arange(len(row_mask))
    if true_count and false_count:
        merged = _try_merge_arrays(true, false, true_count, rows)
        if merged is not None:
            return merged
    _validate_row_count("true", true, true_count)
    _validate_row_count("false", false, false_count)
    if not true_count and false is not None:
        return false
    if not false_count:
        return true
    _validate_same_fields(true, false)
    return map_leaves(lambda first, second: _take_rows(_concat_columns(first, second), rows), true, false)


def _try_merge_arrays(true: Any, false: Any, true_count: int, rows: IntArray) -> object:
    """Merge matching numpy arrays, or plain tuples or dicts of them. Return None for any other input."""
    if type(true) is not type(false):
        return None
    if type(true) is np.ndarray:
        row_shape = true.shape[1:]
        expected_shapes = ((true_count, *row_shape), (len(rows) - true_count, *row_shape))
        if (true.shape, false.shape) != expected_shapes or true.dtype != false.dtype:
            return None
        return _take_rows(np.concatenate((true, false)), rows)
    if type(true) is tuple and len(true) == len(false):
        names: Iterable[Any] = range(len(true))
    elif type(true) is dict and true.keys() == false.keys():
        names = true
    else:
        return None
    fields = {}
    for name in names:
        fields[name] = _try_merge_arrays(true[name], false[name], true_count, rows)
        if fields[name] is None:
            return None
    if type(true) is tuple:
        return tuple(fields.values()) or None
    return fields or None


def _transform_rows(name: str, function: RowFunction, batch: object, mask: Mask) -> object:
    """Return the result of `function` for the rows that `mask` selects, or None if there are none."""
    [rows] = mask.nonzero()
    if not len(rows):
        return None
    result = function(_select_rows(batch, rows))
    if result is None:
        raise TypeError(f"{name} returned None: it must return a batch with one row for each input row")
    return copy_sample(result)  # `if_true` and `if_false` may write to the same output array


def _validate_mask(mask: Any, row_count: int | None = None) -> Mask:
    """Return `mask` as a boolean array of shape (row_count,). With None, any length is accepted."""
    if type(mask) is np.ndarray and mask.shape == (row_count,) and mask.dtype == bool:
        return mask
    if is_tensor(mask):
        mask = mask.cpu()
    array = np.asarray(mask)
    is_empty_list = isinstance(mask, list) and not array.size  # numpy infers float64 for it
    if array.dtype != bool and not is_empty_list:
        raise TypeError(f"a mask must be boolean, not {array.dtype}: use a comparison, such as mask != 0")
    if row_count is None:
        row_count = len(np.atleast_1d(array))
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"the mask must have shape {(row_count,)} or {(row_count, 1)}, not {array.shape}")
    return array.reshape(row_count).astype(bool, copy=False)


def _validate_row_count(side_name: str, batch: object, expected_count: int) -> None:
    if batch is None:
        if expected_count:
            raise TypeError(
                f"the {side_name} side is None, but the mask selects {expected_count} rows from it"
            )
    elif count_rows(batch) != expected_count:
        _, first_column = next(iter_leaves(batch))
        shape = _get_shape(first_column)
        expected_shape = (expected_count, *shape[1:])
        raise ValueError(f"the {side_name} side has shape {shape}, but the mask requires {expected_shape}")


def _validate_same_fields(true_batch: object, false_batch: object) -> None:
    true_columns = dict(iter_leaves(true_batch))
    false_columns = dict(iter_leaves(false_batch))
    if true_columns.keys() != false_columns.keys():
        true_names = list(map(format_path, true_columns))
        false_names = list(map(format_path, false_columns))
        raise ValueError(f"the sides have different fields: {true_names} and {false_names}")
    for path, true_column in true_columns.items():
        false_column = false_columns[path]
        if _get_row_type(true_column) != _get_row_type(false_column):
            location = f" of {format_path(path)}" if path else ""
            raise ValueError(
                f"the sides differ in the dtype or row shape{location}: "
                f"{_format_column(true_column)} and {_format_column(false_column)}"
            )


def _get_shape(column: Column) -> tuple[int, ...]:
    if isinstance(column, list):
        return (len(column),)
    return tuple(column.shape)


def _get_row_type(column: Column) -> tuple[tuple[int, ...], object]:
    """Return the shape and the dtype of one row."""
    return _get_shape(column)[1:], getattr(column, "dtype", "list")


def _format_column(column: Column) -> str:
    _, dtype = _get_row_type(column)
    return f"{dtype} {_get_shape(column)}"


def _select_rows(batch: object, rows: IntArray) -> object:
    return map_leaves(lambda column: _take_rows(column, rows), batch)


def _take_rows(column: Column, rows: IntArray) -> Column:
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    if type(column) is np.ndarray and column.flags.c_contiguous:
        return column.take(rows, 0)  # several times as fast as indexing, for a small batch
    return column[rows]


def _concat_columns(first: Column, second: Column) -> Column:
    if isinstance(first, list):
        return first + second
    if is_tensor(first):
        return sys.modules["torch"].cat([first, second])
    return np.concatenate([first, second])
