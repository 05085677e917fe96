"""The implementation of `PlanContext`, and the lengths and sample orders that are computed through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from pipeline.data.keys import POSITION, SOURCE, IntArray, hash_values
from pipeline.data.permutation import KeyOrder, Length
from pipeline.ops.changes import SettingChange
from pipeline.ops.context import PlanContext, Ranks, StreamRequest
from pipeline.ops.kinds import IndexedSourceOp, KeyProducerOp, OrderOp
from pipeline.ops.properties import StreamProperties
from pipeline.ops.sharding import ShardOp
from pipeline.ops.source_hints import SourceHints
from pipeline.ops.stage_id import StageId
from pipeline.planning.nodes import IndexNode, Node, StreamNode, get_node_steps, get_upstream_node
from pipeline.planning.plan import Plan
from pipeline.planning.remaining_order import build_remaining_order
from pipeline.planning.steps import Step, StepSequence, iter_steps
from pipeline.util.errors import PipelineError, StageError, make_stage_error


@dataclass(frozen=True)
class StepContext:
    """One step of a plan under one request. See `PlanContext` for the members."""

    plan: Plan
    step: Step
    request: StreamRequest

    @property
    def stage_id(self) -> StageId:
        return self.step.id

    @property
    def state_key(self) -> str:
        return str(self.step.id)

    @property
    def seed(self) -> int:
        seed = hash_values(self.request.seed, self.request.epoch, self.state_key)
        if self.step.is_seeded_by_partition and self.request.partition_index is not None:
            return hash_values(seed, "partition", self.request.partition_index)
        return seed

    @property
    def input_properties(self) -> StreamProperties:
        return self.step.input_properties

    @property
    def is_hoisted(self) -> bool:
        return self.step.is_hoisted

    @property
    def source_hints(self) -> SourceHints:
        return self.step.source_hints

    def get_world_size(self) -> int:
        shard_ops = [step.op for step in self.plan.steps if isinstance(step.op, ShardOp)]
        return max((op.get_ranks(self.request).world_size for op in shard_ops), default=1)

    def get_pushed_down_shard(self) -> Ranks | None:
        if self.step.pushed_shard is None:
            return None
        return self.step.pushed_shard.get_ranks(self.request)

    def with_request(self, request: StreamRequest) -> Self:
        return replace(self, request=request)

    def get_saved_state(self, default: Any = 0) -> Any:
        return self.request.state.get(self.state_key, default)

    def list_setting_changes(self) -> list[SettingChange]:
        return [change for change in self.request.changes if change["stage"] == self.state_key]

    def infer_upstream_length(self) -> Length | None:
        node = self.plan.nodes_by_stage[self.step.id]
        steps = get_node_steps(node)
        earlier_steps = steps[: steps.index(self.step)]
        if isinstance(node, IndexNode):
            return build_order(self.plan, IndexNode(node.source, earlier_steps), self.request).length
        return _infer_length_after(self.plan, get_upstream_node(node), earlier_steps, self.request)

    def infer_input_lengths(self) -> list[Length | None]:
        return [infer_node_length(self.plan, node, self.request) for node in self.get_input_nodes()]

    def get_input_nodes(self) -> tuple[Node, ...]:
        node = self.plan.nodes_by_stage[self.step.id]
        assert isinstance(node, StreamNode)
        return node.inputs

    def get_source_length(self) -> Length:
        source = self.plan.indexes_by_owner[self.step.id.owner].source
        return build_order(self.plan, IndexNode(source, ()), self.request).length

    def list_upstream_stages(self) -> list[tuple[Any, PlanContext]]:
        earlier_steps = self.plan.steps[: self.plan.steps.index(self.step)]
        return [
            (step.op, StepContext(self.plan, step, self.request))
            for step in earlier_steps
            if step.id.is_within(self.step.id.owner)
        ]

    def list_input_stages(self) -> list[tuple[Any, PlanContext]]:
        return [
            (step.op, StepContext(self.plan, step, self.request))
            for input_steps in self.step.inputs
            for step in iter_steps(input_steps)
        ]

    def format_key(self, key: IntArray) -> str:
        source = self.plan.steps_by_source_number[int(key[SOURCE])]
        assert isinstance(source.op, KeyProducerOp)
        position = source.op.restore_position(
            int(key[POSITION]), StepContext(self.plan, source, self.request)
        )
        description = source.op.format_position(position)
        if source.id.owner is None:
            return description
        return f"{description} of input {'.'.join(map(str, source.id.input_path))}"

    def format_item(self, key: IntArray) -> str:
        """Describe the input with the sample key `key`, for example as "the batch that starts with sample 7"."""
        return self.input_properties.item_template.format(self.format_key(key))

    def make_error(self, cause: BaseException, key: IntArray | None = None, sample: Any = None) -> StageError:
        description = "" if key is None else self.format_item(key)
        return make_stage_error(self.step.op.name, description, cause, sample)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Raise an exception from the block as this stage's `StageError`."""
        try:
            yield
        except PipelineError:
            raise
        except (Exception, SystemExit) as cause:
            raise self.make_error(cause) from cause


