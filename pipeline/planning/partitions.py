"""Which partitions a rank runs.

The global sequence has one item of each partition in turn: item `i` of partition `p` has the global index
`i * partition_count + p`. A run that starts at global index `k` gives rank `r` the indices `k + r`,
`k + r + world_size`, and so on. The world size divides the partition count, so a rank's partitions are fixed.

With partitions, the state of an epoch has an `Assignment` under `ASSIGNMENT_KEY`. Under `str(p)` it has the
`ResumePosition` of each of the rank's partitions, or None for one that is known to have ended.
"""

from dataclasses import replace
from typing import NamedTuple

from pipeline.data.permutation import INFINITE_LENGTH, Length
from pipeline.data.state import State
from pipeline.ops.context import Ranks, StreamRequest
from pipeline.ops.sharding import ShardOp
from pipeline.planning.checkpoint import ResumePosition
from pipeline.planning.context import infer_node_length
from pipeline.planning.plan import Plan

ASSIGNMENT_KEY = "assignment"


class Assignment(NamedTuple):
    ranks: Ranks
    partition_count: int
    offset: int = 0  # the global index at which the run started, modulo the world size

    @property
    def partition_indices(self) -> range:
        rank, world_size = self.ranks
        return range((self.offset + rank) % world_size, self.partition_count, world_size)


def list_shard_ranks(plan: Plan) -> list[Ranks]:
    """Return the distinct ranks that the `shard` stages of `plan` have in this process."""
    request = StreamRequest(seed=0, epoch=0)
    return sorted({step.op.get_ranks(request) for step in plan.steps if isinstance(step.op, ShardOp)})


def assign_partitions(plan: Plan, global_position: int = 0) -> Assignment:
    """Return this process's partitions for a run that starts after `global_position` items of all ranks."""
    assert plan.partition_count is not None
    ranks, *other_ranks = list_shard_ranks(plan)
    if other_ranks:
        raise ValueError(
            f"with partitions, every shard needs the same rank and world size, not {ranks} and {other_ranks[0]}"
        )
    if plan.partition_count % ranks.world_size:
        raise ValueError(
            f"the world size, {ranks.world_size}, must divide partitions={plan.partition_count}: "
            "choose a multiple of every world size that the run may use"
        )
    return Assignment(ranks, plan.partition_count, global_position % ranks.world_size)


def make_partitioned_state(plan: Plan, position: ResumePosition) -> State:
    """Return the state from which a run continues `position`, with a new skip journal for each partition."""
    current = assign_partitions(plan)
    assignment: Assignment = position.state.get(ASSIGNMENT_KEY, current)
    if assignment.ranks != current.ranks:
        raise ValueError(
            f"the state was loaded for {assignment.ranks}, and this process now has {current.ranks}: "
            "call load_state_dict() after the process group is initialised"
        )
    state: State = {ASSIGNMENT_KEY: assignment}
    for key in map(str, assignment.partition_indices):
        start = position.state.get(key, ResumePosition(position.epoch, 0, {}))
        state[key] = start and replace(start, skips=start.skips.restart())
    return state


def make_partition_request(request: StreamRequest, index: int, partition_count: int) -> StreamRequest:
    return replace(request, ranks=Ranks(index, partition_count), partition_index=index)


def infer_partitioned_length(plan: Plan, request: StreamRequest) -> Length | None:
    """Return the number of items of this rank's partitions in an uninterrupted epoch, if it is known."""
    assignment = assign_partitions(plan)
    item_count = 0
    for index in assignment.partition_indices:
        partition_request = make_partition_request(request, index, assignment.partition_count)
        length = infer_node_length(plan, plan.root, partition_request)
        if length is None:
            return None
        item_count += length.local
    return Length((min(item_count, INFINITE_LENGTH),))
