"""The traversal of nested samples and batches.

This module defines which values are containers, what their children are, and how a container is
rebuilt with other children. Tuples, mappings and dataclasses are always containers. Lists and deques
are containers only with `include_lists=True`, because in a batch a list is one column. Every other
value is a leaf.
"""

import builtins
import copy
import dataclasses
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from numpy import ndarray

from pipeline.util.identity import stable_name

type FieldName = str | int
type FieldPath = tuple[Hashable, ...]

# copy.copy() gives these mappings storage of their own. Other classes would share it with the original.
_COPYABLE_MAPPING_TYPES = (dict, UserDict, ChainMap)
_FROZEN_MAPPING_TYPES = (MappingProxyType, getattr(builtins, "frozendict", MappingProxyType))
_PRIMITIVE_TYPES = frozenset({str, bytes, int, float})


class ContainerKind(Enum):
    TUPLE = auto()  # including namedtuples
    MAPPING = auto()
    DATACLASS = auto()
    LIST = auto()  # including deques


def _cache_by_type[R](function: Callable[[type], R]) -> Callable[[type], R]:
    """Apply `lru_cache` and keep the signature: mypy doesn't accept a class as `Hashable`."""
    return lru_cache(maxsize=1024)(function)


@_cache_by_type
def get_container_kind(value_type: type) -> ContainerKind | None:
    """Return the kind of container that instances of `value_type` are, or None for a leaf type."""
    if issubclass(value_type, tuple):
        return ContainerKind.TUPLE
    if issubclass(value_type, Mapping):
        return ContainerKind.MAPPING
    if issubclass(value_type, list | deque | UserList):
        return ContainerKind.LIST
    if dataclasses.is_dataclass(value_type):
        return ContainerKind.DATACLASS
    return None


def get_field_names(value: Any, *, include_lists: bool = False) -> tuple[Any, ...] | None:
    """Return the keys, attribute names or indices of the children of `value`, or None for a leaf."""
    kind = get_container_kind(type(value))
    if kind is None:
        return None
    if kind is ContainerKind.MAPPING:
        return tuple(value)
    if kind is ContainerKind.TUPLE:
        return getattr(value, "_fields", None) or tuple(range(len(value)))
    if kind is ContainerKind.DATACLASS:
        # A field with init=False may be unset.
        return tuple(field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
    if include_lists:
        return tuple(range(len(value)))
    return None


def get_children(container: Any) -> list[Any]:
    """Return the children of `container`, in the order of `get_field_names`."""
    kind = get_container_kind(type(container))
    if kind is ContainerKind.MAPPING:
        return [container[key] for key in container]
    if kind is ContainerKind.DATACLASS:
        return [getattr(container, name) for name in get_field_names(container) or ()]
    return list(container)


def get_field(value: Any, name: FieldName) -> Any:
    """Return the field `name` of `value`. Raise KeyError, listing the fields, if there is none."""
    try:
        if isinstance(value, Mapping) or isinstance(name, int):
            return value[name]
        if name in (get_field_names(value) or ()):
            return getattr(value, name)
    except LookupError, TypeError:
        pass
    names = get_field_names(value)
    if names:
        raise KeyError(f"no field {name!r}: the fields are {list(names)}")
    raise KeyError(f"no field {name!r}: a {type(value).__name__} has no such field")


def replace_field(value: Any, name: FieldName, field: object) -> Any:
    """Return a shallow copy of `value` in which the field `name` is `field`."""
    if isinstance(value, Mapping):
        return rebuild_mapping(value, {**value, name: field})
    if isinstance(value, tuple):
        children = list(value)
        index = name if isinstance(name, int) else (get_field_names(value) or ()).index(name)
        children[index] = field
        return rebuild_structure(value, children)
    result = copy.copy(value)
    if isinstance(name, int):
        result[name] = field
    else:
        object.__setattr__(result, name, field)
    return result


def is_rebuildable(value: object) -> bool:
    """Return whether `value` is a container, lists included, whose type `rebuild_structure` preserves.

    That excludes tuple subclasses other than namedtuples, such as `torch.Size`, and mappings that
    don't store their values in memory, such as an open HDF5 file.
    """
    if isinstance(value, tuple):
        return type(value) is tuple or hasattr(value, "_make")
    if isinstance(value, _COPYABLE_MAPPING_TYPES) or type(value) in _FROZEN_MAPPING_TYPES:
        return True
    if isinstance(value, Mapping):
        return _rebuild_custom_mapping(value, {}) is not None
    return get_container_kind(type(value)) is not None


def rebuild_structure(template: Any, children: Iterable[Any]) -> Any:
    """Return a new container like `template` that holds `children`. `template` is not modified.

    The result is a plain tuple or dict where `is_rebuildable(template)` is false.
    """
    kind = get_container_kind(type(template))
    if kind is ContainerKind.TUPLE:
        return getattr(template, "_make", tuple)(children)
    if kind is ContainerKind.MAPPING:
        return rebuild_mapping(template, dict(zip(template, children, strict=True)))
    # Bypass __init__: its validation is written for one sample, and the children may be columns.
    result = copy.copy(template)
    if kind is ContainerKind.LIST:
        result.clear()
        result.extend(children)
        return result
    for name, child in zip(get_field_names(template) or (), children, strict=True):
        object.__setattr__(result, name, child)
    return result


def rebuild_mapping(template: Mapping[Any, Any], fields: dict[Any, Any]) -> Any:
    """Return `fields`, which has every key of `template` and may have more, in the type of `template`."""
    mapping_type: Callable[[dict[Any, Any]], object] = type(template)
    if mapping_type is dict:
        return fields
    if mapping_type in _FROZEN_MAPPING_TYPES:
        return mapping_type(fields)
    if isinstance(template, _COPYABLE_MAPPING_TYPES):
        try:
            result = copy.copy(template)
            for key, field in fields.items():
                result[key] = field
        except TypeError:  # a read-only subclass
            return mapping_type(fields)
        if getattr(template, "__dict__", None) is template:  # the items are also the attributes
            result.__dict__ = result  # type: ignore[assignment]
        return result
    custom = _rebuild_custom_mapping(template, fields)
    if custom is None:
        return fields
    return custom


def _rebuild_custom_mapping(template: Mapping[Any, Any], fields: dict[Any, Any]) -> object | None:
    """Copy `template` and replace the attributes that store its items. Return None if none does.

    The constructor of an unknown class is not called, because its parameters and effects are unknown.
    """
    if hasattr(type(template), "close"):  # a handle to a file or a connection
        return None
    attributes = get_instance_attributes(template)
    replacements: dict[str, object] = {
        name: rebuild_mapping(storage, fields)
        for name, storage in attributes.items()
        if isinstance(storage, dict) and len(storage) == len(template) and _stores_items(storage, template)
    }
    if not replacements:
        if not template or not _stores_items(attributes, template):
            return None
        replacements = fields  # each item is an attribute
    result = copy.copy(template)
    if result is template:
        return None
    for name, value in replacements.items():
        object.__setattr__(result, name, value)
    return result


def get_instance_attributes(value: object) -> dict[str, object]:
    """Return the attributes in the `__dict__` and the `__slots__` of `value`."""
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):
        return (state[0] or {}) | state[1]  # type: ignore[no-any-return]
    return state or {}


