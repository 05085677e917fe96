"""The response to one range request, and the version of the file that it reports."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Self

from stages.storage.remote.retry import NonRetryableError

READ_BUFFER_BYTES = 2**20
# The keys under which file systems report a version or a modification time, the most reliable first.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "sha",
    "mtime",
    "LastModified",
    "last_modified",
    "modificationTime",
    "modify",
    "created",
)


class FileVersion(NamedTuple):
    size: int | None  # None if the server doesn't report it
    tag: str  # an ETag, a modification time or similar; empty if the server reports none

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self:
        """Return the version in the result of a file system's `info`."""
        tags = (str(info[key]) for key in _VERSION_KEYS if info.get(key))
        # GCS reports the stored size of an object that it decompresses when serving it.
        size = None if info.get("contentEncoding") == "gzip" else info.get("size")
        return cls(size, next(tags, ""))

    def format_version(self) -> str:
        return f"{self.size} bytes, version {self.tag or 'unknown'}"


class RangeRequest(NamedTuple):
    url: str
    start: int
    stop: int
    expected_version: FileVersion | None = None  # from the file's earlier responses
    redirect_url: str | None = None  # from the file's previous response


class Response(NamedTuple):
    version: FileVersion
    is_range: bool  # if False, the body is the whole file
    read_part: Callable[[], Awaitable[bytes]]  # returns the next part of the body, or b"" at its end
    redirect_url: str | None = None  # the URL on another server to which the request was redirected
    next_page_link: str | None = None  # from an HTTP Link header
    is_delimited: bool = True  # if False, a dropped connection looks like the end of the body

    @classmethod
    def from_range(cls, version: FileVersion, body: bytes) -> Self:
        """Return the response for a range that is already in memory."""
        parts = iter([body])

        async def read_part() -> bytes:
            return next(parts, b"")

        return cls(version, True, read_part)


def make_modified_error(detail: str) -> NonRetryableError:
    return NonRetryableError(f"the file changed while it was being read: {detail}")


def validate_version(expected: FileVersion, actual: FileVersion) -> None:
    """Raise NonRetryableError if the two versions of a file differ."""
    if actual != expected:
        raise make_modified_error(
            f"it had {expected.format_version()}, and now has {actual.format_version()}"
        )
