"""Reading byte ranges of one version of a file, resuming after failures."""

import asyncio
import zlib
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from stages.storage.remote.client import Client
from stages.storage.remote.response import (
    FileVersion,
    RangeRequest,
    Response,
    make_modified_error,
    validate_version,
)
from stages.storage.remote.retry import ThrottledError
from stages.storage.remote.urls import redact_url

_DIFFERENT_BYTES_DETAIL = "the bytes that were already read are different now"


class RemoteFile:
    """One version of one file. The first response sets the version, and later ones must match it.

    If the server reports no version tag, the bytes that were read are compared again after a failure.
    """

    def __init__(self, client: Client, url: str) -> None:
        self.version: FileVersion | None = None  # None before the first response
        self.supports_ranges = True
        self.next_page_link: str | None = None
        self._client = client
        self._url = url
        self._redirect_url: str | None = None
        self._checksums: dict[int, tuple[int, int]] = {}  # the stop and the CRC-32 of each range, by start

    @property
    def size(self) -> int | None:
        """The size in bytes. None before the first response, or if the server doesn't report it."""
        if self.version is None:
            return None
        return self.version.size

    async def read_all(self, max_bytes: int) -> bytes:
        """Return the file's content. Raise ValueError if it is larger than `max_bytes`."""
        parts = []
        received_bytes = 0
        async with aclosing(self.read_range(0, max_bytes + 1)) as body:
            async for part in body:
                parts.append(part)
                received_bytes += len(part)
                if max(received_bytes, self.size or 0) > max_bytes:
                    raise ValueError(f"{redact_url(self._url)} exceeds the limit of {max_bytes:,} bytes")
        return b"".join(parts)

    async def read_range(
        self, start: int, stop: int, *, is_verification: bool = False
    ) -> AsyncGenerator[bytes]:
        """Yield the bytes from `start` to `stop`, or to the end if the server doesn't support ranges.

        After a failure, the next request resumes at the first byte that hasn't been yielded.
        """
        policy = self._client.retry_policy
        offset = start
        previous_end_offset = None
        attempt = 0
        checksum = 0  # of the yielded bytes, unless the server reports a tag and supports ranges
        while True:
            request_offset = offset
            try:
                async with AsyncExitStack() as exit_stack:
                    response = await self._open_response(exit_stack, offset, stop)
                    records_checksum = self.supports_ranges and not (response.version.tag or is_verification)
                    body = _BodyReader(self, response, offset, stop, checksum, policy.timeout)
                    while part := await body.read_part():
                        offset += len(part)
                        attempt = 0
                        if records_checksum or not self.supports_ranges:
                            checksum = zlib.crc32(part, checksum)
                        if records_checksum:
                            self._checksums[start] = (offset, checksum)
                        yield part
                if body.is_range_complete():
                    if response.is_delimited or offset == previous_end_offset:
                        return
                    previous_end_offset = offset
                    continue  # the end is confirmed by a second response that ends at the same offset
                if response.is_range and offset > request_offset:
                    continue  # a server may return a shorter range than requested
                raise ConnectionError(f"the response ended before byte {offset}")
            except Exception as error:
                failure = error
            await self._client.wait_before_retry(self._url, failure, attempt)
            attempt += 1
            if isinstance(failure, ThrottledError):
                continue
            self._redirect_url = None
            if not is_verification:
                await self._verify_checksums()

    async def _verify_checksums(self) -> None:
        """Read each recorded range again, and raise OSError if one has changed."""
        for start, (stop, expected_checksum) in list(self._checksums.items()):
            checksum = 0
            async with aclosing(self.read_range(start, stop, is_verification=True)) as body:
                async for part in body:
                    checksum = zlib.crc32(part, checksum)
            if checksum != expected_checksum:
                raise OSError(f"{redact_url(self._url)}: {make_modified_error(_DIFFERENT_BYTES_DETAIL)}")

    async def _open_response(self, exit_stack: AsyncExitStack, start: int, stop: int) -> Response:
        store = await self._client.get_store(self._url)
        request = RangeRequest(self._url, start, stop, self.version, self._redirect_url)
        response = await exit_stack.enter_async_context(store.request_range(request))
        if self.version is None:
            self.version = response.version
            self.supports_ranges = response.is_range
            self.next_page_link = response.next_page_link
        validate_version(self.version, response.version)
        self._redirect_url = response.redirect_url
        return response


async def join_parts(parts: AsyncGenerator[bytes], first_part: bytes = b"") -> bytes:
    """Return `first_part` followed by the rest of a `read_range` generator."""
    async with aclosing(parts):
        remaining_parts = [part async for part in parts]
    return b"".join([first_part, *remaining_parts])


class _BodyReader:
    """Extracts the requested bytes from the body of one response.

    If the body is the whole file, the bytes before `start` are skipped. A server without range support
    often reports no version either, so their CRC-32 is compared with `prefix_checksum`.
    """

    def __init__(
        self,
        file: RemoteFile,
        response: Response,
        start: int,
        stop: int,
        prefix_checksum: int,
        timeout: float | None,
    ) -> None:
        self._response = response
        self._timeout = timeout
        self._offset = start
        self._stop = min(stop, file.size or 0) if file.supports_ranges else file.size
        self._bytes_to_skip = 0 if response.is_range else start
        self._verifies_prefix = not file.supports_ranges
        self._expected_checksum = prefix_checksum
        self._skipped_checksum = 0

    async def read_part(self) -> bytes:
        """Return the next requested bytes, or b"" at the end of the range or of the body."""
        while self._stop is None or self._offset < self._stop:
            async with asyncio.timeout(self._timeout):
                part = await self._response.read_part()
            if not part:
                break
            if self._bytes_to_skip:
                part = self._skip_prefix(part)
            if self._stop is not None:
                part = part[: self._stop - self._offset]
            if part:
                self._offset += len(part)
                return part
        return b""

    def is_range_complete(self) -> bool:
        """Return whether the finished body contained all requested bytes. Raise if the file has shrunk."""
        if self._stop is not None:
            return self._offset == self._stop
        if self._bytes_to_skip and self._response.is_delimited:
            raise make_modified_error("it is shorter now")
        return not self._bytes_to_skip

    def _skip_prefix(self, part: bytes) -> bytes:
        skipped = part[: self._bytes_to_skip]
        self._bytes_to_skip -= len(skipped)
        self._skipped_checksum = zlib.crc32(skipped, self._skipped_checksum)
        is_prefix_complete = self._bytes_to_skip == 0
        if self._verifies_prefix and is_prefix_complete and self._skipped_checksum != self._expected_checksum:
            raise make_modified_error(_DIFFERENT_BYTES_DETAIL)
        return part[len(skipped) :]
