"""Reusable read buffers.

malloc returns freed buffers of a few MiB to the kernel. The page faults of the next ones cost more than parsing.
"""

import sys
from collections import deque
from contextlib import suppress
from io import BufferedIOBase
from weakref import WeakValueDictionary

from stages.formats.base import BLOCK_BYTES

type ByteBuffer = bytes | bytearray

_MAX_BUFFER_COUNT = 16
_MIN_POOLED_BYTES = BLOCK_BYTES // 2  # a bytearray that shrinks further is reallocated


class BufferPool:
    """Buffers of up to `BLOCK_BYTES`, each of which is reused once no other object references it.

    It is thread-safe without a lock: a thread removes a buffer from the queue while it inspects it.
    """

    def __init__(self) -> None:
        self._buffers: deque[bytearray] = deque(maxlen=_MAX_BUFFER_COUNT)

    def acquire_buffer(self, nbytes: int) -> bytearray:
        """Return a buffer of `nbytes` bytes with undefined content."""
        if not _MIN_POOLED_BYTES < nbytes <= BLOCK_BYTES:
            return bytearray(nbytes)
        buffer = self._pop_unused_buffer() or bytearray(BLOCK_BYTES)
        buffer.resize(nbytes)
        self._buffers.append(buffer)
        return buffer

    def read_buffer(self, stream: BufferedIOBase, nbytes: int) -> bytearray:
        """Return the next `nbytes` bytes of `stream`, or fewer at its end."""
        buffer = self.acquire_buffer(nbytes)
        buffer.resize(stream.readinto(buffer))
        return buffer

    def _pop_unused_buffer(self) -> bytearray | None:
        unreferenced = bytearray()  # the count for a local variable depends on the Python version
        with suppress(IndexError):
            for _ in range(len(self._buffers)):
                buffer = self._buffers.pop()  # the most recent one is the most likely to be in the CPU cache
                if sys.getrefcount(buffer) == sys.getrefcount(unreferenced):
                    return buffer
                self._buffers.appendleft(buffer)
        return None


_shared_pools: WeakValueDictionary[None, BufferPool] = WeakValueDictionary()


def get_shared_pool() -> BufferPool:
    """Return the process's pool. Its buffers are freed when no caller references it any longer."""
    return _shared_pools.setdefault(None, BufferPool())
