"""A table whose numeric columns are matrices. pyarrow needs a call and an allocation for each column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.extension import Allocator, IntArray
from stages.collation.layout import allocate_column
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import get_dtypes, take_rows
from stages.formats.arrow.batches import BatchBounds, collate_column, split_batches
from stages.formats.arrow.number_matrix import NumberMatrix, concat_matrices, stack_columns, to_column_major
from stages.formats.arrow.rows import zip_to_dicts
from stages.formats.arrow.table_layout import TableLayout, get_layout


@dataclass(frozen=True, slots=True)
class MatrixTable:
    """The rows of a table that has numeric columns. `schema`, `num_rows` and `nbytes` are as in pyarrow."""

    layout: TableLayout
    matrices: list[NumberMatrix]  # for each group of `layout`
    other_columns: pa.Table  # at `layout.other_indices`
    # The ascending indices of the rows of `matrices` that belong to the table, or None for all rows.
    # The next copy of the values applies it, which saves a pass after a filter.
    selection: IntArray | None = None

    @property
    def schema(self) -> pa.Schema:
        return self.layout.schema

    @property
    def num_rows(self) -> int:
        if self.selection is None:
            return int(self.matrices[0].values.shape[1])
        return len(self.selection)

    @property
    def nbytes(self) -> int:
        arrays = [array for matrix in self.matrices for array in matrix if array is not None]
        return int(self.other_columns.nbytes + sum(array.nbytes for array in arrays))

    def slice(self, start: int, row_count: int) -> MatrixTable:
        rows = slice(start, start + row_count)
        other_columns = self.other_columns.slice(start, row_count)
        if self.selection is not None:
            return replace(self, other_columns=other_columns, selection=self.selection[rows])
        return MatrixTable(self.layout, [matrix.slice_rows(rows) for matrix in self.matrices], other_columns)

    def take(self, rows: IntArray) -> MatrixTable:
        """Return the rows at the indices `rows`, which must be in bounds."""
        other_columns = take_rows(self.other_columns, rows)
        if self.selection is not None:
            rows = self.selection[rows]
        table = MatrixTable(self.layout, self.matrices, other_columns, rows.copy())
        is_sparse = 2 * len(rows) < self.matrices[0].values.shape[1]  # it would keep too much memory alive
        if is_sparse or (rows[1:] <= rows[:-1]).any():
            return table.apply_selection()
        return table

    def apply_selection(self) -> MatrixTable:
        """Return the same rows without a selection vector."""
        if self.selection is None:
            return self
        matrices = [matrix.take_rows(self.selection) for matrix in self.matrices]
        return MatrixTable(self.layout, matrices, self.other_columns)

    def select_columns(self, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` as a pyarrow table."""
        column_indices = list(map(self.schema.get_field_index, names))
        if not names or -1 in column_indices:  # pyarrow keeps the row count, or raises its error
            return self.to_table().select(names)
        columns = self._get_other_columns()
        for group, matrix in zip(self.layout.groups, self.matrices, strict=True):
            selected_indices = [index for index in column_indices if index in group.column_indices]
            if not selected_indices:
                continue
            selected = matrix.select_columns(list(map(group.column_indices.index, selected_indices)))
            if self.selection is not None:
                selected = selected.take_rows(self.selection)
            columns.update(zip(selected_indices, selected.to_arrays(group.arrow_type), strict=True))
        return pa.Table.from_arrays([columns[index] for index in column_indices], names)

    def to_table(self) -> pa.Table:
        columns = self._get_other_columns()
        for group, matrix in zip(self.layout.groups, self.apply_selection().matrices, strict=True):
            columns.update(zip(group.column_indices, matrix.to_arrays(group.arrow_type), strict=True))
        return pa.Table.from_arrays([columns[index] for index in range(len(columns))], schema=self.schema)

    def collate(self, bounds: BatchBounds, allocate: Allocator) -> list[dict[str, object]] | None:
        """Return a dict for each batch, or None if `collate` might reject a column or give another result."""
        matrices = self.apply_selection().matrices
        if any(matrix.find_null_columns() for matrix in matrices):
            return None
        fields: dict[int, Sequence[object]] = {}
        for column_index, column in self._get_other_columns().items():
            field = collate_column(column, bounds, allocate)
            if field is None:
                return None
            fields[column_index] = field
        row_count = self.num_rows
        batch_size = bounds[0][1]
        for group, matrix in zip(self.layout.groups, matrices, strict=True):
            dtypes = get_dtypes(group.arrow_type)
            assert dtypes
            row_template = np.empty((), dtypes.logical)
            columns = to_column_major(matrix.values).view(dtypes.physical)
            for column_index, values in zip(group.column_indices, columns, strict=True):
                # A view would let one retained field keep the whole matrix in memory.
                output = allocate_column(row_template, row_count, batch_size, allocate)
                output[:] = values
                fields[column_index] = split_batches(output, bounds)
        return zip_to_dicts(self.layout.names, [fields[index] for index in range(len(fields))], len(bounds))

    def _get_other_columns(self) -> dict[int, pa.ChunkedArray]:
        return dict(zip(self.layout.other_indices, self.other_columns.columns, strict=True))


type Table = pa.Table | MatrixTable


def to_matrix_table(table: Table) -> MatrixTable | None:
    """Return `table` with its numeric columns in matrices, or None if it has no such columns or no rows."""
    if isinstance(table, MatrixTable):
        return table
    layout = get_layout(table.schema)
    if not layout.groups or not table.num_rows:
        return None
    columns = table.columns
    matrices = [stack_columns([columns[index] for index in group.column_indices]) for group in layout.groups]
    return MatrixTable(layout, matrices, table.select(layout.other_indices))


def to_arrow_table(table: Table) -> pa.Table:
    if isinstance(table, MatrixTable):
        return table.to_table()
    return table


def concat_tables(tables: Sequence[Table]) -> Table:
    """Join `tables`, which have the same schema."""
    matrix_tables = [table for table in tables if isinstance(table, MatrixTable)]
    if len(matrix_tables) < len(tables):
        return pa.concat_tables(map(to_arrow_table, tables))
    matrices_by_table = [table.apply_selection().matrices for table in matrix_tables]
    matrices = list(map(concat_matrices, zip(*matrices_by_table, strict=True)))
    other_columns = pa.concat_tables(table.other_columns for table in matrix_tables)
    return MatrixTable(matrix_tables[0].layout, matrices, other_columns)
