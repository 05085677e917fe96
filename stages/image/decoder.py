"""The per-sample function of `decode_image`, and the validation of its arguments."""

import dataclasses
import os
from collections.abc import Buffer, Sequence
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import (
    import_optional,
    require_optional,
    stable_name,
    validate_bool,
    validate_choice,
    validate_int,
    validate_positive,
)
from stages.image.annotations import transform_boxes, transform_mask
from stages.image.geometry import (
    DEFAULT_RATIO,
    DEFAULT_SCALE,
    FILTER_RADII_PIXELS,
    MAX_SIDE_PIXELS,
    UPRIGHT_ORIENTATION,
    CropOptions,
    Interval,
    Size,
    validate_image_size,
)
from stages.image.pixel_format import WHITE, Color, PixelFormat
from stages.media.fetch import MAX_FILE_BYTES

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

type Array = NDArray[np.number] | Tensor
type DecodedImage = Array | Image

_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


@stable_name("stages.image.decoder", "Decoder")
class Decoder:
    """Decodes, crops, resizes and flips an image. It is immutable and thread-safe.

    The arguments are those of `decode_image`.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        crop: str | None = None,
        resize: int | None = None,
        flip: bool = False,
        mode: str = "RGB",
        output: str = "numpy",
        background: int | Sequence[int] | None = 255,
        dtype: str = "uint8",
        *,
        interpolation: str = "bilinear",
        scale: Sequence[float] = DEFAULT_SCALE,
        ratio: Sequence[float] = DEFAULT_RATIO,
        max_size: int | None = None,
        exif_transpose: bool = True,
        allow_truncated: bool = False,
    ) -> None:
        validate_string_choice("crop", crop, None, "center", "random")
        validate_string_choice("mode", mode, "RGB", "L")
        validate_string_choice("output", output, "numpy", "pil", "torch")
        validate_string_choice("dtype", dtype, "uint8", "uint16", "float32")
        validate_string_choice("interpolation", interpolation, *FILTER_RADII_PIXELS)
        if output == "pil" and mode == "RGB" and dtype != "uint8":
            raise ValueError(f'Pillow has no RGB image of dtype {dtype}: pass mode="L" or output="numpy"')
        validate_bool("flip", flip)
        validate_bool("exif_transpose", exif_transpose)
        validate_bool("allow_truncated", allow_truncated)
        output_size = validate_size(size, crop)
        resize = _validate_resize(resize, output_size, crop)
        max_size = _validate_max_size(max_size, output_size)
        scale = _validate_interval("scale", scale, 0, 1)
        ratio = _validate_interval("ratio", ratio, 1 / MAX_SIDE_PIXELS, MAX_SIDE_PIXELS)
        if crop != "random" and (scale, ratio) != (DEFAULT_SCALE, DEFAULT_RATIO):
            raise ValueError(f'scale and ratio have no effect with crop={crop!r}: pass crop="random"')
        require_optional("PIL", "image")
        if output == "torch":
            require_optional("torch", "torch")
        self._crop_options = CropOptions(
            output_size, crop, resize, flip, interpolation, scale, ratio, max_size, exif_transpose
        )
        self._pixel_format = PixelFormat(mode, _validate_background(background), dtype, allow_truncated)
        self._output = output

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        return self._crop_options.flip or self._crop_options.crop == "random"

    def get_settings(self) -> tuple[object, ...]:
        """Return the normalized constructor arguments. Checkpoints store them."""
        options = self._crop_options
        geometry = (options.size, options.crop, options.resize, options.flip)
        pixel_settings = (self._pixel_format.mode, self._output, *self._get_depth_settings().values())
        keywords = [f"{name}={value!r}" for name, value in self._get_keyword_settings().items()]
        return *geometry, *pixel_settings, *keywords

    def get_stable_state(self) -> dict[str, object]:
        state = {"_framing": self._crop_options, "_mode": self._pixel_format.mode, "_output": self._output}
        return state | self._get_depth_settings() | self._get_keyword_settings()

    def _get_depth_settings(self) -> dict[str, object]:
        """Return `background` and `dtype`, or nothing for the defaults, as release 0.1.0 stored neither."""
        background = self._pixel_format.background
        dtype = self._pixel_format.dtype
        if background == WHITE and dtype == "uint8":
            return {}
        return {"background": background, "dtype": dtype}

    def _get_keyword_settings(self) -> dict[str, object]:
        """Return the keyword-only arguments that differ from their defaults, which keeps older keys valid."""
        settings = {
            field.name: getattr(self._crop_options, field.name)
            for field in dataclasses.fields(CropOptions)
            if field.default not in (dataclasses.MISSING, getattr(self._crop_options, field.name))
        }
        if self._pixel_format.allow_truncated:
            settings["allow_truncated"] = True
        return settings

    def import_libraries(self) -> None:
        """Import the decoding libraries now, so that forked workers share them."""
        import_loading().Image.preinit()
        if self._output == "torch":
            _import_torch()

    def __call__(self, value: object, seed: int) -> DecodedImage:
        """Decode `value`: a path, encoded bytes, a Pillow image or an array. `seed` has 64 bits."""
        return self.decode_with_size(value, seed)[0]

    def decode_with_size(self, value: object, seed: int) -> tuple[DecodedImage, Size]:
        """Return the decoded `value`, and the size that it had in its display orientation before the crop."""
        loading = import_loading()
        arguments = (self._crop_options, self._pixel_format, seed)
        if isinstance(value, np.ndarray):
            pixels, size = loading.load_array(value, *arguments)
        elif isinstance(value, (str, os.PathLike)):
            pixels, size = loading.load_bytes(_read_file(value), *arguments)
        elif isinstance(value, Buffer):
            pixels, size = loading.load_bytes(bytes(value), *arguments)
        elif isinstance(value, loading.Image.Image):
            pixels, size = loading.load_pillow_image(value, *arguments)
        else:
            raise TypeError(f"expected a path, bytes, a PIL image or an array, got {type(value).__name__}")
        pixels = pixels.astype(self._pixel_format.dtype, copy=False)
        if self._output == "pil":
            return loading.to_pillow_image(pixels), size
        if self._output == "torch":
            pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        return self._convert_array(pixels), size

    def decode_mask(self, value: object, image_size: Size, seed: int) -> Array:
        """Decode the mask `value`, with the geometry that `seed` gives an image of `image_size`."""
        from stages.image.mask_loading import load_mask  # imports Pillow

        if isinstance(value, (str, os.PathLike)):
            value = _read_file(value)
        elif isinstance(value, (bytearray, memoryview)):
            value = bytes(value)
        mask = load_mask(value, self._crop_options.exif_transpose)
        plan = self._crop_options.make_plan(*image_size, UPRIGHT_ORIENTATION, seed)
        return self._convert_array(transform_mask(mask, image_size, plan))

    def decode_boxes(self, boxes: ArrayLike, image_size: Size, seed: int) -> Array:
        """Return `boxes` with the geometry that `seed` gives an image of `image_size`."""
        plan = self._crop_options.make_plan(*image_size, UPRIGHT_ORIENTATION, seed)
        return self._convert_array(transform_boxes(boxes, plan))

    def _convert_array(self, array: NDArray[np.number]) -> Array:
        if self._output != "torch":
            return array
        tensor: Tensor = _import_torch().from_numpy(array)
        return tensor


@cache
def _import_torch() -> ModuleType:
    return import_optional("torch", "torch")


@cache
def import_loading() -> ModuleType:
    """Import the modules that need Pillow on first use, so that `import stages` does not load it."""
    import_optional("PIL.Image", "image")
    from stages.image import loading

    return loading


def _read_file(path: str | os.PathLike[str]) -> bytes:
    descriptor = os.open(path, _OPEN_FLAGS)  # faster than constructing a file object
    try:
        file_bytes = os.fstat(descriptor).st_size
        if file_bytes > MAX_FILE_BYTES:
            raise ValueError(f"expected an image of at most {MAX_FILE_BYTES:,} bytes, got {file_bytes:,}")
        return os.read(descriptor, file_bytes)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        os.close(descriptor)


def validate_string_choice(name: str, value: object, *choices: str | None) -> None:
    """Like `validate_choice`, but raise TypeError for an invalid `value` that is not a str."""
    try:
        validate_choice(name, value, *choices)
    except ValueError as error:
        if isinstance(value, str):
            raise
        raise TypeError(*error.args) from None


def _validate_background(background: int | Sequence[int] | None) -> Color | None:
    if background is None:
        return None
    levels = background if isinstance(background, tuple | list) else (background,) * 3
    color = [validate_int("background", level) for level in levels]
    if len(color) != 3 or max(color) > 255:
        raise ValueError(
            f"background must be a level or (red, green, blue) from 0 to 255, not {background!r}"
        )
    red, green, blue = color
    return red, green, blue


def validate_size(size: int | Sequence[int] | None, crop: str | None) -> Size | None:
    """Return `size` as `(height, width)`, or None if it is None."""
    if size is None:
        if crop is not None:
            raise ValueError(f"crop={crop!r} requires the output size: pass size=224, for example")
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be an int or (height, width), not {size!r}")
    height = validate_int("size", sides[0], 1)
    width = validate_int("size", sides[1], 1)
    validate_image_size(height, width)
    return height, width


def _validate_resize(resize: int | None, size: Size | None, crop: str | None) -> int | None:
    if resize is None:
        return None
    resize = validate_int("resize", resize, 1)
    if size is None:
        return resize
    if crop != "center":
        raise ValueError(f'resize has no effect with size and crop={crop!r}: pass crop="center"')
    if resize < max(size):
        raise ValueError(f"resize must be at least {max(size)} for the crop to fit, not {resize}")
    return resize


def _validate_max_size(max_size: int | None, size: Size | None) -> int | None:
    if max_size is None:
        return None
    max_size = validate_int("max_size", max_size, 1)
    if size is not None:
        raise ValueError(f"max_size={max_size} has no effect with size={size}: pass only one of them")
    return max_size


def _validate_interval(
    name: str, interval: Sequence[float], lower_limit: float, upper_limit: float
) -> Interval:
    if not isinstance(interval, tuple | list):
        raise TypeError(f"{name} must be (minimum, maximum), not {interval!r}")
    bounds = [validate_positive(name, bound, allow_zero=True) for bound in interval]
    if len(bounds) != 2 or not lower_limit <= bounds[0] <= bounds[1] <= upper_limit or bounds[1] == 0:
        raise ValueError(
            f"{name} must be (minimum, maximum) from {lower_limit} to {upper_limit}, "
            f"with a maximum above 0, not {interval!r}"
        )
    return bounds[0], bounds[1]
