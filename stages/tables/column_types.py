"""The column types of a pipeline's sources, for stages that receive a None in place of a typed null."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pipeline.extension import FilterOp, Op, Samples, SkipTrait, SourceOp, Trait
from stages.formats.arrow import pa
from stages.formats.arrow.table import ArrowTable


class ColumnType(NamedTuple):
    arrow_type: pa.DataType | None  # None for Python objects other than numbers
    use_python_types: bool  # whether rows have Python numbers and lists instead of numpy's


def infer_column_types(ops: Iterable[Op]) -> dict[str, ColumnType]:
    """Return the type of each field in the first samples of the sources among `ops`. The last source wins."""
    column_types: dict[str, ColumnType] = {}
    for op in ops:
        if isinstance(op, SourceOp):
            column_types |= _infer_sample_types(op.preview_samples())
    return column_types


def may_change_types(op: Op) -> bool:
    """Return whether the fields of the outputs of `op` may have other types than in its source."""
    if isinstance(op, SourceOp | FilterOp):
        return False
    combines_samples = SkipTrait.COMBINES_SAMPLES in op.get_skip_traits()  # includes `@stage` generators
    return Trait.CALLS_USER_CODE in op.traits or combines_samples or op.kind == "schema"


def _infer_sample_types(samples: Samples) -> dict[str, ColumnType]:
    if isinstance(samples, ArrowTable):
        return {
            field.name: ColumnType(field.type, samples.use_python_types)
            for field in samples.to_table().schema
            if not pa.types.is_null(field.type)
        }
    values_by_name: dict[str, list[object]] = {}
    for sample in samples:
        if not isinstance(sample, Mapping):
            continue
        for name, value in sample.items():
            if value is not None:
                values_by_name.setdefault(name, []).append(value)
    return {name: _infer_value_type(values) for name, values in values_by_name.items()}


def _infer_value_type(values: list[object]) -> ColumnType:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        with suppress(pa.ArrowException, OverflowError):
            return ColumnType(pa.array(values).type, not isinstance(values[0], np.generic))
    return ColumnType(None, use_python_types=True)
