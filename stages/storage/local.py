"""Finding and opening local files."""

import glob
import io
import os
from collections.abc import Iterator

from pipeline.extension import ResourceProvider
from stages.storage.listing import FileOpener, Listing
from stages.storage.paths import NoFilesError, PathList, expand_braces, is_ignored_file


def list_local_files(patterns: list[str]) -> LocalListing:
    """List the sorted matches of each pattern in turn. Raise NoFilesError if a pattern has none."""
    return LocalListing([path for pattern in patterns for path in _find_matches(os.path.expanduser(pattern))])


def _find_matches(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        paths = sorted(walk_directory(pattern))
    elif os.path.exists(pattern):
        paths = [pattern]
    else:
        directory = _find_existing_directory(pattern)
        expansions = expand_braces(pattern.removeprefix(directory))
        paths = [path for expansion in expansions for path in _match_glob(directory, expansion)]
    if not paths:
        raise NoFilesError(f"no file matches {pattern!r}")
    return list(dict.fromkeys(paths))


def _find_existing_directory(pattern: str) -> str:
    """Return the longest prefix of `pattern` that is a directory. Glob characters in it are literal."""
    directory = os.path.dirname(pattern)
    while not os.path.isdir(directory) and directory != os.path.dirname(directory):
        directory = os.path.dirname(directory)
    return directory


def _match_glob(directory: str, suffix: str) -> list[str]:
    """Return the files that match the literal `directory` followed by the glob `suffix`."""
    literal_path = directory + suffix
    if os.path.isfile(literal_path):
        paths = [literal_path]
    else:
        matches = glob.glob(glob.escape(directory) + suffix, recursive=True)
        paths = [path for path in matches if not os.path.isdir(path)]
    # Every file of a brace range must exist, but alternatives such as *.{jpg,png} need not all match.
    if not paths and not glob.has_magic(suffix):
        raise NoFilesError(f"there is no file {literal_path!r}")
    return sorted(path for path in paths if not is_ignored_file(os.path.basename(path)))


def walk_directory(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files below `directory`. Follow symbolic links, except to the real paths `ancestors`."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    with os.scandir(directory) as all_entries:
        entries = [entry for entry in all_entries if not is_ignored_file(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from walk_directory(entry.path, (*ancestors, real_path))
        else:
            yield entry.path


class LocalListing(Listing):
    """Files in the local file system. The operating system does their read-ahead."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = PathList(paths)

    def select_paths(self, paths: list[str]) -> Listing:
        return LocalListing(paths)

    def get_name(self, file_index: int) -> str:
        return self.paths[file_index]

    def list_names(self) -> list[str]:
        return list(self.paths)

    def get_local_path(self, file_index: int) -> str:
        return os.path.abspath(self.paths[file_index])

    def read_versions(self) -> list[tuple[int, str]]:
        return [(stat.st_size, str(stat.st_mtime_ns)) for stat in map(os.stat, self.paths)]

    def open_file(
        self, file_index: int, max_buffer_bytes: int, reads_whole_file: bool = True
    ) -> io.BufferedReader:
        return _LocalOpener(self.paths).open_file(file_index)

    def make_opener(
        self,
        prefetch_indices: list[int],
        max_buffer_bytes: int,
        resources: ResourceProvider,
        reads_whole_files: bool,
    ) -> FileOpener:
        return _LocalOpener(self.paths)


class _LocalOpener:
    def __init__(self, paths: PathList) -> None:
        self._paths = paths

    def open_file(self, file_index: int) -> io.BufferedReader:
        return open(self._paths[file_index], "rb")

    def close(self) -> None:
        """Do nothing, because there is no read-ahead to cancel."""
