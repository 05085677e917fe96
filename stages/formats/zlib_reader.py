"""A file object for zlib streams, which the standard library has only for gzip."""

import io
import os
import zlib
from collections.abc import Buffer

_READ_BYTES = 2**16


def has_zlib_header(first_bytes: bytes) -> bool:
    """Return whether `first_bytes` start with the deflate method and a valid header checksum (RFC 1950)."""
    return len(first_bytes) >= 2 and first_bytes[0] & 0x8F == 8 and int.from_bytes(first_bytes[:2]) % 31 == 0


class ZlibReader(io.RawIOBase):
    """Decompresses the concatenated zlib streams of `raw`. It seeks only forward."""

    def __init__(self, raw: io.BufferedReader) -> None:
        self._raw = raw
        self._decompressor = zlib.decompressobj()
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET or offset < self._offset:
            raise io.UnsupportedOperation("a zlib stream can seek only forward, to an absolute offset")
        while self._offset < offset:
            if not self.read(min(offset - self._offset, _READ_BYTES)):
                break
        return self._offset

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self._decompress(len(target))
        target[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def _decompress(self, max_bytes: int) -> bytes:
        while True:
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data or self._raw.read(_READ_BYTES)
                if not compressed:
                    return b""
                self._decompressor = zlib.decompressobj()
            else:
                compressed = self._decompressor.unconsumed_tail or self._raw.read(_READ_BYTES)
            if data := self._decompressor.decompress(compressed, max_bytes):
                return data
            if not compressed and not self._decompressor.eof:
                raise EOFError("the zlib stream is truncated")
