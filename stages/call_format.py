"""Formatting the call of a stage function for `repr`: briefly, and without credentials or data."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import isroutine

import numpy as np

from pipeline.extension import Pipeline, Stage, get_callable_name

_MAX_ITEM_COUNT = 4
_MAX_STRING_CHARACTERS = 60
_MAX_NESTED_CHARACTERS = 160
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset)


def format_call(
    name: str, positional_names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> str:
    """Return text such as `batch(32, drop_last=True)`. `positional_names` omits `*args`."""
    texts = list(map(_format_argument, positional_names, args, strict=False))
    texts += map(_format_value, args[len(positional_names) :])
    texts += [f"{keyword}={_format_argument(keyword, value)}" for keyword, value in kwargs.items()]
    return f"{name}({', '.join(texts)})"


def _format_argument(name: str, value: object) -> str:
    if name == "storage_options":
        return "..."
    if name == "data":
        return _format_summary(value)
    return _format_value(value)


def _format_value(value: object) -> str:
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, np.number | np.bool_):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return repr(_shorten_text(_remove_credentials(os.fsdecode(value)), _MAX_STRING_CHARACTERS))
    if isinstance(value, Pipeline | Stage):
        return _shorten_text(value.format_calls(), _MAX_NESTED_CHARACTERS)
    if isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEM_COUNT:
        return _shorten_text(_format_items(value), _MAX_ITEM_COUNT * _MAX_NESTED_CHARACTERS)
    return _format_summary(value)


def _format_items(items: list[object] | tuple[object, ...] | dict[object, object]) -> str:
    if isinstance(items, dict):
        pairs = (f"{_format_value(key)}: {_format_value(value)}" for key, value in items.items())
        return f"{{{', '.join(pairs)}}}"
    text = ", ".join(map(_format_value, items))
    if isinstance(items, list):
        return f"[{text}]"
    if len(items) == 1:
        return f"({text},)"
    return f"({text})"


def _format_summary(value: object) -> str:
    """Describe `value` without its contents. Its own `__repr__` and `__len__` may be slow or show a secret."""
    if isinstance(value, range):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"<{value.dtype.name} array of shape {value.shape}>"
    if isinstance(value, _CONTAINER_TYPES) and type(value) in _CONTAINER_TYPES:
        return f"<{type(value).__name__} of {len(value)}>"
    if isinstance(value, type | partial) or isroutine(value):
        return get_callable_name(value)
    return f"<{type(value).__name__}>"


def _remove_credentials(text: str) -> str:
    if "://" not in text:
        return text
    # Imported on first use, because compiling its regular expressions would slow `import stages`.
    from stages.storage.remote.urls import redact_secrets, redact_url

    return redact_secrets(redact_url(text), "", {})


def _shorten_text(text: str, max_characters: int) -> str:
    if len(text) <= max_characters:
        return text
    kept_count = (max_characters - len("...")) // 2
    return f"{text[:kept_count]}...{text[-kept_count:]}"
