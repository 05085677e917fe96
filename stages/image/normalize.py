"""The `normalize` stage."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline.extension import (
    FieldName,
    Op,
    OptionKeywords,
    Options,
    RowKernel,
    SampleContext,
    SampleOp,
    Stage,
    Trait,
    is_optional_instance,
    is_tensor,
    validate_choice,
)
from stages.image.field import IMAGE
from stages.stage_function import stage_function
from stages.transforms.map import check_field

if TYPE_CHECKING:
    import jax
    import torch

type ChannelValues = float | Sequence[float] | NDArray[np.number]
type FloatArray = NDArray[np.floating]

_MAX_COLOR_CHANNEL_COUNT = 4


@stage_function
def normalize(
    mean: ChannelValues,
    std: ChannelValues,
    layout: Literal["CHW", "HWC"] = "CHW",
    dtype: DTypeLike = "float32",
    field: FieldName | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Compute `(image - mean) / std` for each channel of an HWC image, or of a batch of them.

    `uint8` pixels are first scaled to [0, 1]. Tensors and JAX arrays keep their type and device.

    Args:
        mean: One number, or one for each channel.
        std: One positive number, or one for each channel.
        layout: The axis order of the output: `"CHW"` or `"HWC"`.
        dtype: The dtype of the output: `float16`, `bfloat16`, `float32` or `float64`.
        field: The field that holds the image. By default it is detected from names and values.
        **options: The execution options, such as `executor` and `concurrency`.

    Raises:
        TypeError: `mean` or `std` is not numeric.
        ValueError: `mean` or `std` is not finite, their lengths differ, `std` is not positive, or `layout`
            or `dtype` is unsupported.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> from pipeline import Loader
        >>> white = np.full((4, 6, 3), 255, np.uint8)
        >>> [image] = Loader(st.source([white]) | st.normalize(mean=0.5, std=0.25))
        >>> image.shape, round(float(image.max()), 3)
        ((3, 4, 6), 2.0)
    """
    means = _validate_channel_values("mean", mean)
    stds = _validate_channel_values("std", std)
    if len(means) != len(stds) and 1 not in (len(means), len(stds)):
        raise ValueError(
            f"mean has {len(means)} channels and std has {len(stds)}: pass equally many, or one number"
        )
    if (stds <= 0).any():
        raise ValueError(f"std must be above 0, not {std}")
    dtype_name = "bfloat16" if str(dtype).endswith("bfloat16") else np.dtype(dtype).name
    validate_choice("dtype", dtype_name, "float16", "bfloat16", "float32", "float64")
    validate_choice("layout", layout, "CHW", "HWC")
    scale, shift = map(np.array, np.broadcast_arrays(1 / stds, -means / stds))
    return Stage(_NormalizeOp(scale, shift, layout, dtype_name, check_field(field), Options(**options)))


def _validate_channel_values(name: str, value: ChannelValues) -> FloatArray:
    array = np.atleast_1d(np.asarray(value))
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, or one for each channel, not {value!r}")
    if array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number, or one for each channel, not {value!r}")
    return array.astype(np.float64)


