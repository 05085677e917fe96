"""The private names of `multiprocessing`, which let a dataset hold its locks, queues and shared values."""

import platform
from collections.abc import Callable
from multiprocessing import context, reduction, util
from typing import Any

type _Reducer = Callable[[object], object]


def _require_private(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise RuntimeError(
            f"DataLoader workers require multiprocessing's {name}, which Python "
            f"{platform.python_version()} lacks. Upgrade headrace, or pass num_workers=0."
        ) from None


def get_registered_reducer(value_type: type) -> _Reducer | None:
    """Return the function with which `multiprocessing` pickles `value_type`, if there is one."""
    reducers: dict[type, _Reducer] = _require_private(reduction.ForkingPickler, "_extra_reducers")
    return reducers.get(value_type)


def set_spawning_popen(popen: object) -> None:
    """Set the process that is being started. Locks and queues can be pickled only while it is not None."""
    _require_private(context, "set_spawning_popen")(popen)


def run_after_fork_hooks() -> None:
    """Reinitialize the locks and queues that this process has inherited."""
    _require_private(util, "_run_after_forkers")()


def run_exit_hooks() -> None:
    """Run the finalizers of `multiprocessing`, which flush its queues."""
    _require_private(util, "_run_finalizers")()
