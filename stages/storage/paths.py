"""Path patterns and path lists, for both local and remote files."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import accumulate

import numpy as np

from pipeline.extension import IntArray

type Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_BRACE_GROUP = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_FILE_URL_PREFIX = re.compile(r"^(?:file|local)://(?:localhost(?=/))?")
_MAX_RANGE_LENGTH = 10_000_000
# Metadata that archivers, file managers and network drives create.
_IGNORED_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})
# The files in an `index_directory`, which may be inside the data's directory.
_INDEX_FILE_NAME = re.compile(r"\w++-[0-9a-f]{8}-[0-9a-f]+\.v\d+\.index(\.lock|\.[0-9a-f]{8}\.partial)?")


class NoFilesError(FileNotFoundError, ValueError):
    """A pattern or directory matches no file, because the argument is wrong or the files are missing."""


def is_ignored_file(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, an index, or metadata of another program."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES or bool(_INDEX_FILE_NAME.fullmatch(name))


def normalize_patterns(pattern: Pattern) -> list[str]:
    """Return `pattern` as a list of strings, with each `file://` URL converted to a path."""
    if isinstance(pattern, str | os.PathLike):
        pattern = [pattern]
    elif isinstance(pattern, bytes) or not isinstance(pattern, Iterable):
        raise TypeError(f"expected a path, a glob or a list of them, not {type(pattern).__name__}")
    patterns = [_FILE_URL_PREFIX.sub("", os.fspath(entry)) for entry in pattern]
    if not patterns:
        raise ValueError("the list of paths is empty: pass at least one path, glob or URL")
    return patterns


def expand_braces(pattern: str) -> Iterator[str]:
    """Yield each expansion of the ranges (`a{08..10}`) and alternatives (`a.{jpg,png}`) in `pattern`."""
    group = _BRACE_GROUP.search(pattern)
    if not group:
        yield pattern
        return
    prefix = pattern[: group.start()]
    suffix = pattern[group.end() :]
    for choice in _list_choices(group):
        yield from expand_braces(prefix + choice + suffix)


def _list_choices(group: re.Match[str]) -> Iterable[str]:
    first, last, alternatives = group.groups()
    if alternatives is not None:
        return alternatives.split(",")
    if not 0 <= int(last) - int(first) < _MAX_RANGE_LENGTH:
        raise ValueError(
            f"the range {group[0]} must be ascending, and have at most {_MAX_RANGE_LENGTH:,} numbers"
        )
    return (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))


def compute_fingerprint(paths: list[str]) -> str:
    """Hash `paths` relative to their common directory, so that moving it keeps checkpoints valid."""
    paths = [path.replace(os.sep, "/") for path in paths]
    directory = posixpath.dirname(min(paths))
    last_path = max(paths)
    while directory.strip("/") and not last_path.startswith(directory + "/"):
        directory = posixpath.dirname(directory)
    prefix_length = len(directory)
    relative_paths = (path[prefix_length:].lstrip("/") for path in paths)
    return blake2b(os.fsencode("\0".join(relative_paths)), digest_size=8).hexdigest()


class PathList:
    """Paths stored in one string, which forked workers can read without triggering copy-on-write.

    `fingerprint` hashes `redacted_paths` if they are given, so that it doesn't depend on credentials.
    """

    def __init__(self, paths: list[str], redacted_paths: list[str] | None = None) -> None:
        self._text = "".join(paths)
        self._offsets = np.fromiter(accumulate(map(len, paths), initial=0), np.int64, len(paths) + 1)
        self.fingerprint = compute_fingerprint(redacted_paths or paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self.take_paths(np.arange(len(self))))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._offsets[index] : self._offsets[index + 1]]

    def take_paths(self, indices: IntArray) -> list[str]:
        starts = self._offsets[indices].tolist()
        stops = self._offsets[indices + 1].tolist()
        return [self._text[start:stop] for start, stop in zip(starts, stops, strict=True)]
