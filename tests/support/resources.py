"""Lists the processes, threads, file descriptors and shared memory that a loader could leak."""

import contextlib
import functools
import os
import threading
from pathlib import Path

import psutil

# Every descendant inherits this environment variable, so orphaned processes are found too.
_OWNER_PID_VARIABLE = "HEADRACE_TESTS_PID"
os.environ[_OWNER_PID_VARIABLE] = str(os.getpid())
# Inspecting every process after every test would take a fifth of the test run.
_unrelated_pids = set()


def list_spawned_pids():
    pids = set(psutil.pids()) - {os.getpid()}
    _unrelated_pids.intersection_update(pids)
    spawned_pids = set(filter(_is_spawned, pids - _unrelated_pids))
    _unrelated_pids.update(pids - spawned_pids)
    return spawned_pids


def _is_spawned(pid):
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if any(parent.pid == os.getpid() for parent in process.parents()):
            return True
        return process.environ().get(_OWNER_PID_VARIABLE) == str(os.getpid())
    return False


def is_process_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def list_python_threads():
    """Omit the dummy entry that a library's native thread gets when it runs Python code, such as a finalizer."""
    return [thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")]


def list_file_descriptors():
    descriptors = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it has been closed, as that of the listing has
            status = os.fstat(fd)
            descriptors.add((fd, _resolve_descriptor(fd, status.st_dev, status.st_ino)))
    # matplotlib keeps its fonts open.
    return {(fd, path) for fd, path in descriptors if not path.endswith(".ttf")}


@functools.cache
def _resolve_descriptor(fd, device, inode):
    """Return the path of `fd`. `device` and `inode` are only part of the cache key."""
    return os.path.realpath(f"/dev/fd/{fd}")


def list_mapped_slabs():
    maps_path = Path("/proc/self/maps")
    if not maps_path.exists():
        return set()
    maps = maps_path.read_text()
    if "memfd:headrace" not in maps:  # faster than testing each line
        return set()
    return {line for line in maps.splitlines() if "memfd:headrace" in line}


def list_open_resources():
    resources_by_kind = {
        "process": list_spawned_pids(),
        "thread": list_python_threads(),
        "descriptor": list_file_descriptors(),
        "shared memory": list_mapped_slabs(),
    }
    return {(kind, resource) for kind, resources in resources_by_kind.items() for resource in resources}
