"""`schema`: naming, casting and validating the fields of each item."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from pipeline.extension import (
    ChunkKernel,
    Columns,
    Field,
    OptionKeywords,
    Options,
    RowKernel,
    SampleContext,
    SampleOp,
    Samples,
    Schema,
    Stage,
    validate_bool,
)
from stages.collation.batch_columns import BatchColumns
from stages.stage_function import stage_function


@stage_function
def schema(
    fields: Mapping[str, Any], as_tuple: bool = False, **options: Unpack[OptionKeywords]
) -> Stage[Any, Any]:
    """Name the fields of each tuple or dict, cast them to the declared dtypes and validate their shapes.

    Args:
        fields: Maps each field name to `(dtype, shape)`. `None` in a shape matches any length.
        as_tuple: Yield tuples in the order of `fields` instead of dicts.
        **options: The shared stage options, such as `on_error` and `max_failures`.

    Raises:
        TypeError: `fields` is not a mapping, or `as_tuple` is not a bool.
        ValueError: A shape or an option is invalid.

    Example:
        >>> import stages as st
        >>> (st.source([([1, 2],)]) | st.schema({"point": ("float32", (2,))})).peek()
        [{'point': array([1., 2.], dtype=float32)}]
    """
    return Stage(_SchemaOp(Schema(fields), validate_bool("as_tuple", as_tuple), Options(**options)))


class _SchemaOp(SampleOp):
    kind = "schema"

    def __init__(self, item_schema: Schema, as_tuple: bool, options: Options) -> None:
        self._schema = item_schema
        self._as_tuple = as_tuple
        self.options = options

    def get_identity(self) -> object:
        return [self._schema, self._as_tuple]

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._conform_columns, self._make_row_kernel())

    def _make_row_kernel(self) -> RowKernel:
        conform = self._schema.conform
        names = self._schema.names
        if self._as_tuple:
            return RowKernel(lambda item: tuple(conform(item)))
        return RowKernel(lambda item: dict(zip(names, conform(item), strict=True)))

    def _conform_columns(self, samples: Samples) -> Samples | None:
        """Cast whole columns. On None or an error, the caller processes the samples one at a time instead."""
        if not isinstance(samples, Columns) or not samples:
            return None
        [batch] = samples.to_batches([len(samples)], np.empty) or [None]
        names = self._schema.names
        if type(batch) is not dict or batch.keys() != set(names):
            return None
        columns = [_conform_column(field, batch[field.name]) for field in self._schema.fields]
        if any(column is None for column in columns):
            return None
        if self._as_tuple:
            return BatchColumns(tuple(columns), len(samples))
        return BatchColumns(dict(zip(names, columns, strict=True)), len(samples))


def _conform_column(field: Field, column: object) -> object:
    """Return `column` in the dtype of `field`, or None unless it holds numbers or strings."""
    if isinstance(column, list):
        is_text = field.dtype.kind == "U" and not field.shape and set(map(type, column)) == {str}
        return column if is_text else None
    if type(column) is not np.ndarray or not {column.dtype.kind, field.dtype.kind} <= set("biuf"):
        return None
    if not field.dtype.isnative or not column.size:
        return None
    if field.shape is None:
        return field.conform(column)
    return replace(field, shape=(None, *field.shape)).conform(column)
