"""Resolving a source's `pattern` argument to a local or remote listing."""

from collections.abc import Mapping

from pipeline.extension import RetryPolicy
from stages.storage.listing import Listing, StorageOptions
from stages.storage.local import list_local_files
from stages.storage.paths import Pattern, normalize_patterns
from stages.storage.remote.retry import DEFAULT_RETRY_POLICY
from stages.storage.remote.urls import is_url


def list_files(
    pattern: Pattern,
    storage_options: StorageOptions = None,
    retry_policy: RetryPolicy = DEFAULT_RETRY_POLICY,
    *,
    needs_sizes: bool = True,
) -> Listing:
    """List the files that match `pattern`.

    Args:
        pattern: A path, URL, directory, glob or brace range, or a list of them.
        storage_options: The arguments for fsspec's file system, if the files are remote.
        retry_policy: The timeout and retries of each remote request.
        needs_sizes: Whether to read the sizes now, which may take one request for each remote file.

    Raises:
        NoFilesError: An entry of `pattern` matches no file.
        TypeError: `pattern` or `storage_options` has the wrong type.
        ValueError: `pattern` is empty, or mixes paths and URLs.
    """
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    patterns = normalize_patterns(pattern)
    if not any(map(is_url, patterns)):
        return list_local_files(patterns)
    if not all(map(is_url, patterns)):
        raise ValueError("the list has both paths and URLs: create one source for each kind, and chain them")
    from stages.storage.remote.listing import list_remote_files  # keeps `import stages` fast

    return list_remote_files(patterns, storage_options or {}, retry_policy, needs_sizes=needs_sizes)
