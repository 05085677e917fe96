"""The masked CRC-32C checksums of TFRecord files."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray, import_optional
from stages.formats.tfrecord.spans import view_at_each_offset

CHECKSUM_BYTES = 4
_MASK_DELTA = 0xA282EAD8
# Data that is followed by `its CRC ^ _CRC_RESET` has the CRC 0, which is also the CRC of no data.
_CRC_RESET = 0x9BE09BAB


@cache
def import_crc32c() -> Callable[[bytes | NDArray[np.uint8]], int]:
    crc32c: Callable[[bytes | NDArray[np.uint8]], int] = import_optional("google_crc32c", "tfrecord").value
    return crc32c


def compute_checksum(data: bytes) -> int:
    crc = import_crc32c()(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def are_checksums_valid(buffer: bytearray, checksum_offsets: IntArray) -> bool:
    """Return whether the checksum at each of `checksum_offsets` matches the bytes since the previous one.

    One CRC verifies all: each checksum is temporarily rewritten so that it resets the running CRC to 0 if
    it matches. One mismatch always leaves another result, and several cancel out with probability 2**-32.
    """
    uint32_at = view_at_each_offset(buffer, "<u4")
    checksums = uint32_at[checksum_offsets]
    rotated_crcs = checksums - _MASK_DELTA
    uint32_at[checksum_offsets] = (rotated_crcs >> 17 | rotated_crcs << 15) ^ _CRC_RESET
    crc = import_crc32c()(np.frombuffer(buffer, np.uint8, checksum_offsets[-1] + CHECKSUM_BYTES))
    uint32_at[checksum_offsets] = checksums
    return crc == 0
