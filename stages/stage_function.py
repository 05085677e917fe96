"""The decorator of every public function that returns a source or a stage."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, cast, get_args

from pipeline.extension import format_option_help, validate_keywords
from stages.call_format import format_call


def stage_function[F: Callable[..., Any]](function: F) -> F:
    """Make `function` reject unknown keywords by name, list its options in `help`, and show its call in `repr`.

    The options are the keys of the `TypedDict` in the annotation `**options: Unpack[...]`.
    """
    code = function.__code__
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    option_names = _list_option_names(function)
    accepts_any_keyword = code.co_flags & inspect.CO_VARKEYWORDS and not option_names

    @wraps(function)
    def call_function(*args: object, **kwargs: object) -> object:
        if not accepts_any_keyword:
            validate_keywords(function.__name__, kwargs, [*parameter_names, *option_names])
        result = function(*args, **kwargs)
        call_text = format_call(function.__name__, parameter_names[: code.co_argcount], args, kwargs)
        if isinstance(result, list):
            return [part.with_call_text(f"{call_text}[{index}]") for index, part in enumerate(result)]
        return result.with_call_text(call_text)

    # A disk cache hashes the closure of a nested function, and only the name of a top-level one.
    wrapper = cast(FunctionType, call_function)
    wrapper.__code__ = wrapper.__code__.replace(co_qualname=code.co_qualname)
    if option_names and function.__doc__:
        description, heading, example = function.__doc__.partition("Example:")
        wrapper.__doc__ = f"{description}{format_option_help(option_names)}\n\n{heading}{example}"
    return cast(F, wrapper)


def _list_option_names(function: Callable[..., object]) -> list[str]:
    if not function.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return []
    annotation = get_annotations(function, format=Format.FORWARDREF).get("options")
    return [name for keywords in get_args(annotation) for name in keywords.__annotations__]
