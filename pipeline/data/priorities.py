"""Validation of queue priorities, and their conversion to and from arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

type Priority = int | float

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1
_BUILTIN_NUMBER_TYPES = frozenset({int, float})


def validate_priority(priority: object) -> Priority:
    """Return `priority` as a built-in int within int64, or as a built-in float that is not NaN."""
    if isinstance(priority, list | tuple) or getattr(priority, "ndim", None):
        raise ValueError(
            f"a priority should be a scalar, of shape (), not {np.array(priority, object).shape}"
        )
    number = priority.item() if isinstance(priority, np.generic | np.ndarray) else priority
    if not isinstance(number, int | float):
        raise TypeError(f"a priority must be an int or a float, not {priority!r}")
    if isinstance(number, int) and INT64_MIN <= number <= INT64_MAX:
        return int(number)
    if isinstance(number, float) and number == number:
        return float(number)
    raise ValueError(f"a priority must be a float other than NaN or an int that fits int64, not {number}")


def validate_priorities(priorities: Any) -> list[Priority]:
    """Return the 1-D iterable `priorities` as a list of valid priorities."""
    if isinstance(priorities, str | bytes):
        raise TypeError(f"priorities must be numbers, not {priorities!r}")
    if not isinstance(priorities, Iterable) or getattr(priorities, "ndim", 1) != 1:
        raise ValueError(f"priorities should have shape (n,), not {np.shape(priorities)}")
    numbers: list[Priority] = priorities.tolist() if isinstance(priorities, np.ndarray) else list(priorities)
    # The comparison is false if any number is NaN or out of range, so this checks all of them at once.
    if _BUILTIN_NUMBER_TYPES.issuperset(map(type, numbers)) and sum(map(abs, numbers)) <= INT64_MAX:
        return numbers
    return list(map(validate_priority, numbers))


def stack_priorities(priorities: Sequence[Priority]) -> np.ndarray:
    """Return `priorities` as an array of int64, float64 or objects: the first that represents them exactly."""
    if float not in set(map(type, priorities)):
        return np.fromiter(priorities, np.int64, len(priorities))
    floats = np.array(priorities, np.float64)
    if floats.tolist() == list(priorities):
        return floats
    return np.array(priorities, object)
