"""Reading the two Arrow IPC formats: files, which have a footer, and streams."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.extension import IntArray, format_exception
from stages.formats.arrow import pa
from stages.formats.arrow.table import ArrowTable
from stages.formats.arrow.types import describe_types, normalize_schema, replace_view_columns
from stages.formats.base import Block, Cursor
from stages.formats.change_detector import FileVersion, check_mapped_file, read_file_version
from stages.formats.column_names import require_columns
from stages.formats.input_file import InputFile
from stages.tables.record_batches import RecordBatches

_FILE_MAGIC = b"ARROW1"


class MappedFiles(RecordBatches):
    """The rows of local files. It is pickled as their paths, so that each worker maps them itself.

    `versions` are those of the files when the pipeline was built. The default is the current ones.
    """

    def __init__(self, paths: list[str], versions: list[FileVersion] | None = None) -> None:
        self._paths = paths
        self._versions = versions or list(map(read_file_version, paths))
        self._is_mapped = False
        if versions is None:  # a worker maps them on its first read, where a failure is a StageError
            self._map_files()

    def __reduce__(self) -> tuple[type[MappedFiles], tuple[list[str], list[FileVersion]]]:
        return MappedFiles, (self._paths, self._versions)

    def __len__(self) -> int:
        self._map_files()
        return super().__len__()

    def read_rows(self, positions: IntArray) -> ArrowTable:
        """Return a copy of the rows at `positions`. Raise OSError if one of their files has changed."""
        self._map_files()
        if not len(positions):
            return super().read_rows(positions)
        file_indices = np.unique(self._file_end_positions.searchsorted(positions, "right")).tolist()
        self._check_files(file_indices)  # reading a truncated file would raise SIGBUS
        # A slice of the mapping would change with the file while a later stage buffers it.
        batch = pa.concat_batches(super().read_rows(positions).to_table().to_batches())
        self._check_files(file_indices)
        return ArrowTable(pa.Table.from_batches([batch]))

    def _map_files(self) -> None:
        if self._is_mapped:
            return
        paths = self._paths
        self._check_files(range(len(paths)))
        schema, batches = _map_file(paths[0])
        row_counts = [sum(map(len, batches))]
        for path in paths[1:]:
            file_schema, file_batches = _map_file(path)
            if not file_schema.equals(schema):
                raise ValueError(
                    f"{path} has the columns {_format_schema(file_schema)}, and {paths[0]} has "
                    f"{_format_schema(schema)}: create one source for each schema"
                )
            batches += file_batches
            row_counts.append(sum(map(len, file_batches)))
        super().__init__(schema, batches)
        self._file_end_positions = np.cumsum(row_counts)
        self._is_mapped = True

    def _check_files(self, file_indices: Iterable[int]) -> None:
        for file_index in file_indices:
            check_mapped_file(self._paths[file_index], self._versions[file_index])


def read_ipc_blocks(file: InputFile, cursor: Cursor) -> Iterator[Block]:
    """Yield a block for each record batch from `cursor` on."""
    [first_row] = cursor or (0,)
    is_file_format = file.first_bytes.startswith(_FILE_MAGIC)
    source = file.raw if is_file_format else file.open_stream()
    stored_schema, batches = _open_batches(source, is_file_format=is_file_format)
    schema = normalize_schema(stored_schema)
    column_types = dict(pair for field in schema for pair in describe_types(field.name, field.type))
    row_index = 0
    for batch in batches:
        if row_index >= first_row and batch.num_rows:
            batch.validate(full=True)
            records = ArrowTable(pa.Table.from_batches([replace_view_columns(batch)]).cast(schema))
            positions = np.arange(row_index, row_index + batch.num_rows)
            yield Block((row_index,), records, positions, batch.nbytes, column_types)
        row_index += batch.num_rows


def _map_file(path: str) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    # The buffer keeps the mapping alive without the file descriptor.
    with pa.memory_map(path) as file:
        contents = file.read_buffer()
    try:
        is_file_format = contents[: len(_FILE_MAGIC)].to_pybytes() == _FILE_MAGIC
        schema, batch_iterator = _open_batches(contents, is_file_format=is_file_format)
        batches = list(batch_iterator)
        for batch in batches:
            batch.validate()  # of buffer sizes only: checking the values would read the whole file
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(
            f"can't read {path} as an Arrow IPC file or stream: {format_exception(error)}"
        ) from error
    return schema, batches


def _open_batches(source: Any, *, is_file_format: bool) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_file_format:
        reader = pa.ipc.open_file(source, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(source, options=options)
        batches = reader
    require_columns(reader.schema.names, reader.schema.names, "rename all but one")
    return reader.schema, iter(batches)


def _format_schema(schema: pa.Schema) -> str:
    return str(pa.struct(list(schema))).removeprefix("struct")
