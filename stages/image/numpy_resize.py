"""Resampling with numpy, for the platforms on which cykooz-resizer has no wheel.

The weights are those of Pillow's filters. They form a band matrix, which BLAS multiplies in blocks of a few
rows. A short bilinear filter is faster as a weighted sum of rows in 16-bit fixed point.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stages.image.geometry import FILTER_RADII_PIXELS, AxisPlan
from stages.image.scratch import Pixels, ScratchBuffer

type WeightBlock = tuple[NDArray[np.float32], slice, slice]  # weights, source rows, output rows

_BLOCK_HEIGHT_ROWS = 8
_MAX_STRIP_WIDTH_BYTES = 2048  # limits the size of the temporary arrays
_FIXED_POINT_BITS = 8
_MAX_FIXED_POINT_DOWNSCALE_FACTOR = 3

_temporary_buffer = ScratchBuffer()


def resize_vertically(
    source: Pixels,
    stride_bytes: int,
    offset_bytes: int,
    row_bytes: int,
    axis: AxisPlan,
    interpolation: str,
    output: Pixels,
) -> None:
    """Resample the rows of `source` into `output`, as `_cykooz_compat.resize_vertically` does."""
    read_start, read_stop, box_start, box_stop, output_height, _ = axis
    height = read_stop - read_start
    # Relative coordinates let crops of equal size share their cached weights.
    axis = AxisPlan(0, height, box_start - read_start, box_stop - read_start, output_height)
    source_rows = np.ndarray((height, row_bytes), np.uint8, source, offset_bytes, (stride_bytes, 1))
    output_rows = np.ndarray((output_height, row_bytes), np.uint8, output)
    for left in range(0, row_bytes, _MAX_STRIP_WIDTH_BYTES):
        strip = np.s_[:, left : left + _MAX_STRIP_WIDTH_BYTES]
        if interpolation == "bilinear" and axis.downscale_factor <= _MAX_FIXED_POINT_DOWNSCALE_FACTOR:
            output_rows[strip] = _sum_weighted_rows(source_rows[strip], axis)
        else:
            output_rows[strip] = _multiply_blocks(source_rows[strip], axis, interpolation)


def _sum_weighted_rows(source: Pixels, axis: AxisPlan) -> NDArray[np.uint16]:
    """Return the bilinear result in the thread's temporary buffer."""
    row_indices, weights = _compute_fixed_point_weights(axis)
    height, width = source.shape
    rows = _reserve_array(height + row_indices.size + axis.output_length, width, np.uint16)
    rows[:height] = source
    gathered = rows[height : -axis.output_length].reshape(*row_indices.shape, width)
    rows[:height].take(row_indices, 0, gathered, "clip")  # the default mode copies the output
    sums = rows[-axis.output_length :]
    np.einsum("ijk,ij->ik", gathered, weights, out=sums)
    sums += 1 << (_FIXED_POINT_BITS - 1)
    sums >>= _FIXED_POINT_BITS
    return sums


def _multiply_blocks(source: Pixels, axis: AxisPlan, interpolation: str) -> NDArray[np.float32]:
    """Return the result plus 0.5, which a cast to uint8 rounds, in the thread's temporary buffer."""
    height, width = source.shape
    rows = _reserve_array(height + axis.output_length, width, np.float32)
    rows[:height] = source
    products = rows[height:]
    for weights, source_slice, output_slice in _compute_weight_blocks(axis, interpolation):
        weights.dot(rows[source_slice], products[output_slice])
    products += 0.5
    products.clip(0, 255, products)  # negative weights overshoot
    return products


def _reserve_array[T: np.number](height: int, width: int, dtype: type[T]) -> NDArray[T]:
    buffer = _temporary_buffer.reserve_bytes(height * width * np.dtype(dtype).itemsize)
    return np.ndarray((height, width), dtype, buffer)


@lru_cache(512)
def _compute_fixed_point_weights(axis: AxisPlan) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
    """Return the indices of the source rows of each output row, and their bilinear weights."""
    row_indices, weights = _compute_weights(axis, "bilinear", np.arange(axis.output_length)[:, None])
    # Rounding the cumulative sums keeps each total exact, so a constant image stays constant.
    totals = np.rint(weights[:, 0].cumsum(axis=1) * (1 << _FIXED_POINT_BITS)).astype(np.uint16)
    totals[:, 1:] -= totals[:, :-1]
    return row_indices, totals


@lru_cache(512)
def _compute_weight_blocks(axis: AxisPlan, interpolation: str) -> list[WeightBlock]:
    block_height = min(_BLOCK_HEIGHT_ROWS, axis.output_length)
    # The last block may overlap the previous one, so that all have the same shape.
    starts = np.arange(0, axis.output_length, block_height).clip(max=axis.output_length - block_height)
    row_indices, weights = _compute_weights(axis, interpolation, starts[:, None] + np.arange(block_height))
    block_width = row_indices.shape[1]
    return [
        (block, slice(source_start, source_start + block_width), slice(start, start + block_height))
        for block, source_start, start in zip(
            weights, row_indices[:, 0].tolist(), starts.tolist(), strict=True
        )
    ]


def _compute_weights(
    axis: AxisPlan, interpolation: str, output_indices: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the source rows and the weights for `output_indices`, which has consecutive rows per block.

    Their shapes are `(block, source row)` and `(block, output row, source row)`.
    """
    scale = axis.downscale_factor
    filter_scale = max(scale, 1)
    radius = FILTER_RADII_PIXELS[interpolation] * filter_scale
    block_width = min(math.ceil((output_indices.shape[1] - 1) * scale + 2 * radius), axis.read_stop)
    centers = axis.box_start + (output_indices + 0.5) * scale - 0.5
    starts = (np.floor(centers[:, :1] - radius).astype(np.intp) + 1).clip(0, axis.read_stop - block_width)
    row_indices = starts + np.arange(block_width)
    distances = np.abs(row_indices[:, None] - centers[:, :, None]) / filter_scale
    weights = _evaluate_filter(distances, interpolation)
    return row_indices, (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)


def _evaluate_filter(distances: NDArray[np.float64], interpolation: str) -> NDArray[np.float64]:
    if interpolation == "bilinear":
        weights = 1 - distances
    elif interpolation == "bicubic":  # Catmull-Rom
        inner_weights = (1.5 * distances - 2.5) * distances**2 + 1
        outer_weights = -0.5 * (distances - 1) * (distances - 2) ** 2
        weights = np.where(distances < 1, inner_weights, outer_weights)
    else:
        weights = np.sinc(distances) * np.sinc(distances / 3)
    return np.where(distances < FILTER_RADII_PIXELS[interpolation], weights, 0)
