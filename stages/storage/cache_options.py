"""The `cache_directory` and `cache_bytes` arguments of file sources."""

import os
import sys

from pipeline.extension import validate_int
from stages.storage.listing import Listing

type CacheDirectoryArgument = str | os.PathLike[str] | None


def add_file_cache(
    listing: Listing, cache_directory: CacheDirectoryArgument, cache_bytes: int | None
) -> Listing:
    """Return `listing`, read through the cache in `cache_directory` if that is set and the files are remote."""
    if cache_bytes is not None:
        cache_bytes = validate_int("cache_bytes", cache_bytes, 1)
    if cache_directory is None:
        if cache_bytes is not None:
            raise ValueError("cache_bytes needs cache_directory: the directory to keep downloaded files in")
        return listing
    if not isinstance(cache_directory, str | os.PathLike):
        raise TypeError(f"cache_directory must be a path, not {type(cache_directory).__name__}")
    directory = os.path.expanduser(cache_directory)
    if not directory or "://" in directory or os.path.isfile(directory):
        raise ValueError("cache_directory must be the path of a local directory")
    if not listing.is_remote:
        return listing
    if sys.platform == "win32":
        raise ValueError("cache_directory is not supported on Windows: leave it out, or use WSL")
    # These modules need the optional remote libraries.
    from stages.storage.remote.cached_listing import CachedListing
    from stages.storage.remote.file_cache import FileCache
    from stages.storage.remote.listing import RemoteListing

    assert isinstance(listing, RemoteListing)
    return CachedListing(listing, FileCache(os.path.abspath(directory), cache_bytes))
