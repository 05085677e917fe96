"""`arrow`: Arrow IPC files and streams."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

from pipeline.extension import (
    IntArray,
    Options,
    Pipeline,
    PlanContext,
    SavedStage,
    Signature,
    UnsupportedChangeError,
    require_optional,
)
from stages.formats.base import Block, Cursor, Format
from stages.formats.index.options import pop_index_options
from stages.formats.input_file import InputFile
from stages.formats.scan import scan_listing
from stages.stage_function import stage_function
from stages.storage.cache_options import CacheDirectoryArgument, add_file_cache
from stages.storage.discovery import list_files
from stages.storage.job_output import exclude_job_metadata, split_path
from stages.storage.listed_source import ListedSourceOp
from stages.storage.listing import Listing, StorageOptions
from stages.storage.paths import NoFilesError, Pattern, normalize_patterns
from stages.tables.table import TableOp

_HUGGING_FACE_METADATA_NAMES = ("state.json", "dataset_info.json")


@stage_function
def arrow(
    pattern: Pattern,
    storage_options: StorageOptions = None,
    *,
    cache_directory: CacheDirectoryArgument = None,
    cache_bytes: int | None = None,
    index: bool = False,
    index_directory: str | os.PathLike[str] | None = None,
) -> Pipeline[dict[str, Any]]:
    """Read each row of Arrow IPC files or streams as a dict. Values are converted as by `parquet`.

    Local files are memory-mapped and have random access. Compressed buffers, which Feather has by default,
    and the string view columns that Polars writes are loaded into memory. Remote files are read in sequence.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. In the directory of a
            saved Hugging Face dataset, the metadata and `cache-*` files are ignored.
        storage_options: The arguments for fsspec's file system, if the files are remote.
        cache_directory: A local directory that keeps downloaded files, for all processes of the machine.
        cache_bytes: The total size at which that directory stops admitting files.
        index: Count the rows of remote files, for `len` and a balanced `shard`. Local files need no index.
        index_directory: Where the counts are stored. By default, the user's cache directory.

    Raises:
        ModuleNotFoundError: pyarrow, from the `tables` extra, is not installed.
        FileNotFoundError: `pattern` matches no file.
        ValueError: A local file is not in an Arrow IPC format or has other columns than the first, or
            `pattern` matches all splits of a Hugging Face `DatasetDict`.
        StageError: During iteration, a local file has changed since this call.

    Example:
        >>> import pyarrow as pa
        >>> import stages as st
        >>> from pipeline import Loader
        >>> rows = pa.table({"id": [1, 2, 3]})
        >>> with pa.ipc.new_file("ids.arrow", rows.schema) as writer:
        ...     writer.write_table(rows)
        >>> list(Loader(st.arrow("ids.arrow") | st.skip(1) | st.batch(2)))
        [{'id': array([2, 3])}]
    """
    require_optional("pyarrow", "tables")
    index_options = pop_index_options({"index": index, "index_directory": index_directory})
    patterns = normalize_patterns(pattern)
    listing = exclude_job_metadata(
        list_files(patterns, storage_options), patterns, is_table=True, keeps_empty_markers=False
    )
    listing = _exclude_hugging_face_metadata(listing)
    listing = add_file_cache(listing, cache_directory, cache_bytes)
    if listing.is_remote:
        return scan_listing(_ArrowFormat(), listing, patterns, Options(), index_options)
    return Pipeline(_MappedArrowOp(listing))


def _exclude_hugging_face_metadata(listing: Listing) -> Listing:
    names = [split_path(path)[-1] for path in listing.paths]
    if "dataset_dict.json" in names:
        directory = posixpath.dirname(listing.get_name(names.index("dataset_dict.json")))
        raise ValueError(
            f"{directory} has several splits: pass the directory of one, such as {directory}/train"
        )
    if set(names).isdisjoint(_HUGGING_FACE_METADATA_NAMES):
        return listing
    paths = [
        path
        for path, name in zip(listing.paths, names, strict=True)
        if name not in _HUGGING_FACE_METADATA_NAMES and not name.startswith("cache-")
    ]
    if not paths:
        raise NoFilesError(f"there is no Arrow file beside {listing.get_name(0)}")
    return listing.select_paths(paths)


class _MappedArrowOp(ListedSourceOp, TableOp):
    kind = "arrow"
    has_sizes = False

    def __init__(self, listing: Listing) -> None:
        from stages.tables.ipc_reader import MappedFiles  # imports pyarrow

        paths = map(listing.get_local_path, range(len(listing.paths)))
        super().__init__(MappedFiles(list(filter(None, paths))))
        self._listing = listing

    def get_signature(self, context: PlanContext) -> Signature:
        return super().get_signature(context) | self._listing.get_signature()

    def get_listing(self) -> Listing:
        return self._listing

    def validate_earlier_files(self, file_indices: IntArray, saved: SavedStage) -> None:
        raise UnsupportedChangeError("arrow maps its local files as one table")

    def get_identity(self) -> object:
        return self._listing


class _ArrowFormat(Format):
    """A record is a row. The cursor is the index of a record batch's first row."""

    kind = "arrow"
    position_unit = "row"

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        from stages.tables.ipc_reader import read_ipc_blocks  # imports pyarrow

        return read_ipc_blocks(file, cursor)
