"""`fill_null`: replacing nulls without changing a column's dtype."""

from collections.abc import Mapping
from typing import Unpack

import numpy as np

from pipeline.extension import OptionKeywords, Options, TypePreservingStage, require_optional
from stages.stage_function import stage_function


@stage_function
def fill_null(
    value: float | np.number | np.bool_ | Mapping[str, object], **options: Unpack[OptionKeywords]
) -> TypePreservingStage:
    """Replace the nulls in the top-level fields of dict samples. Each column keeps its dtype.

    NaN is a value, not a null. After a function such as `map`, a None has no dtype, so the field must still
    have the type that it has in the source. Fill a field that the function adds or converts by name, with
    a numpy value of the new type: `{"price": np.float32(0)}`.

    Args:
        value: A number for all numeric and boolean fields, or a dict of values by field name, which
            may also be strings or lists.
        **options: The shared stage options, such as `on_error` and `name`.

    Raises:
        ModuleNotFoundError: pyarrow, from the `tables` extra, is not installed.
        TypeError: `value` is neither a number nor a dict with string keys.
        ValueError: `value` is an empty dict or contains None.
        StageError: During iteration, a sample lacks a field of `value`, or a field is null and its
            dtype is unknown or can't represent the value, or a function has changed the type of a field.

    Example:
        >>> import stages as st
        >>> rows = [{"age": None, "city": None}, {"age": 30, "city": "Oslo"}]
        >>> (st.source(rows) | st.fill_null(0)).peek()
        [{'age': 0, 'city': None}]
        >>> (st.source(rows) | st.fill_null({"age": -1, "city": "unknown"})).peek()
        [{'age': -1, 'city': 'unknown'}]
    """
    _validate_fill_value(value)
    require_optional("pyarrow", "tables")
    from stages.tables.fill_null_op import FillNullOp  # imports pyarrow

    return TypePreservingStage(FillNullOp(value, Options(**options)))


def _validate_fill_value(value: object) -> None:
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"value must be a number, or a dict of values by field name, not {value!r}")
    if not value or any(field_value is None for field_value in value.values()):
        raise ValueError(f"value must have at least one field and no None, not {value!r}")
