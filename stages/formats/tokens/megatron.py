"""The `.idx` file of a Megatron-LM indexed dataset, which describes the tokens in a `.bin` file.

All numbers are little-endian. The header is followed by these arrays:

- int32, for each sequence: its token count.
- int64, for each sequence: its byte offset in the `.bin` file, where sequences are contiguous.
- int64: the index of each document's first sequence, and then the sequence count.
- int8, for each sequence of a multimodal dataset only: its mode, which this reader ignores.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import ByteArray, IntArray

# The magic number, the version, the dtype code, the sequence count and the number of document bounds.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_DTYPES_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_BLOCK_LENGTH = 2**18  # array elements that are validated at once


class MegatronIndex:
    """Views of the `contents` of the index file at `path`. The constructor validates only their sizes."""

    def __init__(self, contents: ByteArray, path: str) -> None:
        self._path = path
        if len(contents) < _HEADER.size or contents[: len(_MAGIC)].tobytes() != _MAGIC:
            raise ValueError(f"{path} is not a Megatron index: it doesn't start with an MMIDIDX header")
        _, version, dtype_code, sequence_count, bound_count = _HEADER.unpack_from(contents.data)
        if version != _VERSION:
            raise ValueError(f"{path} has Megatron index version {version}, and only {_VERSION} is supported")
        if dtype_code not in _DTYPES_BY_CODE:
            raise ValueError(
                f"{path} has the dtype code {dtype_code}, which is not an integer type of Megatron"
            )
        self.dtype: np.dtype[np.integer] = np.dtype(_DTYPES_BY_CODE[dtype_code])
        offsets_start = _HEADER.size + 4 * sequence_count
        bounds_start = offsets_start + 8 * sequence_count
        bounds_stop = bounds_start + 8 * bound_count
        if len(contents) not in (bounds_stop, bounds_stop + sequence_count):
            raise self._make_error(f"its header implies {bounds_stop} bytes, but it has {len(contents)}")
        self._lengths: NDArray[np.int32] = contents[_HEADER.size : offsets_start].view("<i4")
        self._offsets: IntArray = contents[offsets_start:bounds_start].view("<i8")
        self._document_bounds: IntArray = contents[bounds_start:bounds_stop].view("<i8")
        self.document_count: int = bound_count - 1
        self.data_bytes = 0  # the size of the `.bin` file
        if sequence_count:
            self.data_bytes = int(self._offsets[-1]) + int(self._lengths[-1]) * self.dtype.itemsize

    def validate_documents(self) -> None:
        """Raise ValueError unless the documents divide all tokens among them, in order."""
        expected_offset = 0
        for block in _iter_blocks(len(self._lengths)):
            sizes = self._lengths[block].astype(np.int64) * self.dtype.itemsize
            stops = expected_offset + sizes.cumsum()
            is_invalid = (sizes < 0) | (self._offsets[block] != stops - sizes)
            if is_invalid.any():
                sequence_index = block.start + is_invalid.argmax()
                raise self._make_error(f"sequence {sequence_index} has an invalid length or byte offset")
            expected_offset = int(stops[-1])
        bounds = self._document_bounds
        if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(self._lengths):
            raise self._make_error(f"its documents do not cover its {len(self._lengths)} sequences")
        for block in _iter_blocks(self.document_count):
            is_invalid = bounds[1:][block] < bounds[:-1][block]
            if is_invalid.any():
                raise self._make_error(f"document {block.start + is_invalid.argmax()} ends before it starts")

    def get_document_starts(self, document_indices: IntArray) -> IntArray:
        """Return the token offset of each document. The index `document_count` gives the total token count."""
        sequence_indices = self._document_bounds[document_indices]
        offsets: IntArray = np.full(len(sequence_indices), self.data_bytes)
        is_sequence = sequence_indices < len(self._offsets)
        offsets[is_sequence] = self._offsets[sequence_indices[is_sequence]]
        return offsets // self.dtype.itemsize

    def _make_error(self, problem: str) -> ValueError:
        return ValueError(f"{self._path} is truncated or corrupt: {problem}")


def _iter_blocks(length: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_LENGTH) for start in range(0, length, _BLOCK_LENGTH))
