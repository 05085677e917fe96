"""The op of `filter(expression)`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from types import NoneType
from typing import Any

import numpy as np

from pipeline.extension import (
    FilterOp,
    IntArray,
    Op,
    Options,
    RowKernel,
    SampleContext,
    Samples,
    SelectionKernel,
    Trait,
    is_tensor,
)
from stages.formats.arrow import pa
from stages.formats.arrow.expressions import Predicate
from stages.formats.arrow.table import ArrowTable
from stages.sources.dataset import DatasetOp
from stages.tables.column_types import ColumnType, infer_column_types

# A None has no type, and some of pyarrow's functions have no kernel for the null type.
_NULL_SUBSTITUTE_TYPES = [pa.float64(), pa.string(), pa.bool_(), pa.list_(pa.int64()), pa.timestamp("us")]
_MAX_SUBSTITUTE_SCHEMA_COUNT = 256


class ExpressionFilterOp(FilterOp):
    """Keeps the samples that match `predicate`."""

    kind = "filter"

    def __init__(self, predicate: Predicate, options: Options) -> None:
        self._predicate = predicate
        self.options = options
        self._source_types: dict[str, ColumnType] = {}

    def get_identity(self) -> object:
        return [self.kind, self._predicate.get_identity()]

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        if not any(Trait.CALLS_USER_CODE in op.traits or isinstance(op, DatasetOp) for op in earlier_ops):
            return (self,)
        # Earlier ops may produce one sample at a time. `STARTS_TASK` gives this op a whole chunk of samples at once,
        # because pyarrow takes about as long for one row as for thousands.
        op = copy.copy(self)
        op.traits |= Trait.STARTS_TASK
        op._source_types = infer_column_types(earlier_ops)
        return (op,)

    def make_kernel(self, context: SampleContext) -> SelectionKernel:
        return SelectionKernel(self._select_samples, RowKernel(self._is_match))

    def _select_samples(self, samples: Samples) -> IntArray | None:
        if isinstance(samples, ArrowTable):
            names = samples.column_names
            table = samples.select_columns(self._predicate.select_names(names))
            return self._predicate.find_matches(table, names)
        rows = list(samples)
        names = list(rows[0])
        columns = {name: [row[name] for row in rows] for name in self._predicate.select_names(names)}
        if not all(map(_has_one_scalar_type, columns.values())):
            return None  # the inferred type would depend on which rows are in the same chunk
        return self._predicate.find_matches(_make_table(columns, len(rows)), names)

    def _is_match(self, sample: object) -> bool:
        if not isinstance(sample, Mapping):
            raise TypeError(f"filter with an expression needs dict samples, not {type(sample).__name__}")
        table = _make_table({name: [sample[name]] for name in self._predicate.select_names(sample)}, 1)
        names = list(map(str, sample))
        try:
            return bool(len(self._predicate.find_matches(table, names)))
        except pa.ArrowException:
            for schema in _iter_substitute_schemas(table.schema, self._source_types):
                with suppress(pa.ArrowException):
                    return bool(len(self._predicate.find_matches(table.cast(schema), names)))
            raise


def _has_one_scalar_type(values: Sequence[object]) -> bool:
    value_types = set(map(type, values)) - {NoneType}
    return len(value_types) == 1 and issubclass(value_types.pop(), int | float | str | np.number | np.bool_)


def _make_table(columns: dict[str, list[Any]], row_count: int) -> pa.Table:
    """Return `columns` as a table of `row_count` rows, even if there are no columns."""
    if not columns:
        return pa.table({"": pa.nulls(row_count)})
    return pa.table({name: _make_array(values) for name, values in columns.items()})


def _make_array(values: list[Any]) -> pa.Array:
    first_value = values[0]
    if is_tensor(first_value):
        return pa.array([value.tolist() for value in values])
    if isinstance(first_value, np.datetime64):
        return pa.array(np.array(values))
    return pa.array(values)


def _iter_substitute_schemas(
    schema: pa.Schema, source_types: Mapping[str, ColumnType]
) -> Iterator[pa.Schema]:
    """Yield variants of `schema` in which each field of the null type has its source's type or a common one."""
    types_by_name = dict(zip(schema.names, schema.types, strict=True))
    null_names = [field.name for field in schema if pa.types.is_null(field.type)]
    candidate_types = [_list_candidate_types(source_types.get(name)) for name in null_names]
    for null_types in islice(product(*candidate_types), _MAX_SUBSTITUTE_SCHEMA_COUNT):
        yield pa.schema(types_by_name | dict(zip(null_names, null_types, strict=True)))


def _list_candidate_types(source_type: ColumnType | None) -> list[pa.DataType]:
    if source_type is None or source_type.arrow_type is None:
        return _NULL_SUBSTITUTE_TYPES
    return [source_type.arrow_type, *_NULL_SUBSTITUTE_TYPES]
