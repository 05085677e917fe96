"""Single HTTP requests, on the aiohttp session of fsspec's file system.

The file system's own reads aren't used, because they check neither the range nor the version of a response.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.request import getproxies

from pipeline.extension import RetryPolicy
from stages.storage.remote import http_response
from stages.storage.remote.response import READ_BUFFER_BYTES, FileVersion, RangeRequest, Response
from stages.storage.remote.store import Store
from stages.storage.remote.urls import split_url

if TYPE_CHECKING:
    from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession

_PERCENT_ENCODED_URL = re.compile(r"(?:[\w.~:/?@!$&'()*+,;=-]++|%[0-9a-fA-F]{2})*", re.ASCII)
_MAX_MIRROR_ATTEMPTS = 64


class HttpStore(Store):
    def __init__(self, url: str, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        super().__init__(url, {"get_client": _create_session, **storage_options}, retry_policy)

    async def connect(self) -> None:
        await super().connect()
        self._session: ClientSession = await self.filesystem.set_session()

    async def read_version(self, url: str) -> FileVersion | None:
        if split_url(url).location.endswith("/"):
            return None
        # A signed URL is valid only for GET, so HEAD can't be used.
        response = await self._send_request(url, "bytes=0-0")
        async with response, asyncio.timeout(self.retry_policy.timeout):
            version = http_response.parse_version(response)
            await http_response.open_body(response)
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                await response.read()  # lets the connection be reused
            is_index_page = response.content_type == "text/html" and "." not in response.url.name
            return None if is_index_page else version

    @asynccontextmanager
    async def request_range(self, request: RangeRequest) -> AsyncIterator[Response]:
        async with await self._request_expected_version(request, has_range=True) as response:
            is_range = response.status in http_response.RANGE_STATUSES
            has_expected_start = not is_range or http_response.range_starts_at(response, request.start)
            if has_expected_start and not http_response.has_content_encoding(response):
                yield await self._make_response(request, response, is_range)
                return
        # The body is compressed or starts at the wrong offset, so request the whole file instead.
        async with await self._request_expected_version(request, has_range=False) as response:
            yield await self._make_response(request, response, is_range=False)

    async def _make_response(
        self, request: RangeRequest, response: ClientResponse, is_range: bool
    ) -> Response:
        import yarl

        version = http_response.parse_version(response)
        read_part: Callable[[], Awaitable[bytes]] = response.content.readany
        if response.status == HTTPStatus.RANGE_NOT_SATISFIABLE:
            return Response.from_range(version, b"")
        if response.content_type == "text/html":
            async with asyncio.timeout(self.retry_policy.timeout):
                read_part = await http_response.open_body(response)
        redirect_url = None
        is_redirected = response.history or request.redirect_url
        if is_redirected and response.url.origin() != yarl.URL(request.url).origin():
            redirect_url = str(response.url)
        next_page_link = http_response.get_next_page_link(response)
        is_delimited = is_range or http_response.is_delimited(response)
        return Response(version, is_range, read_part, redirect_url, next_page_link, is_delimited)

    async def _request_expected_version(self, request: RangeRequest, *, has_range: bool) -> ClientResponse:
        """Repeat `request` while only the version's tag is unexpected, and return the last response.

        Mirrors behind one URL may have different tags for the same content. Only the tag of the first
        response is ever accepted, so two versions are never mixed.
        """
        byte_range = f"bytes={request.start}-{request.stop - 1}" if has_range else None
        expected = request.expected_version
        attempt = 0
        while True:
            response = await self._send_to_known_server(request, byte_range)
            try:
                version = http_response.parse_version(response)
            except OSError:
                response.release()
                raise
            attempt += 1
            is_other_mirror = expected and version.size == expected.size and version.tag != expected.tag
            if not is_other_mirror or attempt == _MAX_MIRROR_ATTEMPTS:
                return response
            response.close()  # a load balancer may choose the mirror once for each connection

    async def _send_to_known_server(self, request: RangeRequest, byte_range: str | None) -> ClientResponse:
        """Send `request` to the target of its previous redirect, unless that URL has expired."""
        if request.redirect_url:
            response = await self._send_request(request.redirect_url, byte_range, is_redirect=True)
            if response.ok or "Retry-After" in response.headers:
                return response
            response.release()
        return await self._send_request(request.url, byte_range)

    async def _send_request(
        self, url: str, byte_range: str | None, *, is_redirect: bool = False
    ) -> ClientResponse:
        import yarl

        user_arguments = self.filesystem.kwargs
        headers = {**(user_arguments.get("headers") or {}), "Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = byte_range
        arguments = user_arguments | {"headers": headers, "auto_decompress": not byte_range}
        if is_redirect:
            arguments |= {"params": None, "middlewares": [_remove_credentials]}
        # Encoding a URL again could invalidate its signature.
        is_encoded = is_redirect or self.filesystem.encoded or bool(_PERCENT_ENCODED_URL.fullmatch(url))
        async with asyncio.timeout(self.retry_policy.timeout):
            return await self._session.get(yarl.URL(url, encoded=is_encoded), **arguments)


def is_proxy_configured() -> bool:
    """Return whether aiohttp needs `trust_env`, which costs two calls on a thread for each request."""
    return not getproxies().keys().isdisjoint(("http", "https"))


async def _remove_credentials(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
    """Remove the headers that aiohttp removes when it follows a redirect to another server."""
    request.headers.popall("Authorization", None)
    request.headers.popall("Cookie", None)
    return await handler(request)


async def _create_session(**arguments: Any) -> ClientSession:
    import aiohttp

    # Callers apply their own timeout and concurrency limit. A wait for a pooled connection would time out.
    arguments.setdefault("timeout", aiohttp.ClientTimeout())
    arguments.setdefault("read_bufsize", READ_BUFFER_BYTES)
    arguments.setdefault("trust_env", is_proxy_configured())
    if "connector" not in arguments:
        arguments["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**arguments)
