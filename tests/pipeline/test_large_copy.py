import numpy as np
import pytest

from pipeline.data.large_copy import MIN_NON_TEMPORAL_COPY_BYTES, copy_large_array

SHAPE = (3, MIN_NON_TEMPORAL_COPY_BYTES // 8 + 1)


def allocate_at_page_offset(offset):
    memory = np.zeros(SHAPE[0] * SHAPE[1] * 4 + 8192, np.uint8)
    return np.ndarray(SHAPE, np.int32, memory, -memory.ctypes.data % 4096 + offset)


@pytest.mark.parametrize("distance", [0, 16, 448, 2048])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_copy_large_array_at_any_distance_copies_every_element(distance, is_reversed):
    source = allocate_at_page_offset(0)
    source.flat = np.arange(1, source.size + 1)
    if is_reversed:
        source = source[:, ::-1]
    destination = allocate_at_page_offset(distance)

    copy_large_array(destination, source)

    np.testing.assert_array_equal(destination, source)
