"""`shard`: this rank's part of each epoch."""

from contextlib import aclosing
from dataclasses import replace
from typing import Literal

import numpy as np

from pipeline.extension import (
    POSITION,
    BoolArray,
    Chunk,
    ChunkStream,
    IntArray,
    KeyOrder,
    Keys,
    Length,
    OpenStream,
    PlanContext,
    Ranks,
    ShardOp,
    Signature,
    SkipTrait,
    SourceHints,
    StageContext,
    StreamProperties,
    StreamRequest,
    TypePreservingStage,
    get_restart_key,
    group_chunks,
    hash_keys,
    remap_state_fn,
    salt_keys,
    validate_choice,
    validate_int,
    with_entries,
    with_positions,
)
from stages.stage_function import stage_function
from stages.transforms.process_groups import Group, get_group_ranks
from stages.transforms.ranks import detect_ranks


@stage_function
def shard(
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Literal["balance", "drop", "pad", "uneven"] = "balance",
    *,
    group: Group | None = None,
) -> TypePreservingStage:
    """Yield the samples at indices `rank`, `rank + world_size`, and so on.

    After a streamed file source, the source divides its data instead, so that no rank reads all of it.
    `"balance"` counts the records once and gives each rank a range of them. `"uneven"` assigns whole files.

    Args:
        rank: This process's rank. By default it is detected from torch.distributed, JAX, or the
            environment variables of torchrun, MPI or Slurm.
        world_size: The number of ranks. It must be given if and only if `rank` is.
        remainder: What to do when `world_size` does not divide the number of samples. `"balance"` yields
            each sample once and, if the length is known, makes a later `batch` give all ranks the same
            number of steps. `"drop"` discards the remainder, `"pad"` repeats samples, and `"uneven"`
            leaves the lengths unequal.
        group: A torch process group or one-dimensional `DeviceMesh` that gives the rank and world size. With
            the data-parallel one, tensor-parallel peers read the same data.

    Raises:
        TypeError: `rank` or `world_size` is not an int, or `group` is neither of those types.
        ValueError: Only one of `rank` and `world_size` is given, or `group` is given too. `group` has
            several dimensions or lacks this process, `rank` is out of range, `remainder` is
            unknown, or the stage is added to a stream whose order depends on timing. Also from iteration,
            if `"balance"` follows remote files or more than 10 GiB, other than Parquet, and the pipeline
            has none of `index=True`, `lockstep()` and an endless `repeat()`.

    Example:
        >>> import stages as st
        >>> (st.source(range(5)) | st.shard(rank=1, world_size=2)).peek(5)
        [1, 3]
        >>> (st.source(range(5)) | st.shard(rank=1, world_size=2, remainder="pad")).peek(5)
        [1, 3, 0]
    """
    ranks = _validate_ranks(rank, world_size)
    if group is not None:
        if ranks is not None:
            raise ValueError("pass either group, or rank and world_size")
        ranks = get_group_ranks(group)
    validate_choice("remainder", remainder, "balance", "drop", "pad", "uneven")
    return TypePreservingStage(_StridedShardOp(ranks, remainder))


def _validate_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("pass both rank and world_size, or neither")
    ranks = Ranks(validate_int("rank", rank), validate_int("world_size", world_size, 1))
    if ranks.rank >= ranks.world_size:
        raise ValueError(f"rank must be less than world_size={world_size}, not {rank}")
    return ranks


