"""The kind of op that divides an epoch among ranks."""

from typing import Protocol, runtime_checkable

from pipeline.data.permutation import KeyOrder
from pipeline.ops.context import PlanContext, Ranks, StreamRequest
from pipeline.ops.kinds import OrderOp
from pipeline.ops.properties import StreamProperties


def get_restart_key(state_key: str) -> str:
    """Return the name of the state entry that a `shard` without random access has after a change of world size.

    The entry counts, at that change, the `samples` of all ranks together and the training `steps` of each rank.
    """
    return f"{state_key}:restart"


class ShardOp(OrderOp):
    def get_ranks(self, request: StreamRequest) -> Ranks:
        """Return `request.ranks` if it is set, and else the rank and world size of this process."""
        raise NotImplementedError

    def shard_order(self, order: KeyOrder, ranks: Ranks) -> KeyOrder:
        """Return the part of `order` that `ranks.rank` reads."""
        raise NotImplementedError

    def can_push_down(self, upstream: StreamProperties) -> bool:
        """Return whether the source should shard instead. The planner then makes this stage a pass-through."""
        raise NotImplementedError

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        return self.shard_order(order, self.get_ranks(context.request))


@runtime_checkable
class ShardingSource(Protocol):
    """A file source. A rank's samples depend on how it shards, which is not part of its signature."""

    def shards_by_range(self, context: PlanContext) -> bool:
        """Return whether each rank gets a range of records. Release 0.1.0 always assigned whole files."""
