"""Simulates the ranks of an elastic run in one process."""

import json
from itertools import chain, islice, zip_longest

from pipeline import Loader, merge_states
from tests.support.execution import save_state, to_builtin

_MISSING = object()


def run_ranks(build_pipeline, world_size, state=None, step_count=None, **options):
    """Run each rank from `state` for `step_count` steps, or to the end. Return each rank's items and state.

    `build_pipeline` takes the `shard` arguments (rank, world size).
    """
    options.setdefault("workers", 0)
    items_by_rank = []
    states = []
    for rank in range(world_size):
        with Loader(build_pipeline(rank, world_size), **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            items_by_rank.append(to_builtin(list(islice(loader, step_count))))
            states.append(save_state(loader))
    return items_by_rank, states


def to_global_sequence(items_by_rank):
    steps = zip_longest(*items_by_rank, fillvalue=_MISSING)
    return [item for item in chain.from_iterable(steps) if item is not _MISSING]


def run_elastic(build_pipeline, phases, **options):
    """Return the global sequence of one epoch that runs `phases`, each a (world size, step count or None)."""
    items = []
    state = None
    for world_size, step_count in phases:
        items_by_rank, states = run_ranks(build_pipeline, world_size, state, step_count, **options)
        items += to_global_sequence(items_by_rank)
        state = json.loads(json.dumps(merge_states(states)))
        if state["epoch"]:
            break
    return items
