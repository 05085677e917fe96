"""What the environment variables of torchrun, MPI, Slurm and Lightning say about this job."""

import os
import re
import sys

_LOCAL_RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Slurm gives ids from here up to single-process job steps: the batch script and the shell of `salloc`.
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0
_REPEATED_COUNT = re.compile(r"(\d+)(?:\(x(\d+)\))?")


def read_int_variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def is_slurm_allocation_shell() -> bool:
    """Return whether Slurm's task counts describe the allocation, and not processes that `srun` started."""
    step_id = read_int_variable("SLURM_STEP_ID")
    if step_id is None:
        return "SLURM_JOB_ID" in os.environ
    return step_id >= _FIRST_RESERVED_STEP_ID


def count_local_ranks() -> int:
    """Return the number of this job's processes on this machine."""
    for name in _LOCAL_RANK_COUNT_VARIABLES:
        if rank_count := read_int_variable(name):
            return rank_count
    return max(_count_local_slurm_tasks(), _estimate_local_ranks())


def _count_local_slurm_tasks() -> int:
    if is_slurm_allocation_shell():
        return 1
    # A list such as "4(x2),3": four tasks on each of the first two nodes, and three on the next.
    task_counts: list[int] = []
    for task_count, node_count in _REPEATED_COUNT.findall(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        task_counts += [int(task_count)] * int(node_count or 1)
    node_index = read_int_variable("SLURM_NODEID") or 0
    return task_counts[node_index] if node_index < len(task_counts) else 1


def _estimate_local_ranks() -> int:
    """Lightning sets `LOCAL_RANK` and `WORLD_SIZE`, but no local count. It starts one rank for each GPU."""
    world_size = read_int_variable("WORLD_SIZE")
    if not world_size or "LOCAL_RANK" not in os.environ:
        return 1
    torch = sys.modules.get("torch")
    gpu_count = torch.cuda.device_count() if torch else 0
    return min(world_size, gpu_count or world_size)
