import io

import numpy as np
import pytest

from stages.formats.base import BLOCK_BYTES
from stages.formats.buffer_pool import BufferPool


def test_buffer_pool_unreferenced_buffer_is_reused():
    pool = BufferPool()
    pool.acquire_buffer(BLOCK_BYTES)[:6] = b"marker"
    buffer = pool.acquire_buffer(BLOCK_BYTES - 100)
    assert buffer.startswith(b"marker")
    assert len(buffer) == BLOCK_BYTES - 100


@pytest.mark.parametrize(
    "make_view", [lambda buffer: buffer, memoryview, lambda buffer: np.frombuffer(buffer, "u1")[:9]]
)
def test_buffer_pool_referenced_buffer_is_not_overwritten(make_view):
    pool = BufferPool()
    view = make_view(pool.read_buffer(io.BytesIO(b"a" * BLOCK_BYTES), BLOCK_BYTES))
    assert pool.read_buffer(io.BytesIO(b"b" * 10), BLOCK_BYTES) == b"b" * 10
    assert view[0] == ord("a")
