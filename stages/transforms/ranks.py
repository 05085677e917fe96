"""Detecting this process's rank and the world size."""

import os
import sys

from pipeline.extension import Ranks, is_slurm_allocation_shell

# The environment variables for the rank and the world size, in order of precedence.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def detect_ranks() -> Ranks:
    """Return the ranks from torch.distributed, JAX or the launcher's variables, or else rank 0 of 1."""
    torch_distributed = sys.modules.get("torch.distributed")
    if torch_distributed and torch_distributed.is_available() and torch_distributed.is_initialized():
        return Ranks(torch_distributed.get_rank(), torch_distributed.get_world_size())
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return Ranks(jax.process_index(), jax.process_count())
    for rank_variable, size_variable in _LAUNCHER_VARIABLES:
        if rank_variable == "SLURM_PROCID" and is_slurm_allocation_shell():
            continue
        if rank_variable in os.environ and size_variable in os.environ:
            return _parse_ranks(rank_variable, size_variable)
    return Ranks(0, 1)


def _parse_ranks(rank_variable: str, size_variable: str) -> Ranks:
    rank = os.environ[rank_variable]
    world_size = os.environ[size_variable]
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise ValueError(
            f"{rank_variable}={rank!r} and {size_variable}={world_size!r} must be non-negative integers, "
            "with the rank less than the world size"
        )
    return Ranks(int(rank), int(world_size))
