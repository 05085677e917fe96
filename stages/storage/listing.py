"""The interface through which a source reads its files, whether they are local or remote."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, Protocol

from pipeline.extension import ResourceProvider, Signature
from stages.storage.paths import PathList

type StorageOptions = Mapping[str, Any] | None


class FileOpener(Protocol):
    """Opens the files of a listing during one epoch. Several threads may use it."""

    def open_file(self, file_index: int) -> AbstractContextManager[io.BufferedReader]: ...

    def close(self) -> None:
        """Cancel any read-ahead, without blocking."""


class Listing(ABC):
    """An ordered list of files, which are identified by their index in `paths`."""

    paths: PathList
    is_remote = False
    storage_options: Mapping[str, Any] = MappingProxyType({})
    default_concurrency = 2  # the number of files that a source reads concurrently

    @abstractmethod
    def select_paths(self, paths: list[str]) -> Listing:
        """Return a listing of `paths`, which are a subset of this listing's paths in any order."""

    @abstractmethod
    def get_name(self, file_index: int) -> str:
        """Return the file's path or URL without credentials, for messages and cache keys."""

    def has_credentials(self) -> bool:
        """Return whether one of `paths` is a URL with a password or a token."""
        return False

    def list_names(self) -> list[str]:
        """Return `get_name` of every file."""
        return list(map(self.get_name, range(len(self.paths))))

    @abstractmethod
    def get_local_path(self, file_index: int) -> str | None:
        """Return an absolute path that workers can open, or None for a remote file."""

    @abstractmethod
    def read_versions(self) -> list[tuple[int, str]]:
        """Return each file's current size, and a tag that changes when the file is written.

        Cache keys hash the `repr` of the result, so its entries must be plain tuples.
        """

    def get_signature(self) -> Signature:
        """Return what identifies the files in checkpoints and cache keys."""
        return {"files": self.paths.fingerprint}

    def get_sizes(self) -> list[int]:
        """Return each file's size in bytes."""
        return [size for size, _ in self.read_versions()]

    def cache_file(self, file_index: int) -> None:  # noqa: B027
        """Download the file into the source's `cache_directory`, if it has one with enough space."""

    @abstractmethod
    def open_file(
        self, file_index: int, max_buffer_bytes: int, reads_whole_file: bool = True
    ) -> AbstractContextManager[io.BufferedReader]:
        """Open one file as a seekable stream that reads at most `max_buffer_bytes` ahead.

        Unless `reads_whole_file` is set, a remote stream reads ahead only in the ranges that are selected.
        """

    @abstractmethod
    def make_opener(
        self,
        prefetch_indices: list[int],
        max_buffer_bytes: int,
        resources: ResourceProvider,
        reads_whole_files: bool,
    ) -> FileOpener:
        """Return the opener for an epoch that will open the files `prefetch_indices`, in that order.

        Unless `reads_whole_files` is set, only the start of each file is prefetched.
        """
