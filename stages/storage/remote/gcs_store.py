"""Single requests to Google Cloud Storage, through gcsfs."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from pipeline.extension import RetryPolicy
from stages.storage.remote import _compat
from stages.storage.remote.http_response import raise_for_status
from stages.storage.remote.http_store import is_proxy_configured
from stages.storage.remote.response import RangeRequest, Response
from stages.storage.remote.store import Store


class GcsStore(Store):
    def __init__(self, url: str, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        session_arguments = {
            "trust_env": is_proxy_configured(),
            **(storage_options.get("session_kwargs") or {}),
        }
        super().__init__(url, {**storage_options, "session_kwargs": session_arguments}, retry_policy)

    @asynccontextmanager
    async def request_range(self, request: RangeRequest) -> AsyncIterator[Response]:
        version = request.expected_version or await self._read_file_version(request.url)
        if version.size is not None:
            async with super().request_range(request._replace(expected_version=version)) as response:
                yield response
            return
        # GCS ignores the range of an object with `Content-Encoding: gzip`, so all of it is streamed.
        import aiohttp

        session, arguments = await _compat.get_gcs_request_arguments(self.filesystem)
        async with asyncio.timeout(self.retry_policy.timeout):
            media_url = self.filesystem.url(request.url)
            http_response = await session.get(media_url, timeout=aiohttp.ClientTimeout(), **arguments)
        async with http_response:
            raise_for_status(http_response)
            version = await self._read_file_version(request.url)
            yield Response(version, False, http_response.content.readany)
