"""`get_cu_seqlens`: the segment boundaries of packed rows, for variable-length attention kernels."""

import sys
from typing import Any

import numpy as np

from pipeline.extension import is_tensor

_MAX_TOKEN_COUNT = np.iinfo(np.int32).max


def get_cu_seqlens(segment_ids: Any) -> tuple[Any, int]:
    """Return the cumulative segment lengths of a flattened batch from `pack`, and the maximum length.

    Each row starts a segment, and a row's padding is a segment of its own.

    Args:
        segment_ids: An integer array or torch tensor: one row, or rows along the last axis.

    Returns:
        The int32 offsets at which the segments start, followed by the total token count; and the length of
        the longest segment. For a tensor, the offsets are a tensor on the same device.

    Raises:
        TypeError: `segment_ids` does not contain integers.
        ValueError: `segment_ids` is a scalar, or has more elements than int32 can count.

    Example:
        >>> import stages as st
        >>> st.get_cu_seqlens([[1, 1, 2, 0], [1, 1, 1, 1]])
        (array([0, 2, 3, 4, 8], dtype=int32), 4)
    """
    if is_tensor(segment_ids):
        offsets, max_length = get_cu_seqlens(segment_ids.numpy(force=True))
        return sys.modules["torch"].from_numpy(offsets).to(segment_ids.device), max_length
    ids = np.asarray(segment_ids)
    if ids.dtype.kind not in "iu":
        actual = ids.dtype if ids.ndim else type(segment_ids).__name__
        raise TypeError(f'segment_ids must be integers, such as batch["segment_ids"], not {actual}')
    if not ids.ndim:
        raise ValueError(f"segment_ids must be a row or a batch of rows, not the scalar {ids}")
    if ids.size > _MAX_TOKEN_COUNT:
        raise ValueError(f"segment_ids has {ids.size} elements, which int32 offsets cannot represent")
    is_start = np.ones(ids.shape, bool)
    is_start[..., 1:] = ids[..., 1:] != ids[..., :-1]
    offsets = np.append(np.flatnonzero(is_start), ids.size).astype(np.int32)
    return offsets, int(np.diff(offsets).max(initial=0))
