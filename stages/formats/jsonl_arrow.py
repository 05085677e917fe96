"""The pyarrow fast path of `jsonl`, for input where its result provably equals the standard library's."""

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.extension import IntArray, import_optional
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import to_numpy
from stages.formats.arrow.partitions import add_constant_columns, make_partition_scalar
from stages.formats.arrow.table import ArrowTable
from stages.formats.json_floats import MAX_EXACT_INTEGER, FloatFields, convert_integers
from stages.storage.partitions import PartitionValue

_arrow_json = import_optional("pyarrow.json", "tables")
# The parser allocates several times its block size. Larger allocations are newly mapped for each call.
_MIN_PARSER_BLOCK_BYTES = 2**19
_SCALAR_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def parse_uniform_lines(
    data: pa.Buffer,
    newline_offsets: IntArray,
    parse_line: Callable[[str], object],
    floats: FloatFields,
    partition_values: Mapping[str, PartitionValue],
) -> ArrowTable | None:
    """Parse `data` if every line is an object with the first line's fields and types, else return None.

    `data` must have no lone CR. `parse_line` parses the first line, from which the schema is inferred.
    """
    try:
        _check_object_lines(data, newline_offsets)
        first_line = data[: newline_offsets[0]].to_pybytes().removesuffix(b"\r")
        first_value = convert_integers(parse_line(first_line.decode()), floats)
        if type(first_value) is not dict or not first_value:
            return None
        schema = pa.schema([(name, _infer_type(value)) for name, value in first_value.items()])
        table = _read_table(data, newline_offsets, schema, floats)
        constants = {
            name: make_partition_scalar(value, pa.int64()) for name, value in partition_values.items()
        }
        return ArrowTable(add_constant_columns(table, constants), use_python_types=True)
    except ValueError, pa.ArrowException:
        return None


def _infer_type(value: object) -> pa.DataType:
    if type(value) is dict and value:
        return pa.struct([(name, _infer_type(field)) for name, field in value.items()])
    if type(value) is list and value:
        return pa.list_(_infer_type(value[0]))
    if type(value) not in _SCALAR_ARROW_TYPES:
        raise ValueError("cannot infer a type from a null or an empty container")
    return _SCALAR_ARROW_TYPES[type(value)]


def _read_table(
    data: pa.Buffer, newline_offsets: IntArray, schema: pa.Schema, floats: FloatFields
) -> pa.Table:
    max_line_bytes = int(np.diff(newline_offsets, prepend=-1).max())
    block_bytes = max(_MIN_PARSER_BLOCK_BYTES, 2 * max_line_bytes)
    table = _arrow_json.read_json(
        data,
        _arrow_json.ReadOptions(use_threads=False, block_size=block_bytes),
        _arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
    )
    if table.num_rows != len(newline_offsets):
        raise ValueError("a line has more than one value")
    table.validate(full=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        for array in column.chunks:
            _check_unambiguous(array, floats.fields.get(name))
    return table


def _check_object_lines(data: pa.Buffer, newline_offsets: IntArray) -> None:
    """Raise ValueError unless every line is enclosed in braces.

    No value can then span two lines, because valid JSON never has `{` directly after `}`.
    """
    byte_values = np.frombuffer(data, np.uint8)
    if byte_values[-1] != ord("\n"):
        raise ValueError("the last line has no line ending")
    is_crlf = byte_values[newline_offsets - 1] == ord("\r")
    all_start_with_brace = (byte_values[newline_offsets[:-1] + 1] == ord("{")).all()
    all_end_with_brace = (byte_values[newline_offsets - 1 - is_crlf] == ord("}")).all()
    if not (all_start_with_brace and all_end_with_brace):
        raise ValueError("a line is not enclosed in braces")


def _check_unambiguous(array: pa.Array, floats: FloatFields | None) -> None:
    """Raise ValueError if `array` has a value that `json.loads` and `convert_integers` might not give."""
    floats = floats or FloatFields()
    if array.null_count:
        raise ValueError("a null is indistinguishable from a missing field")
    if pa.types.is_struct(array.type):
        for name, field in zip(array.type.names, array.flatten(), strict=True):
            _check_unambiguous(field, floats.fields.get(name))
    elif pa.types.is_list(array.type):
        _check_unambiguous(array.values, floats.items)
    elif pa.types.is_floating(array.type):
        values = to_numpy(array)
        magnitudes = np.abs(values)
        # Both comparisons are false for NaN and infinity.
        if floats.is_float:
            is_negative_zero = np.signbit(values) & (magnitudes == 0)  # `-0` is the integer 0
            is_unambiguous = (magnitudes < MAX_EXACT_INTEGER) & ~is_negative_zero
        else:
            is_unambiguous = magnitudes > np.trunc(magnitudes)
        if not is_unambiguous.all():
            raise ValueError("a float with no fractional part may have been written as an integer")
    elif floats.is_float and pa.types.is_integer(array.type):
        raise ValueError("an integer must become a float")
