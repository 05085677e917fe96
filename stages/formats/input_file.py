"""An open input file, with transparent decompression."""

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress

from stages.formats.compression import detect_compression, open_decompressed
from stages.storage.partitions import PartitionValue

# Each block costs a few thread switches, which at 1 MiB took as long as the parsing.
BLOCK_BYTES = 4 * 2**20
_SNIFF_BYTES = 16
_DRAIN_READ_BYTES = 2**20


class InputFile:
    """An open local or remote file. Offsets refer to its decompressed content.

    Attributes:
        raw: The stored bytes, before decompression.
        name: The path or URL to show in messages.
        local_path: A path that any process can open, or None.
        partition_values: The columns that the file's directories define.
        block_bytes: The approximate size of the blocks to read. It is smaller if many files are open.
        first_bytes: The start of `raw`, for signature checks.
        compression: The detected codec's name, or None.
    """

    def __init__(
        self,
        raw: io.BufferedReader,
        name: str,
        local_path: str | None,
        partition_values: Mapping[str, PartitionValue],
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        self.raw = raw
        self.name = name
        self.local_path = local_path
        self.partition_values = partition_values
        self.block_bytes = block_bytes
        self.first_bytes = raw.read(_SNIFF_BYTES)
        self.compression = detect_compression(self.first_bytes, name)
        self._stream: io.BufferedIOBase = raw

    @property
    def is_random_access(self) -> bool:
        """Whether any process can read any byte range of the content: the file is local and uncompressed."""
        return bool(self.local_path) and not self.compression

    @property
    def is_interleaved(self) -> bool:
        """Whether many files are open at once, so that this one should not parse several blocks ahead."""
        return self.block_bytes < BLOCK_BYTES

    def open_stream(self, offset: int = 0) -> io.BufferedIOBase:
        """Return the content as a stream at `offset`. A compressed file is decompressed up to there."""
        if self.compression:
            self._stream = open_decompressed(self.raw, self.compression)
        self._stream.seek(offset)
        return self._stream

    def read_head(self, nbytes: int, offset: int = 0) -> bytes:
        """Return up to `nbytes` of content from `offset` on, for format detection.

        Corrupt compressed data shortens the result. The read of the records reports it at its position.
        """
        stream = self.open_stream(offset)
        if not self.compression:
            return stream.read(nbytes)
        head = bytearray()
        with suppress(Exception):  # each codec has its own exception types
            while len(head) < nbytes and (part := stream.read1(nbytes - len(head))):
                head += part
        return bytes(head)

    def iter_buffers(self, offset: int, buffer_bytes: int) -> Iterator[bytes]:
        """Yield the content from `offset` on, in buffers of about `buffer_bytes`.

        If a read fails, all the bytes before it are yielded first.
        """
        stream = self.open_stream(offset)
        parts: list[bytes] = []
        buffered_bytes = 0
        try:
            while part := stream.read1(buffer_bytes):
                parts.append(part)
                buffered_bytes += len(part)
                if buffered_bytes >= buffer_bytes // 2:
                    yield b"".join(parts)
                    parts = []
                    buffered_bytes = 0
        except Exception:
            if parts:
                yield b"".join(parts)
            raise
        if parts:
            yield b"".join(parts)

    def verify_checksum(self) -> None:
        """Read a compressed stream to its end, where its checksum is. A format may have stopped earlier."""
        if self._stream is self.raw:
            return
        while self._stream.read(_DRAIN_READ_BYTES):
            pass

    def describe_offset(self) -> str:
        """Return the read offset in `raw`, worded for an error message."""
        if self.compression:
            return f"byte {self.raw.tell()} of its {self.compression} stream"
        return f"byte {self.raw.tell()}"

    def close(self) -> None:
        with self.raw:
            self._stream.close()
