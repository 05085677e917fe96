"""Reusable thread-local buffers, which avoid the page faults of a new allocation for each image."""

import threading

import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[np.uint8]

MAX_RETAINED_BYTES = 8 << 20


class ScratchBuffer(threading.local):
    """One buffer per thread. A request above `MAX_RETAINED_BYTES` is allocated and not retained."""

    def __init__(self) -> None:
        self._buffer: Pixels = np.empty(0, np.uint8)

    def reserve_bytes(self, byte_count: int) -> Pixels:
        """Return at least `byte_count` uninitialized bytes, valid until this thread's next call."""
        if byte_count > MAX_RETAINED_BYTES:
            return np.empty(byte_count, np.uint8)
        if byte_count > len(self._buffer):
            self._buffer = np.empty(min(2 * byte_count, MAX_RETAINED_BYTES), np.uint8)
        return self._buffer
