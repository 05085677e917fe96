"""Cropping and antialiased resizing, with the flip and the EXIF orientation fused into the copies.

A vertical pass treats a row as a byte array and is three times as fast as a horizontal pass. So a
resize is two vertical passes with a transposition between them, which moves each RGB pixel as one
32-bit word. Consecutive words overlap by one byte, so a buffer needs one byte of padding at its end.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stages.image import _cykooz_compat, numpy_resize
from stages.image.geometry import CropPlan
from stages.image.scratch import Pixels, ScratchBuffer

SIMD_REGISTER_BYTES = 32

_pass_buffer = ScratchBuffer()
_transpose_buffer = ScratchBuffer()


def apply_crop_plan(pixels: Pixels, plan: CropPlan, top: int = 0, left: int = 0) -> Pixels:
    """Return a new HWC array that is cropped, resized and oriented according to `plan`.

    Args:
        pixels: A region of the image, C-contiguous with 1 or 3 channels. It is not modified.
        plan: The plan for the full image.
        top: The row of the full image at which `pixels` starts.
        left: The column of the full image at which `pixels` starts.
    """
    rows, columns = plan[:2]
    source_rows = pixels[rows.read_start - top : rows.read_stop - top]
    first_column = columns.read_start - left
    needs_resize = plan.needs_resize
    if needs_resize and plan.interpolation != "nearest":
        return _resize_in_two_passes(source_rows, first_column, plan)
    region = source_rows[:, first_column : columns.read_stop - left]
    if needs_resize:
        region = resize_with_pillow(region, plan)
    return _copy_oriented(region, plan)


def to_pillow_image(pixels: NDArray[np.number]) -> Image.Image:
    """Convert an HWC array with 1 or 3 channels to an image."""
    if pixels.shape[2] == 3:
        return Image.fromarray(pixels)
    return Image.fromarray(pixels[:, :, 0])


def _resize_in_two_passes(source_rows: Pixels, first_column: int, plan: CropPlan) -> Pixels:
    rows, columns = plan[:2]
    resizer = _cykooz_compat if _cykooz_compat.HAS_FAST_RESIZER else numpy_resize
    _, source_width, channel_count = source_rows.shape
    word_type = np.uint32 if channel_count == 3 else np.uint8
    read_width = columns.read_stop - columns.read_start
    output_height = rows.output_length
    output_width = columns.output_length
    stride_bytes = source_width * channel_count
    offset_bytes = first_column * channel_count
    column_bytes = output_height * channel_count
    # Rows of whole SIMD registers avoid a scalar remainder loop. An odd register count avoids CPU cache set
    # conflicts when the transposition reads a column.
    register_count = (read_width * channel_count + SIMD_REGISTER_BYTES - 1) // SIMD_REGISTER_BYTES | 1
    row_bytes = min(register_count * SIMD_REGISTER_BYTES, stride_bytes - offset_bytes)
    resized = _pass_buffer.reserve_bytes(max(output_height * row_bytes, output_width * column_bytes) + 1)
    transposed = _transpose_buffer.reserve_bytes(read_width * column_bytes + 1)

    resizer.resize_vertically(
        source_rows, stride_bytes, offset_bytes, row_bytes, rows, plan.interpolation, resized
    )
    shape = (read_width, output_height)
    transposed_words = np.ndarray(shape, word_type, transposed, 0, (column_bytes, channel_count))
    transposed_words[:] = np.ndarray(shape, word_type, resized, 0, (channel_count, row_bytes))
    resizer.resize_vertically(transposed, column_bytes, 0, column_bytes, columns, plan.interpolation, resized)
    words = np.ndarray((output_height, output_width), word_type, resized, 0, (channel_count, column_bytes))
    return _pack_words(view_oriented(words, plan))


def resize_with_pillow[T: np.number](region: NDArray[T], plan: CropPlan) -> NDArray[T]:
    """Resize `region`, the read ranges of `plan`. It is uint8, or one channel of float32."""
    rows, columns = plan[:2]
    left = columns.read_start
    top = rows.read_start
    box = (columns.box_start - left, rows.box_start - top, columns.box_stop - left, rows.box_stop - top)
    output_size = (columns.output_length, rows.output_length)
    image = to_pillow_image(region).resize(output_size, Image.Resampling[plan.interpolation.upper()], box)
    return np.asarray(image).reshape(rows.output_length, columns.output_length, -1)


def view_oriented[T: np.generic](array: NDArray[T], plan: CropPlan) -> NDArray[T]:
    """Return a view of `array` with the reversals and the transposition of `plan`."""
    if plan.rows.is_reversed:
        array = array[::-1]
    if plan.columns.is_reversed:
        array = array[:, ::-1]
    if plan.is_transposed:
        array = array.swapaxes(0, 1)
    return array


def _copy_oriented(region: Pixels, plan: CropPlan) -> Pixels:
    """Return a contiguous copy of `region` with the reversals and the transposition of `plan`."""
    height, width, channel_count = region.shape
    if channel_count == 1 or not (plan.is_transposed or plan.columns.is_reversed):
        return view_oriented(region, plan).copy()
    padded = _pass_buffer.reserve_bytes(region.size + 1)
    np.ndarray(region.shape, np.uint8, padded)[:] = region
    words = np.ndarray((height, width), np.uint32, padded, 0, (width * 3, 3))
    return _pack_words(view_oriented(words, plan))


def _pack_words(words: NDArray[np.unsignedinteger]) -> Pixels:
    """Return a new HWC array from a 2-D array of gray bytes, or of words that start with an RGB pixel."""
    height, width = words.shape
    if words.itemsize == 1:
        return words.astype(np.uint8, order="C")[:, :, None]
    output = np.empty(height * width * 3 + 1, np.uint8)
    # numpy writes in ascending address order, so each word overwrites the fourth byte of the previous
    # one. That is 15 times as fast as its copy of 3-byte pixels.
    np.ndarray((height, width), np.uint32, output, 0, (width * 3, 3))[:] = words
    return output[:-1].reshape(height, width, 3)
