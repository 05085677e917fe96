"""Opening remote files, and prefetching the files that follow."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from stages.storage.listing import Listing
from stages.storage.remote.download import MAX_READ_AHEAD_BYTES, Download
from stages.storage.remote.session import Session
from stages.storage.remote.stream import RemoteStream

_MAX_PREFETCHED_FILE_COUNT = 64
_MAX_UNKNOWN_SIZE_FILE_COUNT = 8


class RemoteOpener:
    """Starts the downloads of `prefetch_indices` before they are opened: one large file, or many small."""

    def __init__(
        self,
        listing: Listing,
        prefetch_indices: list[int],
        max_buffer_bytes: int,
        session: Session,
        reads_whole_files: bool,
    ) -> None:
        self._urls = listing.paths
        self._sizes = listing.get_sizes() if prefetch_indices else []
        self._session = session
        self._reads_whole_files = reads_whole_files
        self._max_buffer_bytes = max_buffer_bytes
        self._max_prefetch_bytes = min(max_buffer_bytes, MAX_READ_AHEAD_BYTES)
        self._available_bytes = self._max_prefetch_bytes
        self._prefetch_queue = deque(prefetch_indices)
        self._started_indices: set[int] = set()
        self._prefetched_downloads: dict[int, Download] = {}
        self._open_downloads: set[Download] = set()  # a file may be open several times
        self._lock = threading.Lock()
        self._is_closed = False

    @contextmanager
    def open_file(self, file_index: int) -> Iterator[io.BufferedReader]:
        with self._lock:
            if self._is_closed:
                raise ValueError("the file can't be opened, because the epoch has ended")
            download = self._take_download(file_index)
            self._open_downloads.add(download)
            self._prefetch_files()
        stream = RemoteStream(self._session, download)
        try:
            with stream:
                yield stream
        finally:
            self._open_downloads.discard(download)

    def close(self) -> None:
        """Cancel all downloads, which also unblocks any thread that is waiting for a server."""
        with self._lock:
            self._is_closed = True
            for download in self._open_downloads.union(self._prefetched_downloads.values()):
                self._session.call_soon(download.close)

    def _take_download(self, file_index: int) -> Download:
        if file_index not in self._prefetched_downloads:
            return self._start_download(file_index)
        self._available_bytes += self._estimate_buffer_bytes(file_index)
        return self._prefetched_downloads.pop(file_index)

    def _prefetch_files(self) -> None:
        while self._prefetch_queue and len(self._prefetched_downloads) < _MAX_PREFETCHED_FILE_COUNT:
            buffer_bytes = self._estimate_buffer_bytes(self._prefetch_queue[0])
            if buffer_bytes > self._available_bytes:
                return
            file_index = self._prefetch_queue.popleft()
            if file_index not in self._started_indices:
                self._available_bytes -= buffer_bytes
                self._prefetched_downloads[file_index] = self._start_download(file_index)

    def _estimate_buffer_bytes(self, file_index: int) -> int:
        size = self._sizes[file_index] or self._max_prefetch_bytes // _MAX_UNKNOWN_SIZE_FILE_COUNT
        return min(size, self._max_prefetch_bytes)

    def _start_download(self, file_index: int) -> Download:
        download = Download(
            self._session.client, self._urls[file_index], self._max_buffer_bytes, self._reads_whole_files
        )
        self._started_indices.add(file_index)
        self._session.call_soon(download.ensure_started)
        return download
