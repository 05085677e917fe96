"""CPython's private names, each with a fallback."""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import cache


@cache
def find_set_immortal() -> Callable[[object], None] | None:
    """Return `_Py_SetImmortal` if it exists and makes a test object's reference count constant.

    There is no public equivalent: `gc.freeze` does not stop reference counting, and
    `PyUnstable_SetImmortal` refuses strings and objects with more than one reference.
    """
    try:
        set_immortal = ctypes.pythonapi["_Py_SetImmortal"]
    except AttributeError:
        return None
    set_immortal.argtypes = [ctypes.py_object]
    set_immortal.restype = None
    probe = object()
    set_immortal(probe)
    references = [probe]
    initial_count = sys.getrefcount(probe)
    references *= 8
    if sys.getrefcount(probe) != initial_count:
        return None
    return set_immortal


def immortalize_objects(objects: Iterable[object]) -> None:
    """Stop reference counting on `objects`, which are then never freed. Do nothing if that is unsupported."""
    if set_immortal := find_set_immortal():
        # A `for` loop would decrement each immortal count when it rebinds its variable. Workers would then
        # increment the count again, which copies its page.
        deque(map(set_immortal, objects), maxlen=0)


def get_max_workers(executor: Executor) -> int | None:
    """Return the size of a standard thread or process pool, or None for another executor."""
    return getattr(executor, "_max_workers", None)
