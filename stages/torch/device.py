"""The `to_torch` stage."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from pipeline.extension import FieldPath, Stage, map_leaves_with_path
from stages.stage_function import stage_function
from stages.torch.copying import CudaCopier, prepare_for_current_stream
from stages.transforms.device_transfer import DeviceTransferOp, format_batch_path, is_numeric

# One copier for each device and process, because torch's allocator reuses memory only on the stream that freed it.
_get_copier = cache(CudaCopier)


@stage_function
def to_torch(device: torch.device | str | int | None = None) -> Stage[Any, Any]:
    """Convert the arrays of each item, at any depth, to tensors of the same dtype.

    Strings and other objects are unchanged. CPU tensors share the memory of the arrays. Copies to a CUDA
    device overlap the training step, and are ready on the stream that is current when the item is delivered.

    Args:
        device: The device to move the tensors to. `"cuda"` is the current device of the consumer's thread.
            By default no tensor is moved.

    Raises:
        TypeError: `device` is not a `torch.device`, a str or an int.
        ValueError: `device` is unknown or not available.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> from stages.torch import to_torch
        >>> list(Loader(st.source(range(4)) | st.batch(2) | to_torch()))
        [tensor([0, 1]), tensor([2, 3])]
    """
    if device is not None:
        device = _validate_device(device)
    return Stage(_ToTorchOp(device))


def _validate_device(device: torch.device | str | int) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f'device must be a torch.device or a name such as "cuda:0", not {device!r}')
    try:
        parsed_device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a valid torch device: {error}") from None
    if parsed_device.type == "cuda":
        device_count = torch.cuda.device_count()
        if (parsed_device.index or 0) >= device_count:
            raise ValueError(f"device={device!r} is not available: torch finds {device_count} CUDA devices")
    return parsed_device


class _ToTorchOp(DeviceTransferOp):
    kind = "to_torch"

    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def get_identity(self) -> object:
        return [self._device]

    def capture_consumer_context(self) -> torch.device | None:
        device = self._device
        if device is None or device.type == "cpu" or device.index is not None:
            return device
        # The current device is thread-local.
        return torch.empty(0, device=device).device

    def get_delivery_hook(self) -> Callable[[object], None] | None:
        if self._device and self._device.type == "cuda":
            return _record_consumer_stream
        return None

    def transfer_item(self, item: object, consumer_context: torch.device | None) -> object:
        item = map_leaves_with_path(_convert_array, item)
        device = consumer_context or self.capture_consumer_context()
        if device is None:
            return item
        tensors = _list_tensors(item)
        if device.type == "cuda":
            return _replace_tensors(item, _get_copier(device).copy_tensors(tensors))
        return _replace_tensors(item, [tensor.to(device) for tensor in tensors])


def _record_consumer_stream(item: object) -> None:
    prepare_for_current_stream(_list_tensors(item))


def _list_tensors(item: object) -> list[torch.Tensor]:
    leaves: list[object] = []
    map_leaves_with_path(lambda _, leaf: leaves.append(leaf), item)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _replace_tensors(item: object, tensors: list[torch.Tensor]) -> object:
    """Return `item` with `tensors` in place of those that `_list_tensors` finds."""
    replacements = iter(tensors)

    def replace_leaf(path: FieldPath, leaf: object) -> object:
        return next(replacements) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves_with_path(replace_leaf, item)


def _convert_array(path: FieldPath, value: object) -> object:
    """Return a numeric array or scalar as a tensor, without a copy if possible. Return other values as is."""
    if not is_numeric(value):
        return value
    array = np.asarray(value)
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(
            f"{format_batch_path(path)} is {array.dtype}, which torch doesn't have: cast it first"
        )
    has_unsupported_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    is_shareable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if has_unsupported_strides or not is_shareable:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array.view(array.dtype.name))  # by name: numpy has two types called uint64
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)
