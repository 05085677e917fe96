"""Hashes ("versions") of environment variables, which a `FileLog` records to detect a stale disk cache."""

import os
from hashlib import blake2b

# A variable's key in a `FileLog` is this prefix and its name. It can't equal a path, which never contains NUL.
# The prefix alone is the key of the list of all variable names.
VARIABLE_KEY_PREFIX = "\0"

# A worker process has fixed values for the variables that configure thread pools and the C library.
_WORKER_VARIABLE_SUFFIXES = ("_NUM_THREADS", "_THREADS_NUM", "_MAXIMUM_THREADS", "_PARALLELISM", "_TUNABLES")

# For each variable that a stage has assigned: the assigned value, and the value that it replaced.
_assignments: dict[str, tuple[str | None, str | None]] = {}


def read_variable_version(key: str) -> str:
    """Return a hash of the variable's value, which may be a secret. An unset variable has a version too."""
    name = key.removeprefix(VARIABLE_KEY_PREFIX)
    value = _get_external_value(name) if name else _list_external_names()
    return blake2b(ascii((name, value)).encode(), digest_size=16).hexdigest()


def record_assignment(name: str, value: str | None) -> None:
    """Record that a stage is about to set `name` to `value` (None deletes it), so that its version is unchanged."""
    _assignments[name] = (value, _get_external_value(name))


def is_worker_variable(name: str) -> bool:
    """Return whether a worker's value of the variable `name` is independent of the loader's."""
    return name.endswith(_WORKER_VARIABLE_SUFFIXES)


def _get_external_value(name: str) -> str | None:
    """Return the value that the variable would have without the stages' own assignments."""
    value = os.environ.get(name)
    if name not in _assignments:
        return value
    assigned_value, replaced_value = _assignments[name]
    return replaced_value if value == assigned_value else value


def _list_external_names() -> list[str]:
    names = {*os.environ, *_assignments}
    return sorted(
        name for name in names if _get_external_value(name) is not None and not is_worker_variable(name)
    )
