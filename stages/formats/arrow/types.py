"""Normalization and comparison of the column types of files."""

from collections.abc import Iterator

from stages.formats.arrow import pa
from stages.formats.arrow.arrays import is_list_type

_FLOAT_TYPE_NAMES = {"float": "float32", "double": "float64"}


def normalize_schema(schema: pa.Schema, keep_dictionaries: bool = False) -> pa.Schema:
    """Return the names of `schema` with normalized types, and no metadata."""
    return pa.schema([(field.name, normalize_type(field.type, keep_dictionaries)) for field in schema])


def normalize_type(arrow_type: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    """Replace dictionary and view types, whose slices would retain all the values of the array."""

    def normalize_field(field: pa.Field) -> pa.Field:
        return field.with_type(normalize_type(field.type, keep_dictionaries))

    if pa.types.is_dictionary(arrow_type):
        value_type = normalize_type(arrow_type.value_type)
        if keep_dictionaries:
            return pa.dictionary(arrow_type.index_type, value_type, arrow_type.ordered)
        return value_type
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    if pa.types.is_binary_view(arrow_type):
        return pa.large_binary()
    if pa.types.is_struct(arrow_type):
        return pa.struct(list(map(normalize_field, arrow_type)))
    if pa.types.is_list(arrow_type):
        return pa.list_(normalize_field(arrow_type.value_field))
    if pa.types.is_large_list(arrow_type):
        return pa.large_list(normalize_field(arrow_type.value_field))
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(normalize_field(arrow_type.value_field), arrow_type.list_size)
    return arrow_type


def replace_view_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with a copy of each column that has a view type, for which pyarrow lacks `take`."""
    schema = normalize_schema(batch.schema, keep_dictionaries=True)
    if schema.types == batch.schema.types:
        return batch
    return batch.cast(schema)


def describe_types(path: str, arrow_type: pa.DataType) -> Iterator[tuple[str, str]]:
    """Yield `(path, type name)` for a column and its nested fields. Equal names mean equal sample types.

    The null type is omitted: writers infer it for a field without values, so it matches every type.
    """
    if pa.types.is_struct(arrow_type):
        yield path, f"a struct of {sorted(arrow_type.names)}"
        for field in arrow_type:
            yield from describe_types(f"{path}.{field.name}", field.type)
    elif pa.types.is_map(arrow_type):
        yield path, "a map"
        yield from describe_types(f"{path}[key]", arrow_type.key_type)
        yield from describe_types(f"{path}[value]", arrow_type.item_type)
    elif is_list_type(arrow_type):
        yield path, "a list"
        yield from describe_types(f"{path}[]", arrow_type.value_type)
    elif pa.types.is_timestamp(arrow_type) and arrow_type.tz:
        yield path, f"timestamp[{arrow_type.unit}] with a time zone"  # the values are UTC in every zone
    elif not pa.types.is_null(arrow_type):
        name = str(arrow_type)
        yield path, _FLOAT_TYPE_NAMES.get(name, name.removeprefix("large_"))
