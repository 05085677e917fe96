"""Opens a Parquet file: reads its footer, and chooses the options of pyarrow's reader."""

import base64
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, TYPE_CHECKING

from pipeline.extension import import_optional
from stages.formats.arrow import pa
from stages.formats.input_file import InputFile
from stages.storage.remote.stream import RemoteStream

if TYPE_CHECKING:
    import pyarrow.parquet as pq
else:
    pq = import_optional("pyarrow.parquet", "tables")

_MAX_UNBUFFERED_GROUP_BLOCK_COUNT = 4
_MIN_COLUMN_BUFFER_BYTES = 64 * 2**10
_MAX_COLUMN_BUFFER_BYTES = 8 * 2**20
_REMOTE_BUFFER_BLOCK_COUNT = 16  # the size of the buffers of all columns together, in blocks

# Returns the ascending indices of the row groups to read.
type RowGroupSelector = Callable[[pq.FileMetaData], Sequence[int]]


def prepare_reader(
    file: InputFile,
    stack: ExitStack,
    columns: list[str] | None,
    first_group_index: int,
    select_groups: RowGroupSelector,
) -> tuple[Callable[[], pq.ParquetFile], list[int]]:
    """Read the footer of `file`, and return a function that creates a reader and the row groups to read.

    Readers do not pre-buffer: a pyarrow thread that reads a Python file at exit hangs or aborts.
    """
    source: IO[bytes] | io.IOBase = file.raw
    if file.compression:  # the footer is read first, and a compressed stream has no random access
        source = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file.open_stream(), source)
    elif file.local_path:
        source = stack.enter_context(pa.OSFile(file.local_path))
    try:
        metadata = pq.read_metadata(source)
    except pa.ArrowInvalid as error:
        file_size = source.tell() if file.compression else file.raw.seek(0, os.SEEK_END)
        raise ValueError(
            f"the file ends at byte {file_size}, and is truncated or not Parquet: {error}"
        ) from error
    group_indices = [index for index in select_groups(metadata) if index >= first_group_index]
    if isinstance(source, RemoteStream):
        source = source.select_ranges(_list_chunk_ranges(metadata, columns, group_indices))
    make_reader = partial(
        pq.ParquetFile,
        source,
        metadata=metadata,
        buffer_size=_choose_column_buffer_bytes(file, metadata),
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=_choose_int96_unit(metadata),
    )
    return make_reader, group_indices


def has_microsecond_int96(stream: io.BufferedReader) -> bool:
    """Return whether the file has INT96 timestamps that are read as microseconds."""
    try:
        metadata = pq.read_metadata(stream)
    except pa.ArrowInvalid:  # a compressed or corrupt file
        return False
    return _has_int96(metadata) and _choose_int96_unit(metadata) == "us"


def _has_int96(metadata: pq.FileMetaData) -> bool:
    columns = map(metadata.schema.column, range(metadata.num_columns))
    return any(column.physical_type == "INT96" for column in columns)


def _choose_int96_unit(metadata: pq.FileMetaData) -> str:
    """Return "us", as Spark does, unless the writer recorded "ns", which overflows after the year 2262."""
    stored_schema = (metadata.metadata or {}).get(b"ARROW:schema")
    if stored_schema and _has_int96(metadata):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored_schema)))
        if set(re.findall(r"timestamp\[(\w+)", " ".join(map(str, schema.types)))) == {"ns"}:
            return "ns"
    return "us"


def list_column_indices(metadata: pq.FileMetaData, columns: list[str] | None) -> list[int]:
    """Return the indices of the leaf columns that belong to `columns`."""
    column_indices = []
    for column_index in range(metadata.num_columns):
        path = metadata.schema.column(column_index).path + "."
        if columns is None or any(path.startswith(name + ".") for name in columns):
            column_indices.append(column_index)
    return column_indices


def get_max_group_bytes(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return max((int(group.total_byte_size) for group in groups), default=0)


def _list_chunk_ranges(
    metadata: pq.FileMetaData, columns: list[str] | None, group_indices: list[int]
) -> list[range]:
    """Return the byte ranges of the column chunks that will be read."""
    column_indices = list_column_indices(metadata, columns)
    ranges = []
    for group_index in group_indices:
        group = metadata.row_group(group_index)
        for chunk in map(group.column, column_indices):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            ranges.append(range(start, start + chunk.total_compressed_size))
    return ranges


def _choose_column_buffer_bytes(file: InputFile, metadata: pq.FileMetaData) -> int:
    """Return the read buffer size of each column. Without a buffer, pyarrow reads whole column chunks."""
    if file.local_path:
        is_small = get_max_group_bytes(metadata) <= _MAX_UNBUFFERED_GROUP_BLOCK_COUNT * file.block_bytes
        return 0 if is_small else _MIN_COLUMN_BUFFER_BYTES
    buffer_bytes = _REMOTE_BUFFER_BLOCK_COUNT * file.block_bytes // max(int(metadata.num_columns), 1)
    return min(max(buffer_bytes, _MIN_COLUMN_BUFFER_BYTES), _MAX_COLUMN_BUFFER_BYTES)
