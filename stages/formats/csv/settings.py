"""The arguments of `csv`, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

type Escape = Literal["double", "backslash", "backslash_all"]

_DATETIME_DTYPE_NAMES = [f"datetime64[{unit}]" for unit in ("D", "s", "ms", "us", "ns")]


@dataclass(frozen=True)
class CsvSettings:
    """The validated arguments of `csv`. Checkpoints store these field names and values."""

    types: dict[str, str]
    columns: list[str] | None
    names: list[str] | None
    delimiter: str | None
    quote: str | None
    decimal: str
    skip_rows: int
    skip_spaces: bool | None
    keep_empty: bool
    encoding: str
    escape: Escape | None


def validate_character(parameter: str, value: object) -> None:
    """Raise ValueError unless `value` is None or one ASCII character other than CR, LF and NUL."""
    if value is None:
        return
    if not isinstance(value, str) or len(value) != 1 or not value.isascii() or value in "\r\n\0":
        raise ValueError(f"{parameter} must be one ASCII character or None, not {value!r}")


def validate_types(types: Mapping[str, DTypeLike] | None) -> dict[str, str]:
    """Return the dtype name of each column in `types`."""
    if types is None:
        return {}
    if not isinstance(types, Mapping) or not all(isinstance(name, str) for name in types):
        raise TypeError(f'types must be a dict like {{"price": "float32"}}, not {types!r}')
    dtypes = {name: np.dtype(dtype) for name, dtype in types.items()}
    for name, dtype in dtypes.items():
        is_number = dtype.kind in "biuf" and dtype.itemsize <= 8
        if not is_number and dtype.name not in [*_DATETIME_DTYPE_NAMES, "str"]:
            raise ValueError(
                f"types[{name!r}] must be an integer, a float, bool, str or one of {_DATETIME_DTYPE_NAMES}, "
                f"not {dtype}"
            )
    return {name: dtype.name for name, dtype in dtypes.items()}
