"""Buffered, forward-only reading for the binary formats."""

from stages.formats.input_file import InputFile

_MIN_READ_AHEAD_BYTES = 4 * 2**10
# Bounds each read, so that a corrupt length field cannot allocate more memory than the file has data.
_MAX_READ_BYTES = 16 * 2**20


class ForwardReader:
    """Reads a file's content forward. The read-ahead grows by `growth_factor` while no bytes are skipped.

    Attributes:
        buffer: Buffered content, of which `buffer[buffer_index:]` is unread.
        buffer_index: The read position in `buffer`.
        buffer_offset: The file offset of `buffer[0]`.
    """

    def __init__(self, file: InputFile, offset: int, growth_factor: int = 2) -> None:
        self._growth_factor = growth_factor
        self._stream = file.open_stream(offset)
        self._is_random_access = file.is_random_access
        self._read_ahead_bytes = _MIN_READ_AHEAD_BYTES
        self._max_read_ahead_bytes = file.block_bytes
        self.buffer = b""
        self.buffer_index = 0
        self.buffer_offset = offset

    def tell(self) -> int:
        """Return the file offset of the next unread byte."""
        return self.buffer_offset + self.buffer_index

    def fill_buffer(self, nbytes: int) -> bool:
        """Buffer at least `nbytes` unread bytes. Return False if the file ends first."""
        unread_bytes = len(self.buffer) - self.buffer_index
        if unread_bytes >= nbytes:
            return True
        if self._is_random_access and unread_bytes < self._read_ahead_bytes // 2:
            # Reading a short remainder again costs less than joining it to the new content.
            self.buffer = b""
            self.buffer_offset += self.buffer_index
            self.buffer_index = 0
            unread_bytes = 0
        parts = [self.buffer[self.buffer_index :]] if unread_bytes else []
        while unread_bytes < nbytes:
            read_bytes = max(self._read_ahead_bytes, min(nbytes - unread_bytes, _MAX_READ_BYTES))
            if self._is_random_access:
                self._stream.seek(self.tell() + unread_bytes)
            # `read` would fill the stream's own buffer, with content that is often skipped.
            part = self._stream.read1(read_bytes)
            if not part:
                break
            parts.append(part)
            unread_bytes += len(part)
            self._read_ahead_bytes = min(
                self._growth_factor * self._read_ahead_bytes, self._max_read_ahead_bytes
            )
        self.buffer = b"".join(parts)
        self.buffer_offset += self.buffer_index
        self.buffer_index = 0
        return unread_bytes >= nbytes

    def peek(self, nbytes: int) -> bytes:
        """Return the next `nbytes` bytes, or fewer at the end of the file, without consuming them."""
        self.fill_buffer(nbytes)
        return self.buffer[self.buffer_index : self.buffer_index + nbytes]

    def read(self, nbytes: int) -> bytes:
        """Consume and return the next `nbytes` bytes, or fewer at the end of the file."""
        if self.buffer_index + nbytes > len(self.buffer):
            self.fill_buffer(nbytes)
        data = self.buffer[self.buffer_index : self.buffer_index + nbytes]
        self.buffer_index += len(data)
        return data

    def skip_to(self, offset: int) -> None:
        """Move forward to `offset`. If that is past the end of the file, the next read returns b""."""
        while offset > self.buffer_offset + len(self.buffer):
            self.buffer_offset += len(self.buffer)
            self.buffer = b""
            self.buffer_index = 0
            if self._is_random_access:
                self.buffer_offset = offset
                self._read_ahead_bytes = _MIN_READ_AHEAD_BYTES
            elif not self.fill_buffer(1):
                return
        self.buffer_index = offset - self.buffer_offset
