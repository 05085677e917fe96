"""The `to_jax` stage."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import (
    FieldName,
    FieldPath,
    Stage,
    get_children,
    get_container_kind,
    import_optional,
    is_tensor,
    logger,
    map_leaves_with_path,
    rebuild_structure,
)
from stages.stage_function import stage_function
from stages.transforms.device_transfer import DeviceTransferOp, format_batch_path, is_numeric

if TYPE_CHECKING:
    import jax
    import torch
else:
    jax = import_optional("jax", "jax")

__all__ = ["to_jax"]

type Target = jax.sharding.Sharding | jax.Device | None


@stage_function
def to_jax(sharding: Target | Mapping[FieldName, Target] = None) -> Stage[Any, Any]:
    """Convert the arrays of each item, at any depth, to JAX arrays on their devices, before the training step.

    Mappings that are not dicts become dicts, and other objects are unchanged. While JAX's 64-bit types
    are disabled, a value that overflows 32 bits is an error.

    Args:
        sharding: A sharding or a device, or a dict of them by field. The default is JAX's default
            device. If a sharding spans several processes, each one's batch is its part of the global batch.

    Raises:
        TypeError: `sharding` is none of these.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> from stages.jax import to_jax
        >>> list(Loader(st.source(range(4)) | st.batch(2) | to_jax()))
        [Array([0, 1], dtype=int32), Array([2, 3], dtype=int32)]
    """
    if not isinstance(sharding, Mapping):
        return Stage(_ToJaxOp(_validate_target(sharding)))
    return Stage(_ToJaxOp({field: _validate_target(target) for field, target in sharding.items()}))


def _validate_target(target: Target) -> Target:
    if target is not None and not isinstance(target, jax.sharding.Sharding | jax.Device):
        raise TypeError(
            "sharding must be a device, a sharding such as NamedSharding(mesh, PartitionSpec(...)), "
            f"or a dict of them by field, not {target!r}"
        )
    return target


class _ThreadConfig(NamedTuple):
    """JAX's thread-local settings on the consumer's thread."""

    enable_x64: bool
    default_device: object


class _ToJaxOp(DeviceTransferOp):
    kind = "to_jax"

    def __init__(self, sharding: Target | dict[FieldName, Target]) -> None:
        self._sharding = sharding
        self._warned_paths: set[FieldPath] = set()

    def get_identity(self) -> object:
        return repr(self._sharding)

    def capture_consumer_context(self) -> _ThreadConfig:
        config: Any = jax.config
        return _ThreadConfig(config.jax_enable_x64, config.jax_default_device)

    def transfer_item(self, item: object, consumer_context: _ThreadConfig | None) -> object:
        config = consumer_context or self.capture_consumer_context()
        device_arrays: list[jax.Array] = []
        with jax.enable_x64(config.enable_x64), jax.default_device(config.default_device):
            item = map_leaves_with_path(partial(self._transfer_leaf, device_arrays), _convert_mappings(item))
        # Waiting makes a failed transfer this item's error, and keeps the read-ahead bounded.
        for array in device_arrays:
            array.block_until_ready()
        return item

    def _transfer_leaf(self, device_arrays: list[jax.Array], path: FieldPath, value: Any) -> object:
        """Return `value` on its device, and append it to `device_arrays`, if it is an array."""
        if is_tensor(value):
            value = _convert_tensor(value)
        if is_numeric(value):
            value = self._cast_to_canonical_dtype(path, np.asarray(value))
        elif not isinstance(value, jax.Array):
            return value
        target = self._get_target(path, value.ndim)
        try:
            array = _put_array(value, target)
        except ValueError as error:
            raise ValueError(
                f"{format_batch_path(path)} has the shape {value.shape}, which {target} can't divide among its "
                "devices: use a batch size that they divide and batch(..., drop_last=True), "
                "or pass a sharding for each field"
            ) from error
        device_arrays.append(array)
        return array

    def _get_target(self, path: FieldPath, axis_count: int) -> Target:
        target: Any = self._sharding
        if isinstance(target, dict):
            if not path or path[0] not in target:
                raise KeyError(f"sharding has no entry for {format_batch_path(path)}: it has {list(target)}")
            target = target[path[0]]
        if isinstance(target, jax.sharding.NamedSharding) and len(target.spec) > axis_count:
            return target.update(spec=target.spec[:axis_count])  # labels have fewer axes than inputs
        return target

    def _cast_to_canonical_dtype(self, path: FieldPath, array: NDArray[Any]) -> NDArray[Any]:
        """Cast `array` as JAX would, but raise OverflowError where JAX would silently overflow."""
        dtype: np.dtype[Any] = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
        if dtype.itemsize == array.itemsize:
            return array.astype(dtype, copy=False)
        with np.errstate(over="ignore", under="ignore"):
            narrowed = array.astype(dtype)
        is_integer = dtype.kind in "iu"
        if is_integer:
            overflowed = narrowed != array
        else:
            overflowed = np.isinf(narrowed) & ~np.isinf(array)
        if overflowed.any():
            raise OverflowError(
                f"{format_batch_path(path)} holds {array[overflowed][0]}, which {dtype} can't represent, and "
                'JAX\'s 64-bit types are off: call jax.config.update("jax_enable_x64", True), '
                "or convert the field first"
            )
        if not is_integer:
            self._warn_if_rounded(path, array, narrowed)
        return narrowed

    def _warn_if_rounded(self, path: FieldPath, array: NDArray[Any], narrowed: NDArray[Any]) -> None:
        if path in self._warned_paths or np.array_equal(narrowed, array, equal_nan=True):
            return
        self._warned_paths.add(path)
        logger.warning(
            "to_jax rounds %s to %s, as JAX's 64-bit types are off: cast it first, or turn them on",
            format_batch_path(path),
            narrowed.dtype,
        )


def _put_array(array: NDArray[Any] | jax.Array, target: Target) -> jax.Array:
    # If JAX uses the array's memory in place, it references the array, so the loader doesn't reuse that memory.
    untyped_jax: Any = jax
    device_array: jax.Array
    if isinstance(target, jax.sharding.Sharding) and not target.is_fully_addressable:
        device_array = untyped_jax.make_array_from_process_local_data(target, array)
    else:
        device_array = untyped_jax.device_put(array, target)
    return device_array


def _convert_mappings(value: object) -> object:
    """Replace each mapping in `value` that is not a dict by a dict, because it may not be a pytree."""
    if get_container_kind(type(value)) is None:
        return value
    children = get_children(value)
    has_nested_containers = any(map(get_container_kind, set(map(type, children))))
    if has_nested_containers:
        children = list(map(_convert_mappings, children))
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return dict(zip(value, children, strict=True))
    if has_nested_containers:
        return rebuild_structure(value, children)
    return value


def _convert_tensor(tensor: torch.Tensor) -> NDArray[Any]:
    """Return `tensor` as a numpy array. numpy has dtypes such as bfloat16 only through JAX."""
    dtype = jax.numpy.dtype(str(tensor.dtype).removeprefix("torch."))
    if dtype.type.__module__ == "numpy":
        return np.asarray(tensor.numpy(force=True))
    return np.asarray(tensor.float().numpy(force=True), dtype)
