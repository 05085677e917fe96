"""The CPUs and the memory that this process may use."""

import math
import os
import sys

from pipeline.util import cgroups
from pipeline.util.launchers import count_local_ranks, read_int_variable

_USABLE_MEMORY_FRACTION = 0.8


def get_default_worker_count() -> int:
    """Return this rank's share of the job's CPUs on this machine, within its affinity and cgroup quotas."""
    own_cpu_count = os.process_cpu_count() or 1
    job_cpu_count = read_int_variable("SLURM_CPUS_ON_NODE") or cgroups.count_cpuset_cpus() or 0
    if job_cpu_count < own_cpu_count:
        job_cpu_count = max(os.cpu_count() or 1, own_cpu_count)
    job_cpu_count = min([job_cpu_count, *map(math.ceil, cgroups.iter_cpu_quotas())])
    # The affinity is not divided, because a launcher that binds ranks has divided it already.
    return max(1, min(own_cpu_count, job_cpu_count // count_local_ranks()))


def get_available_memory(used_bytes: int) -> float:
    """Return how many more bytes a cache that holds `used_bytes` may allocate. The result may be negative.

    A fifth of each limit is reserved: of physical memory, of the cgroups and of the address space.
    """
    import psutil  # only a memory cache needs it

    memory = psutil.virtual_memory()
    limits = [(memory.total, memory.total - memory.available), *cgroups.iter_memory_limits()]
    if sys.platform == "linux":
        process = psutil.Process()
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_limit != psutil.RLIM_INFINITY:
            limits.append((address_limit, process.memory_info().vms + 2 * used_bytes))
    return float(min(_USABLE_MEMORY_FRACTION * limit - used for limit, used in limits))
