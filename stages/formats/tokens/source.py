"""`tokens`: windows or documents of tokenized corpora, with random access."""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from pipeline.extension import (
    Allocator,
    Arena,
    ChunkKernel,
    IntArray,
    Pipeline,
    PlanContext,
    ResultOwnership,
    RowKernel,
    SampleContext,
    Samples,
    Signature,
    SlabPool,
    Trait,
    hash_values,
    validate_int,
)
from stages.collation.batch_columns import BatchColumns
from stages.formats.tokens.gathering import FileWindows, gather_windows
from stages.formats.tokens.token_file import TokenArray, TokenDtype, TokenFile
from stages.sources.indexed import IndexedSampleOp
from stages.stage_function import stage_function
from stages.storage.listed_source import IndexedListedSourceOp
from stages.storage.local import LocalListing, list_local_files
from stages.storage.paths import NoFilesError, Pattern, normalize_patterns
from stages.storage.remote.urls import is_url

_SUFFIXES = (".bin", ".npy", ".idx")
_MAX_SLAB_COUNT = 6


@stage_function
def tokens(
    pattern: Pattern, length: int | None = None, dtype: DTypeLike | None = None, overlap: int = 0
) -> Pipeline[TokenArray]:
    """Read windows of `length` tokens from local files, as arrays of the stored dtype, with random access.

    The files are flat `.bin` or `.npy` files, or Megatron-LM `.bin` and `.idx` pairs. Windows start
    `length - overlap` tokens apart and stay inside a file, whose shorter tail is left out.

    Args:
        pattern: A path, directory, glob or brace range, or a list of them. A Megatron pair is named by
            either of its files or by their common prefix. A directory's other files are ignored.
        length: The number of tokens in a window. With None, each sample is a document of a Megatron index.
        dtype: The stored type, which a flat `.bin` file requires. It does not convert the tokens.
        overlap: The number of tokens that consecutive windows share, such as 1 for next-token labels.

    Raises:
        FileNotFoundError: `pattern` matches no token file.
        TypeError: `length` or `overlap` is not an int, or `dtype` is not an integer type.
        ValueError: `overlap` is not less than `length`; `pattern` is a URL; a file is corrupt, or needs
            `length` or `dtype`; or the files differ from `dtype` or from each other in their stored type.
        StageError: During iteration, a file has changed since this call.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> np.arange(8, dtype="uint16").tofile("train.bin")
        >>> st.tokens("train.bin", length=4, dtype="uint16", overlap=1).peek(3)
        [array([0, 1, 2, 3], dtype=uint16), array([3, 4, 5, 6], dtype=uint16)]
    """
    overlap = validate_int("overlap", overlap)
    if length is not None:
        length = validate_int("length", length, 1)
        if overlap >= length:
            raise ValueError(f"overlap must be less than length={length}, not {overlap}")
    elif overlap:
        raise ValueError("overlap applies to windows: pass length too, or omit overlap")
    stored_dtype = _validate_dtype(dtype)
    data_paths = [path for entry in normalize_patterns(pattern) for path in _list_data_paths(entry)]
    index_paths = list(map(_find_index_path, data_paths))
    files = [TokenFile(*paths, stored_dtype) for paths in zip(data_paths, index_paths, strict=True)]
    for file in files:
        if file.dtype.name != files[0].dtype.name:
            raise ValueError(
                f"{file.name} stores {file.dtype.name}, and {files[0].name} stores {files[0].dtype.name}: "
                "create one source for each dtype"
            )
    if length is None:
        return Pipeline(_DocumentsOp(files, LocalListing(data_paths), list(filter(None, index_paths))))
    return Pipeline(_WindowsOp(files, LocalListing(data_paths), length, overlap))


def _validate_dtype(dtype: DTypeLike | None) -> TokenDtype | None:
    if dtype is None:
        return None
    stored_dtype: np.dtype[Any] = np.dtype(dtype)
    if stored_dtype.kind not in "iu":
        raise TypeError(f'dtype must be an integer type, such as "uint16", not {stored_dtype}')
    return stored_dtype


def _list_data_paths(pattern: str) -> list[str]:
    """Return the `.bin` and `.npy` files that `pattern` matches. An `.idx` file stands for its `.bin` file."""
    if is_url(pattern):
        raise ValueError("tokens memory-maps its files, so pattern cannot be a URL: download them first")
    pattern = os.path.expanduser(pattern)
    if not os.path.exists(pattern) and os.path.isfile(pattern + ".idx"):
        pattern += ".idx"
    paths = []
    for path in list_local_files([pattern]).paths:
        if path.endswith(".idx"):
            data_path = path.removesuffix(".idx") + ".bin"
            if not os.path.isfile(data_path):
                raise NoFilesError(f"there is no file {data_path!r} for the Megatron index {path!r}")
            paths.append(data_path)
        elif path.endswith(_SUFFIXES):
            paths.append(path)
        elif not os.path.isdir(pattern):
            raise ValueError(f"{path} is not a .bin, .npy or .idx file: use a pattern such as '*.bin'")
    if not paths:
        raise NoFilesError(f"there is no .bin or .npy file in {pattern!r}")
    return list(dict.fromkeys(paths))


def _find_index_path(data_path: str) -> str | None:
    index_path = data_path.removesuffix(".bin") + ".idx"
    if data_path.endswith(".bin") and os.path.isfile(index_path):
        return index_path
    return None


