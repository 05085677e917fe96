"""Excluding the marker files and temporary directories that Spark, Hive, Dask and Databricks write."""

import os
import re
from fnmatch import fnmatchcase

from stages.storage.listing import Listing
from stages.storage.paths import NoFilesError, expand_braces
from stages.storage.remote.urls import decode_url

_MARKER_NAME = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+|(task_)?tmp\..*)|.*_\$folder\$"
)
_DELTA_LOG_NAME = "_delta_log"
_DELTA_REMOVAL = re.compile(rb'"(remove|deletionVector)"\s*:\s*\{')
_DELTA_BUFFER_BYTES = 2**20


def split_path(path: str) -> list[str]:
    """Return the directory names and the file name of a path, URL or pattern."""
    return decode_url(os.path.expanduser(path)).replace(os.sep, "/").split("/")


def exclude_job_metadata(
    listing: Listing, patterns: list[str], *, is_table: bool, keeps_empty_markers: bool
) -> Listing:
    """Return `listing` without the metadata files and directories, except those that `patterns` name.

    If `is_table` is set, every name that starts with an underscore and isn't a partition is metadata.
    With `keeps_empty_markers`, empty files such as `_SUCCESS` stay listed. They have no records, and
    removing them would change the file indices, on which checkpoints and per-sample seeds depend.

    Raises:
        NoFilesError: Only metadata matches `patterns`.
        ValueError: The files are a Delta Lake table whose log removes rows.
    """
    names = {name for path in listing.paths for name in split_path(path) if _is_metadata(name, is_table)}
    if names:
        names -= _find_requested_names(names, patterns)
    if not names:
        return listing
    if _DELTA_LOG_NAME in names:
        _validate_delta_log(listing)
    paths = [path for path in listing.paths if names.isdisjoint(split_path(path))]
    if not paths:
        raise NoFilesError(
            f"no data file matches {decode_url(patterns[0])!r}: names such as {min(names)!r} are treated as "
            "metadata, unless the pattern spells out their leading underscore"
        )
    if keeps_empty_markers:
        kept_paths = {*paths, *_find_empty_markers(listing, names)}
        paths = [path for path in listing.paths if path in kept_paths]
    return listing.select_paths(paths)


def _find_empty_markers(listing: Listing, names: set[str]) -> list[str]:
    """Return the empty files that have one of `names`, outside directories with such a name."""
    paths = []
    for path in listing.paths:
        *directory_names, file_name = split_path(path)
        if file_name in names and names.isdisjoint(directory_names):
            paths.append(path)
    if not paths:
        return []
    sizes = listing.select_paths(paths).get_sizes()
    return [path for path, size in zip(paths, sizes, strict=True) if size == 0]


def _is_metadata(name: str, is_table: bool) -> bool:
    if is_table and name.startswith("_") and "=" not in name:
        return True
    return bool(_MARKER_NAME.fullmatch(name))


def _find_requested_names(names: set[str], patterns: list[str]) -> set[str]:
    """Return those of `names` that match a segment of `patterns` that starts with an underscore."""
    segments = {segment for pattern in patterns for segment in split_path(pattern)}
    requested_names = names & segments
    for segment in segments - names:
        if segment.startswith(("_", "{")):
            globs = [glob for glob in expand_braces(segment) if glob.startswith("_")]
            requested_names |= {name for name in names for glob in globs if fnmatchcase(name, glob)}
    return requested_names


def _validate_delta_log(listing: Listing) -> None:
    """Raise ValueError if the directory may hold data files that are no longer part of the table."""
    for file_index, path in enumerate(listing.paths):
        segments = split_path(path)
        if _DELTA_LOG_NAME not in segments:
            continue
        may_remove_rows = ".checkpoint." in segments[-1]  # it replaces commits that may have been deleted
        if not may_remove_rows and segments[-1].endswith(".json"):
            with listing.open_file(file_index, _DELTA_BUFFER_BYTES) as stream:
                may_remove_rows = any(map(_DELTA_REMOVAL.search, stream))
        if may_remove_rows:
            raise ValueError(
                f"{listing.get_name(file_index)} belongs to a Delta Lake table, whose data files may include "
                "deleted or overwritten rows: export the current version as Parquet"
            )
