"""Locating the object that made pickling fail, for an error message."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType

from pipeline.workers.snapshot.pickler import CACHED_FUNCTION_TYPE, PicklingContext, SnapshotPickler
from pipeline.workers.snapshot.user_code import iter_used_globals
from pipeline.workers.snapshot.watches import read_closure
from pipeline.workers.snapshot.writer import PicklerFactory


def describe_unpicklable(value: object, make_pickler: PicklerFactory = SnapshotPickler) -> str:
    """Follow unpicklable references from `value`, and return the access path and type of the innermost."""
    path = ""
    visited_ids = {id(value)}
    while True:
        for accessor, child in _iter_references(value):
            if id(child) not in visited_ids and is_unpicklable(child, make_pickler):
                path += accessor
                value = child
                visited_ids.add(id(child))
                break
        else:
            return f"`{path.lstrip('._')}` ({type(value).__name__})"


def is_unpicklable(value: object, make_pickler: PicklerFactory = SnapshotPickler) -> bool:
    """Return whether pickling `value` raises."""
    try:
        make_pickler(PicklingContext()).dump_frame(value)
    except Exception:
        return True
    return False


def _iter_references(value: object) -> Iterator[tuple[str, object]]:
    """Yield each object that `value` refers to, with the accessor to show in an error message."""
    if isinstance(value, FunctionType):
        for name, variable in (*read_closure(value).items(), *iter_used_globals(value)):
            yield f" -> {name}", variable
        yield " -> defaults", (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, CACHED_FUNCTION_TYPE):
        yield "", value.__wrapped__
    elif isinstance(value, partial):
        yield ".func", value.func
        yield ".args", value.args
        yield ".keywords", value.keywords
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"[{key!r}]", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield f"[{index}]", item
    elif isinstance(value, MethodType):
        yield "", value.__self__
        yield "", value.__func__
    elif not isinstance(value, ModuleType):
        for name, attribute in getattr(value, "__dict__", {}).items():
            yield f".{name}", attribute
        yield "", type(value)
