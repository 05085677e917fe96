"""Reads one Parquet file with pyarrow, in blocks that may be smaller than a row group."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, starmap
from typing import TYPE_CHECKING

import numpy as np

from pipeline.extension import format_exception
from stages.formats.arrow import pa
from stages.formats.arrow.partitions import add_constant_columns, make_partition_scalar
from stages.formats.arrow.table import ArrowTable
from stages.formats.arrow.types import describe_types, normalize_schema, normalize_type
from stages.formats.base import Block, Cursor, RowGroups, make_error_block
from stages.formats.column_names import require_columns
from stages.formats.input_file import InputFile
from stages.formats.parallel_map import map_in_threads
from stages.formats.parquet_decoding import (
    MAX_PARALLEL_GROUP_BYTES,
    choose_fixed_block_rows,
    choose_parallelism,
    decode_first_blocks,
    iter_record_batches,
)
from stages.formats.parquet_file import RowGroupSelector, list_column_indices, prepare_reader

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# A column's decoder holds a page, and needs buffers and blocks of a minimum size to be fast. This estimate limits
# how many row groups are interleaved, so a change would break saved states.
_MAX_PAGE_BYTES = 2**20
_COLUMN_OVERHEAD_BYTES = 192 * 2**10


def list_row_groups(metadata: pq.FileMetaData) -> Sequence[int]:
    return range(metadata.num_row_groups)


def read_parquet_schema(file: InputFile) -> pa.Schema:
    """Return the columns of the blocks of `file`, including its partition columns."""
    with ExitStack() as stack:
        schema = normalize_schema(_open_footer(file, stack).schema_arrow)
    for name, scalar in _make_constants(file, schema).items():
        schema = schema.append(pa.field(name, scalar.type))
    return schema


def count_parquet_rows(file: InputFile, columns: list[str] | None) -> int:
    """Return the row count in the footer of `file`. Raise ValueError if it lacks one of `columns`."""
    with ExitStack() as stack:
        reader = _open_footer(file, stack)
        _select_schema(reader.schema_arrow, columns, list(_make_constants(file, reader.schema_arrow)))
        groups = map(reader.metadata.row_group, list_row_groups(reader.metadata))
        return sum(int(group.num_rows) for group in groups)


def read_parquet_row_groups(file: InputFile, columns: list[str] | None) -> RowGroups | None:
    """Return the row groups of `file`, or None if the whole file is compressed."""
    if file.compression:
        return None
    with ExitStack() as stack:
        metadata = _open_footer(file, stack).metadata
    starts = list(_iter_group_starts(metadata, 0, 0, set(list_row_groups(metadata))))
    starts = [start for start in starts if metadata.row_group(start[0]).num_rows]
    if not starts:
        return None
    chunks = map(metadata.row_group(starts[0][0]).column, list_column_indices(metadata, columns))
    page_sizes = [min(chunk.total_uncompressed_size, _MAX_PAGE_BYTES) for chunk in chunks]
    decoder_bytes = sum(page_sizes) + len(page_sizes) * _COLUMN_OVERHEAD_BYTES
    return RowGroups(list(starts), [row_index for _, row_index in starts], decoder_bytes)


def read_parquet_blocks(
    file: InputFile,
    cursor: Cursor,
    columns: list[str] | None,
    select_groups: RowGroupSelector = list_row_groups,
) -> Generator[Block]:
    """Yield the blocks from `cursor` on. An error loses the rest of its row group, as one corrupt record."""
    with ExitStack() as stack:
        first_group_index, first_row_index = cursor or (0, 0)
        make_reader, group_indices = prepare_reader(file, stack, columns, first_group_index, select_groups)
        reader = make_reader()
        constants = _make_constants(file, reader.schema_arrow)
        schema = _select_schema(reader.schema_arrow, columns, list(constants))
        stored_columns = columns and schema.names
        column_types: dict[str, str] = {}
        for field in schema:
            column_types.update(describe_types(field.name, field.type))
        fixed_block_rows = choose_fixed_block_rows(schema, file.block_bytes)
        parallelism = choose_parallelism(file, reader.metadata, len(schema), fixed_block_rows is not None)
        block_bytes = MAX_PARALLEL_GROUP_BYTES if parallelism == "groups" else file.block_bytes

        def iter_group_blocks(group_index: int, row_index: int) -> Iterator[Block]:
            cursor = (group_index, row_index)
            group_end = row_index + reader.metadata.row_group(group_index).num_rows
            # A reader has one batch size, so concurrent row groups cannot share it.
            group_reader = make_reader() if parallelism == "groups" else reader
            batches = iter_record_batches(
                group_reader,
                group_index,
                stored_columns,
                fixed_block_rows,
                block_bytes,
                use_threads=parallelism == "columns",
            )
            try:
                for batch in batches:
                    records = ArrowTable(add_constant_columns(_make_table(batch, schema), constants, columns))
                    row_indices = np.arange(row_index, row_index + len(records))
                    yield Block(cursor, records, row_indices, batch.nbytes, column_types)
                    row_index += len(records)
                if row_index != group_end:
                    raise OSError("the row group has fewer rows than the file's footer declares")
            except (OSError, pa.ArrowException) as cause:
                error = ValueError(
                    f"cannot read rows {row_index} to {group_end - 1}, in row group {group_index}: "
                    f"{format_exception(cause)}"
                )
                error.__cause__ = cause
                yield make_error_block(cursor, row_index, error)

        group_starts = _iter_group_starts(
            reader.metadata, first_group_index, first_row_index, set(group_indices)
        )
        groups: Iterator[Iterator[Block]] = starmap(iter_group_blocks, group_starts)
        if parallelism == "groups":
            groups = stack.enter_context(closing(map_in_threads(decode_first_blocks, groups)))
        yield from chain.from_iterable(groups)


def _open_footer(file: InputFile, stack: ExitStack) -> pq.ParquetFile:
    """Return a reader for the metadata of `file` only: no row group is selected for download."""
    make_reader, _ = prepare_reader(
        file, stack, columns=None, first_group_index=0, select_groups=lambda _: []
    )
    return make_reader()


def _make_constants(file: InputFile, stored_schema: pa.Schema) -> dict[str, pa.Scalar]:
    """Return the value of each partition column that `file` does not store."""
    return {
        name: make_partition_scalar(value, pa.int32())
        for name, value in file.partition_values.items()
        if name not in stored_schema.names
    }


def _iter_group_starts(
    metadata: pq.FileMetaData, first_group_index: int, row_index: int, selected_indices: set[int]
) -> Iterator[tuple[int, int]]:
    """Yield the index and first row of each selected row group. Group `first_group_index` starts at `row_index`."""
    for group_index in range(first_group_index, metadata.num_row_groups):
        if group_index in selected_indices:
            yield group_index, row_index
        row_index += metadata.row_group(group_index).num_rows


def _select_schema(
    file_schema: pa.Schema, columns: list[str] | None, partition_names: list[str]
) -> pa.Schema:
    """Return the schema of those of `columns` that the file stores."""
    names = columns or file_schema.names
    require_columns(names, [*file_schema.names, *partition_names], "select other columns with columns=")
    stored_names = [name for name in names if name not in partition_names]
    return pa.schema([(name, normalize_type(file_schema.field(name).type)) for name in stored_names])


def _make_table(batch: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    table = pa.Table.from_batches([batch.select(schema.names)])
    if table.schema != schema:
        table = table.cast(schema)
    table.validate(full=True)  # invalid UTF-8 would otherwise fail later, with no row number
    return table
