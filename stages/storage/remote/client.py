"""Requests with retries, whose errors contain no credentials."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from pipeline.extension import RetryPolicy, format_exception
from stages.storage.remote.azure_store import AzureStore
from stages.storage.remote.gcs_store import GcsStore
from stages.storage.remote.http_store import HttpStore
from stages.storage.remote.hugging_face_store import HuggingFaceStore
from stages.storage.remote.retry import (
    PERMANENT_ERROR_TYPES,
    NonRetryableError,
    choose_retry_delay,
    format_retry_options,
)
from stages.storage.remote.s3_store import S3Store
from stages.storage.remote.store import Store
from stages.storage.remote.urls import redact_secrets, redact_url, split_url

_STORE_TYPES: dict[str, type[Store]] = {
    "http://": HttpStore,
    "https://": HttpStore,
    "s3://": S3Store,
    "s3a://": S3Store,
    "gs://": GcsStore,
    "gcs://": GcsStore,
    "abfs://": AzureStore,
    "abfss://": AzureStore,
    "az://": AzureStore,
    "hf://": HuggingFaceStore,
}


class Client:
    """The connections for one set of storage options. It is bound to the event loop that first uses it."""

    def __init__(self, storage_options: Mapping[str, Any], retry_policy: RetryPolicy) -> None:
        self.retry_policy = retry_policy
        self._storage_options = storage_options
        self._stores: dict[str, Store] = {}
        self._connect_lock = asyncio.Lock()
        self._exit_stack = AsyncExitStack()

    async def get_store(self, url: str) -> Store:
        """Return the store for `url`, connecting on first use. All HTTP hosts share one store."""
        parts = split_url(url)
        key = "http"
        if not parts.is_http:
            key = parts.scheme + parts.userinfo + parts.location.partition("/")[0]
        async with self._connect_lock:
            if key not in self._stores:
                store_type = _STORE_TYPES.get(parts.scheme.lower(), Store)
                store = store_type(url, self._storage_options, self.retry_policy)
                self._exit_stack.push_async_callback(store.close)
                await store.connect()
                self._stores[key] = store
        return self._stores[key]

    async def close(self) -> None:
        await self._exit_stack.aclose()

    async def run_request[T](self, url: str, request: Callable[[Store], Awaitable[T]]) -> T:
        """Return the result of `request` on the store for `url`, retrying it if it fails."""
        attempt = 0
        while True:
            try:
                return await request(await self.get_store(url))
            except Exception as error:
                failure = error
            await self.wait_before_retry(url, failure, attempt)
            attempt += 1

    async def wait_before_retry(self, url: str, error: Exception, attempt: int) -> None:
        """Sleep after `attempt` has failed with `error`, or raise a redacted error if it is not retried.

        Call it outside the `except` block, or else the context is `error`, which may contain credentials.
        """
        try:
            delay_seconds = choose_retry_delay(self.retry_policy, attempt, error)
        except ValueError as callback_error:
            delay_seconds = None
            error = callback_error
        if delay_seconds is None:
            raise self._make_final_error(url, error, attempt)
        await asyncio.sleep(delay_seconds)

    def _make_final_error(self, url: str, error: Exception, attempt: int) -> Exception:
        for error_type in PERMANENT_ERROR_TYPES:
            if isinstance(error, error_type):
                return error_type(self._format_message(url, str(error)))
        if isinstance(error, NonRetryableError):
            return OSError(self._format_message(url, str(error)))
        policy = self.retry_policy
        retry_options = format_retry_options(policy, attempt)
        if isinstance(error, TimeoutError):
            return TimeoutError(
                f"{redact_url(url)}: read timed out: no data received for timeout={policy.timeout} seconds "
                f"({retry_options})"
            )
        return OSError(f"{self._format_message(url, format_exception(error))} ({retry_options})")

    def _format_message(self, url: str, message: str) -> str:
        return f"{redact_url(url)}: {redact_secrets(message, url, self._storage_options)}"
