"""Joining the checkpoints of all ranks into one.

With partitions, the result has every partition's state (see `partition_checkpoint`). Without them, it has each
rank's checkpoint under "rank_states", and a rank of another world size converts one of them (see `resharding`).
"""

from collections.abc import Sequence

from pipeline.ops.context import Ranks
from pipeline.planning.checkpoint import FORMAT_VERSION, Checkpoint, add_checksum, parse_checkpoint
from pipeline.planning.partition_checkpoint import check_partition_count
from pipeline.planning.partitions import list_shard_ranks
from pipeline.planning.plan import Plan
from pipeline.util.errors import CheckpointMismatch


def merge_checkpoints(stored_states: Sequence[Checkpoint]) -> Checkpoint:
    """Return the checkpoint that has all `stored_states`, of which there is at least one."""
    checkpoints = [parse_checkpoint(stored) for stored in stored_states]
    for name in ("seed", "partitions"):
        _check_equal(name, [checkpoint.get(name) for checkpoint in checkpoints])
    if all(stored == stored_states[0] for stored in stored_states) and _is_complete(checkpoints[0]):
        return _copy_checkpoint(stored_states[0])
    ranks = [_get_saved_ranks(checkpoint) for checkpoint in checkpoints]
    _check_every_rank_present(ranks)
    current = _select_current_epoch(checkpoints)
    _check_equal("position", [checkpoint["position"] for checkpoint in current])
    _check_equal("stages", list(filter(None, map(_format_stages, current))))
    header = {name: current[0][name] for name in ("seed", "epoch", "position")} | {"format": FORMAT_VERSION}
    if "partitions" in current[0]:
        return add_checksum(header | _merge_partitions(current))
    # Ranks that read the same data, such as tensor-parallel peers, have equivalent states.
    states_by_ranks = dict(zip(ranks, stored_states, strict=True))
    return add_checksum(header | {"rank_states": [state for _, state in sorted(states_by_ranks.items())]})


def select_rank_checkpoint(stored: object, plan: Plan) -> object:
    """Return the checkpoint that a loader without partitions loads: `stored`, or one rank's if it is merged."""
    checkpoint = parse_checkpoint(stored)
    check_partition_count(checkpoint, plan)
    if "rank_states" not in checkpoint:
        return stored
    rank_states = checkpoint["rank_states"]
    for ranks in list_shard_ranks(plan):
        if ranks.world_size == len(rank_states):
            return rank_states[ranks.rank]
    return _select_current_epoch(rank_states)[0]


def _copy_checkpoint(stored: Checkpoint) -> Checkpoint:
    return add_checksum({name: value for name, value in stored.items() if name != "checksum"})


def _list_saved_ranks(checkpoint: Checkpoint) -> list[Ranks]:
    """Return the distinct ranks of the `shard` stages that saved `checkpoint`. A merged one has none."""
    entries = [checkpoint, *checkpoint.get("stages", [])]
    return sorted(
        {Ranks(each["rank"], each["world_size"]) for each in entries if each.get("rank") is not None}
    )


def _is_complete(checkpoint: Checkpoint) -> bool:
    """Return whether no other rank has a part of the position that `checkpoint` is for."""
    return all(ranks.world_size == 1 for ranks in _list_saved_ranks(checkpoint))


def _get_saved_ranks(checkpoint: Checkpoint) -> Ranks:
    saved_ranks = _list_saved_ranks(checkpoint)
    if not saved_ranks:
        raise CheckpointMismatch(
            "the states differ, and one has no rank: it is merged already, or its pipeline has no shard()"
        )
    if len(saved_ranks) > 1:
        raise CheckpointMismatch(
            f"a state has shards with {saved_ranks[0]} and {saved_ranks[1]}: save each rank's own state"
        )
    return saved_ranks[0]


def _check_every_rank_present(ranks: list[Ranks]) -> None:
    _check_equal("world_size", [each.world_size for each in ranks])
    world_size = ranks[0].world_size
    missing_ranks = sorted(set(range(world_size)) - {each.rank for each in ranks})
    if missing_ranks:
        raise CheckpointMismatch(f"the states of the ranks {missing_ranks} of {world_size} are missing")


def _check_equal(name: str, values: list[object]) -> None:
    for value in values:
        if value != values[0]:
            raise CheckpointMismatch(
                f"one state has {name}={values[0]!r}, and another has {name}={value!r}: "
                "merge the states that all ranks of one run saved at the same step"
            )


def _select_current_epoch(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Return `checkpoints` without those of ranks that have finished the epoch that the others are reading."""
    first = min(checkpoints, key=lambda checkpoint: checkpoint["epoch"])
    if not _count_delivered_items(first):
        current = checkpoints
    else:
        current = [
            checkpoint
            for checkpoint in checkpoints
            if checkpoint["epoch"] != first["epoch"] + 1 or _count_delivered_items(checkpoint)
        ]
    _check_equal("epoch", [checkpoint["epoch"] for checkpoint in current])
    return current


def _count_delivered_items(checkpoint: Checkpoint) -> int:
    if "partitions" in checkpoint:
        return int(checkpoint["global_position"])
    return int(checkpoint["position"])


def _format_stages(checkpoint: Checkpoint) -> str:
    partition_states = filter(None, checkpoint.get("partition_states", {}).values())
    entries = next(partition_states, checkpoint).get("stages", [])
    return " | ".join(entry["stage"] for entry in entries)


def _merge_partitions(checkpoints: list[Checkpoint]) -> Checkpoint:
    """Return the entries of all partitions. Those that none of `checkpoints` has have ended."""
    _check_equal("global_position", [checkpoint["global_position"] for checkpoint in checkpoints])
    partition_states = dict.fromkeys(map(str, range(checkpoints[0]["partitions"])))
    for checkpoint in checkpoints:
        partition_states |= checkpoint["partition_states"]
    shared = {name: checkpoints[0][name] for name in ("partitions", "global_position", "world_size")}
    return shared | {"rank": None, "partition_states": partition_states}
