"""Resolving URLs with globs, directories and brace ranges to files."""

import asyncio
import glob
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from urllib.parse import unquote

from stages.storage.paths import NoFilesError, expand_braces, is_ignored_file
from stages.storage.remote.client import Client
from stages.storage.remote.index_page import read_index
from stages.storage.remote.response import FileVersion
from stages.storage.remote.urls import decode_url, redact_url, split_url

# A file's URL, and its version if the search reported one.
type FileEntry = tuple[str, FileVersion | None]
type VersionsByUrl = dict[str, FileVersion | None]

_MAX_CONCURRENT_REQUESTS = 64
_MAX_VERIFIED_URL_COUNT = 1024
_MAX_DIRECTORY_DEPTH = 32


async def search_files(client: Client, patterns: list[str], needs_sizes: bool) -> list[FileEntry]:
    """Return the sorted matches of each pattern in turn. Raise NoFilesError if a pattern has none.

    Unless `needs_sizes` is set, more than `_MAX_VERIFIED_URL_COUNT` literal URLs are assumed to exist.
    """
    urls_by_pattern = [list(expand_braces(pattern)) for pattern in patterns]
    all_urls = list(chain.from_iterable(urls_by_pattern))
    skips_verification = not needs_sizes and len(all_urls) > _MAX_VERIFIED_URL_COUNT

    async def find_matches(url: str) -> VersionsByUrl:
        if _is_glob(url):
            return await _match_glob(client, url)
        if skips_verification and not split_url(url).location.endswith("/"):
            return {url: None}
        return await _match_literal(client, url)

    results = iter(await _map_concurrently(find_matches, all_urls))
    files: list[FileEntry] = []
    for pattern, urls in zip(patterns, urls_by_pattern, strict=True):
        matches: VersionsByUrl = {}
        for result in islice(results, len(urls)):
            matches |= sorted(result.items(), key=lambda entry: decode_url(entry[0]))
        if not matches:
            raise NoFilesError(f"no file matches {redact_url(pattern)!r}")
        files += matches.items()
    return files


async def complete_versions(client: Client, files: Sequence[FileEntry]) -> list[FileVersion]:
    """Return the version of each of `files`, requesting those that the search didn't report."""

    async def complete_version(entry: FileEntry) -> FileVersion:
        url, version = entry
        return version or await request_version(client, url)

    return await _map_concurrently(complete_version, files)


async def request_version(client: Client, url: str) -> FileVersion:
    """Return the current version of the file `url`. That of a directory has no size and no tag."""
    return await _read_version(client, url) or FileVersion(None, "")


async def list_subdirectories(client: Client, url: str) -> set[str]:
    """Return the decoded names of the subdirectories of `url`, including empty ones."""
    parts = split_url(url)
    if not parts.is_http:
        return await client.run_request(url, lambda store: store.list_subdirectories(url))
    names = await read_index(client, parts.make_url(parts.location.rstrip("/") + "/"))
    return {unquote(name.removesuffix("/")) for name in names if name.endswith("/")}


async def _map_concurrently[T, R](function: Callable[[T], Awaitable[R]], inputs: Sequence[T]) -> list[R]:
    results: dict[int, R] = {}
    remaining_inputs = enumerate(inputs)

    async def process_inputs() -> None:
        for index, value in remaining_inputs:
            results[index] = await function(value)

    task_count = min(_MAX_CONCURRENT_REQUESTS, len(inputs))
    # If one task fails, closing the session cancels the others.
    await asyncio.gather(*(process_inputs() for _ in range(task_count)))
    return [results[index] for index in range(len(inputs))]


def _is_glob(url: str) -> bool:
    path = split_url(url).location.partition("/")[2]
    return glob.has_magic(path)


async def _read_version(client: Client, url: str) -> FileVersion | None:
    try:
        return await client.run_request(url, lambda store: store.read_version(url))
    except FileNotFoundError:
        raise NoFilesError(f"there is no file {redact_url(url)!r}") from None


