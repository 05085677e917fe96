"""Validating weights, and drawing indices in proportion to them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.extension import IntArray, draw_uniform

type FloatArray = NDArray[np.float64]

_CELL_COUNT = 4096  # a power of two, so that scaling a uniform value by it is exact


def normalize_weights(weights: ArrayLike) -> FloatArray:
    """Validate `weights`, and return them scaled so that the largest is 1."""
    array = np.asarray(weights)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"weights must be numbers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"weights must have shape (n,), not {array.shape}")
    if not np.isfinite(array).all() or (array < 0).any() or not array.any():
        raise ValueError("weights must be finite and non-negative, and at least one must be positive")
    normalized: FloatArray = array.astype(np.float64) / array.max()
    return normalized


def draw_weighted_indices(cumulative_weights: FloatArray, draw_numbers: IntArray, seed: int) -> IntArray:
    """Return a weighted random index for each counter in `draw_numbers`, as a function of it and `seed`."""
    uniforms = draw_uniform(draw_numbers, seed)
    if len(uniforms) < _CELL_COUNT or len(cumulative_weights) > _CELL_COUNT // 4:
        return _search_weights(cumulative_weights, uniforms)
    # A binary search mispredicts most branches. Only a cell of [0, 1) that contains a boundary needs one.
    edge_indices = _search_weights(cumulative_weights, np.arange(_CELL_COUNT + 1) / _CELL_COUNT)
    cell_indices = np.where(edge_indices[:-1] == edge_indices[1:], edge_indices[:-1], -1)
    indices: IntArray = cell_indices.take((uniforms * _CELL_COUNT).astype(np.int64))
    rows = np.flatnonzero(indices < 0)
    indices[rows] = _search_weights(cumulative_weights, uniforms[rows])
    return indices


def _search_weights(cumulative_weights: FloatArray, uniforms: FloatArray) -> IntArray:
    indices: IntArray = cumulative_weights.searchsorted(uniforms * cumulative_weights[-1], "right")
    return indices