class _NormalizeOp(SampleOp):
    """Computes `image * scale + shift`."""

    kind = "normalize"
    traits = SampleOp.traits | Trait.OFFLOADABLE

    def __init__(
        self,
        scale: FloatArray,
        shift: FloatArray,
        layout: str,
        dtype_name: str,
        field: FieldName | None,
        options: Options,
    ) -> None:
        self.options = options
        self._scale = scale
        self._shift = shift
        self._is_channels_first = layout == "CHW"
        self._dtype_name = dtype_name
        self._field = field
        self._coefficients_by_dtype: dict[object, tuple[FloatArray, FloatArray]] = {}
        # Disk cache keys hash this tuple. The empty dict keeps the keys of existing caches valid.
        self._identity = (scale, shift, dict[str, object](), self._is_channels_first, dtype_name, field)

    def get_identity(self) -> object:
        return list(self._identity)

    def make_cache_v1_check(self, earlier_ops: Sequence[Op]) -> Callable[[Any], bool] | None:
        """Return a test of the arrays that release 0.1.0 cached, which accepted CHW input with one mean."""
        if len(self._scale) > 1 or (earlier_ops and earlier_ops[-1].kind == "decode_image"):
            return None
        return self._had_channels_last

    def _had_channels_last(self, output: Any) -> bool:
        """Return whether the input that gave `output` had a valid shape."""
        if "float" not in str(output.dtype):  # a field that this op did not produce
            return True
        shape = tuple(output.shape[-3:])
        if self._is_channels_first:
            shape = (*shape[1:], shape[0])
        return self._has_channels_last(shape)

    def make_kernel(self, context: SampleContext) -> RowKernel:
        return RowKernel(IMAGE.make_mapper(self._normalize_image, self._field))

    def _normalize_image(self, image: Any) -> object:
        if is_tensor(image):
            return self._normalize_tensor(image, *self._get_coefficients(image))
        if is_optional_instance(image, "jax", "Array"):
            return self._normalize_jax_array(image, *self._get_coefficients(image))
        array = np.asarray(image)
        return self._normalize_array(array, *self._get_coefficients(array))

    def _get_coefficients(self, image: Any) -> tuple[FloatArray, FloatArray]:
        """Validate the shape and dtype of `image`, and return its scale and shift."""
        if not self._has_channels_last(image.shape):
            channel_axis = len(self._scale) if len(self._scale) > 1 else "C"
            raise ValueError(
                f"expected the HWC layout (H, W, {channel_axis}), or a batch of it, not {tuple(image.shape)}: "
                "move the channel axis of a CHW image to the end, add one to a grayscale image, "
                "or pass a mean for each channel"
            )
        if image.dtype not in self._coefficients_by_dtype:
            pixel_dtype = str(image.dtype).removeprefix("torch.")
            self._coefficients_by_dtype[image.dtype] = self._compute_coefficients(pixel_dtype)
        return self._coefficients_by_dtype[image.dtype]

    def _has_channels_last(self, shape: tuple[int, ...]) -> bool:
        """Return whether the last axis of `shape` can be taken for the channels."""
        if len(shape) < 3:
            return False
        height, width, channel_count = shape[-3:]
        if len(self._scale) > 1:
            return channel_count == len(self._scale)
        if channel_count <= _MAX_COLOR_CHANNEL_COUNT or channel_count < min(height, width):
            return True
        # HWC output moves no axis, so one mean suits any shape except that of an RGB image in CHW.
        return not self._is_channels_first and height != 3

    def _compute_coefficients(self, pixel_dtype: str) -> tuple[FloatArray, FloatArray]:
        scale = self._scale
        if pixel_dtype == "uint8":
            scale = scale / 255
        elif "float" not in pixel_dtype:
            raise TypeError(f"expected uint8 or float pixels, not {pixel_dtype}")
        compute_dtype = "float64" if self._dtype_name == "float64" else "float32"
        return scale.astype(compute_dtype), self._shift.astype(compute_dtype)

    def _normalize_array(self, image: NDArray[np.number], scale: FloatArray, shift: FloatArray) -> FloatArray:
        if self._is_channels_first:
            output = image.swapaxes(-1, -3).swapaxes(-1, -2).astype(scale.dtype, order="C")
            output *= scale[:, None, None]
            output += shift[:, None, None]
        else:
            # Whole rows at a time, because broadcasting over three channels gives numpy an inner loop of three.
            output = image.astype(scale.dtype, order="C")
            row_length = image.shape[-2] * image.shape[-1]
            rows = output.reshape(-1, row_length)
            rows *= np.resize(scale, row_length)
            rows += np.resize(shift, row_length)
        return output.astype(self._dtype_name, copy=False)

    def _normalize_tensor(self, image: torch.Tensor, scale: FloatArray, shift: FloatArray) -> torch.Tensor:
        torch_module = sys.modules["torch"]
        coefficient_shape: tuple[int, ...] = (-1,)
        if self._is_channels_first:
            image = image.movedim(-1, -3)
            coefficient_shape = (-1, 1, 1)
        compute_dtype = getattr(torch_module, scale.dtype.name)
        output = image.to(compute_dtype, memory_format=torch_module.contiguous_format, copy=True)
        # Two operations, as in numpy, because a fused multiply-add rounds differently.
        output.mul_(_get_device_tensor(output.device, output.dtype, *scale.tolist()).view(coefficient_shape))
        output.add_(_get_device_tensor(output.device, output.dtype, *shift.tolist()).view(coefficient_shape))
        return output.to(getattr(torch_module, self._dtype_name))

    def _normalize_jax_array(self, image: jax.Array, scale: FloatArray, shift: FloatArray) -> jax.Array:
        coefficient_shape = (1,) * (image.ndim - 1) + (-1,)
        with sys.modules["jax"].enable_x64(True):  # otherwise float64 silently becomes float32
            output = image.astype(scale.dtype) * scale.reshape(coefficient_shape)
            output = (output + shift.reshape(coefficient_shape)).astype(self._dtype_name)
            if self._is_channels_first:
                return output.swapaxes(-1, -3).swapaxes(-1, -2)
            return output


@lru_cache(256)
def _get_device_tensor(device: torch.device, dtype: torch.dtype, *values: float) -> torch.Tensor:
    """Return `values` on `device`. This is cached, because a copy to a GPU waits for the training step."""
    tensor: torch.Tensor = sys.modules["torch"].tensor(values, dtype=dtype, device=device)
    return tensor
