"""`merge_states`: one checkpoint for all ranks."""

from collections.abc import Iterable, Mapping
from typing import Any


def merge_states(states: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Join the states that all ranks saved at the same step into one state, which every rank can load.

    With `Loader(partitions=N)`, the result loads on any world size that divides `N`. Without partitions it
    loads on the same world size, and on any other if the pipeline is indexed.

    Args:
        states: each rank's `loader.state_dict()`, in any order. A rank may occur more than once.

    Raises:
        TypeError: if `states` is a single state.
        ValueError: if `states` is empty.
        CheckpointMismatch: if a state is damaged or missing, or the states are from different runs or steps.

    Example:
        >>> import stages as st
        >>> from pipeline import Loader, merge_states
        >>> def make_loader(rank, world_size):
        ...     return Loader(st.source(range(8)) | st.shard(rank, world_size), partitions=4)
        >>> loaders = [make_loader(0, 2), make_loader(1, 2)]
        >>> [next(iter(loader)) for loader in loaders]
        [0, 1]
        >>> resumed = make_loader(0, 1)
        >>> resumed.load_state_dict(merge_states([loader.state_dict() for loader in loaders]))
        >>> list(resumed)
        [2, 3, 4, 5, 6, 7]
    """
    from pipeline.planning.merged_checkpoint import merge_checkpoints  # workers don't need the planner

    if isinstance(states, Mapping):
        raise TypeError("states must be a list with each rank's state_dict(), not a dict")
    state_list = list(states)
    if not state_list:
        raise ValueError("states is empty: pass each rank's state_dict()")
    return merge_checkpoints(state_list)
