"""The `group` argument of `shard` and `lockstep`. This module doesn't import torch."""

import sys
from typing import TYPE_CHECKING

from pipeline.extension import Ranks

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

type Group = ProcessGroup | DeviceMesh


def resolve_group(group: Group) -> ProcessGroup:
    """Return the process group that `group` is, or that a one-dimensional `DeviceMesh` has."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available():
        if isinstance(group, dist.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"group must be a one-dimensional DeviceMesh, and this one has the shape {tuple(group.shape)}: "
                    'pass its data-parallel dimension, such as mesh["dp"]'
                )
            if group.get_coordinate() is not None:
                mesh_group: ProcessGroup = group.get_group()
                return mesh_group
        elif isinstance(group, dist.ProcessGroup):
            process_group: ProcessGroup = group
            return process_group
        # `new_group` returns this marker on the ranks outside the group.
        if dist.is_initialized() and (
            isinstance(group, dist.DeviceMesh) or group is dist.GroupMember.NON_GROUP_MEMBER
        ):
            raise ValueError(
                f"rank {dist.get_rank()} is not in group: pass each rank the group that contains it"
            )
    raise TypeError(
        f"group must be a torch ProcessGroup or a one-dimensional DeviceMesh, not {type(group).__name__}"
    )


def get_group_ranks(group: Group) -> Ranks:
    """Return this process's rank within `group`, and the size of `group`."""
    process_group = resolve_group(group)
    return Ranks(process_group.rank(), process_group.size())
