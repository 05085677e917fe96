"""Validation of column names: in arguments, and against the columns of a file."""

from collections import Counter
from collections.abc import Iterable, Sequence

_MAX_SHOWN_NAME_COUNT = 40
_MAX_SHOWN_NAME_CHARS = 60


def validate_column_names(parameter: str, names: Iterable[str] | None) -> list[str] | None:
    """Return `names`, the value of `parameter`, as a non-empty list of unique strings, or None."""
    if names is None:
        return None
    type_message = f"{parameter} must be a list of column names, not {names!r}"
    if not isinstance(names, Iterable) or isinstance(names, str | set):
        raise TypeError(type_message)
    name_list = list(names)
    if not all(isinstance(name, str) for name in name_list):
        raise TypeError(type_message)
    if not name_list or len(set(name_list)) < len(name_list):
        raise ValueError(f"{parameter} must have at least one column name and no duplicates, not {name_list}")
    return name_list


def require_columns(required_names: Iterable[str], file_names: Sequence[str], duplicate_hint: str) -> None:
    """Raise ValueError unless each of `required_names` occurs exactly once in `file_names`.

    `duplicate_hint` tells the user what to do about a name that occurs more than once.
    """
    name_counts = Counter(file_names)
    for name in required_names:
        if name_counts[name] == 0:
            raise ValueError(f"the file has no column {name!r}: its columns are {format_names(file_names)}")
        if name_counts[name] > 1:
            raise ValueError(f"the file has {name_counts[name]} columns named {name!r}: {duplicate_hint}")


def format_names(names: Sequence[str]) -> str:
    """Return `names` for an error message, abbreviated if they are many or long."""
    shown_names = [name[:_MAX_SHOWN_NAME_CHARS] for name in names[:_MAX_SHOWN_NAME_COUNT]]
    if omitted_count := len(names) - len(shown_names):
        return f"{shown_names} and {omitted_count} more"
    return str(shown_names)
