"""Conversion of encoded bytes, Pillow images and arrays to (H, W) arrays of class indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from stages.image import high_depth
from stages.image.geometry import CropOptions
from stages.image.pillow_files import load_with_orientation, open_image, translate_pillow_errors
from stages.image.png_metadata import retry_without_large_metadata
from stages.image.resize import view_oriented

_NO_CROP = CropOptions(size=None, crop=None, resize=None, flip=False)
_LOW_DEPTH_MAX_VALUES = {"L;2": 3, "L;4": 15}  # by Pillow's raw mode


def load_mask(source: object, exif_transpose: bool) -> NDArray[Any]:
    """Return the values of `source`: the bytes of a file, a Pillow image, or an array-like."""
    if isinstance(source, bytes):
        return retry_without_large_metadata(lambda data: _decode_bytes(data, exif_transpose), source)
    if isinstance(source, Image.Image):
        with translate_pillow_errors():
            return _read_image(source, exif_transpose)
    return _to_single_channel(np.asarray(source))


def _decode_bytes(data: bytes, exif_transpose: bool) -> NDArray[Any]:
    with translate_pillow_errors():
        return _read_image(open_image(data, allow_truncated=False), exif_transpose)


def _read_image(image: Image.Image, exif_transpose: bool) -> NDArray[Any]:
    stored_max_value = None
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        if high_depth.is_high_depth_color(image):
            raise ValueError("Pillow can't keep the values of a 16-bit color mask: save it with one channel")
        stored_max_value = _get_stored_max_value(image)
    orientation = load_with_orientation(image, exif_transpose, allow_truncated=False)
    mask = _to_single_channel(np.asarray(image))
    if image.mode == "1":
        mask = (mask.view(np.uint8) != 0).astype(np.uint8)
    if stored_max_value is not None:
        decoded_max_value = 65535 if image.mode == "I" else 255
        mask = np.rint(mask * (stored_max_value / decoded_max_value)).astype(mask.dtype)
    plan = _NO_CROP.make_plan(image.height, image.width, orientation, seed=0)
    return view_oriented(mask, plan)


def _get_stored_max_value(image: ImageFile.ImageFile) -> int | None:
    """Return the stored value that Pillow will scale to white, or None if it will not scale `image`."""
    arguments = image.tile[0].args
    if not isinstance(arguments, tuple):
        arguments = (arguments,)
    if image.tile[0].codec_name in ("ppm", "ppm_plain") and image.mode != "1":
        return int(arguments[-1])
    return _LOW_DEPTH_MAX_VALUES.get(str(arguments[0]))


def _to_single_channel(array: NDArray[Any]) -> NDArray[Any]:
    """Return an (H, W) array in native byte order. Gray values may be stored as LA, RGB or RGBA."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    if array.dtype.kind not in "biuf" or not has_image_shape:
        raise ValueError(
            f"expected a path, bytes, a PIL image or numbers of shape (H, W), got {array.dtype} {array.shape}"
        )
    if array.ndim == 3:
        if array.shape[2] > 1 and not _is_opaque_gray(array):
            raise ValueError(
                f"expected one class index per pixel, got {array.shape[2]} different channels: "
                "convert the colors to indices in a map() before this stage"
            )
        array = array[:, :, 0]
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_opaque_gray(pixels: NDArray[Any]) -> bool:
    colors = pixels
    if pixels.shape[2] in (2, 4):
        colors = pixels[:, :, :-1]
        if (pixels[:, :, -1] != 255).any():
            return False
    return bool((colors == colors[:, :, :1]).all())
