"""`gather_state`: one checkpoint for all ranks of a process group."""

from typing import Any, Protocol

import torch.distributed as dist

from pipeline.extension import merge_states
from stages.torch.dataloader.loader import DataLoader


class _StatefulLoader(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


def gather_state(loader: _StatefulLoader, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """Return `pipeline.merge_states` of every rank's `loader.state_dict()`, on every rank.

    This is a collective operation: all ranks of `group` must call it at the same step.

    Args:
        loader: This rank's `pipeline.Loader`.
        group: The process group to gather over. By default it is the global one, if that is initialised.

    Raises:
        TypeError: `loader` is not a `pipeline.Loader`.
        CheckpointMismatch: The ranks are at different steps, or `group` lacks a rank of the `shard`.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader
        >>> from stages.torch import gather_state
        >>> loader = Loader(st.source(range(8)) | st.shard(), partitions=4)
        >>> next(iter(loader))
        0
        >>> resumed = Loader(st.source(range(8)) | st.shard(1, 2), partitions=4)
        >>> resumed.load_state_dict(gather_state(loader))
        >>> list(resumed)
        [2, 4, 6]
    """
    if isinstance(loader, DataLoader) or not hasattr(loader, "state_dict"):
        raise TypeError(f"loader must be a pipeline.Loader, not {type(loader).__name__}")
    state = loader.state_dict()
    if not (dist.is_available() and dist.is_initialized()):
        return merge_states([state])
    states = [state] * dist.get_world_size(group)
    dist.all_gather_object(states, state, group)
    return merge_states(states)
