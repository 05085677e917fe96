"""The op that downloads listed URLs for a decoder, which itself opens only local files."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from pipeline.extension import (
    FieldName,
    Options,
    PlanContext,
    RetryPolicy,
    RowKernel,
    SampleContext,
    SampleOp,
    Trait,
)
from stages.media.field import MediaKind
from stages.storage.listing import Listing
from stages.storage.remote.urls import redact_url

MAX_FILE_BYTES = 2 << 30  # of a file that is read into memory

_REQUESTS_PER_CPU = 32
_MIN_CONCURRENCY = 64
_MAX_CONCURRENCY = 256


class FetchedUrl(str):
    """A redacted URL with its content, or with the error for the next stage to raise under its `on_error`."""

    content: bytes | Exception = b""

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self.content.__sizeof__()


class FetchOp(SampleOp):
    """Replaces a URL that is in one of `listings` by a `FetchedUrl`. Each plan creates its own op."""

    kind = "fetch"
    traits = SampleOp.traits | Trait.SHARES_STAGE_NUMBER | Trait.OFFLOADABLE
    is_async = True

    def __init__(
        self,
        stage_name: str,
        listings: Sequence[Listing],
        media: MediaKind,
        field: FieldName | None,
        retry_policy: RetryPolicy,
    ) -> None:
        concurrency = _REQUESTS_PER_CPU * (os.process_cpu_count() or 1)
        concurrency = min(max(concurrency, _MIN_CONCURRENCY), _MAX_CONCURRENCY)
        self.options = Options(executor="thread", concurrency=concurrency, name=f"fetch for {stage_name}")
        self._listings = listings
        self._media = media
        self._field = field
        self._retry_policy = retry_policy
        self._sources: list[_RemoteSource] = []
        self._cleanup_task: asyncio.Task[None] | None = None

    def get_signature(self, context: PlanContext) -> None:
        return None

    def get_identity(self) -> object:
        return None

    def make_kernel(self, context: SampleContext) -> RowKernel:
        return RowKernel(self._fetch_file)

    async def _fetch_file(self, sample: object) -> object:
        url = self._find_value(sample)
        if not isinstance(url, str):
            return sample
        source = self._find_source(url)
        if source is None:
            return sample
        fetched_url = FetchedUrl(redact_url(url))
        try:
            fetched_url.content = await source.read_file(url)
        except Exception as error:
            fetched_url.content = error.with_traceback(None)
        return self._media.make_mapper(lambda _: fetched_url, self._field)(sample)

    def _find_value(self, sample: object) -> object:
        """Return the value of the media field, or None if there is no such field."""
        values: list[object] = []
        try:
            self._media.make_mapper(values.append, self._field)(sample)
        except Exception:
            return None  # the next stage raises the same error
        return values[0]

    def _find_source(self, url: str) -> _RemoteSource | None:
        """Return the source whose listing contains `url`. The first call creates the clients."""
        if not self._sources:
            self._sources = [_RemoteSource(listing, self._retry_policy) for listing in self._listings]
            loop = asyncio.get_running_loop()
            self._cleanup_task = asyncio.Task(self._close_clients_on_cancel(), loop=loop, eager_start=True)
        return next((source for source in self._sources if url in source), None)

    async def _close_clients_on_cancel(self) -> None:
        """Wait until the loader shuts down its private event loop, which cancels this task."""
        try:
            await asyncio.Future()
        finally:
            sources = self._sources
            self._sources = []
            for source in sources:
                await source.client.close()


class _RemoteSource:
    """A listing's client, with an index of its URLs by hash. A set would take ten times the memory."""

    def __init__(self, listing: Listing, retry_policy: RetryPolicy) -> None:
        # These modules need the optional remote libraries.
        from stages.storage.remote.cached_listing import CachedListing
        from stages.storage.remote.client import Client
        from stages.storage.remote.remote_file import RemoteFile

        self.client = Client(listing.storage_options, retry_policy)
        self._make_file = partial(RemoteFile, self.client)
        self._file_cache = listing.file_cache if isinstance(listing, CachedListing) else None
        self._paths = listing.paths
        hashes = np.fromiter(map(hash, listing.paths), np.int64)
        self._sorted_indices = hashes.argsort()
        self._sorted_hashes = hashes[self._sorted_indices]

    async def read_file(self, url: str) -> bytes:
        if self._file_cache:
            content = await self._file_cache.read_file(self.client, url, MAX_FILE_BYTES)
            if content is not None:
                return content
        return await self._make_file(url).read_all(MAX_FILE_BYTES)

    def __contains__(self, url: str) -> bool:
        start, stop = self._sorted_hashes.searchsorted((hash(url), hash(url) + 1)).tolist()
        return url in self._paths.take_paths(self._sorted_indices[start:stop])
