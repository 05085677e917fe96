"""`parquet(filters=)`: skipping partitions and row groups, and selecting the matching rows of the others."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from stages.formats.arrow import pa
from stages.formats.arrow.expressions import Predicate
from stages.formats.arrow.partitions import make_partition_scalar
from stages.formats.arrow.table import ArrowTable
from stages.formats.base import Block, Cursor, count_block_records
from stages.formats.input_file import InputFile
from stages.formats.parquet_reader import (
    count_parquet_rows,
    list_row_groups,
    read_parquet_blocks,
    read_parquet_schema,
)
from stages.formats.preview import read_first_file
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning, PartitionValue


class ParquetFilter:
    """Reads the rows that match `filters`, which has one of the forms that `parquet` accepts."""

    def __init__(self, filters: object) -> None:
        self.predicate = Predicate(_convert_to_expression(filters))
        # The first readable file's schema, with the partition columns. pyarrow needs it to bind the expression.
        self._schema: pa.Schema | None = None
        self._matches_by_partition: dict[tuple[PartitionValue, ...], bool] = {}

    def inspect_files(self, listing: Listing, partitioning: Partitioning) -> None:
        """Read the columns of the files. Raise ValueError or TypeError if the predicate does not fit them."""
        schema = read_first_file(listing, partitioning, read_parquet_schema)
        if schema is None:
            return
        self._schema = schema
        try:
            self.predicate.find_matches(schema.empty_table(), schema.names)
        except pa.ArrowException as error:
            # A column without values has the null type in this file only.
            if pa.null() not in schema.types:
                raise ValueError(f"filters={self.predicate.text} does not fit the columns: {error}") from None

    def read_blocks(self, file: InputFile, cursor: Cursor, columns: list[str] | None) -> Iterator[Block]:
        """Yield the matching rows of `file` from `cursor` on. Positions count unmatched rows too."""
        if not self.can_match_partition(file.partition_values):
            return
        read_columns = None
        if columns and self._schema:
            read_columns = list(dict.fromkeys(columns + self.predicate.select_names(self._schema.names)))
        with closing(read_parquet_blocks(file, cursor, read_columns, self._select_row_groups)) as blocks:
            for block in blocks:
                if not isinstance(block.records, ArrowTable):  # a corrupt record
                    yield block
                    continue
                table = block.records.to_table()
                indices = self.predicate.find_matches(table, table.column_names)
                if not len(indices):
                    continue
                records = ArrowTable(table.select(columns or table.column_names)).take(indices)
                nbytes = block.nbytes * len(indices) // table.num_rows
                yield block._replace(records=records, positions=block.positions[indices], nbytes=nbytes)

    def count_matches(self, file: InputFile, columns: list[str] | None) -> int:
        """Return the number of records that `read_blocks` yields. Only the predicate's columns are decoded."""
        if not self.can_match_partition(file.partition_values):
            return 0
        if not file.compression and self._schema:  # a compressed file would be decompressed twice
            count_parquet_rows(file, columns)  # raises for a missing column, as `read_blocks` does
            columns = self.predicate.select_names(self._schema.names) or columns
        return count_block_records(file, self.read_blocks(file, (), columns))

    def can_match_partition(self, partition_values: Mapping[str, PartitionValue]) -> bool:
        """Return whether a row of a file with `partition_values` may match."""
        if not partition_values or self._schema is None:
            return True
        key = tuple(partition_values.values())
        if key not in self._matches_by_partition:
            self._matches_by_partition[key] = self._evaluate_partition(partition_values)
        return self._matches_by_partition[key]

    def _evaluate_partition(self, partition_values: Mapping[str, PartitionValue]) -> bool:
        guarantee = pc.scalar(True)
        for name, value in partition_values.items():
            if value.text is None:
                continue  # the file may store the column instead
            guarantee &= pc.field(name) == make_partition_scalar(value, pa.int32())
        with suppress(pa.ArrowException):
            # pyarrow simplifies an expression only for a dataset. It does not open the path.
            dataset = ds.FileSystemDataset.from_paths(
                ["unused"], self._schema, ds.ParquetFileFormat(), pyarrow.fs.LocalFileSystem(), [guarantee]
            )
            return bool(list(dataset.get_fragments(self.predicate.expression)))
        return True

    def _select_row_groups(self, metadata: pq.FileMetaData) -> Sequence[int]:
        """Return the indices of the row groups whose statistics allow a match."""
        # Without statistics that pyarrow can use, the predicate is still evaluated on each row.
        with suppress(pa.ArrowException):
            footer = pa.BufferOutputStream()
            metadata.write_metadata_file(footer)
            fragment = ds.ParquetFileFormat().make_fragment(footer.getvalue())
            subset = fragment.subset(self.predicate.expression, self._schema)
            return [group.id for group in subset.row_groups]
        return list_row_groups(metadata)


def _convert_to_expression(filters: object) -> pc.Expression:
    if isinstance(filters, pc.Expression):
        return filters
    message = (
        f'filters must be a pyarrow expression or a list such as [("year", ">=", 2024)], not {filters!r}'
    )
    if not isinstance(filters, list):
        raise TypeError(message)
    try:
        return pq.filters_to_expression(filters)
    except (ValueError, TypeError, IndexError, pa.ArrowException) as error:
        raise ValueError(f"{message}: {error}") from None
