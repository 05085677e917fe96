"""Copying arrays that are large enough for a worker's `memcpy` to use non-temporal stores."""

from ctypes import addressof, c_char

import numpy as np

# Worker processes are started with glibc's threshold for non-temporal stores set to this size.
MIN_NON_TEMPORAL_COPY_BYTES = 1024 * 1024
_PAGE_BYTES = 4096
# A load waits for a pending store to the same page offset (4K aliasing). If the destination's offset is
# at most this far above the source's, a non-temporal copy takes five times as long, and an ordinary one twice.
_MAX_ALIASING_DISTANCE_BYTES = 448


def copy_large_array(destination: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` to the contiguous `destination`, which has the same shape and dtype."""
    try:
        # This takes a third of the time of `ndarray.ctypes`.
        distance = addressof(c_char.from_buffer(destination)) - addressof(c_char.from_buffer(source))
    except TypeError, ValueError:  # `source` is strided or read-only, or its dtype has no buffer format
        distance = 0
    if not 0 < distance % _PAGE_BYTES <= _MAX_ALIASING_DISTANCE_BYTES:
        destination[...] = source
        return
    # A ufunc uses ordinary stores.
    np.bitwise_or(source.reshape(-1).view(np.uint8), 0, out=destination.reshape(-1).view(np.uint8))