def infer_node_length(plan: Plan, node: Node, request: StreamRequest) -> Length | None:
    if isinstance(node, IndexNode):
        return build_local_order(plan, node, request).length
    return _infer_length_after(plan, get_upstream_node(node), get_node_steps(node), request)


def _infer_length_after(
    plan: Plan, upstream: Node | None, steps: StepSequence, request: StreamRequest
) -> Length | None:
    length = None if upstream is None else infer_node_length(plan, upstream, request)
    for step in steps:
        if not step.is_pushed_down:  # else the source's length is already that of a shard
            length = step.op.infer_length(length, StepContext(plan, step, request))
    return length


def build_order(plan: Plan, index: IndexNode, request: StreamRequest) -> KeyOrder:
    """Return the order of a whole epoch of `index`."""
    if not index.order_steps:
        context = StepContext(plan, index.source, request)
        assert isinstance(index.source.op, IndexedSourceOp)
        with context.wrap_errors():
            return index.source.op.build_source_order(context)
    last_step = index.order_steps[-1]
    context = StepContext(plan, last_step, request)
    upstream = partial(build_order, plan, IndexNode(index.source, index.order_steps[:-1]))
    assert isinstance(last_step.op, OrderOp)
    with context.wrap_errors():
        return last_step.op.build_order(upstream, context)


def get_history_key(index: IndexNode) -> str:
    """Return the key of the state entry that lists the earlier world sizes of this epoch.

    Each element has `given`, the number of samples delivered to each rank, and `steps`, the number of training
    steps in the epoch until the world size changed.
    """
    return f"{index.source.id}:past"


def build_local_order(plan: Plan, index: IndexNode, request: StreamRequest) -> KeyOrder:
    """Return this process's order. After a change of world size, that is a shard of the remaining samples."""
    if get_history_key(index) not in request.state:
        return build_order(plan, index, request)
    ranks = _find_shard_op(index).get_ranks(request)
    return build_rank_orders(plan, index, request, ranks.world_size)[ranks.rank]


def build_rank_orders(
    plan: Plan, index: IndexNode, request: StreamRequest, world_size: int
) -> list[KeyOrder]:
    """Return the order of each of `world_size` ranks."""
    history = [world["given"] for world in request.state.get(get_history_key(index), [])]
    first_size, *later_sizes = [*map(len, history), world_size]
    orders = [
        build_order(plan, index, replace(request, ranks=Ranks(rank, first_size)))
        for rank in range(first_size)
    ]
    for delivered_counts, size in zip(history, later_sizes, strict=True):
        remaining = build_remaining_order(orders, delivered_counts)
        orders = [_find_shard_op(index).shard_order(remaining, Ranks(rank, size)) for rank in range(size)]
    return orders


def _find_shard_op(index: IndexNode) -> ShardOp:
    return next(step.op for step in index.order_steps if isinstance(step.op, ShardOp))
