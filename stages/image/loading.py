"""Conversion of encoded bytes, Pillow images and arrays to cropped, oriented HWC arrays.

Baseline JPEGs take the fast path in `jpeg_region`. Pillow decodes all other files. The result for
an 8-bit image is uint8, whatever the requested dtype.
"""

import io
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from stages.image import high_depth
from stages.image.geometry import (
    UPRIGHT_ORIENTATION,
    CropOptions,
    CropPlan,
    Size,
    get_display_size,
    validate_image_size,
)
from stages.image.high_depth import HighDepthPixels
from stages.image.jpeg_end_marker import append_end_marker, terminate_truncated_jpeg
from stages.image.jpeg_header import JPEG_MAGIC, parse_header
from stages.image.jpeg_region import decode_crop
from stages.image.pillow_files import (
    get_orientation,
    load_with_orientation,
    open_image,
    translate_pillow_errors,
)
from stages.image.pixel_format import Color, PixelFormat
from stages.image.png_metadata import retry_without_large_metadata
from stages.image.resize import apply_crop_plan
from stages.image.resize import to_pillow_image as to_pillow_image
from stages.image.scratch import Pixels

type LoadedImage = tuple[NDArray[np.number], Size]  # the result, and the display size before the crop


def load_bytes(data: bytes, options: CropOptions, pixel_format: PixelFormat, seed: int) -> LoadedImage:
    """Decode and crop the contents of an image file."""
    if data.startswith(JPEG_MAGIC):
        return _load_jpeg(data, options, pixel_format, seed)
    return retry_without_large_metadata(
        lambda data: _load_with_pillow(data, options, pixel_format, seed), data
    )


def load_pillow_image(
    image: Image.Image, options: CropOptions, pixel_format: PixelFormat, seed: int
) -> LoadedImage:
    """Decode `image` if it is not yet loaded, and crop it."""
    with translate_pillow_errors():
        plan, size = _load_and_plan(image, options, pixel_format, seed)
        if high_depth.is_high_depth_grayscale(image):
            return _crop_high_depth_image(image, high_depth.read_grayscale(image), plan, pixel_format), size
        return _crop_pillow_image(image, plan, pixel_format), size


def load_array(
    array: NDArray[np.number], options: CropOptions, pixel_format: PixelFormat, seed: int
) -> LoadedImage:
    """Crop a decoded HW or HWC array."""
    pixels = array
    if array.ndim == 2:
        pixels = array[:, :, None]
    if pixels.dtype.kind not in "iuf" or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            "expected a numeric array of shape (height, width) or (height, width, 1, 3 or 4), "
            f"got {array.dtype} {array.shape}"
        )
    height, width, _ = pixels.shape
    plan = options.make_plan(height, width, UPRIGHT_ORIENTATION, seed)
    if pixels.dtype == np.uint8:
        return _crop_array(cast(Pixels, pixels), plan, pixel_format), (height, width)
    if pixel_format.dtype == "uint8":
        raise ValueError(
            f"expected a uint8 array, got {array.dtype} {array.shape}: {high_depth.DTYPE_ADVICE}"
        )
    return high_depth.crop_high_depth(pixels, plan, pixel_format), (height, width)


def is_opaque_8_bit_file(path: str) -> bool:
    """Return whether the header of the file `path` declares neither transparency nor more than 8 bits."""
    with suppress(ValueError), translate_pillow_errors(), Image.open(path) as image:
        is_high_depth = high_depth.is_high_depth_grayscale(image) or high_depth.is_high_depth_color(image)
        return not (is_high_depth or image.has_transparency_data)
    return False


def _load_with_pillow(data: bytes, options: CropOptions, pixel_format: PixelFormat, seed: int) -> LoadedImage:
    with translate_pillow_errors():
        image = open_image(data, pixel_format.allow_truncated)
        if high_depth.is_high_depth_color(image):
            return _load_high_depth_color(data, image, options, pixel_format, seed)
    return load_pillow_image(image, options, pixel_format, seed)


