"""Blocking, seekable streams over a remote file."""

import io
import os
from collections.abc import Buffer
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stages.storage.remote.download import Download
    from stages.storage.remote.selection import RangeSelection
    from stages.storage.remote.session import Session

_STREAM_BUFFER_BYTES = 2**16


class RemoteStream(io.BufferedReader):
    def __init__(self, session: Session, download: Download) -> None:
        super().__init__(_DownloadStream(session, download), _STREAM_BUFFER_BYTES)
        self._session = session
        self._download = download

    def select_ranges(self, ranges: list[range]) -> io.IOBase:
        """Return a stream that prefetches only the byte `ranges`, each of which the caller reads once."""
        selection = self._session.run_coroutine(self._download.select_ranges, ranges)
        if selection is None:
            return self
        return _SelectionStream(self._session, self._download, selection)


class _SeekableStream(io.RawIOBase):
    """The base of streams that read a `Download` from a thread other than the session's."""

    def __init__(self, session: Session, download: Download) -> None:
        self._session = session
        self._download = download
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._offset
        elif whence != os.SEEK_SET:
            offset += self._session.run_coroutine(self._download.get_size)
        if offset < 0:
            raise OSError(f"can't seek to the negative offset {offset}")
        self._offset = offset
        return offset


class _SelectionStream(_SeekableStream):
    """Has no buffer, so that it requests no byte that the caller doesn't read."""

    def __init__(self, session: Session, download: Download, selection: RangeSelection) -> None:
        super().__init__(session, download)
        self._selection = selection
        self._size = session.run_coroutine(download.get_size)

    def read(self, size: int | None = -1, /) -> bytes:
        stop = self._size
        if size is not None and size >= 0:
            stop = min(stop, self._offset + size)
        parts = self._session.run_coroutine(self._selection.read_range, self._offset, stop)
        self._offset = max(self._offset, stop)
        return b"".join(parts)


class _DownloadStream(_SeekableStream):
    """Reads one block at a time."""

    def __init__(self, session: Session, download: Download) -> None:
        super().__init__(session, download)
        self._block_start = 0
        self._block = memoryview(b"")

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        if not 0 <= self._offset - self._block_start < len(self._block):
            read_block = self._download.read_block
            self._block_start, data = self._session.run_coroutine(read_block, self._offset, len(target))
            self._block = memoryview(data)
        start = self._offset - self._block_start
        part = self._block[start : start + len(target)]
        target[: len(part)] = part
        self._offset += len(part)
        return len(part)

    def close(self) -> None:
        if not self.closed:
            self._block = memoryview(b"")
            self._session.call_soon(self._download.close)
        super().close()