class _StridedShardOp(ShardOp):
    kind = "shard"

    def __init__(self, ranks: Ranks | None, remainder: str) -> None:
        self._ranks = ranks
        self._remainder = remainder

    def get_skip_traits(self) -> SkipTrait:
        skip_traits = SkipTrait.PASSES_PLACEHOLDERS | SkipTrait.ALIGNS_POSITIONS
        if self._remainder in ("balance", "uneven"):
            return skip_traits | SkipTrait.CAN_SELECT_BY_KEY
        return skip_traits

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        if upstream.nondeterminism and not upstream.allows_hoisting and not self.can_push_down(upstream):
            raise ValueError(
                "ranks would not agree on the order of a stream that depends on timing: "
                "put shard before ordered=False, max_wait or the merge"
            )
        return replace(upstream.with_varying_order(self.kind), is_sharded=True)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if upstream is None:
            return None
        restart = context.request.state.get(get_restart_key(context.state_key), {"samples": 0})
        remaining_count = max(upstream.local - restart["samples"], 0)
        return self._compute_length(remaining_count, self.get_ranks(context.request))

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        return replace(hints, is_shard_balanced=self._remainder == "balance", is_sharded_before_load=True)

    def get_signature(self, context: PlanContext) -> Signature:
        ranks = self.get_ranks(context.request)
        return {
            "rank": ranks.rank,
            "world_size": ranks.world_size,
            "remainder": self._remainder,
            "by_source": self.can_push_down(context.input_properties),
        }

    def get_identity(self) -> object:
        return [self._ranks, self._remainder]

    def can_push_down(self, upstream: StreamProperties) -> bool:
        return upstream.allows_shard_pushdown and self._remainder in ("balance", "uneven")

    def get_ranks(self, request: StreamRequest) -> Ranks:
        return request.ranks or self._ranks or detect_ranks()

    def _compute_length(self, sample_count: int, ranks: Ranks) -> Length:
        min_size, larger_count = divmod(sample_count, ranks.world_size)
        sizes = (min_size + 1,) * larger_count + (min_size,) * (ranks.world_size - larger_count)
        match self._remainder:
            case "balance":
                return Length(sizes, ranks.rank)
            case "drop":
                return Length((min_size,))
            case "pad":
                return Length((sizes[0],))
            case _:
                return Length((sizes[ranks.rank],))

    def shard_order(self, order: KeyOrder, ranks: Ranks) -> KeyOrder:
        sample_count = order.length.local

        def resolve_keys(keys: Keys) -> Keys:
            wrap_counts, positions = np.divmod(
                keys[:, POSITION] * ranks.world_size + ranks.rank, sample_count
            )
            return order.resolve_keys(with_positions(_salt_padding_keys(keys, wrap_counts), positions))

        return KeyOrder(self._compute_length(sample_count, ranks), resolve_keys)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        if needed_outputs is None or context.selects_by_key:
            return None
        rank, world_size = self.get_ranks(context.request)
        if self._remainder == "pad":  # any sample of a last, incomplete group may be this rank's
            return np.repeat(needed_outputs, world_size)
        needed_inputs = np.zeros(len(needed_outputs) * world_size, bool)
        needed_inputs[rank::world_size] = needed_outputs
        return needed_inputs

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        if context.selects_by_key:
            return self._select_by_key(upstream, context)
        return self._select_by_position(upstream, context)

    async def _select_by_key(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        """Yield the samples whose key (source, position, salt) hashes to this rank.

        Unlike a sample's index in the stream, its key does not change if a rank skips an earlier failed sample.
        """
        rank, world_size = self.get_ranks(context.request)
        async with aclosing(upstream(context.request)) as chunks:
            async for chunk in chunks:
                rows = np.flatnonzero(hash_keys(chunk.keys, context.seed) % world_size == rank)
                if len(rows):
                    yield chunk.take(rows)

    async def _select_by_position(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        rank, world_size = self.get_ranks(context.request)
        restart_key = get_restart_key(context.state_key)
        entries = {key: entry for key, entry in context.request.state.items() if key == restart_key}
        # A group has one sample for each rank. Checkpoints fall between groups, so no offset needs saving.
        async with aclosing(group_chunks(upstream, context, world_size)) as grouped_chunks:
            async for chunk, ends in grouped_chunks:
                group_size = ends[0]
                if group_size < world_size and self._remainder == "drop":
                    return
                if group_size <= rank and self._remainder != "pad":
                    return
                wrap_count, first_row = divmod(rank, group_size)
                selected = chunk.take(np.arange(first_row, len(chunk), world_size))
                keys = _salt_padding_keys(selected.keys, np.full(len(selected), wrap_count))
                get_state_at = with_entries(entries, remap_state_fn(chunk.get_state_at, ends))
                yield Chunk(keys, selected.items, get_state_at, selected.nbytes)


def _salt_padding_keys(keys: Keys, wrap_counts: IntArray) -> Keys:
    """Give each sample that is repeated as padding (`wrap_counts` > 0) its own key salt and random seed."""
    if not wrap_counts.any():
        return keys
    # Other stages salt keys with numbers from 0 up, and -1 would leave an unsalted key unchanged.
    return np.where(wrap_counts[:, None] > 0, salt_keys(keys, -1 - wrap_counts), keys)
