"""Interpreting the status, the headers and the first bytes of an HTTP response."""

import re
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from stages.storage.remote.response import FileVersion
from stages.storage.remote.retry import NonRetryableError, make_transient_error
from stages.storage.remote.urls import redact_url

if TYPE_CHECKING:
    from aiohttp import ClientResponse

RANGE_STATUSES = (HTTPStatus.PARTIAL_CONTENT, HTTPStatus.RANGE_NOT_SATISFIABLE)
_WHOLE_FILE_STATUSES = (HTTPStatus.OK, HTTPStatus.NON_AUTHORITATIVE_INFORMATION)
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_ERROR_TYPES: dict[int, type[OSError]] = {
    HTTPStatus.UNAUTHORIZED: PermissionError,
    HTTPStatus.FORBIDDEN: PermissionError,
    HTTPStatus.NOT_FOUND: FileNotFoundError,
    HTTPStatus.GONE: FileNotFoundError,
}
_CONTENT_RANGE = re.compile(r"bytes (?:(?P<start>\d+)-\d+|\*)/(?P<size>\d+)")
_MARKUP_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")
_PAGE_SUFFIXES = ("", ".html", ".htm", ".xhtml", ".shtml")


def make_status_error(status: int, message: str, headers: Mapping[str, str]) -> OSError:
    """Return the error for an unsuccessful `status`. Its type determines whether the request is retried."""
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_STATUSES:
        return make_transient_error(message, headers)
    return _ERROR_TYPES.get(status, NonRetryableError)(message)


def raise_for_status(response: ClientResponse) -> None:
    status = response.status
    if status not in _WHOLE_FILE_STATUSES and status not in RANGE_STATUSES:
        message = f"the server responded with status {status} {response.reason}"
        raise make_status_error(status, message, response.headers)


def parse_version(response: ClientResponse) -> FileVersion:
    """Return the file's version, or raise the error that corresponds to the response's status."""
    raise_for_status(response)
    tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    return FileVersion(_parse_file_size(response), tag)


def has_content_encoding(response: ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def range_starts_at(response: ClientResponse, start: int) -> bool:
    """Return whether the response's range starts at `start`, or is past the end of the file."""
    content_range = _match_content_range(response)
    return content_range is not None and int(content_range["start"] or start) == start


def is_delimited(response: ClientResponse) -> bool:
    """Return whether the body's end can be distinguished from a dropped connection."""
    if "Content-Length" in response.headers or "Transfer-Encoding" in response.headers:
        return True
    # A generated page can't be verified by a second request, because it may contain the time.
    return response.content_type == "text/html"


def get_next_page_link(response: ClientResponse) -> str | None:
    if "Link" not in response.headers or "next" not in response.links:
        return None
    return str(response.links["next"]["url"])


def is_unexpected_page(response: ClientResponse) -> bool:
    """Return whether the response is labelled as HTML, but isn't the page or directory that was requested."""
    if response.content_type != "text/html":
        return False
    requested_url = (*response.history, response)[0].url
    requested_path = PurePosixPath(requested_url.path)
    # A directory may redirect to its name with a slash, to its index file or to another directory.
    is_final_directory = response.url.path.removesuffix("index.html").endswith("/")
    final_path = PurePosixPath(response.url.path.removesuffix("index.html"))
    if is_final_directory and final_path.name == requested_path.name:
        return False
    if requested_path.suffix.lower() not in _PAGE_SUFFIXES and not requested_url.path.endswith("/"):
        return True
    if is_final_directory and response.url.query_string in ("", requested_url.query_string):
        return False
    return final_path.stem != requested_path.stem


async def open_body(response: ClientResponse) -> Callable[[], Awaitable[bytes]]:
    """Return the function that reads the body. Raise PermissionError if it is a login page or similar."""
    if not is_unexpected_page(response) or (
        response.status in RANGE_STATUSES and not range_starts_at(response, 0)
    ):
        return response.content.readany
    # Some servers label all files as HTML.
    unread_parts = [await response.content.readany()]
    if _MARKUP_START.match(unread_parts[0]):
        raise PermissionError(
            f"the server sent the HTML page {redact_url(str(response.url))} instead of the file, as it does "
            'when a login is required: use a direct download URL, or pass storage_options={"headers": ...}'
        )

    async def read_part() -> bytes:
        if unread_parts:
            return unread_parts.pop()
        return await response.content.readany()

    return read_part


def _match_content_range(response: ClientResponse) -> re.Match[str] | None:
    return _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))


def _parse_file_size(response: ClientResponse) -> int | None:
    if has_content_encoding(response):
        return None
    if response.status in _WHOLE_FILE_STATUSES:
        return response.content_length
    if content_range := _match_content_range(response):
        return int(content_range["size"])
    return None
