"""`Columns` backed by an Arrow table."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Self

import numpy as np

from pipeline.extension import Allocator, IntArray, RowLog, Samples
from stages.collation.padding import PaddableColumns, Padder
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import has_numpy_dtype, make_index_array, take_rows
from stages.formats.arrow.batches import collate_table
from stages.formats.arrow.matrix_table import MatrixTable, Table, concat_tables, to_arrow_table
from stages.formats.arrow.padding import collate_padded_columns
from stages.formats.arrow.row_log import ArrowRowLog, can_store_schema
from stages.formats.arrow.rows import convert_array, zip_to_dicts


class ArrowTable(PaddableColumns):
    """The rows `row_indices` of `table`, as dicts.

    Numbers are numpy scalars and lists of numbers are arrays, unless `use_python_types` is set.
    """

    def __init__(
        self, table: Table, use_python_types: bool = False, row_indices: range | None = None
    ) -> None:
        self._table = table
        self._use_python_types = use_python_types
        # Slicing is lazy: it costs a call for each column, and most slices are only sliced again.
        if row_indices is None:
            row_indices = range(table.num_rows)
        self._row_indices = row_indices

    @property
    def nbytes(self) -> int:
        return int(self._table.nbytes * len(self) // max(self._table.num_rows, 1))

    @property
    def use_python_types(self) -> bool:
        return self._use_python_types

    @property
    def column_names(self) -> list[str]:
        if isinstance(self._table, MatrixTable):
            return self._table.layout.names
        names: list[str] = self._table.column_names
        return names

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self._table, self._use_python_types, self._row_indices[rows])

    def __iter__(self) -> Iterator[dict[str, object]]:
        table = self.to_table()
        for batch in table.to_batches():
            if self._use_python_types:
                columns = [array.to_pylist() for array in batch.columns]
            else:
                columns = list(map(convert_array, batch.columns))
            yield from zip_to_dicts(table.column_names, columns, batch.num_rows)

    def __reduce__(self) -> tuple[Callable[[bytes, bool], ArrowTable], tuple[bytes, bool]]:
        # Arrow's own pickle of a slice contains the whole table.
        table = self.to_table()
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return _deserialize_table, (sink.getvalue().to_pybytes(), self._use_python_types)

    def to_batches(self, ends: list[int], allocate: Allocator) -> Samples | None:
        table = self.get_stored_table()
        bounds = list(pairwise([0, *ends]))
        if isinstance(table, MatrixTable):
            return table.collate(bounds, allocate)
        return collate_table(table, bounds, allocate)

    def to_padded_batches(
        self, ends: list[int], allocate: Allocator, padder: Padder
    ) -> list[dict[str, object]] | None:
        return collate_padded_columns(self.to_table(), list(pairwise([0, *ends])), allocate, padder)

    def find_null_batch(self, ends: list[int]) -> tuple[int, str] | None:
        table = self.to_table()
        nullable_columns = [
            (name, column)
            for name, column in zip(table.column_names, table.columns, strict=True)
            if column.null_count and has_numpy_dtype(column.type)
        ]
        for start, end in pairwise([0, *ends]):
            for name, column in nullable_columns:
                if column[start:end].null_count == end - start:
                    return start, name
        return None

    def take(self, rows: IntArray) -> Samples:
        if not len(self._table.schema):  # `Table.take` would lose the row count
            return super().take(rows)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"rows must be between 0 and {len(self) - 1}")
        try:
            table = self.get_stored_table()
            if isinstance(table, MatrixTable):
                return self.with_table(table.take(rows))
            return self.with_table(take_rows(table, rows))
        except pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowCapacityError:
            # Some types have no kernel, and joined chunks can overflow their offsets or dictionary indices.
            return super().take(rows)

    def concat(self, others: Sequence[Samples]) -> Self | None:
        tables = [self.get_stored_table()]
        for other in others:
            table = self._unwrap_same_layout(other)
            if table is None:
                return None
            tables.append(table)
        return self.with_table(concat_tables(tables))

    def make_row_log(self) -> RowLog | None:
        schema = self._table.schema
        if not can_store_schema(schema):
            return None
        # Even an empty slice would keep this table's buffers alive.
        template = self.with_table(pa.Table.from_batches([], schema))
        return ArrowRowLog(schema, template._unwrap_same_layout, template.with_table)

    def _unwrap_same_layout(self, other: Samples) -> Table | None:
        """Return the table of `other` if it has the same schema and conversion of values as these rows."""
        if not isinstance(other, ArrowTable) or other._use_python_types != self._use_python_types:
            return None
        if other._table.schema != self._table.schema:
            return None
        return other.get_stored_table()

    def to_table(self) -> pa.Table:
        """Return exactly these rows as a pyarrow table."""
        return to_arrow_table(self.get_stored_table())

    def select_columns(self, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` of these rows as a pyarrow table."""
        table = self.get_stored_table()
        if isinstance(table, MatrixTable):
            return table.select_columns(names)
        return table.select(names)

    def get_stored_table(self) -> Table:
        """Return exactly these rows, without converting a `MatrixTable`."""
        rows = self._row_indices
        if rows == range(self._table.num_rows):
            return self._table
        if not rows:
            return self._table.slice(0, 0)
        if rows.step == 1 or len(rows) == 1:
            return self._table.slice(rows.start, len(rows))
        indices = np.arange(rows.start, rows.stop, rows.step)
        if isinstance(self._table, MatrixTable):
            return self._table.take(indices)
        return self._table.take(make_index_array(indices))

    def with_table(self, table: Table) -> Self:
        """Return all rows of `table`, with the same conversion of values as these rows."""
        return type(self)(table, self._use_python_types)


def _deserialize_table(ipc_stream: bytes, use_python_types: bool) -> ArrowTable:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return ArrowTable(pa.ipc.open_stream(ipc_stream, options=options).read_all(), use_python_types)
