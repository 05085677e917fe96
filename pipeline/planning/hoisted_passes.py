"""Finding the pass that a hoisted `repeat` is in. Its state has no pass index, only the source's position."""

from dataclasses import replace

import numpy as np

from pipeline.data.keys import POSITION, make_key_range
from pipeline.data.permutation import KeyOrder
from pipeline.ops.context import PlanContext, StreamRequest
from pipeline.ops.kinds import IndexedSourceOp
from pipeline.ops.sharding import ShardOp
from pipeline.planning.context import build_order, build_rank_orders, get_history_key
from pipeline.planning.nodes import IndexNode
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step


class _PassIndexOp(IndexedSourceOp):
    """Has the length of `source`, and resolves each position to the pass index of the stage `repeat_key`."""

    def __init__(self, source: IndexedSourceOp, repeat_key: str) -> None:
        self._source = source
        self._repeat_key = repeat_key

    def build_source_order(self, context: PlanContext) -> KeyOrder:
        length = self._source.build_source_order(context).length
        pass_index = dict(context.request.pass_path)[self._repeat_key]
        return KeyOrder(length, lambda keys: np.full_like(keys, pass_index))


def find_last_started_pass(plan: Plan, repeat: Step, request: StreamRequest, position: int) -> int:
    """Return the last pass of `repeat` that any rank has read from, if each has read `position` samples."""
    index = plan.indexes_by_owner[repeat.id.owner]
    assert isinstance(index.source.op, IndexedSourceOp)
    source = replace(index.source, op=_PassIndexOp(index.source.op, str(repeat.id)))
    index = IndexNode(source, index.order_steps)
    shard_ops = [step.op for step in index.order_steps if isinstance(step.op, ShardOp)]
    if not shard_ops:
        return _get_pass_index(build_order(plan, index, request), position)

    history_key = get_history_key(index)
    history = request.state.get(history_key, [])
    world_size = shard_ops[0].get_ranks(request).world_size
    pass_indices: list[int] = []
    for world_index, counts in enumerate([*(world["given"] for world in history), [position] * world_size]):
        world_request = replace(request, state={history_key: history[:world_index]})
        orders = build_rank_orders(plan, index, world_request, len(counts))
        pass_indices.extend(map(_get_pass_index, orders, counts, strict=True))
    return max(pass_indices)


def _get_pass_index(order: KeyOrder, read_count: int) -> int:
    stop = min(read_count, order.length.local)
    # Several samples, because `shard(remainder="pad")` takes a rank's last one from the first pass.
    keys = make_key_range(0, max(stop - 2, 0), stop)
    if not len(keys):
        return 0
    return int(order.resolve_keys(keys)[:, POSITION].max())
