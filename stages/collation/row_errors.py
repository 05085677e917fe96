"""Errors that identify the row of a batch that can't be collated."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from pipeline.extension import FieldPath, RowError, format_path


def raise_row_error(row: int, cause: Exception) -> NoReturn:
    raise RowError(row) from cause


def raise_null_error(row: int, path: FieldPath) -> NoReturn:
    advice = "filter such samples out, or give the field a default, as fill_null(value) does"
    raise_row_error(row, TypeError(f"{format_path(path)} is None: {advice}"))


def require_uniform[V, P](
    values: Sequence[V], get_property: Callable[[V], P], description: str, path: FieldPath, hint: str = ""
) -> P:
    """Return the result of `get_property`, which must be equal for all `values`.

    Raises:
        RowError: For the first row that differs. Its message has `description`, `path` and `hint`.
    """
    properties = list(map(get_property, values))
    expected = properties[0]
    if properties.count(expected) < len(properties):
        row = next(row for row, actual in enumerate(properties) if actual != expected)
        message = (
            f"{format_path(path)} has {description} {properties[row]}, "
            f"but the batch's first sample has {expected}{hint}"
        )
        raise_row_error(row, ValueError(message))
    return expected