async def _match_literal(client: Client, url: str) -> VersionsByUrl:
    """Return the file `url`, or the files below it if it is a directory."""
    version = await _read_version(client, url)
    if version is not None:
        return {url: version}
    parts = split_url(url)
    directory = parts.location.rstrip("/") + "/"
    if parts.is_http:
        return await _crawl_index_pages(client, url, directory, "**")
    return await _search_store(client, url, directory, is_glob=False)


async def _match_glob(client: Client, url: str) -> VersionsByUrl:
    parts = split_url(url)
    host, _, path = parts.location.partition("/")
    literal_prefix = re.split(r"[*?[]", path)[0]
    directory = f"{host}/{literal_prefix[: literal_prefix.rfind('/') + 1]}"
    matches: VersionsByUrl = {}
    with suppress(NoFilesError):
        if parts.is_http:
            relative_glob = unquote(parts.location.removeprefix(directory))
            matches = await _crawl_index_pages(client, url, directory, relative_glob)
        else:
            matches = await _search_store(client, url, directory, is_glob=True)
    if not matches and "*" not in path:  # the brackets may be part of a literal name
        with suppress(NoFilesError):
            matches = await _match_literal(client, url)
    return matches


async def _search_store(client: Client, url: str, directory: str, *, is_glob: bool) -> VersionsByUrl:
    versions = await client.run_request(url, lambda store: store.find_files(url, is_glob=is_glob))
    matches: VersionsByUrl = {}
    for file_url, version in versions.items():
        relative_path = split_url(file_url).location.removeprefix(directory)
        if not any(map(is_ignored_file, relative_path.split("/"))):
            matches[file_url] = version
    return matches


async def _crawl_index_pages(client: Client, url: str, directory: str, relative_glob: str) -> VersionsByUrl:
    """Return the files that match `relative_glob`, by a breadth-first search from `directory`."""
    parts = split_url(url)
    segments = relative_glob.split("/")
    file_regex = _compile_glob(segments)
    read_directory = partial(_read_directory, client, url, directory)
    matches: VersionsByUrl = {}
    subdirectories = [""]
    for depth in range(1, _MAX_DIRECTORY_DEPTH + 1):
        paths_by_directory = await _map_concurrently(read_directory, subdirectories)
        subdirectories = []
        for path in chain.from_iterable(paths_by_directory):
            if path.endswith("/"):
                subdirectories.append(path)
            elif file_regex.match(unquote(path)):
                matches[parts.make_url(directory + path)] = None
        subdirectories = _prune_subdirectories(subdirectories, segments, depth)
        if not subdirectories:
            return matches
    raise ValueError(
        f"the directories below {redact_url(url)!r} are nested more than {_MAX_DIRECTORY_DEPTH} levels deep"
    )


async def _read_directory(client: Client, url: str, root: str, subdirectory: str) -> list[str]:
    """Return the entries of `subdirectory` as paths relative to `root`, using the credentials of `url`."""
    page_url = split_url(url).make_url(root + subdirectory)
    try:
        names = await read_index(client, page_url)
    except FileNotFoundError:
        if subdirectory:
            raise
        raise NoFilesError(f"there is no index page at {redact_url(page_url)!r}") from None
    return [subdirectory + name for name in names if not is_ignored_file(unquote(name).rstrip("/"))]


def _prune_subdirectories(subdirectories: list[str], segments: list[str], depth: int) -> list[str]:
    """Return the `subdirectories` at `depth` that can contain a match of the glob's `segments`."""
    if "**" in segments[:depth]:
        return subdirectories
    if depth >= len(segments):
        return []
    regex = _compile_glob(segments[:depth])
    return [path for path in subdirectories if regex.match(unquote(path.removesuffix("/")))]


def _compile_glob(segments: list[str]) -> re.Pattern[str]:
    return re.compile(glob.translate("/".join(segments), recursive=True, seps="/"))
