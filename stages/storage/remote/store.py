"""Single requests to an fsspec file system, with timeouts. The `client` module adds retries and redaction."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from pipeline.extension import RetryPolicy
from stages.storage.remote import _compat
from stages.storage.remote.response import FileVersion, RangeRequest, Response, validate_version
from stages.storage.remote.retry import NonRetryableError
from stages.storage.remote.urls import split_url

_SINGLE_CONNECTION_SCHEMES = ("ftp://", "sftp://", "ssh://")
_HADOOP_MARKER_SUFFIX = "_$folder$"
_DEFAULT_AIOHTTP_CONNECTION_COUNT = 100
_MIN_RANGE_BYTES = 2**14
_MAX_RANGE_GROWTH_FACTOR = 4
_TARGET_TIMEOUT_FRACTION = 0.25


class Store:
    """Any fsspec file system. One that has only blocking methods is called on the loop's thread pool."""

    def __init__(self, url: str, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        import fsspec

        scheme = split_url(url).scheme.lower()
        filesystem_class = fsspec.get_filesystem_class(scheme.removesuffix("://"))
        _compat.validate_filesystem_class(filesystem_class)
        self.retry_policy = retry_policy
        self.filesystem: _compat.FileSystem = None
        self._is_async: bool = filesystem_class.async_impl
        arguments = _compat.parse_url_options(filesystem_class, url) | dict(storage_options)
        # Otherwise fsspec keeps the instance, and a thread for its loop, until the process exits.
        arguments["skip_instance_cache"] = True
        if self._is_async:
            arguments["asynchronous"] = True
        self._create_filesystem = partial(filesystem_class, **arguments)
        # A request waits here for a connection or a thread, before its timeout starts.
        self._semaphore = asyncio.Semaphore(_get_max_concurrency(scheme, self._is_async))
        self._max_range_bytes = _MIN_RANGE_BYTES

    async def connect(self) -> None:
        if self._is_async:
            self.filesystem = self._create_filesystem()
        else:
            self.filesystem = await asyncio.to_thread(self._create_filesystem)

    async def close(self) -> None:
        """Close the connections. This is also called if `connect` failed."""
        session = _compat.get_http_session(self.filesystem)
        if self._is_async and session:
            await session.close()

    async def read_version(self, url: str) -> FileVersion | None:
        """Return the current version of the file `url`, or None if it is a directory."""
        async with self._semaphore, asyncio.timeout(self.retry_policy.timeout):
            self.filesystem.invalidate_cache()
            return await self._read_cached_version(url)

    async def find_files(self, url: str, *, is_glob: bool) -> dict[str, FileVersion]:
        """Return the URL and version of each file that matches the glob, or is below the directory, `url`."""
        method_name = "glob" if is_glob else "find"
        # Listing a large bucket takes many requests, and the file system applies its own timeout to each.
        async with self._semaphore:
            info_by_path = await self._call_method(method_name, url, detail=True)
        parts = split_url(url)
        url_prefix, path_prefix = _split_prefixes(
            parts.location, _compat.strip_protocol(self.filesystem, url)
        )
        versions_by_url = {}
        for path, info in info_by_path.items():
            if info["type"] != "directory" and not path.endswith("/"):
                location = url_prefix + path.lstrip("/").removeprefix(path_prefix)
                versions_by_url[parts.make_url(location)] = FileVersion.from_info(info)
        return versions_by_url

    async def list_subdirectories(self, url: str) -> set[str]:
        """Return the names of the subdirectories of `url`, including those that are only a marker object."""
        async with self._semaphore:
            entries = await self._call_method("ls", url, detail=True)
        own_path = _compat.strip_protocol(self.filesystem, url).strip("/")
        names = set()
        for entry in entries:
            path = entry["name"].strip("/")
            is_marker = entry["name"].endswith(("/", _HADOOP_MARKER_SUFFIX))
            is_directory = entry["type"] == "directory" or is_marker
            if is_directory and path != own_path:
                names.add(path.rpartition("/")[2].removesuffix(_HADOOP_MARKER_SUFFIX))
        return names - {""}

    @asynccontextmanager
    async def request_range(self, request: RangeRequest) -> AsyncIterator[Response]:
        """Request the range, or a prefix of it. The response is valid within the `async with` block."""
        # `cat_file` reports no version, so the version is read before the first range and after each range.
        version = request.expected_version or await self._read_file_version(request.url)
        if version.size is None:
            raise NonRetryableError("the file system doesn't report the file's size")
        stop = min(request.stop, version.size)
        body = b""
        if request.start < stop:
            async with self._semaphore:
                body = await self._read_range_prefix(request.url, request.start, stop)
        validate_version(version, await self._read_file_version(request.url))
        yield Response.from_range(version, body)

    async def _read_range_prefix(self, url: str, start: int, stop: int) -> bytes:
        """Read as much of the range as the link transfers well within the timeout.

        `cat_file` reports no progress, so a large range on a slow link would look like a stalled connection.
        """
        timeout = self.retry_policy.timeout
        if timeout is None:
            return await self._read_bytes(url, start, stop)
        range_bytes = min(stop - start, self._max_range_bytes)
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                return await self._read_bytes(url, start, start + range_bytes)
        finally:
            slowdown = (time.monotonic() - start_time) / (timeout * _TARGET_TIMEOUT_FRACTION)
            target_bytes = int(range_bytes / max(slowdown, 1 / _MAX_RANGE_GROWTH_FACTOR))
            lower_bound = _MIN_RANGE_BYTES if slowdown > 1 else self._max_range_bytes
            self._max_range_bytes = max(target_bytes, lower_bound)

    async def _read_bytes(self, url: str, start: int, stop: int) -> bytes:
        body: bytes = await self._call_method("cat_file", url, start=start, end=stop)
        return body

    async def _read_cached_version(self, url: str) -> FileVersion | None:
        info = await self._call_method("info", url)
        if info["type"] == "directory":
            return None
        return FileVersion.from_info(info)

    async def _read_file_version(self, url: str) -> FileVersion:
        version = await self.read_version(url)
        if version is None:
            raise NonRetryableError("expected a file, but this is a directory")
        return version

    async def _call_method(self, name: str, url: str, **arguments: object) -> Any:
        path = _compat.strip_protocol(self.filesystem, url)
        if self._is_async:
            return await _compat.get_async_method(self.filesystem, name)(path, **arguments)
        return await asyncio.to_thread(getattr(self.filesystem, name), path, **arguments)


def _get_max_concurrency(scheme: str, is_async: bool) -> int:
    if scheme in _SINGLE_CONNECTION_SCHEMES:
        return 1
    if is_async:
        return _DEFAULT_AIOHTTP_CONNECTION_COUNT
    return min(32, (os.process_cpu_count() or 1) + 4)  # the size of asyncio's default thread pool


def _split_prefixes(location: str, path: str) -> tuple[str, str]:
    """Return the prefixes in which a URL's `location` and the file system's `path` for it differ.

    The path may omit the host, or have only a part of it: `container` for `container@account`.
    """
    location = location.rstrip("/")
    path = path.strip("/")
    if not location or (path and location.endswith(path)):
        return location.removesuffix(path), ""
    host, _, relative_path = location.partition("/")
    path_prefix = path.removesuffix(relative_path).rstrip("/")
    return f"{host}/", f"{path_prefix}/"