def _stores_items(storage: dict[Any, Any], mapping: Mapping[Any, Any]) -> bool:
    return all(key in storage and mapping[key] is storage[key] for key in mapping)


def iter_leaves(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield `(path, leaf)` for each leaf of `value`, depth first. Lists are leaves."""
    names = get_field_names(value)
    if names is None:
        yield path, value
        return
    for name, child in zip(names, get_children(value), strict=True):
        yield from iter_leaves(child, (*path, name))


def map_leaves(function: Callable[..., object], value: object, *others: object) -> Any:
    """Replace each leaf of `value` by `function(leaf, *the leaves of others at that path)`. Lists are leaves."""
    if get_container_kind(type(value)) is None:
        return function(value, *others)
    if type(value) is tuple and not others:
        return tuple([map_leaves(function, child) for child in value])
    names = get_field_names(value)
    if names is None:
        return function(value, *others)
    children = [
        map_leaves(function, child, *(get_field(other, name) for other in others))
        for name, child in zip(names, get_children(value), strict=True)
    ]
    return rebuild_structure(value, children)


def map_leaves_with_path(
    function: Callable[[FieldPath, Any], object], value: object, path: FieldPath = ()
) -> Any:
    """Replace each leaf of `value` by `function(path, leaf)`. Lists are containers.

    A list that holds only `str`, `bytes`, `int` and `float` values is returned as it is, without a call
    for each element.
    """
    if type(value) is list and _PRIMITIVE_TYPES.issuperset(map(type, value)):
        return value
    names = get_field_names(value, include_lists=True)
    if names is None:
        return function(path, value)
    children = [
        map_leaves_with_path(function, child, (*path, name))
        for name, child in zip(names, get_children(value), strict=True)
    ]
    return rebuild_structure(value, children)


def format_path(path: FieldPath) -> str:
    """Describe `path` for an error message, as in "field 'meta.size'"."""
    if not path:
        return "the sample"
    if len(path) == 1:
        return f"field {path[0]!r}"
    return f"field {'.'.join(map(str, path))!r}"


def count_rows(batch: object) -> int:
    """Return the row count that all leaves of `batch` share.

    Raises:
        TypeError: A leaf is neither a list nor an array with at least one axis.
        ValueError: The leaves have different row counts.
    """
    if type(batch) is tuple or type(batch) is dict:
        fields = batch.values() if type(batch) is dict else batch
        row_shapes = {field.shape[:1] if type(field) is ndarray else () for field in fields}
        if len(row_shapes) == 1 and (row_shape := row_shapes.pop()):  # the usual case: flat and valid
            return int(row_shape[0])
    row_counts = {}
    for path, leaf in iter_leaves(batch):
        if not (isinstance(leaf, list) or getattr(leaf, "ndim", None)):
            raise TypeError(
                f"expected a batch, but {format_path(path)} is a {type(leaf).__name__}, which has no rows"
            )
        row_counts[format_path(path)] = len(leaf)
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"the fields of a batch differ in their number of rows: {row_counts}")
    return next(iter(row_counts.values()), 0)


@stable_name("stages.structure", "rows")
def split_batch(batch: object) -> list[Any]:
    """Return the samples of `batch`, one for each row."""
    return list(_split_rows(batch, count_rows(batch)))


def _split_rows(value: Any, row_count: int) -> Any:
    """Return an iterable over the rows of `value`."""
    if get_field_names(value) is None:
        return value
    columns = [_split_rows(child, row_count) for child in get_children(value)]
    return rebuild_rows(value, columns, row_count)


def rebuild_rows(template: Any, columns: list[Any], row_count: int) -> list[Any]:
    """Return `row_count` containers like `template`. The one at index i holds element i of each column."""
    rows = zip(*columns, strict=True) if columns else [()] * row_count
    if type(template) is tuple:
        return list(rows)
    if type(template) is dict:
        return [dict(zip(template, row, strict=False)) for row in rows]
    return [rebuild_structure(template, row) for row in rows]
