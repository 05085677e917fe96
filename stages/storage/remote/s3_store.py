"""Single requests to S3."""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from http import HTTPStatus
from typing import Any

from pipeline.extension import RetryPolicy, format_exception
from stages.storage.remote import _compat
from stages.storage.remote.response import READ_BUFFER_BYTES, FileVersion, RangeRequest, Response
from stages.storage.remote.retry import (
    PERMANENT_ERROR_TYPES,
    NonRetryableError,
    choose_retry_delay,
    format_retry_options,
    make_transient_error,
)
from stages.storage.remote.store import Store

_MAX_CONNECTIONS = 256
_THROTTLING_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

type S3Function = Callable[..., Awaitable[object]]


class S3Store(Store):
    """Calls GetObject directly, because its response reports the version and streams the body."""

    def __init__(self, url: str, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        # `client.Client` retries requests, so the retries of botocore and s3fs are disabled.
        config = {"max_pool_connections": _MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config |= storage_options.get("config_kwargs") or {}
        super().__init__(url, {**storage_options, "config_kwargs": config}, retry_policy)
        self._s3_client: Any = None

    async def connect(self) -> None:
        await super().connect()
        _compat.validate_s3_class(type(self.filesystem))
        self.filesystem.retries = 1
        _compat.wrap_s3_calls(self.filesystem, self._send_request)
        self._s3_client = await self.filesystem.set_session()

    async def close(self) -> None:
        if client_owner := _compat.get_s3_client_owner(self.filesystem):
            await client_owner.__aexit__(None, None, None)
        elif self._s3_client:
            await self._s3_client.close()

    @asynccontextmanager
    async def request_range(self, request: RangeRequest) -> AsyncIterator[Response]:
        try:
            async with asyncio.timeout(self.retry_policy.timeout):
                s3_response = await self._get_object(request)
        except OSError as error:
            # S3 rejects a range that starts at the end of the file, as every range of an empty file does.
            if error.errno != errno.EINVAL:
                raise
            version = await self._read_file_version(request.url)
            if request.start < (version.size or 0):
                raise
            yield Response.from_range(version, b"")
            return
        with closing(s3_response["Body"]) as body:
            content_range = s3_response.get("ContentRange")
            size = int(content_range.rpartition("/")[2]) if content_range else s3_response["ContentLength"]
            version = FileVersion.from_info(s3_response | {"size": size})
            yield Response(version, bool(content_range), partial(body.read, READ_BUFFER_BYTES))

    async def _get_object(self, request: RangeRequest) -> dict[str, Any]:
        bucket, key, version_id = self.filesystem.split_path(request.url)
        parameters = {"Bucket": bucket, "Key": key, "Range": f"bytes={request.start}-{request.stop - 1}"}
        if version_id:
            parameters["VersionId"] = version_id
        return await _compat.call_s3(self.filesystem, "get_object", **parameters)

    async def _send_request(
        self, send: S3Function, operation: str, *args: object, **parameters: object
    ) -> object:
        """Send one request of s3fs. A listing's page is retried here, so that the listing doesn't restart."""
        send_once = partial(_send_once, send, operation, *args, **parameters)
        if not operation.startswith("list_"):
            return await send_once()
        attempt = 0
        while True:
            try:
                return await send_once()
            except (*PERMANENT_ERROR_TYPES, NonRetryableError):
                raise
            except Exception as error:
                delay_seconds = choose_retry_delay(self.retry_policy, attempt, error)
                if delay_seconds is None:
                    retry_options = format_retry_options(self.retry_policy, attempt)
                    raise NonRetryableError(f"{format_exception(error)} ({retry_options})") from error
                attempt += 1
                await asyncio.sleep(delay_seconds)


async def _send_once(send: S3Function, operation: str, *args: object, **parameters: object) -> object:
    try:
        return await send(operation, *args, **parameters)
    except OSError as error:
        # s3fs translates botocore's error, which has the response.
        metadata = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
        if metadata.get("HTTPStatusCode") in _THROTTLING_STATUSES:
            raise make_transient_error(str(error), metadata["HTTPHeaders"]) from error
        raise
