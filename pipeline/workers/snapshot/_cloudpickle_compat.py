"""The layout of cloudpickle's reduction (`__reduce__` tuple) for a function that it pickles by value."""

from typing import Any

import cloudpickle


def get_copied_globals(reduction: tuple[Any, ...]) -> dict[str, object]:
    """Return the globals that are pickled with a function. Changes to the result affect the pickle."""
    match reduction:
        case (_, (_, dict(), *_), (_, {"__globals__": dict() as copied_globals}), *_):
            return copied_globals
    raise RuntimeError(f"cloudpickle {cloudpickle.__version__} is not supported: upgrade headrace")


def replace_namespace(reduction: tuple[Any, ...], namespace: object) -> tuple[Any, ...]:
    """Return a reduction without copied globals, in which `namespace` unpickles as the function's globals."""
    get_copied_globals(reduction).clear()
    constructor, (code, _, *arguments), *state = reduction
    return constructor, (code, namespace, *arguments), *state
