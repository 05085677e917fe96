"""The listing of a remote source that has a `cache_directory`."""

import asyncio
import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from pipeline.extension import ResourceProvider, Signature
from stages.storage.listing import FileOpener, Listing
from stages.storage.remote.file_cache import FileCache
from stages.storage.remote.listing import RemoteListing
from stages.storage.remote.response import FileVersion
from stages.storage.remote.search import request_version
from stages.storage.remote.session import Session

_PREFETCHED_FILE_COUNT = 2


class CachedListing(Listing):
    """Reads the files of `remote` from their copies in `file_cache`. An epoch's opener adds missing copies."""

    is_remote = True

    def __init__(self, remote: RemoteListing, file_cache: FileCache) -> None:
        self.remote = remote
        self.file_cache = file_cache
        self.paths = remote.paths
        self.storage_options = remote.storage_options
        self.default_concurrency = remote.default_concurrency

    def select_paths(self, paths: list[str]) -> Listing:
        return CachedListing(self.remote.select_paths(paths), self.file_cache)

    def get_name(self, file_index: int) -> str:
        return self.remote.get_name(file_index)

    def has_credentials(self) -> bool:
        return self.remote.has_credentials()

    def get_local_path(self, file_index: int) -> None:
        return None  # workers on other machines have no copy

    def read_versions(self) -> list[tuple[int, str]]:
        return self.remote.read_versions()

    def get_signature(self) -> Signature:
        return self.remote.get_signature()

    def get_sizes(self) -> list[int]:
        return self.remote.get_sizes()

    def cache_file(self, file_index: int) -> None:
        with self.remote.create_session() as session:
            session.run_coroutine(self.file_cache.store_file, session.client, self.paths[file_index])

    def open_file(
        self, file_index: int, max_buffer_bytes: int, reads_whole_file: bool = True
    ) -> AbstractContextManager[io.BufferedReader]:
        # This downloads no copy, because callers may need only the start of the file.
        url = self.paths[file_index]
        with self.remote.create_session() as session:
            version = session.run_coroutine(request_version, session.client, url)
        copy = self.file_cache.open_copy(url, version)
        return copy or self.remote.open_file(file_index, max_buffer_bytes, reads_whole_file)

    def make_opener(
        self,
        prefetch_indices: list[int],
        max_buffer_bytes: int,
        resources: ResourceProvider,
        reads_whole_files: bool,
    ) -> FileOpener:
        session = resources.get_resource(self.remote, self.remote.create_session)
        remote_opener = self.remote.make_opener([], max_buffer_bytes, resources, reads_whole_files)
        return _CachingOpener(self, prefetch_indices, session, remote_opener)


class _CachingOpener:
    """Stores each file before it is opened, and meanwhile those that follow it in `prefetch_indices`."""

    def __init__(
        self, listing: CachedListing, prefetch_indices: list[int], session: Session, remote_opener: FileOpener
    ) -> None:
        self._listing = listing
        self._session = session
        self._remote_opener = remote_opener
        self._prefetch_indices = prefetch_indices
        self._ordinals = {file_index: ordinal for ordinal, file_index in enumerate(prefetch_indices)}
        # Only the session's event loop uses these.
        self._tasks: dict[int, asyncio.Task[FileVersion]] = {}
        self._opened_indices: set[int] = set()
        self._is_closed = False

    @contextmanager
    def open_file(self, file_index: int) -> Iterator[io.BufferedReader]:
        version = self._session.run_coroutine(self._wait_for_copy, file_index)
        copy = self._listing.file_cache.open_copy(self._listing.paths[file_index], version)
        with copy or self._remote_opener.open_file(file_index) as stream:
            yield stream

    def close(self) -> None:
        self._remote_opener.close()
        self._session.call_soon(self._cancel_tasks)

    async def _wait_for_copy(self, file_index: int) -> FileVersion:
        if self._is_closed:
            raise ValueError("the file can't be opened, because the epoch has ended")
        task = self._ensure_task(file_index)
        self._opened_indices.add(file_index)
        start = self._ordinals.get(file_index, len(self._ordinals)) + 1
        for later_index in self._prefetch_indices[start : start + _PREFETCHED_FILE_COUNT]:
            if later_index not in self._opened_indices:
                self._ensure_task(later_index)
        try:
            return await task
        finally:
            self._tasks.pop(file_index, None)

    def _ensure_task(self, file_index: int) -> asyncio.Task[FileVersion]:
        if file_index not in self._tasks:
            url = self._listing.paths[file_index]
            task = asyncio.create_task(self._listing.file_cache.store_file(self._session.client, url))
            task.add_done_callback(_retrieve_exception)
            self._tasks[file_index] = task
        return self._tasks[file_index]

    def _cancel_tasks(self) -> None:
        self._is_closed = True
        for task in self._tasks.values():
            task.cancel()


def _retrieve_exception(task: asyncio.Task[FileVersion]) -> None:
    """Stop asyncio from logging the error of a file that is never opened."""
    if not task.cancelled():
        task.exception()
