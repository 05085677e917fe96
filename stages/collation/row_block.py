"""Preallocated columns that receive one sample for each call, for producers that can't be iterated in a task."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.extension import RowBlock, SampleCopier
from stages.collation.layout import Layout, LeafInfo, infer_layout
from stages.collation.row_span import RowSpan
from stages.collation.row_writer import MAX_GENERATED_LEAF_COUNT, RowWriterBuilder
from stages.collation.stacked_rows import StackedField, StackedRows

# bind_writer(capacity, copy_sample, *columns) returns a `RowBlock.write_row`.
type _BindWriter = Callable[..., Callable[[object, int], bool]]


def allocate_block(sample: object, capacity: int, copier: SampleCopier) -> RowBlock | None:
    """Return a block for `capacity` samples like `sample`, or None if `sample` has no array or too many fields."""
    leaves: list[LeafInfo] = []
    layout = infer_layout(sample, (), leaves)
    if len(leaves) > MAX_GENERATED_LEAF_COUNT or all(array is None for _, _, array in leaves):
        return None
    return _StackedBlock(layout, leaves, capacity, copier)


class _StackedBlock(RowBlock):
    def __init__(self, layout: Layout, leaves: list[LeafInfo], capacity: int, copier: SampleCopier) -> None:
        self._layout = layout
        self._leaves = [(kind, path) for kind, path, _ in leaves]
        self._columns: list[Any] = []
        self._popped_count = 0
        for _, _, array in leaves:
            if array is None:
                self._columns.append([None] * capacity)
            else:
                self._columns.append(np.empty((capacity, *array.shape), array.dtype))
                copier.nbytes += capacity * array.nbytes
        super().__init__(capacity, _compile_binder(layout)(capacity, copier.copy_sample, *self._columns))

    def pop_rows(self, max_count: int) -> StackedRows:
        start = self._popped_count
        count = min(max_count, self.row_count - start)
        self._popped_count += count
        fields = []
        for (kind, path), column in zip(self._leaves, self._columns, strict=True):
            fields.append(StackedField(kind, path, [RowSpan(column[start : start + count], 0, count)]))
            if kind == "other":
                column[start : start + count] = [None] * count  # the block must not keep these objects alive
        return StackedRows(self._layout, fields, count)


@lru_cache(maxsize=256)
def _compile_binder(layout: Layout) -> _BindWriter:
    builder = _SingleRowWriterBuilder()
    builder.add_value(layout, "sample")
    return builder.compile_binder()


class _SingleRowWriterBuilder(RowWriterBuilder):
    _REJECT = "return False"
    _STORE_OBJECT = "{column}[row] = {value}"

    def compile_binder(self) -> _BindWriter:
        lines = [
            f"def bind_writer(capacity, copy_sample, {', '.join(self._column_names)}):",
            *(f"    {line}" for line in self._setup_lines),
            "    is_full = None",
            "    def write_row(sample, row):",
            "        if row == capacity: return False",
            "        try:",
            *(f"            {line}" for line in self._check_lines + self._write_lines),
            f"        except Exception: {self._REJECT}",
            *(f"        {line}" for line in self._append_lines),
            "        return True",
            "    return write_row",
        ]
        exec("\n".join(lines), self._globals)
        bind_writer: _BindWriter = self._globals["bind_writer"]
        return bind_writer
