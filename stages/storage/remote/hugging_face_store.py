"""Single requests to the Hugging Face Hub. Its API has a low rate limit, so only listings use it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from pipeline.extension import RetryPolicy
from stages.storage.remote.http_response import make_status_error
from stages.storage.remote.http_store import HttpStore
from stages.storage.remote.response import FileVersion, RangeRequest, Response
from stages.storage.remote.store import Store


class HuggingFaceStore(Store):
    """Lists with `HfFileSystem`, and reads each file from its download URL."""

    def __init__(self, url: str, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        super().__init__(url, storage_options, retry_policy)
        self._semaphore = asyncio.Semaphore(1)  # concurrent calls would each list the same directory
        self._http_store: HttpStore | None = None

    async def connect(self) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        await super().connect()
        headers = await asyncio.to_thread(build_hf_headers, token=self.filesystem.token)
        self._http_store = HttpStore(self.filesystem.endpoint, {"headers": headers}, self.retry_policy)
        await self._http_store.connect()

    async def close(self) -> None:
        if self._http_store:
            await self._http_store.close()

    async def read_version(self, url: str) -> FileVersion | None:
        # fsspec's directory cache is no older than this store, and only a cached `info` result has the blob's id.
        async with self._semaphore:
            return await self._read_cached_version(url)

    @asynccontextmanager
    async def request_range(self, request: RangeRequest) -> AsyncIterator[Response]:
        assert self._http_store
        http_request = request._replace(url=self._make_download_url(request.url))
        async with self._http_store.request_range(http_request) as response:
            yield response

    def _make_download_url(self, url: str) -> str:
        """Return the same as `HfFileSystem.url`, without its two API calls."""
        from huggingface_hub import hf_hub_url, parse_hf_uri

        uri = parse_hf_uri(url)
        endpoint = self.filesystem.endpoint
        if uri.is_bucket:
            return f"{endpoint}/buckets/{uri.id}/resolve/{quote(uri.path_in_repo)}"
        return hf_hub_url(
            uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=endpoint
        )

    async def _call_method(self, name: str, url: str, **arguments: object) -> Any:
        from huggingface_hub.errors import HfHubHTTPError

        try:
            return await super()._call_method(name, url, **arguments)
        except HfHubHTTPError as error:
            raise make_status_error(error.response.status_code, str(error), error.response.headers) from error
