"""Parses CSV cells with pyarrow. A cell that cannot be converted exactly raises ValueError."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from pipeline.extension import import_optional
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import copy_to_arrow_buffer, to_numpy
from stages.formats.buffer_pool import ByteBuffer
from stages.formats.csv.dates import DATE_HINT, normalize_dates
from stages.formats.csv.dialect import ARROW_ESCAPE, Dialect

_arrow_csv = import_optional("pyarrow.csv", "tables")
_compute = import_optional("pyarrow.compute", "tables")
_MAX_SHOWN_CELL_CHARS = 80


def split_cells(
    rows: ByteBuffer, dialect: Dialect, column_count: int, column_indices: Iterable[int]
) -> list[pa.ChunkedArray]:
    """Return the string columns at `column_indices`, from UTF-8 `rows` of `column_count` cells each."""
    names = list(map(str, range(column_count)))
    rows = dialect.strip_leading_spaces(rows)
    escaped_rows = dialect.convert_escapes(rows)
    # The leading blank line stops pyarrow from stripping a byte order mark that starts the first cell.
    buffer = copy_to_arrow_buffer(b"\n", escaped_rows or rows, b"\n")
    table = _arrow_csv.read_csv(
        buffer,
        # A single block avoids the search for row boundaries that `newlines_in_values` would need.
        _arrow_csv.ReadOptions(use_threads=False, block_size=buffer.size + 1, column_names=names),
        _arrow_csv.ParseOptions(
            delimiter=dialect.delimiters.decode(),
            quote_char=dialect.quote.decode() or False,
            escape_char=ARROW_ESCAPE.decode() if escaped_rows else False,
        ),
        _arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[index] for index in column_indices],
        ),
    )
    return list(table.columns)


def parse_column(column: pa.ChunkedArray, name: str, dtype: np.dtype, decimal: str) -> pa.Array:
    """Convert the strings of `column` to `dtype`. An empty cell becomes null."""
    strings = column.combine_chunks()
    try:
        return _parse_strings(strings, dtype, decimal)
    except ValueError:
        # The caller bisects a failing range, and reports this error only for a single row.
        cell = strings[0].as_py()[:_MAX_SHOWN_CELL_CHARS]
        message = f"column {name!r} has {cell!r}, which is not a valid {dtype}"
        if dtype.kind == "f" and decimal == "." and "," in cell:
            message += ': for decimal commas, pass decimal=","; thousands separators are not supported'
        if dtype.kind == "M":
            message += f": {DATE_HINT}"
        raise ValueError(message) from None


def _parse_strings(strings: pa.Array, dtype: np.dtype, decimal: str) -> pa.Array:
    if dtype.kind == "f" and decimal != ".":
        strings = _compute.replace_substring(strings, ".", "?")  # a thousands separator must not parse
        strings = _compute.replace_substring(strings, decimal, ".")
    else:
        with suppress(ValueError):
            return _cast_exactly(strings, dtype)
    strings = _normalize_strings(strings)
    with suppress(ValueError):
        return _cast_exactly(strings, dtype)
    return _cast_exactly(_normalize_spelling(strings, dtype), dtype)


def _normalize_spelling(strings: pa.Array, dtype: np.dtype) -> pa.Array:
    """Rewrite the unambiguous spellings that pyarrow rejects, such as the integer `12.0`."""
    if dtype.kind == "M":
        return normalize_dates(strings)
    strings = _compute.replace_substring(strings, "\N{MINUS SIGN}", "-")
    if dtype.kind in "iu":
        # Not three zeros: 12.000 may have a thousands separator.
        return _compute.replace_substring_regex(strings, r"^(-?[0-9]+)\.00?$", r"\1")
    return strings


def _normalize_strings(strings: pa.Array) -> pa.Array:
    """Strip whitespace and a leading plus sign, and replace empty strings with null."""
    strings = _compute.utf8_trim_whitespace(strings)
    strings = _compute.replace_substring_regex(strings, r"^\+([0-9])", r"\1")
    has_content = _compute.binary_length(strings).cast(pa.bool_())
    return _compute.if_else(has_content, strings, pa.nulls(len(strings), pa.string()))


def _cast_exactly(strings: pa.Array, dtype: np.dtype) -> pa.Array:
    values = strings.cast(pa.from_numpy_dtype(dtype))
    if dtype.kind in "iu":
        characters = strings.buffers()[2].to_pybytes()
        if b"x" in characters or b"X" in characters:
            raise ValueError("hexadecimal is rejected, because pyarrow parses 0xFF as an int8 of -1")
    elif dtype.kind == "f" and np.isinf(to_numpy(values)).any():
        infinite_strings = strings.filter(_compute.is_inf(values.cast(pa.float64())))
        if _compute.any(_compute.match_substring_regex(infinite_strings, "[0-9]")).as_py():
            raise ValueError("a finite number overflowed to infinity")
    return values