def _load_high_depth_color(
    data: bytes, image: ImageFile.ImageFile, options: CropOptions, pixel_format: PixelFormat, seed: int
) -> LoadedImage:
    """Decode and crop `image`, which is opened from `data` and not yet loaded."""
    has_low_bytes = high_depth.can_read_color(image)
    if not has_low_bytes and pixel_format.dtype != "uint8":
        raise ValueError(
            f"dtype={pixel_format.dtype!r} can't keep the values of this 16-bit {image.format}, which Pillow "
            "decodes to 8 bits: convert it to grayscale, interleaved RGB or RGBA first"
        )
    plan, size = _load_and_plan(image, options, pixel_format, seed)
    if pixel_format.dtype == "uint8" and (not has_low_bytes or high_depth.are_high_bytes_sufficient(image)):
        return _crop_pillow_image(image, plan, pixel_format), size
    pixels = high_depth.read_color(data, np.asarray(image), pixel_format.allow_truncated)
    return _crop_high_depth_image(image, pixels, plan, pixel_format), size


def _load_and_plan(
    image: Image.Image, options: CropOptions, pixel_format: PixelFormat, seed: int
) -> tuple[CropPlan, Size]:
    orientation = load_with_orientation(image, options.exif_transpose, pixel_format.allow_truncated)
    plan = options.make_plan(image.height, image.width, orientation, seed)
    return plan, get_display_size(image.height, image.width, orientation)


def _load_jpeg(data: bytes, options: CropOptions, pixel_format: PixelFormat, seed: int) -> LoadedImage:
    header = parse_header(data)
    validate_image_size(header.height, header.width)
    if not header.has_end_marker and pixel_format.allow_truncated:
        data = terminate_truncated_jpeg(data, header)
    elif not header.has_end_marker:
        with translate_pillow_errors():
            data = append_end_marker(data, header)
    orientation = header.orientation
    if not options.exif_transpose:
        orientation = UPRIGHT_ORIENTATION
    elif orientation is None:
        with translate_pillow_errors():
            orientation = get_orientation(Image.open(io.BytesIO(data)))
    plan = options.make_plan(header.height, header.width, orientation, seed)
    size = get_display_size(header.height, header.width, orientation)
    pixels = decode_crop(data, header, plan, pixel_format.channel_count)
    if pixels is not None:
        return pixels, size
    dct_factor = 1
    draft_mode = None
    if header.supports_dct_scaling:
        dct_factor = plan.choose_dct_factor()
        draft_mode = pixel_format.mode
    with translate_pillow_errors():
        image = Image.open(io.BytesIO(data))
        image.draft(draft_mode, (header.width // dct_factor, header.height // dct_factor))
        image.load()
        return _crop_pillow_image(image, plan.scale_down(dct_factor), pixel_format), size


def _crop_high_depth_image(
    image: Image.Image, pixels: HighDepthPixels, plan: CropPlan, pixel_format: PixelFormat
) -> NDArray[np.number]:
    """Crop `pixels`, which are the values of `image` at their full depth."""
    if "transparency" in image.info:
        pixels = high_depth.add_alpha_channel(pixels, image.info["transparency"])
    if pixel_format.dtype == "uint8":
        return _crop_array(high_depth.scale_to_uint8(pixels), plan, pixel_format)
    return high_depth.crop_high_depth(pixels, plan, pixel_format)


def _crop_array(pixels: Pixels, plan: CropPlan, pixel_format: PixelFormat) -> Pixels:
    if pixels.shape[2] in (1, pixel_format.channel_count):
        return _expand_channels(apply_crop_plan(np.ascontiguousarray(pixels), plan), pixel_format)
    with translate_pillow_errors():
        return _crop_pillow_image(Image.fromarray(pixels), plan, pixel_format)


def _crop_pillow_image(image: Image.Image, plan: CropPlan, pixel_format: PixelFormat) -> Pixels:
    top = plan.rows.read_start
    left = plan.columns.read_start
    box = (left, top, plan.columns.read_stop, plan.rows.read_stop)
    region = image
    if box != (0, 0, *image.size):
        region = image.crop(box)
    if pixel_format.background is not None and image.has_transparency_data:
        region = _composite_over_background(region, pixel_format.background)
    if region.mode not in ("L", pixel_format.mode):
        region = region.convert(pixel_format.mode)
    pixels = np.asarray(region).reshape(region.height, region.width, -1)
    return _expand_channels(apply_crop_plan(pixels, plan, top, left), pixel_format)


def _composite_over_background(image: Image.Image, background: Color) -> Image.Image:
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(rgba, mask=rgba)
    return canvas


def _expand_channels(pixels: Pixels, pixel_format: PixelFormat) -> Pixels:
    """Repeat a single channel three times if the mode is "RGB"."""
    if pixels.shape[2] == pixel_format.channel_count:
        return pixels
    return np.concatenate([pixels] * 3, axis=2)
