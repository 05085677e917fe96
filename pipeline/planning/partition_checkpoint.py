"""The stored form of a position with partitions. It nests an ordinary checkpoint for each partition.

- "partitions": the partition count.
- "global_position": the number of items that all ranks together have delivered in the epoch.
- "rank", "world_size": who saved it. The rank is None after `merge_states`.
- "partition_states": by partition index, a checkpoint, or None for a partition that has ended.
"""

from collections.abc import Callable

from pipeline.data.state import State
from pipeline.ops.context import Ranks, StreamRequest
from pipeline.planning.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    PartitionInfo,
    ResumePosition,
    StageSignature,
    add_checksum,
    load_checkpoint,
    parse_checkpoint,
    save_checkpoint,
)
from pipeline.planning.partitions import (
    ASSIGNMENT_KEY,
    Assignment,
    assign_partitions,
    infer_partitioned_length,
    make_partitioned_state,
)
from pipeline.planning.plan import Plan
from pipeline.planning.signatures import DETAILS_NAME, SourceSettings
from pipeline.util.errors import CheckpointMismatch, logger


def save_partitioned_checkpoint(
    position: ResumePosition,
    plan: Plan,
    seed: int,
    get_signatures: Callable[[ResumePosition, Ranks], list[StageSignature]],
) -> Checkpoint:
    """Return the checkpoint of this rank's partitions. `get_signatures` takes a partition's position and ranks."""
    state = position.state or make_partitioned_state(plan, position)
    assignment: Assignment = state[ASSIGNMENT_KEY]
    partition_states: dict[str, Checkpoint | None] = {}
    for index in assignment.partition_indices:
        partition = state[str(index)]
        if partition is None:
            partition_states[str(index)] = None
            continue
        signatures = get_signatures(partition, Ranks(index, assignment.partition_count))
        if any(partition_states.values()):  # details, such as the list of files, are equal in all partitions
            signatures = [signature._replace(details={}) for signature in signatures]
        partition_states[str(index)] = save_checkpoint(partition, seed, signatures)
    rank, world_size = assignment.ranks
    return add_checksum(
        {
            "format": FORMAT_VERSION,
            "seed": seed,
            "epoch": position.epoch,
            "position": position.delivered_count,
            "partitions": assignment.partition_count,
            "global_position": position.delivered_count * world_size + assignment.offset,
            "rank": rank,
            "world_size": world_size,
            "partition_states": partition_states,
        }
    )


def load_partitioned_checkpoint(stored: object, plan: Plan, seed: int, *, strict: bool) -> ResumePosition:
    """Return this rank's position in `stored`. Raise `CheckpointMismatch` unless it matches `plan`."""
    checkpoint = parse_checkpoint(stored)
    check_partition_count(checkpoint, plan)
    global_position = checkpoint["global_position"]
    assignment = assign_partitions(plan, global_position)
    partition_states = checkpoint["partition_states"]
    running_states = list(filter(None, partition_states.values()))
    loaded_indices: list[int] = []
    source_settings: SourceSettings = {}

    def load_partition(index: int) -> ResumePosition | None:
        partition_state = partition_states[str(index)]
        if partition_state is None:
            return None
        ranks = Ranks(index, assignment.partition_count)
        partition = PartitionInfo(
            ranks, global_position == 0, logs_differences=not loaded_indices, source_settings=source_settings
        )
        loaded_indices.append(index)
        partition_state = _restore_details(partition_state, running_states)
        return load_checkpoint(partition_state, plan, seed, strict=strict, partition=partition)

    state: State = {}
    if global_position == 0:
        load_partition(int(next(iter(partition_states))))  # validates the stages
    else:
        _check_has_partitions(checkpoint, assignment)
        _warn_of_unequal_steps(plan, StreamRequest(seed, checkpoint["epoch"]), assignment)
        state = {str(index): load_partition(index) for index in assignment.partition_indices}
        state[ASSIGNMENT_KEY] = assignment
    return ResumePosition(checkpoint["epoch"], global_position // assignment.ranks.world_size, state)


def _restore_details(partition_state: Checkpoint, all_states: list[Checkpoint]) -> Checkpoint:
    """Return `partition_state` with the details of its stages, which one of `all_states` has."""
    body = parse_checkpoint(partition_state)
    for state in all_states:
        if any(DETAILS_NAME in entry for entry in state["stages"]):
            for entry, detailed_entry in zip(body["stages"], state["stages"], strict=True):
                entry[DETAILS_NAME] = detailed_entry.get(DETAILS_NAME, {})
            break
    return add_checksum(body)


def check_partition_count(checkpoint: Checkpoint, plan: Plan) -> None:
    saved_count = checkpoint.get("partitions")
    if saved_count != plan.partition_count:
        raise CheckpointMismatch(
            f"the state was saved with partitions={saved_count}, "
            f"and this loader has partitions={plan.partition_count}"
        )


def _check_has_partitions(checkpoint: Checkpoint, assignment: Assignment) -> None:
    if len(checkpoint["partition_states"]) == assignment.partition_count:
        return
    saved_ranks = Ranks(checkpoint["rank"], checkpoint["world_size"])
    if saved_ranks != assignment.ranks:
        raise CheckpointMismatch(
            f"the state has only the partitions of rank {saved_ranks.rank} of {saved_ranks.world_size}, and "
            f"this is rank {assignment.ranks.rank} of {assignment.ranks.world_size}: join the states of all "
            "ranks with pipeline.merge_states(states) or stages.torch.gather_state(loader)"
        )


def _warn_of_unequal_steps(plan: Plan, request: StreamRequest, assignment: Assignment) -> None:
    if not assignment.offset:
        return
    length = infer_partitioned_length(plan, request)
    if length is not None and not length.is_infinite:
        logger.warning(
            "the world size, %d, does not divide the number of items that remain in epoch %d, so some ranks "
            "will take one step more: add lockstep(), or save at a multiple of partitions=%d global steps",
            assignment.ranks.world_size,
            request.epoch,
            assignment.partition_count,
        )
