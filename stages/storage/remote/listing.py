"""The listing of a source whose files are URLs."""

import io
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from hashlib import blake2b
from typing import Any

from pipeline.extension import ResourceProvider, RetryPolicy, Signature, require_optional
from stages.storage.listing import FileOpener, Listing
from stages.storage.paths import PathList
from stages.storage.remote.client import Client
from stages.storage.remote.opener import RemoteOpener
from stages.storage.remote.response import FileVersion
from stages.storage.remote.search import complete_versions, search_files
from stages.storage.remote.session import Session
from stages.storage.remote.urls import has_credentials, redact_url, remove_query_credentials

_CHAINED_URL = re.compile(r"^\w+::|::\w+://")


def list_remote_files(
    patterns: list[str], storage_options: Mapping[str, Any], retry_policy: RetryPolicy, *, needs_sizes: bool
) -> RemoteListing:
    """List the files that match the URLs `patterns`. See `list_files` for the arguments."""
    require_optional("fsspec", "remote")
    if any(map(_CHAINED_URL.search, patterns)):
        raise ValueError("URLs that are chained with :: aren't supported: pass the files' own URL")
    sizes = []
    with Session(storage_options, retry_policy) as session:
        files = session.run_coroutine(search_files, session.client, patterns, needs_sizes)
        if needs_sizes:
            versions = session.run_coroutine(complete_versions, session.client, files)
            sizes = [version.size or 0 for version in versions]
    return RemoteListing([url for url, _ in files], sizes, patterns, dict(storage_options), retry_policy)


class RemoteListing(Listing):
    """Remote files. `paths` has the URLs with their credentials, which `get_name` redacts."""

    is_remote = True

    def __init__(
        self,
        urls: list[str],
        sizes: list[int],
        patterns: list[str],
        storage_options: Mapping[str, Any],
        retry_policy: RetryPolicy,
    ) -> None:
        self.paths = PathList(urls, [redact_url(url) for url in urls])
        self.storage_options = storage_options
        self._sizes = sizes
        self._patterns = patterns
        self.retry_policy = retry_policy

    def select_paths(self, paths: list[str]) -> RemoteListing:
        sizes = []
        if self._sizes:
            sizes_by_url = dict(zip(self.paths, self._sizes, strict=True))
            sizes = [sizes_by_url[url] for url in paths]
        return RemoteListing(paths, sizes, self._patterns, self.storage_options, self.retry_policy)

    def get_name(self, file_index: int) -> str:
        return redact_url(self.paths[file_index])

    def has_credentials(self) -> bool:
        return self._has_credentials

    @cached_property
    def _has_credentials(self) -> bool:
        return any(map(has_credentials, self.paths))

    def get_local_path(self, file_index: int) -> None:
        return None

    def get_signature(self) -> Signature:
        if self._query_digest is None:
            return super().get_signature()
        return super().get_signature() | {"query": self._query_digest}

    @cached_property
    def _query_digest(self) -> str | None:
        """A hash of the query parameters that select the data, or None if no URL has any."""
        queries = list(map(remove_query_credentials, self.paths))
        if not any(queries):
            return None
        return blake2b(ascii(queries).encode(), digest_size=8).hexdigest()

    def get_sizes(self) -> list[int]:
        # The sizes at listing time are reused, so that saving a state sends no request.
        return self._sizes or super().get_sizes()

    def read_versions(self) -> list[tuple[int, str]]:
        with self.create_session() as session:
            versions = session.run_coroutine(self._request_versions, session.client)
        # A file without a tag may have changed at any time, so it gets a tag that never repeats.
        return [(size or 0, tag or secrets.token_hex(8)) for size, tag in versions]

    @contextmanager
    def open_file(
        self, file_index: int, max_buffer_bytes: int, reads_whole_file: bool = True
    ) -> Iterator[io.BufferedReader]:
        with self.create_session() as session:
            opener = RemoteOpener(self, [], max_buffer_bytes, session, reads_whole_file)
            with opener.open_file(file_index) as stream:
                yield stream

    def make_opener(
        self,
        prefetch_indices: list[int],
        max_buffer_bytes: int,
        resources: ResourceProvider,
        reads_whole_files: bool,
    ) -> FileOpener:
        session = resources.get_resource(self, self.create_session)
        return RemoteOpener(self, prefetch_indices, max_buffer_bytes, session, reads_whole_files)

    def create_session(self) -> Session:
        return Session(self.storage_options, self.retry_policy)

    async def _request_versions(self, client: Client) -> list[FileVersion]:
        # One search reports the versions of many files.
        versions_by_url = dict(await search_files(client, self._patterns, needs_sizes=False))
        return await complete_versions(client, [(url, versions_by_url.get(url)) for url in self.paths])
