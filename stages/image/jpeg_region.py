"""The JPEG fast path, which decodes only the region that a `CropPlan` reads.

Rows below the region are never read. Blocks above and beside it are only entropy-decoded.
"""

import math

import numpy as np

from stages.image import _pillow_compat
from stages.image.geometry import CropPlan
from stages.image.jpeg_header import JpegHeader
from stages.image.resize import SIMD_REGISTER_BYTES, apply_crop_plan
from stages.image.scratch import Pixels, ScratchBuffer

_region_buffer = ScratchBuffer()


def decode_crop(data: bytes, header: JpegHeader, plan: CropPlan, channel_count: int) -> Pixels | None:
    """Return the result of `plan`, or None if the fast path is unavailable or rejects the file."""
    if not _pillow_compat.HAS_REGION_DECODER:
        return None
    dct_factor = plan.choose_dct_factor()
    plan = plan.scale_down(dct_factor)
    is_identity = _is_identity_plan(plan, header, dct_factor)
    allocate_pixels = _allocate_output if is_identity else _allocate_scratch
    region = _pillow_compat.decode_jpeg_region(
        data,
        header,
        plan.rows,
        plan.columns,
        dct_factor,
        channel_count,
        allocate_pixels,
        _pillow_compat.HAS_ROW_GROUP_MERGING,
    )
    if region is None:
        return None
    pixels, top, left = region
    if is_identity:
        return pixels
    return apply_crop_plan(pixels, plan, top, left)


def _is_identity_plan(plan: CropPlan, header: JpegHeader, dct_factor: int) -> bool:
    """Return whether the result of `plan` is the decoded image itself."""
    rows, columns, is_transposed = plan[:3]
    return (
        rows.output_length == math.ceil(header.height / dct_factor)
        and columns.output_length == math.ceil(header.width / dct_factor)
        and not (is_transposed or rows.is_reversed or columns.is_reversed or plan.needs_resize)
    )


def _allocate_output(shape: tuple[int, int, int]) -> Pixels:
    return np.empty(shape, np.uint8)


def _allocate_scratch(shape: tuple[int, int, int]) -> Pixels:
    """Return scratch pixels with padding columns, so that the resizer can read whole SIMD registers."""
    height, width, channel_count = shape
    min_width = width + 2 * SIMD_REGISTER_BYTES // channel_count
    padded_width = math.ceil(min_width / SIMD_REGISTER_BYTES) * SIMD_REGISTER_BYTES
    buffer = _region_buffer.reserve_bytes(height * padded_width * channel_count + 1)
    # Offset 1 misaligns the rows: libjpeg writes aligned rows with non-temporal stores, bypassing the cache.
    return np.ndarray((height, padded_width, channel_count), np.uint8, buffer, 1)
