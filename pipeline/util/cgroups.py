"""The limits that Linux control groups, version 1 or 2, set on this process."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def iter_cpu_quotas() -> Iterator[float]:
    """Yield each CPU quota that applies, as a number of CPUs."""
    for directory in _list_directories("cpu"):
        limit = _read_tokens(directory / "cpu.max")
        limit += _read_tokens(directory / "cpu.cfs_quota_us") + _read_tokens(directory / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdecimal():
            yield int(limit[0]) / int(limit[1])


def count_cpuset_cpus() -> int | None:
    """Return the number of CPUs that this process's group may use, if that is known."""
    for directory in _list_directories("cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            for cpu_list in _read_tokens(directory / name):
                ranges = [cpu_range.split("-") for cpu_range in cpu_list.split(",")]
                return sum(int(bounds[-1]) - int(bounds[0]) + 1 for bounds in ranges)
    return None


def iter_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each memory limit that applies, with the bytes used under it that the kernel cannot reclaim."""
    for directory in _list_directories("memory"):
        limit = _read_tokens(directory / "memory.max") + _read_tokens(directory / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            counters = dict(pairwise(_read_tokens(directory / "memory.stat")))
            names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
            yield int(limit[0]), sum(int(counters.get(name, 0)) for name in names)


def _list_directories(controller: str) -> list[Path]:
    """Return the directory of this process's group for `controller`, and then those of its ancestors."""
    mount = _CGROUP_ROOT
    group = Path()
    for entry in _read_tokens(_MEMBERSHIP_PATH):
        controllers, _, group_name = entry.partition(":")[2].partition(":")
        if controller in controllers.split(","):  # version 1 has a hierarchy for each controller
            mount = _CGROUP_ROOT / controller
            group = Path(group_name.lstrip("/"))
            break
        if not controllers:
            group = Path(group_name.lstrip("/"))
    return [mount / directory for directory in (group, *group.parents)]


def _read_tokens(path: Path) -> list[str]:
    """Return the whitespace-separated tokens of `path`, or an empty list if it can't be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
