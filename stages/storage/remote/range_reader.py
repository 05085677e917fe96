"""Concurrent reads of byte ranges from known versions of remote files."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from stages.storage.listing import Listing
from stages.storage.remote.cached_listing import CachedListing
from stages.storage.remote.client import Client
from stages.storage.remote.listing import RemoteListing
from stages.storage.remote.remote_file import RemoteFile, join_parts
from stages.storage.remote.response import FileVersion, make_modified_error
from stages.storage.remote.search import request_version

_MAX_CONCURRENT_DOWNLOADS = 2
# After this fraction of a file, reads wait for its copy. Else an epoch could end, and cancel the download.
_MAX_UNCACHED_FRACTION = 0.5

type FileRange = tuple[int, int, int]  # the file index, start and stop


class RemoteRangeReader:
    """Reads the files of `listing`, which must still have the `versions` that `read_versions` returned.

    It is bound to the event loop that first uses it.
    """

    def __init__(self, listing: RemoteListing, versions: list[tuple[int, str]]) -> None:
        self._client = Client(listing.storage_options, listing.retry_policy)
        self._listing = listing
        self._versions = versions
        self._verified_files: dict[int, RemoteFile] = {}
        self.copied_file_indices: set[int] = set()  # of the files that have been read from a local copy

    def read_copies(self, ranges: Sequence[FileRange]) -> list[bytes] | None:
        """Return the bytes of `ranges` from local copies, or None if one is unreadable. It blocks."""
        return None

    async def read_range(self, file_index: int, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`. Raise OSError if the file has changed."""
        if start == stop:
            return b""
        if file := self._verified_files.get(file_index):
            return await join_parts(file.read_range(start, stop))
        file = RemoteFile(self._client, self._listing.paths[file_index])
        try:
            data = await join_parts(file.read_range(start, stop))
        except OSError:
            if file.supports_ranges:
                raise
        if not file.supports_ranges:
            raise OSError(
                f"{self._listing.get_name(file_index)}: the server does not support range requests, which an "
                "indexed source needs: use shuffle(buffer) without index=True, or download the files"
            )
        assert file.version
        await self._verify_version(file_index, file.version)
        if file.version.tag:  # without a tag, `file` would accumulate a checksum for every range
            self._verified_files[file_index] = file
        return data

    async def close(self) -> None:
        await self._client.close()

    async def _verify_version(self, file_index: int, version: FileVersion) -> None:
        expected_size, expected_tag = self._versions[file_index]
        accepted_tags = ("", expected_tag)
        if version.size == expected_size and version.tag not in accepted_tags:
            # A store may report one kind of tag in its listings, and another in its responses.
            version = await request_version(self._client, self._listing.paths[file_index])
        if version.size == expected_size and version.tag in accepted_tags:
            return
        detail = f"it has {version.format_version()}, which differs from the indexed version"
        raise OSError(f"{self._listing.get_name(file_index)}: {make_modified_error(detail)}")


class CachingRangeReader(RemoteRangeReader):
    """Reads the files that have a copy locally, and meanwhile stores the others that are requested."""

    def __init__(self, listing: CachedListing, versions: list[tuple[int, str]]) -> None:
        super().__init__(listing.remote, versions)
        self._file_cache = listing.file_cache
        self._store_tasks: dict[int, asyncio.Task[None]] = {}
        self._uncached_bytes: Counter[int] = Counter()  # requested from each file while it had no copy
        self._download_slots = asyncio.Semaphore(_MAX_CONCURRENT_DOWNLOADS)

    def read_copies(self, ranges: Sequence[FileRange]) -> list[bytes] | None:
        contents = []
        for file_index, file_ranges in groupby(ranges, itemgetter(0)):
            url = self._listing.paths[file_index]
            version = FileVersion(*self._versions[file_index])
            try:
                file_contents = self._file_cache.read_copy_ranges(
                    url, version, map(itemgetter(1, 2), file_ranges)
                )
            except OSError:
                return None  # `read_range` raises the error for only the affected ranges
            if file_contents is None:
                return None
            contents += file_contents
        return contents

    async def read_range(self, file_index: int, start: int, stop: int) -> bytes:
        url = self._listing.paths[file_index]
        version = FileVersion(*self._versions[file_index])
        data = await self._file_cache.read_range(url, version, start, stop)
        if data is not None:
            self.copied_file_indices.add(file_index)
            return data
        self.copied_file_indices.discard(file_index)
        if file_index not in self._store_tasks:
            self._store_tasks[file_index] = asyncio.create_task(self._store_file(file_index))
        self._uncached_bytes[file_index] += stop - start
        store_task = self._store_tasks[file_index]
        max_uncached_bytes = self._versions[file_index][0] * _MAX_UNCACHED_FRACTION
        if self._uncached_bytes[file_index] > max_uncached_bytes and not store_task.done():
            await asyncio.wait([store_task])
            data = await self._file_cache.read_range(url, version, start, stop)
        return data or await super().read_range(file_index, start, stop)

    async def close(self) -> None:
        for task in self._store_tasks.values():
            task.cancel()
        await asyncio.gather(*self._store_tasks.values(), return_exceptions=True)
        await super().close()

    async def _store_file(self, file_index: int) -> None:
        async with self._download_slots:
            with suppress(OSError):  # the range requests for the file report its errors
                await self._file_cache.store_file(self._client, self._listing.paths[file_index])


def make_range_reader(listing: Listing, versions: list[tuple[int, str]]) -> RemoteRangeReader:
    """Return the reader for the remote `listing`."""
    if isinstance(listing, CachedListing):
        return CachingRangeReader(listing, versions)
    assert isinstance(listing, RemoteListing)
    return RemoteRangeReader(listing, versions)
