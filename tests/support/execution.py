"""Helpers that run a pipeline, collect its output and wait for conditions."""

import contextlib
import itertools
import json
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest

from pipeline import Loader, StageError

_IDLE_POLL_COUNT = 10
_IDLE_POLL_SECONDS = 0.01


def to_builtin(value):
    """Convert arrays to lists recursively, so that `==` compares them."""
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case dict():
            return {name: to_builtin(field) for name, field in value.items()}
        case list():
            return [to_builtin(item) for item in value]
        case tuple():
            return tuple(to_builtin(item) for item in value)
    return value


def run_epochs(pipeline, epoch_count, **options):
    with Loader(pipeline, **options) as loader:
        return [list(loader) for _ in range(epoch_count)]


def run_epoch(pipeline, **options):
    return run_epochs(pipeline, 1, **options)[0]


async def run_epoch_async(pipeline, **options):
    async with Loader(pipeline, **options) as loader:
        return [item async for item in loader]


def read_until_error(loader):
    """Return the items of one epoch and the `StageError` that ended it."""
    items = []
    with pytest.raises(StageError) as exc_info:
        items.extend(loader)
    return items, exc_info.value


def run_until_error(pipeline, **options):
    with Loader(pipeline, **options) as loader:
        return read_until_error(loader)


def save_state(loader):
    """Return the loader's state after a JSON round trip."""
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def resume_epoch(pipeline, state, **options):
    with Loader(pipeline, **options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def run_part(pipeline, state=None, step_count=None, strict=True, **options):
    """Resume from `state`, if any. Return the next `step_count` items as built-in values, and the state then."""
    with Loader(pipeline, workers=0, **options) as loader:
        if state:
            loader.load_state_dict(state, strict=strict)
        items = iter(loader)
        return to_builtin(list(itertools.islice(items, step_count))), save_state(loader)


async def yield_to_event_loop(count=10):
    """Yield control to the event loop's other tasks `count` times."""
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {seconds} s"
        time.sleep(0.005)


def list_running_threads():
    """Return the ids of the threads that are runnable or in disk I/O, in this process and its descendants.

    The calling thread is excluded. The list is always empty on a system without /proc.
    """
    current_process = psutil.Process()
    thread_ids = []
    for process in [current_process, *current_process.children(recursive=True)]:
        for stat_path in Path(f"/proc/{process.pid}/task").glob("*/stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has exited
                state = stat_path.read_text().rpartition(")")[2].split()[0]
                if state in ("R", "D"):
                    thread_ids.append(int(stat_path.parent.name))
    return [thread_id for thread_id in thread_ids if thread_id != threading.get_native_id()]


def wait_until_stable(read_count, timeout=30):
    """Return `read_count()` once it is constant and all other threads and child processes are sleeping.

    A constant count alone is not evidence of an idle loader: on a busy machine, its threads may be waiting for
    a CPU. Thread states are not read atomically, so several polls must find no running thread.
    """
    deadline = time.monotonic() + timeout
    count = read_count()
    idle_poll_count = 0
    while idle_poll_count < _IDLE_POLL_COUNT:
        time.sleep(_IDLE_POLL_SECONDS)
        running_threads = list_running_threads()
        previous_count = count
        count = read_count()
        if count != previous_count:
            idle_poll_count = 0
        elif not running_threads:
            idle_poll_count += 1
        assert time.monotonic() < deadline, f"not idle after {timeout} s: {count=}, {running_threads=}"
    return count
