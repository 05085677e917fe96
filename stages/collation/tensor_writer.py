"""Writing torch tensors into the rows of an array. `Tensor.numpy()` costs more than copying a small row."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pipeline.extension import MIN_NON_TEMPORAL_COPY_BYTES, copy_large_array

# write_tensor(row, value) returns False if `value` is not a tensor with the shape and dtype of the row. It
# raises if numpy can't represent the tensor.
type TensorWriter = Callable[[int, Any], bool]

# Indexed by address. A slice is several times cheaper than a call to `memoryview_at` for each tensor.
_ADDRESS_SPACE = ctypes.memoryview_at(0, sys.maxsize, readonly=True)


def make_tensor_writer(column: np.ndarray) -> TensorWriter:
    """Return a function that writes a tensor into a row of the C-contiguous array `column`."""
    tensor_type = sys.modules["torch"].Tensor
    tensor_dtype = _get_tensor_dtype(column.dtype)
    row_shape = column.shape[1:]
    row_nbytes = column[:1].nbytes
    is_large = row_nbytes >= MIN_NON_TEMPORAL_COPY_BYTES

    def write_array(row: int, tensor: Any) -> bool:
        if not isinstance(tensor, tensor_type):
            return False
        array = tensor.numpy()
        if array.shape != row_shape or array.dtype != column.dtype:
            return False
        if is_large:
            copy_large_array(column[row, ...], array)
        else:
            column[row] = array
        return True

    def write_integer(row: int, tensor: Any) -> bool:
        if type(tensor) is tensor_type and tensor.dtype is tensor_dtype and tensor.is_cpu and not tensor.ndim:
            column[row] = tensor.item()
            return True
        return write_array(row, tensor)

    def write_bytes(row: int, tensor: Any) -> bool:
        if (
            type(tensor) is tensor_type
            and tensor.dtype is tensor_dtype
            and tensor.shape == row_shape
            and tensor.is_cpu
            and not tensor.requires_grad
            and tensor.is_contiguous()
            and not (is_single_element and tensor.is_neg())
            and (address := tensor.data_ptr())
        ):
            start = row * row_nbytes
            column_bytes[start : start + row_nbytes] = _ADDRESS_SPACE[address : address + row_nbytes]
            return True
        return write_array(row, tensor)

    if is_large or not row_nbytes or column.dtype.kind == "c":  # a complex tensor may be lazily conjugated
        return write_array
    if not row_shape and column.dtype.kind != "f":
        return write_integer
    # `conj().imag` is lazily negated. With several elements it is not contiguous.
    is_single_element = row_nbytes == column.itemsize
    column_bytes = column.reshape(-1).view(np.uint8).data
    return write_bytes


@cache
def _get_tensor_dtype(dtype: np.dtype) -> object:
    return sys.modules["torch"].from_numpy(np.empty(0, dtype)).dtype