class _TokensOp(IndexedListedSourceOp, IndexedSampleOp):
    """Positions number the samples of all files in turn. `sample_counts` has an element for each file."""

    kind = "tokens"
    traits = IndexedSampleOp.traits | Trait.RUNS_WITH_NEXT_STAGE
    result_ownership = ResultOwnership.AS_INPUT  # samples never refer to a mapping
    sample_name = ""

    def __init__(self, files: list[TokenFile], listing: LocalListing, sample_counts: list[int]) -> None:
        self._files = files
        self._listing = listing
        self._sizes_hash = hash_values(*listing.get_sizes())
        self._file_starts = np.cumsum([0, *sample_counts])

    def count_samples(self) -> int:
        return int(self._file_starts[-1])

    def get_listing(self) -> LocalListing:
        return self._listing

    def count_earlier_samples(self, file_indices: IntArray) -> IntArray:
        earlier_counts: IntArray = self._file_starts[file_indices]
        return earlier_counts

    def get_signature(self, context: PlanContext) -> Signature:
        settings = {"sizes": f"{self._sizes_hash:016x}", "dtype": self._files[0].dtype.name}
        return super().get_signature(context) | self._listing.get_signature() | settings

    def get_identity(self) -> object:
        return [self._listing, [file.dtype.str for file in self._files]]

    def format_position(self, position: int) -> str:
        [(file, _, indices)] = self._group_by_file(np.array([position]))
        return f"{self.sample_name} {indices[0]} of {file.name}"

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._read_samples, RowKernel(self._read_sample))

    def _read_samples(self, positions: IntArray) -> Samples:
        raise NotImplementedError

    def _read_sample(self, position: int) -> object:
        [sample] = self._read_samples(np.array([position]))
        return sample

    def _group_by_file(self, positions: IntArray) -> Iterator[tuple[TokenFile, IntArray, IntArray]]:
        """Yield each file that has some of `positions`, their rows in `positions`, and their indices in the file."""
        file_indices = self._file_starts.searchsorted(positions, "right") - 1
        rows = file_indices.argsort(kind="stable")
        file_indices = file_indices[rows]
        sample_indices = positions[rows] - self._file_starts[file_indices]
        group_starts = np.flatnonzero(np.diff(file_indices, prepend=-1)).tolist()
        for start, stop in pairwise([*group_starts, len(rows)]):
            yield self._files[file_indices[start]], rows[start:stop], sample_indices[start:stop]


class _DocumentsOp(_TokensOp):
    sample_name = "document"

    def __init__(self, files: list[TokenFile], listing: LocalListing, index_paths: list[str]) -> None:
        super().__init__(files, listing, [file.count_documents() for file in files])
        self._index_listing = LocalListing(index_paths)

    def get_identity(self) -> object:
        return [super().get_identity(), self._index_listing]

    def _read_samples(self, positions: IntArray) -> Samples:
        documents: list[TokenArray | None] = [None] * len(positions)
        for file, rows, indices in self._group_by_file(positions):
            for row, document in zip(rows.tolist(), file.read_documents(indices), strict=True):
                documents[row] = document
        return documents


class _WindowsOp(_TokensOp):
    sample_name = "window"

    def __init__(self, files: list[TokenFile], listing: LocalListing, length: int, overlap: int) -> None:
        self._length = length
        self._overlap = overlap
        self._stride = length - overlap
        self._pool = _get_window_pool()
        window_counts = [max((file.token_count - overlap) // self._stride, 0) for file in files]
        super().__init__(files, listing, window_counts)

    def get_signature(self, context: PlanContext) -> Signature:
        return super().get_signature(context) | {"window_length": self._length, "overlap": self._overlap}

    def _read_samples(self, positions: IntArray) -> Samples:
        dtype = self._files[0].dtype.newbyteorder("=")
        matrix = Arena(self._pool).empty((len(positions), self._length), dtype)
        files = [
            FileWindows(file.map_tokens(), indices * self._stride, rows)
            for file, rows, indices in self._group_by_file(positions)
        ]
        gather_windows(files, matrix)
        return _Windows(matrix, len(positions))


class _WindowPool(SlabPool):
    """Reusable memory for windows. The page faults of new arrays would take a quarter of the time."""

    def __reduce__(self) -> tuple[object, ...]:
        return _get_window_pool, ()


_window_pools: WeakValueDictionary[int, _WindowPool] = WeakValueDictionary()


def _get_window_pool() -> _WindowPool:
    """Return the pool that all sources of this process share. It is freed with the last of them."""
    return _window_pools.setdefault(os.getpid(), _WindowPool(_MAX_SLAB_COUNT))


class _Windows(BatchColumns):
    """The rows of a new matrix, which nothing else refers to, so that batches can be views of it."""

    def __iter__(self) -> Iterator[object]:
        # A buffered view would keep the whole matrix in memory.
        return map(np.ndarray.copy, self.batch)

    def to_batches(self, ends: list[int], allocate: Allocator) -> list[object]:
        views = [self.batch[start:end] for start, end in pairwise([0, *ends])]
        if self.batch.flags.owndata and len(views) > 1:
            # The matrix is not in a slab, so the pool's limit doesn't bound what retained views keep.
            return [view.copy() for view in views]
        return views
