"""Consistent number types in JSON. Many writers print the float 3.0 as `3`, which parses as an integer."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

MAX_EXACT_INTEGER = 2**53


@dataclass(slots=True)
class FloatFields:
    """A tree of the positions in a JSON value that hold floats."""

    is_float: bool = False
    fields: dict[str, FloatFields] = field(default_factory=dict)  # if the value is an object
    items: FloatFields | None = None  # if the value is an array


def find_float_fields(values: list[object]) -> FloatFields | None:
    """Return the positions at which any of `values` has a float, or None if there are none."""
    value_types = set(map(type, values))
    result = FloatFields(is_float=float in value_types)
    if list in value_types:
        lists = (value for value in values if type(value) is list)
        result.items = find_float_fields(list(chain.from_iterable(lists)))
    if dict in value_types:
        columns: defaultdict[str, list[object]] = defaultdict(list)
        for name, child in chain.from_iterable(value.items() for value in values if type(value) is dict):
            columns[name].append(child)
        for name, column in columns.items():
            if child_fields := find_float_fields(column):
                result.fields[name] = child_fields
    if result.is_float or result.fields or result.items:
        return result
    return None


def convert_integers(value: object, floats: FloatFields) -> object:
    """Return `value` with each integer at a position in `floats` as a float, if that is exact.

    Containers are modified in place.
    """
    if type(value) is dict:
        fields = floats.fields
        for name in fields if len(fields) <= len(value) else fields.keys() & value.keys():
            child = value.get(name)
            if type(child) is not float and child is not None:
                value[name] = convert_integers(child, fields[name])
    elif type(value) is list:
        if floats.items and not {float}.issuperset(map(type, value)):
            value[:] = [convert_integers(item, floats.items) for item in value]
    elif type(value) is int and floats.is_float and abs(value) <= MAX_EXACT_INTEGER:
        return float(value)
    return value
