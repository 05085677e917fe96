"""Images with more than 8 bits per channel."""

import io
import sys

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from stages.image.geometry import CropPlan
from stages.image.pillow_files import load_pixels
from stages.image.pixel_format import PixelFormat
from stages.image.resize import resize_with_pillow, view_oriented
from stages.image.scratch import Pixels

type HighDepthPixels = NDArray[np.number]

DTYPE_ADVICE = 'pass dtype="uint16" or dtype="float32" to keep the values'

_UINT16_MAX = 65535
_UINT8_TO_UINT16_SCALE = 257
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
# Sensors with 10 to 14 bits leave the high bits unused, and some add an offset.
_MAX_NARROW_LEVEL = 2**14 - 1
_MAX_NARROW_RANGE = 2**12 - 1
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_COLOR_RAW_MODE_PREFIXES = ("RGB;16", "RGBA;16", "RGBX;16")


def is_high_depth_grayscale(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def is_high_depth_color(image: ImageFile.ImageFile) -> bool:
    """Return whether Pillow will reduce the 16-bit channels of `image`, which is not yet loaded, to 8 bits."""
    if is_high_depth_grayscale(image):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    return image.format == "PNG" and any(";16" in _get_raw_mode(tile.args) for tile in image.tile)


def can_read_color(image: ImageFile.ImageFile) -> bool:
    """Return whether `read_color` supports `image`, which is not yet loaded: interleaved RGB or RGBA."""
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.PlanarConfiguration, 1) != 1:
        return False
    return _get_raw_mode(image.tile[0].args).startswith(_COLOR_RAW_MODE_PREFIXES)


def read_grayscale(image: Image.Image) -> HighDepthPixels:
    """Return the values of `image` as an HWC array."""
    pixels = np.asarray(image)[:, :, None]
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return pixels.astype(np.uint16, copy=False)
    return pixels


def read_color(data: bytes, high_bytes: Pixels, allow_truncated: bool) -> HighDepthPixels:
    """Return the 16-bit values of the file `data`, of which Pillow decodes only `high_bytes`."""
    # With the opposite byte order, Pillow selects the low byte of each value.
    image = Image.open(io.BytesIO(data))
    image.tile = [tile._replace(args=_reverse_byte_order(tile.args)) for tile in image.tile]
    load_pixels(image, allow_truncated)
    return high_bytes.astype(np.uint16) << 8 | np.asarray(image)


def _get_raw_mode(decoder_arguments: object) -> str:
    if isinstance(decoder_arguments, tuple):
        return str(decoder_arguments[0])
    return str(decoder_arguments)


def _reverse_byte_order(decoder_arguments: object) -> tuple[object, ...]:
    raw_mode = _get_raw_mode(decoder_arguments)
    other_arguments = decoder_arguments[1:] if isinstance(decoder_arguments, tuple) else ()
    return raw_mode[:-1] + _OPPOSITE_BYTE_ORDERS[raw_mode[-1]], *other_arguments


def are_high_bytes_sufficient(image: Image.Image) -> bool:
    """Return whether the uint8 result for a 16-bit color file is `image`, which holds its high bytes."""
    if "transparency" in image.info:  # one 16-bit color is declared transparent
        return False
    colors = np.asarray(image)[:, :, :3]
    return not _has_narrow_range(int(colors.min()) << 8 | 0xFF, int(colors.max()) << 8)


def _has_narrow_range(min_level: int, max_level: int) -> bool:
    """Return whether 16-bit values from `min_level` to `max_level` cover only a few 8-bit levels."""
    return max_level <= _MAX_NARROW_LEVEL or max_level - min_level <= _MAX_NARROW_RANGE


def scale_to_uint8(pixels: HighDepthPixels) -> Pixels:
    """Return the high bytes of 16-bit HWC `pixels`. Raise ValueError if too few levels would remain."""
    if pixels.dtype != np.uint16:
        raise ValueError(f"expected 8 or 16 bits per channel, got {pixels.dtype} values: {DTYPE_ADVICE}")
    colors = pixels[:, :, :3]
    if _has_narrow_range(int(colors.min()), int(colors.max())):
        levels = np.flatnonzero(np.bincount(colors.astype(np.intp).reshape(-1)))
        scaled_level_count = len(np.unique(levels >> 8))
        if scaled_level_count < len(levels):
            raise ValueError(
                f"the 16-bit image has {len(levels):,} levels from {levels[0]} to {levels[-1]}, "
                f"which uint8 would reduce to {scaled_level_count}: {DTYPE_ADVICE}"
            )
    return (pixels.astype(np.uint16, copy=False) >> 8).astype(np.uint8)


def add_alpha_channel(pixels: HighDepthPixels, transparent_color: object) -> HighDepthPixels:
    """Return 16-bit `pixels` as RGBA, in which `transparent_color` has alpha 0."""
    rgba = np.empty((*pixels.shape[:2], 4), np.uint16)
    rgba[:, :, :3] = pixels
    rgba[:, :, 3] = (pixels != transparent_color).any(axis=2) * _UINT16_MAX
    return rgba


def crop_high_depth(pixels: HighDepthPixels, plan: CropPlan, pixel_format: PixelFormat) -> HighDepthPixels:
    """Apply `plan` to HWC `pixels` with 1, 3 or 4 channels, without scaling their values."""
    rows, columns = plan[:2]
    if pixel_format.dtype == "uint16" and pixels.dtype != np.uint16:
        _require_uint16_values(pixels)
    region = pixels[rows.read_start : rows.read_stop, columns.read_start : columns.read_stop]
    if region.shape[2] == 4:
        region = _remove_alpha(region, pixel_format)
    if region.shape[2] > pixel_format.channel_count:
        region = (region @ _LUMA_WEIGHTS)[:, :, None]
    if plan.needs_resize:
        planes = np.split(region.astype(np.float32), region.shape[2], axis=2)
        region = np.concatenate([resize_with_pillow(plane, plan) for plane in planes], axis=2)
    if pixel_format.dtype == "uint16" and region.dtype.kind == "f":
        region = np.rint(region).clip(0, _UINT16_MAX)  # bicubic and Lanczos filters overshoot
    region = view_oriented(region, plan)
    output = np.empty((*region.shape[:2], pixel_format.channel_count), pixel_format.dtype)
    output[...] = region
    return output


def _require_uint16_values(pixels: HighDepthPixels) -> None:
    if not np.array_equal(pixels, np.rint(pixels).clip(0, _UINT16_MAX)):
        raise ValueError(
            f"uint16 can't represent the image's {pixels.dtype} values from {pixels.min()} to {pixels.max()}: "
            'pass dtype="float32"'
        )


def _remove_alpha(rgba: HighDepthPixels, pixel_format: PixelFormat) -> HighDepthPixels:
    colors = rgba[:, :, :3]
    if pixel_format.background is None:
        return colors
    if rgba.dtype != np.uint16:
        raise ValueError(f"the range of a {rgba.dtype} alpha channel is unknown: pass background=None")
    opacity = rgba[:, :, 3:] / _UINT16_MAX
    background = np.array(pixel_format.background) * _UINT8_TO_UINT16_SCALE
    composite: HighDepthPixels = colors * opacity + background * (1 - opacity)
    return composite
