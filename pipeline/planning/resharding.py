"""Loading one rank's state on another rank, or on another world size.

All ranks take the same number of training steps, one for each delivered item. So one rank's `step_count`
determines what every rank has received. (A `Step` is unrelated: it is an op in the plan.)
"""

from dataclasses import dataclass, replace
from itertools import dropwhile

from pipeline.data.permutation import Length
from pipeline.data.state import State
from pipeline.ops.base import SkipTrait, Trait
from pipeline.ops.context import Ranks, StreamRequest
from pipeline.ops.kinds import BatchOp, OrderOp
from pipeline.ops.properties import StreamProperties
from pipeline.ops.sharding import ShardOp, get_restart_key
from pipeline.planning.context import StepContext, build_rank_orders, get_history_key
from pipeline.planning.nodes import IndexNode
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step
from pipeline.util.errors import CheckpointMismatch


@dataclass(frozen=True)
class ReshardPlan:
    """The parts of a plan that has random access up to its `batch`, and has one `shard`."""

    plan: Plan
    index: IndexNode
    shard: Step
    batch: Step | None

    def get_ranks(self, request: StreamRequest) -> Ranks:
        assert isinstance(self.shard.op, ShardOp)
        return self.shard.op.get_ranks(request)

    def convert_state(
        self, request: StreamRequest, step_count: int, saved_ranks: Ranks, saved_batch_size: int | None = None
    ) -> State:
        """Return `request.state`, which `saved_ranks` saved after `step_count` steps, for this process.

        `saved_batch_size` is given if the batch size has changed since.
        """
        if not self.shard.is_hoisted:
            return self._convert_streamed_state(request, step_count, saved_ranks, saved_batch_size)
        history_key = get_history_key(self.index)
        history = request.state.get(history_key, [])
        earlier_step_count = history[-1]["steps"] if history else 0
        orders = build_rank_orders(self.plan, self.index, request, saved_ranks.world_size)
        delivered_counts = [
            self._count_samples(order.length, step_count - earlier_step_count, saved_batch_size)
            for order in orders
        ]

        ranks = self.get_ranks(request)
        position = 0
        if ranks.world_size == saved_ranks.world_size and saved_batch_size is None:
            position = delivered_counts[ranks.rank]
        elif history or any(delivered_counts):
            history = [*history, {"given": delivered_counts, "steps": step_count}]

        state = self._copy_rank_independent_entries(request.state)
        state[str(self.index.source.id)] = position
        if self.batch:
            state[str(self.batch.id)] = position
        if history:
            state[history_key] = history
        return state

    def _convert_streamed_state(
        self, request: StreamRequest, step_count: int, saved_ranks: Ranks, saved_batch_size: int | None
    ) -> State:
        """Convert the state of a shard after a `repeat` of a merge, whose upstream is the same on all ranks."""
        restart_key = get_restart_key(str(self.shard.id))
        restart = request.state.get(restart_key, {"samples": 0, "steps": 0})
        delivered_counts = set()
        for rank in range(saved_ranks.world_size):
            ranks = Ranks(rank, saved_ranks.world_size)
            context = StepContext(self.plan, self.shard, replace(request, ranks=ranks))
            length = self.shard.op.infer_length(context.infer_upstream_length(), context)
            assert length is not None
            delivered_counts.add(self._count_samples(length, step_count - restart["steps"], saved_batch_size))
        if len(delivered_counts) > 1:
            raise CheckpointMismatch(
                "the state was saved in the last steps of the epoch, where the ranks had received different "
                "numbers of samples: load each rank's own state, or continue with set_epoch(state['epoch'] + 1)"
            )
        state = dict(request.state)
        if self.get_ranks(request).world_size != saved_ranks.world_size or saved_batch_size is not None:
            sample_count = restart["samples"] + delivered_counts.pop() * saved_ranks.world_size
            state[restart_key] = {"samples": sample_count, "steps": step_count}
            if self.batch:
                state.pop(str(self.batch.id), None)
        return state

    def _count_samples(self, length: Length, step_count: int, batch_size: int | None) -> int:
        """Return how many samples a rank with an order of `length` receives in `step_count` steps."""
        if self.batch and isinstance(self.batch.op, BatchOp):
            return self.batch.op.count_batched_samples(length, step_count, batch_size)
        return min(step_count, length.local)

    def _copy_rank_independent_entries(self, state: State) -> State:
        steps = [step for step in self.plan.steps if Trait.RANK_INDEPENDENT in step.op.traits]
        keys = {str(step.id) for step in steps if not step.is_hoisted}
        return {key: entry for key, entry in state.items() if key in keys}


def find_reshard_plan(plan: Plan) -> ReshardPlan | None:
    """Return how to move the states of `plan` to other ranks, or None if they can't be moved."""
    shards = [step for step in plan.steps if isinstance(step.op, ShardOp)]
    if len(shards) != 1 or plan.properties.nondeterminism:
        return None
    shard = shards[0]
    index = plan.indexes_by_owner.get(None)
    if index is None or shard.id.owner is not None:
        return None
    streamed = [
        step for step in plan.steps if step.id.owner is None and not step.output_properties.allows_hoisting
    ]
    if not shard.is_hoisted:
        shard_index = streamed.index(shard)
        if not all(map(_is_indexable, streamed[:shard_index])):
            return None
        later_steps = streamed[shard_index + 1 :]
        if any(SkipTrait.REPLAYS_INPUT in step.skip_traits for step in later_steps):
            return None  # its state refers to this rank's earlier samples
        streamed = list(dropwhile(_is_one_to_one, later_steps))
    if not streamed:
        return ReshardPlan(plan, index, shard, None)
    if isinstance(streamed[0].op, BatchOp) and all(map(preserves_step_count, streamed[1:])):
        return ReshardPlan(plan, index, shard, streamed[0])
    return None


def preserves_step_count(step: Step) -> bool:
    """Return whether ranks that give `step` equally many items also get equally many from it."""
    if Trait.RANK_INDEPENDENT in step.op.traits:
        return True
    return _is_one_to_one(step)


def _is_one_to_one(step: Step) -> bool:
    return not isinstance(step.op, OrderOp) and _is_indexable(step)


def _is_indexable(step: Step) -> bool:
    """Return whether `step` would preserve random access if it directly followed a source that has it."""
    return step.op.infer_properties(StreamProperties()).allows_hoisting
