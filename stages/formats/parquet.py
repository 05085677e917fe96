"""The `parquet` source. Its cursor is (row group index, index of that group's first row)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from pipeline.extension import Pipeline, require_optional
from stages.formats.base import BLOCK_BYTES, Block, Cursor, Format, RecordCount, RowGroups
from stages.formats.column_names import validate_column_names
from stages.formats.input_file import InputFile
from stages.formats.scan import FileKeywords, make_file_source
from stages.stage_function import stage_function
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning, PartitionValue
from stages.storage.paths import Pattern

if TYPE_CHECKING:
    from pyarrow.compute import Expression

    from stages.formats.parquet_filter import ParquetFilter


@stage_function
def parquet(
    pattern: Pattern,
    columns: Sequence[str] | None = None,
    filters: Expression | list[Any] | None = None,
    **options: Unpack[FileKeywords],
) -> Pipeline[dict[str, Any]]:
    """Read each row of Parquet files as a dict.

    Numbers keep their dtype, a null is None, a list of numbers is an array and a struct is a dict.
    Directories such as `year=2024` below `pattern` add int32 or string columns.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them.
        columns: The columns to read, in output order. By default, all of them.
        filters: Keeps the rows that match a `pyarrow.compute.Expression`, all of a list of tuples such
            as `("year", ">=", 2024)`, or one of several such lists. It may read any column. Partitions
            and row groups that can't match are skipped.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for row counts.

    Raises:
        ModuleNotFoundError: pyarrow, from the `tables` extra, is not installed.
        FileNotFoundError: `pattern` matches no file.
        TypeError: `columns` is not a list of strings, or `filters` is not a list or a boolean expression.
        ValueError: `columns` is empty or has duplicates, or `filters` is malformed or does not fit the
            columns of the first file.
        StageError: During iteration, a file is corrupt, lacks one of `columns`, or has another type for a
            column than earlier files.

    Example:
        >>> import tempfile
        >>> import pyarrow.parquet
        >>> import stages as st
        >>> from pipeline import Loader
        >>> table = pyarrow.table({"id": [1, 2], "text": ["a", "b"]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     pyarrow.parquet.write_table(table, f"{directory}/a.parquet")
        ...     list(Loader(st.parquet(f"{directory}/*.parquet", columns=["id"]) | st.batch(2)))
        [{'id': array([1, 2])}]
    """
    require_optional("pyarrow", "tables")
    row_filter = None
    if filters is not None:
        from stages.formats.parquet_filter import ParquetFilter  # imports pyarrow

        row_filter = ParquetFilter(filters)
    parquet_format = ParquetFormat(validate_column_names("columns", columns), row_filter)
    return make_file_source(parquet_format, pattern, **options)


class ParquetFormat(Format):
    """A record is a row of an Arrow table."""

    kind = "parquet"
    position_unit = "row"
    is_table = True
    accepts_empty_files = False
    index_reads_whole_files = False
    has_row_groups = True

    def __init__(self, columns: list[str] | None, row_filter: ParquetFilter | None = None) -> None:
        self._columns = columns
        self._row_filter = row_filter
        self.reads_whole_files = columns is None and row_filter is None
        self.has_consecutive_positions = row_filter is None

    def inspect_files(self, listing: Listing, partitioning: Partitioning) -> None:
        if self._row_filter:
            self._row_filter.inspect_files(listing, partitioning)

    def get_settings(self) -> dict[str, object]:
        if self._row_filter:
            return {"columns": self._columns, "filters": self._row_filter.predicate.get_identity()}
        return {"columns": self._columns}

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        """Release 0.1.0 cached INT96 timestamps in nanoseconds, which overflow. Only the first file is checked."""
        from stages.formats.parquet_file import has_microsecond_int96  # imports pyarrow

        with listing.open_file(0, BLOCK_BYTES) as stream:
            return not has_microsecond_int96(stream)

    def can_match_partition(self, partition_values: Mapping[str, PartitionValue]) -> bool:
        return self._row_filter is None or self._row_filter.can_match_partition(partition_values)

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        from stages.formats.parquet_reader import read_parquet_blocks  # imports pyarrow

        if self._row_filter:
            return self._row_filter.read_blocks(file, cursor, self._columns)
        return read_parquet_blocks(file, cursor, self._columns)

    def read_row_groups(self, file: InputFile) -> RowGroups | None:
        from stages.formats.parquet_reader import read_parquet_row_groups  # imports pyarrow

        return read_parquet_row_groups(file, self._columns)

    def count_records(self, file: InputFile) -> RecordCount:
        from stages.formats.parquet_reader import count_parquet_rows  # imports pyarrow

        if self._row_filter:
            return RecordCount(self._row_filter.count_matches(file, self._columns))
        return RecordCount(count_parquet_rows(file, self._columns))
