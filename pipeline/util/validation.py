"""Argument validation, so that an invalid argument fails when the pipeline is built.

A `validate_*` function for one value returns it, or raises TypeError or ValueError with `name` in the message.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from functools import partial
from numbers import Integral, Real


def validate_int(name: str, value: object, minimum: int | None = 0) -> int:
    """Return `value` as an int. It must be at least `minimum`, unless that is None."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def validate_positive(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Return `value` as a float. It must be finite and positive, or zero if `allow_zero` is true."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        requirement = "not negative" if allow_zero else "above 0"
        raise ValueError(f"{name} must be finite and {requirement}, not {value}")
    return number


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def validate_choice[T](name: str, value: T, *choices: object) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_callable[F: Callable[..., object]](name: str, value: F) -> F:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    return value


def validate_keywords(function_name: str, keywords: Iterable[str], accepted_names: Collection[str]) -> None:
    """Raise TypeError, with the nearest of `accepted_names`, if one of `keywords` is not among them."""
    for keyword in keywords:
        if keyword in accepted_names:
            continue
        from difflib import get_close_matches  # only an error needs it

        message = f"{function_name}() got an unexpected keyword argument {keyword!r}"
        if matches := get_close_matches(keyword, accepted_names, n=1):
            raise TypeError(f"{message}. Did you mean {matches[0]!r}?")
        raise TypeError(f"{message}. It accepts {', '.join(accepted_names) or 'no arguments'}")


def is_async(function: object) -> bool:
    """Return whether calling `function` returns a coroutine or an async generator."""
    function = _unwrap_partial(function)
    return any(
        inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target)
        for target in (function, type(function).__call__)
    )


def get_callable_name(function: object) -> str:
    """Return the `__name__` of `function`, or of its class if it has none. Partials are unwrapped."""
    function = _unwrap_partial(function)
    return str(getattr(function, "__name__", type(function).__name__))


def _unwrap_partial(function: object) -> object:
    while isinstance(function, partial):
        function = function.func
    return function
