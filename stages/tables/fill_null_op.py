"""The op of `fill_null`."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from pipeline.extension import (
    ChunkKernel,
    Op,
    Options,
    ResultOwnership,
    RowFunction,
    RowKernel,
    SampleContext,
    SampleOp,
    Samples,
    copy_sample,
    rebuild_mapping,
)
from stages.formats.arrow import pa
from stages.formats.arrow.matrix_table import MatrixTable, to_matrix_table
from stages.formats.arrow.rows import convert_array
from stages.formats.arrow.table import ArrowTable
from stages.formats.column_names import format_names
from stages.tables.column_types import ColumnType, infer_column_types, may_change_types

_NUMBER_TYPES = (int, float, np.number, np.bool_)
_NON_NUMERIC = "non-numeric"
_MIN_MATRIX_COLUMN_COUNT = 8  # with fewer columns, pyarrow's call for each is as fast as building a matrix


class FillNullOp(SampleOp):
    """Replaces nulls with `value`: a number for all numeric fields, or a mapping by field name."""

    kind = "fill_null"
    result_ownership = ResultOwnership.AS_INPUT

    def __init__(self, value: Any, options: Options) -> None:
        self.options = options
        self._default_value = None
        self._values_by_name: dict[str, object] = {}
        if isinstance(value, Mapping):
            self._values_by_name = copy_sample(dict(value))
        else:
            self._default_value = value
        self._source_types: dict[str, ColumnType] = {}
        self._checks_types = False
        self._scalar_cache: dict[tuple[str, pa.DataType], pa.Scalar] = {}
        self._bits_cache: dict[pa.DataType, dict[str, int | None]] = {}

    def get_identity(self) -> object:
        return [self.kind, self._default_value, self._values_by_name]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_scalar_cache": {}, "_bits_cache": {}}

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        op = copy.copy(self)
        op._source_types = infer_column_types(earlier_ops)
        op._checks_types = any(map(may_change_types, earlier_ops))
        if op._checks_types:
            for name, value in self._values_by_name.items():
                if isinstance(value, np.generic | np.ndarray):  # its dtype overrides the source's type
                    op._source_types.pop(name, None)
        return (op,)

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        get_row_value = cache(self._make_row_value)
        get_expected_type = cache(self._format_expected_type)
        fill_row = partial(self._fill_row, get_row_value, get_expected_type)
        return ChunkKernel(self._fill_columns, RowKernel(fill_row))

    def _fill_columns(self, samples: Samples) -> Samples | None:
        if not isinstance(samples, ArrowTable):
            return None
        names = samples.column_names
        self._require_fields(names)
        if len(names) >= _MIN_MATRIX_COLUMN_COUNT:
            matrix_table = to_matrix_table(samples.get_stored_table())
            if matrix_table is not None and pa.null() not in matrix_table.other_columns.schema.types:
                return samples.with_table(self._fill_matrices(matrix_table.apply_selection()))
        return samples.with_table(self._fill_table(samples.to_table()))

    def _fill_matrices(self, table: MatrixTable) -> MatrixTable:
        """Fill `table`, which has no selection vector and no column of the null type."""
        layout = table.layout
        matrices = []
        for group, matrix in zip(layout.groups, table.matrices, strict=True):
            bits_by_name = self._bits_cache.setdefault(group.arrow_type, {})
            bits_by_column = {}
            for index in matrix.find_null_columns():
                name = layout.names[group.column_indices[index]]
                if name not in bits_by_name:
                    bits_by_name[name] = self._compute_fill_bits(name, group.arrow_type)
                bits = bits_by_name[name]
                if bits is not None:
                    bits_by_column[index] = bits
            matrices.append(matrix.fill_nulls(bits_by_column))
        filled_columns = self._fill_table(table.other_columns).columns
        other_columns = pa.Table.from_arrays(filled_columns, schema=table.other_columns.schema)
        return replace(table, matrices=matrices, other_columns=other_columns)

    def _compute_fill_bits(self, name: str, arrow_type: pa.DataType) -> int | None:
        """Return the bits of the fill value of the column `name`, or None if it is not filled."""
        value = self._get_fill_value(name, arrow_type)
        if value is None:
            return None
        array = pa.repeat(self._get_scalar(name, value, arrow_type), 1)
        if array.null_count:  # the value is NaT
            return None
        return int(np.frombuffer(array.buffers()[1], f"u{arrow_type.byte_width}", 1)[0])

    def _fill_table(self, table: pa.Table) -> pa.Table:
        names = table.column_names
        return pa.table(list(map(self._fill_column, names, table.columns, strict=True)), names)

    def _fill_column(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if not column.null_count:
            return column
        is_untyped = pa.types.is_null(column.type)
        arrow_type = column.type
        if is_untyped and name in self._source_types:
            arrow_type = self._source_types[name].arrow_type
        value = self._get_fill_value(name, arrow_type)
        if value is None:
            return column
        if not is_untyped:
            return pc.coalesce(column, self._get_scalar(name, value, arrow_type))
        if arrow_type is None or pa.types.is_null(arrow_type):
            arrow_type = pa.scalar(value).type
        return pa.chunked_array([pa.repeat(self._get_scalar(name, value, arrow_type), len(column))])

    def _fill_row(
        self, get_row_value: RowFunction, get_expected_type: Callable[[str], str | None], sample: object
    ) -> object:
        if not isinstance(sample, Mapping):
            raise TypeError(f"fill_null needs dict samples, not {type(sample).__name__}")
        self._require_fields(sample)
        if self._checks_types:
            for name in self._values_by_name or self._source_types:
                _check_field_type(name, sample.get(name), get_expected_type(name))
        filled = {name: copy_sample(get_row_value(name)) for name, value in sample.items() if value is None}
        if not filled:
            return sample
        return rebuild_mapping(sample, {**sample, **filled})

    def _make_row_value(self, name: str) -> object:
        """Return what replaces None in the field `name` of a row, which is None if the field is not filled."""
        if name not in self._source_types:
            return self._get_fill_value(name, pa.null())
        arrow_type, use_python_types = self._source_types[name]
        value = self._get_fill_value(name, arrow_type)
        if value is None or arrow_type is None:
            return value
        scalar = self._get_scalar(name, value, arrow_type)
        if use_python_types:
            return scalar.as_py()
        return convert_array(pa.repeat(scalar, 1))[0]

    def _format_expected_type(self, name: str) -> str | None:
        """Return the type that non-null values of the field `name` must have, or None if any is accepted."""
        if name not in self._source_types:
            value = self._values_by_name[name]
            return _format_value_type(value) if isinstance(value, np.generic | np.ndarray) else None
        arrow_type = self._source_types[name].arrow_type
        if arrow_type is not None and _is_numeric(arrow_type):
            return _format_type(arrow_type)
        if name in self._values_by_name:
            return _format_value_type(self._make_row_value(name))
        return _NON_NUMERIC

    def _get_fill_value(self, name: str, arrow_type: pa.DataType | None) -> object:
        is_unknown = arrow_type is not None and pa.types.is_null(arrow_type)
        if is_unknown and self._default_value is not None:
            raise ValueError(
                f"field {name!r} is None, and the source's first records don't show whether it is numeric: "
                f"pass a value for each field to fill, as in fill_null({{{name!r}: ...}})"
            )
        if arrow_type is not None and _is_numeric(arrow_type):
            return self._values_by_name.get(name, self._default_value)
        return self._values_by_name.get(name)

    def _get_scalar(self, name: str, value: object, arrow_type: pa.DataType) -> pa.Scalar:
        key = (name, arrow_type)
        if key not in self._scalar_cache:
            try:
                self._scalar_cache[key] = _convert_value(value, arrow_type)
            except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
                raise ValueError(
                    f"field {name!r} has the dtype {_format_type(arrow_type)}, which can't represent the fill "
                    f"value {value!r}: pass another value for it, as in fill_null({{{name!r}: ...}})"
                ) from error
        return self._scalar_cache[key]

    def _require_fields(self, names: Collection[str]) -> None:
        for name in self._values_by_name:
            if name not in names:
                shown_names = format_names(list(map(str, names)))
                raise ValueError(f"fill_null has a value for {name!r}, but the fields are {shown_names}")


def _check_field_type(name: str, value: object, expected_type: str | None) -> None:
    if value is None or expected_type is None:
        return
    actual_type = _format_value_type(value)
    # A list or a JSON file may have integers among its floats.
    if actual_type == expected_type or (type(value) is int and expected_type == "float64"):
        return
    if expected_type == _NON_NUMERIC and not isinstance(value, _NUMBER_TYPES):
        return
    raise ValueError(
        f"field {name!r} is {actual_type} after a function, but its nulls are treated as {expected_type}: "
        "move fill_null before the function, or pass a numpy value of the right type for each field to "
        f"fill, as in fill_null({{{name!r}: np.float32(0)}})"
    )


def _format_value_type(value: object) -> str:
    if isinstance(value, _NUMBER_TYPES):
        number_type: type = type(value)
        return _format_number_type(number_type)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return f"an array of {_format_number_type(value.dtype.type)}"
    return _NON_NUMERIC


@cache
def _format_number_type(number_type: type) -> str:
    return np.dtype(number_type).name


def _is_numeric(arrow_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_boolean(arrow_type)
    )


def _format_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_floating(arrow_type):
        return f"float{arrow_type.bit_width}"
    return str(arrow_type)


def _convert_value(value: Any, arrow_type: pa.DataType) -> pa.Scalar:
    """Return `value` as `arrow_type`. Raise if that changes it, other than by rounding a float."""
    if not _is_numeric(arrow_type):
        return pa.scalar(value, arrow_type)
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError("the value is not a number")
    if pa.types.is_floating(arrow_type):
        scalar = pa.scalar(float(value)).cast(arrow_type)
        is_preserved = math.isfinite(scalar.as_py()) == math.isfinite(value)
    elif pa.types.is_boolean(arrow_type):
        scalar = pa.scalar(bool(value))
        is_preserved = value in (0, 1)
    else:
        scalar = pa.scalar(int(value), arrow_type)
        is_preserved = scalar.as_py() == value
    if not is_preserved:
        raise ValueError("the conversion changes the value")
    return scalar
