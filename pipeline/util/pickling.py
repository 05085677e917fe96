"""Compact pickling of the dataclasses that are sent with each task."""

from typing import Any


def reduce_by_position(instance: Any) -> tuple[type, tuple[object, ...]]:
    """A `__reduce__` for a dataclass with slots, which omits the field names."""
    return type(instance), tuple([getattr(instance, name) for name in instance.__slots__])
