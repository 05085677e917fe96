"""Copying windows from several mapped files into the rows of one matrix."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pipeline.extension import IntArray
from stages.formats.tokens.token_file import TokenArray

_COPY_BLOCK_BYTES = 2**18  # fits in the L2 cache
_MIN_TAKE_UNIT_BYTES = 512


class FileWindows(NamedTuple):
    tokens: TokenArray  # the file's whole mapping
    starts: IntArray  # the token offset of each window, which must lie inside `tokens`
    rows: IntArray  # the matrix row of each window


def gather_windows(files: Sequence[FileWindows], matrix: TokenArray) -> None:
    """Fill the contiguous `matrix`, each of whose rows must occur in `files`."""
    if matrix.nbytes > _COPY_BLOCK_BYTES and _try_take_windows(files, matrix):
        return
    length = matrix.shape[1]
    block_length = max(_COPY_BLOCK_BYTES // (length * matrix.itemsize), 1)
    for tokens, starts, rows in files:
        windows = np.ndarray((len(tokens) - length + 1, length), tokens.dtype, tokens, 0, tokens.strides * 2)
        # `take` would copy all of the overlapping `windows`, so each block goes through a temporary array.
        for offset in range(0, len(rows), block_length):
            block = slice(offset, offset + block_length)
            matrix[rows[block]] = windows[starts[block]]


def _try_take_windows(files: Sequence[FileWindows], matrix: TokenArray) -> bool:
    """Fill `matrix` with one copy instead of two, if all windows consist of aligned units of one size.

    `take` needs one contiguous source, so that is the address range from the first window to the last. The
    range includes unmapped memory between the files: only the windows may be read.
    """
    if any(file.tokens.dtype != matrix.dtype for file in files):
        return False
    addresses = np.empty(len(matrix), np.int64)
    for tokens, starts, rows in files:
        addresses[rows] = tokens.ctypes.data + starts * matrix.itemsize
    offsets = addresses - addresses.min()
    row_bytes = matrix[0].nbytes
    unit_bytes = gcd(row_bytes, int(np.gcd.reduce(offsets)))
    if unit_bytes < _MIN_TAKE_UNIT_BYTES:
        return False
    first_file = min(files, key=lambda file: file.tokens.ctypes.data)
    first_window = first_file.tokens[first_file.starts.min() :].view(np.uint8)
    unit_count = (int(offsets.max()) + row_bytes) // unit_bytes
    unit_indices = np.add.outer(offsets // unit_bytes, np.arange(row_bytes // unit_bytes)).reshape(-1)
    output = matrix.view(np.uint8).reshape(-1, unit_bytes)
    # No variable holds the range, which a debugger would try to print.
    as_strided(first_window, (unit_count, unit_bytes), (unit_bytes, 1)).take(unit_indices, 0, output, "clip")
    return True
