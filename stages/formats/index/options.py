"""The `index` and `index_directory` arguments of a file source."""

import os
import stat
import tempfile
from contextlib import suppress
from typing import NamedTuple


class IndexOptions(NamedTuple):
    is_index_requested: bool = False
    directory: str | None = None  # an absolute path, or None for the default


NO_INDEX_OPTIONS = IndexOptions()


def pop_index_options(keywords: dict[str, object]) -> IndexOptions:
    """Remove `index` and `index_directory` from `keywords`, and validate them."""
    is_index_requested = keywords.pop("index", False)
    directory = keywords.pop("index_directory", None)
    if not isinstance(is_index_requested, bool):
        raise TypeError(
            f"index must be True or False, not {is_index_requested!r}. Pass a path as index_directory="
        )
    if directory is None:
        return IndexOptions(is_index_requested)
    if isinstance(directory, os.PathLike):
        directory = os.fspath(directory)
    if not isinstance(directory, str):
        raise TypeError(f"index_directory must be a path, not {type(directory).__name__}")
    if not directory or "://" in directory:
        raise ValueError("index_directory must be the path of a local directory")
    return IndexOptions(is_index_requested, os.path.abspath(os.path.expanduser(directory)))


def get_default_directory() -> str:
    """Return the directory for indexes in the user's cache directory.

    If that is not writable, as in some containers, return a private temporary directory instead.
    """
    cache_directory = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache_directory):
        cache_directory = os.path.expanduser("~/.cache")
    directory = os.path.join(cache_directory, "headrace", "index")
    with suppress(OSError):
        os.makedirs(directory, exist_ok=True)
    if os.access(directory, os.W_OK):
        return directory
    with suppress(OSError):
        fallback = os.path.join(tempfile.gettempdir(), f"headrace-index-{os.getuid()}")
        os.makedirs(fallback, 0o700, exist_ok=True)
        status = os.lstat(fallback)
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return fallback
    return directory
