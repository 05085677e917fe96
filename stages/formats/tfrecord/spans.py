"""Byte strings that stay in the buffer that they were read into, until they are parsed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.formats.buffer_pool import ByteBuffer

_MAX_PADDING_FACTOR = 4  # of the padded size of strings to their size


@dataclass(slots=True, eq=False)
class ByteSpans:
    """The byte strings `buffer[starts[i]:ends[i]]`."""

    buffer: ByteBuffer
    starts: IntArray
    ends: IntArray

    @classmethod
    def from_strings(cls, strings: list[bytes]) -> Self:
        lengths = np.fromiter(map(len, strings), np.int64, len(strings))
        ends = lengths.cumsum()
        return cls(b"".join(strings), ends - lengths, ends)

    @property
    def nbytes(self) -> int:
        return int((self.ends - self.starts).sum())

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.to_list())

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.buffer, self.starts[rows], self.ends[rows])

    def to_list(self) -> list[bytes]:
        view = memoryview(self.buffer)
        bounds = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [view[start:end].tobytes() for start, end in bounds]

    def concatenate(self) -> NDArray[np.uint8]:
        """Return a copy of all the strings as one array, with no Python object for each if they are similar."""
        lengths = self.ends - self.starts
        max_length = int(lengths.max())
        total_length = int(lengths.sum())
        padded_length = max_length * len(self)
        if not 0 < padded_length <= _MAX_PADDING_FACTOR * total_length:
            return np.frombuffer(b"".join(self), np.uint8)
        padded = self.read_prefixes(max_length)
        if padded_length == total_length:
            return padded.ravel()
        length_dtype = np.min_scalar_type(max_length)  # narrow integers compare faster
        is_content = np.arange(max_length, dtype=length_dtype) < lengths.astype(length_dtype)[:, None]
        content: NDArray[np.uint8] = padded[is_content]
        return content

    def read_prefixes(self, length: int) -> NDArray[np.uint8]:
        """Return a row of the `length` bytes at each start. Bytes past the end of a string are undefined."""
        buffer = _pad_buffer(self.buffer, int(self.starts.max()) + length)
        prefixes = view_at_each_offset(buffer, f"V{length}")[self.starts]
        return np.frombuffer(prefixes, np.uint8).reshape(-1, length)


def _pad_buffer(buffer: ByteBuffer, min_bytes: int) -> ByteBuffer:
    if len(buffer) >= min_bytes:  # `ljust` would copy a bytearray
        return buffer
    return buffer.ljust(min_bytes, b"\0")


def view_at_each_offset(buffer: ByteBuffer | NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    """Return a view of `buffer` whose element `i` is the value of `dtype` that starts at byte `i`."""
    value_count = len(buffer) - np.dtype(dtype).itemsize + 1
    return np.ndarray((value_count,), dtype, buffer, strides=(1,))


def read_uint32s(buffer: ByteBuffer, offsets: IntArray) -> NDArray[np.uint32]:
    """Return the little-endian integer at each of `offsets`."""
    values: NDArray[np.uint32] = view_at_each_offset(buffer, "<u4")[offsets]
    return values
