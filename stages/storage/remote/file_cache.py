"""Downloading remote files into a `CacheDirectory`, once for all processes of a machine."""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager

from pipeline.extension import logger
from stages.storage.remote.cache_directory import CacheDirectory, EntryBusyError
from stages.storage.remote.client import Client
from stages.storage.remote.remote_file import RemoteFile
from stages.storage.remote.response import FileVersion
from stages.storage.remote.search import request_version
from stages.storage.remote.urls import redact_url

_BLOCK_BYTES = 8 * 2**20
_REQUESTS_PER_FILE = 4
_POLL_SECONDS = 0.02
_STALL_TIMEOUT_SECONDS = 30.0  # after which a process stops waiting for another one's download


class _CacheWriteError(Exception):
    """The cache's disk has failed, and not the server."""


@contextmanager
def _wrap_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _CacheWriteError(error) from error


class FileCache:
    """Local copies of remote files. If a method returns None, the caller reads the file from the server."""

    def __init__(self, directory: str, max_bytes: int | None) -> None:
        self._directory = CacheDirectory(directory, max_bytes)
        self._logged_messages: set[str] = set()

    def open_copy(self, url: str, version: FileVersion) -> io.BufferedReader | None:
        """Return the copy of that `version` of `url`, if there is one."""
        if version.size is None or not version.tag:
            return None
        return self._directory.open_entry(self._directory.get_entry_path(url, version), version.size)

    async def store_file(self, client: Client, url: str, version: FileVersion | None = None) -> FileVersion:
        """Download `url` unless it has a copy or doesn't fit. Return `version`, by default the current one."""
        version = version or await request_version(client, url)
        if version.size is None or not version.tag:
            self._warn_once(
                "cache_directory doesn't keep %s, because the server reports no size, or no ETag or "
                "modification time",
                redact_url(url),
            )
        elif copy := self.open_copy(url, version):
            copy.close()
        else:
            try:
                await self._download_entry(client, url, version)
            except _CacheWriteError as error:
                self._warn_once("cache_directory can't be written, so files are read remotely: %s", error)
        return version

    async def read_file(self, client: Client, url: str, max_bytes: int) -> bytes | None:
        """Return the content of `url` from its copy, which is stored first, unless it exceeds `max_bytes`."""
        version = await request_version(client, url)
        if (version.size or 0) > max_bytes:
            return None
        await self.store_file(client, url, version)
        return await self.read_range(url, version, 0, version.size or 0)

    async def read_range(self, url: str, version: FileVersion, start: int, stop: int) -> bytes | None:
        """Return the bytes from `start` to `stop` of the copy of that `version` of `url`, if there is one."""
        contents = await asyncio.to_thread(self.read_copy_ranges, url, version, [(start, stop)])
        if contents is None:
            return None
        return contents[0]

    def read_copy_ranges(
        self, url: str, version: FileVersion, ranges: Iterable[tuple[int, int]]
    ) -> list[bytes] | None:
        """Like `read_range` for each (start, stop) in `ranges`, but blocking."""
        copy = self.open_copy(url, version)
        if copy is None:
            return None
        contents = []
        with copy:
            for start, stop in ranges:
                copy.seek(start)
                contents.append(copy.read(stop - start))
        return contents

    async def _download_entry(self, client: Client, url: str, version: FileVersion) -> None:
        path = self._directory.get_entry_path(url, version)
        part_file = await self._reserve_entry(path, version.size or 0)
        if part_file is None:
            return
        try:
            file = RemoteFile(client, url)
            byte_count = await _download_file(file, part_file)
            # A store may report another kind of tag in its responses than in its listings.
            is_current = file.version == version or await request_version(client, url) == version
            if is_current and byte_count == version.size:
                with _wrap_disk_errors():
                    await asyncio.to_thread(self._directory.publish_entry, path, part_file)
        finally:
            self._directory.release_entry(path, part_file)

    async def _reserve_entry(self, path: str, size: int) -> io.FileIO | None:
        """Like `CacheDirectory.reserve_entry`, but wait for another download of the entry while it progresses."""
        while True:
            try:
                with _wrap_disk_errors():
                    return await asyncio.to_thread(self._directory.reserve_entry, path, size)
            except EntryBusyError as error:
                if abs(time.time() - error.args[0]) > _STALL_TIMEOUT_SECONDS:
                    return None
            await asyncio.sleep(_POLL_SECONDS)

    def _warn_once(self, message: str, argument: object) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.warning(message, argument)


async def _download_file(file: RemoteFile, part_file: io.FileIO) -> int:
    """Write `file` to `part_file`, with concurrent range requests if the server supports them. Return the size."""
    byte_count = await _write_body(file.read_range(0, _BLOCK_BYTES), part_file, 0)
    if not file.supports_ranges:
        return byte_count
    starts = iter(range(_BLOCK_BYTES, file.size or 0, _BLOCK_BYTES))

    async def download_blocks() -> int:
        counts = [
            await _write_body(file.read_range(start, start + _BLOCK_BYTES), part_file, start)
            for start in starts
        ]
        return sum(counts)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(download_blocks()) for _ in range(_REQUESTS_PER_FILE)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return byte_count + sum(task.result() for task in tasks)


async def _write_body(body: AsyncGenerator[bytes], part_file: io.FileIO, start: int) -> int:
    offset = start
    async with aclosing(body):
        async for data in body:
            remaining = memoryview(data)
            while remaining:
                with _wrap_disk_errors():
                    written_bytes = os.pwrite(part_file.fileno(), remaining, offset)
                offset += written_bytes
                remaining = remaining[written_bytes:]
    return offset - start
