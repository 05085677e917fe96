"""The last planner pass, which turns steps into linked nodes.

Hoisted steps, such as a `shuffle()` that can permute sample keys before loading, go into an `IndexNode`.
Adjacent per-sample steps are fused into a segment, which runs them in one task.
"""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise

from pipeline.ops.base import Op, Trait
from pipeline.ops.buffering import BufferingOp
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.iterator_source import IteratorSourceOp, IteratorTaskOp
from pipeline.ops.kinds import BatchOp, GroupingOp, IndexedSourceOp, PrefetchOp, SampleOp, SourceOp
from pipeline.planning.nodes import (
    AsyncMapNode,
    FeedNode,
    GeneratorNode,
    IndexNode,
    IteratorSourceNode,
    KeyFeedNode,
    Node,
    PrefetchNode,
    SegmentNode,
    StreamNode,
)
from pipeline.planning.passes.assign_executors import ExecutorAssignment
from pipeline.planning.skip_routes import SkipRoutes
from pipeline.planning.steps import FusedStages, Step, StepSequence


class NodeBuilder:
    def __init__(self, executors: ExecutorAssignment, skip_routes: SkipRoutes) -> None:
        self._skip_routes = skip_routes
        self._executors = executors
        self._segment_numbers = count()
        self._collating_ops: dict[Step, BatchOp] = {}  # the batch that a step's outputs reach unchanged

    def build_nodes(self, steps: StepSequence) -> Node:
        """Return the last node of a pipeline or a branch."""
        source = steps[0]
        unhoisted_steps = [step for step in steps if not step.is_hoisted]
        self._record_collating_ops(unhoisted_steps, self._collating_ops.get(steps[-1]))
        if isinstance(source.op, IndexedSourceOp):
            index = IndexNode(source, tuple(step for step in steps if step.is_hoisted))
            return self._build_indexed_nodes(unhoisted_steps, index)
        if isinstance(source.op, IteratorSourceOp):
            return self._append_nodes(steps[1:], IteratorSourceNode(source, self._collating_ops.get(source)))
        if isinstance(source.op, IteratorTaskOp):
            return self._append_nodes(steps, IteratorSourceNode(source))
        if isinstance(source.op, SourceOp):
            return self._append_nodes(steps[1:], self._build_stream_node(source, None))
        return self._append_nodes(steps, FeedNode())

    def _record_collating_ops(self, steps: Sequence[Step], batch_op: BatchOp | None) -> None:
        """`batch_op` is the batch that the outputs of the last of `steps` reach unchanged."""
        for step in reversed(steps):
            if batch_op:
                self._collating_ops[step] = batch_op
            if isinstance(step.op, BatchOp):
                batch_op = step.op
            elif isinstance(step.op, BufferingOp) and step.op.collating_op:
                batch_op = step.op.collating_op
            elif Trait.KEEPS_COLUMNS not in step.op.traits:
                batch_op = None
            elif batch_op:
                self._collating_ops |= {input_steps[-1]: batch_op for input_steps in step.inputs}

    def _build_indexed_nodes(self, steps: Sequence[Step], keys: IndexNode | KeyFeedNode) -> Node:
        """Return the last node. The last cache with random access reads `keys`, and earlier steps load its misses."""
        for index, step in reversed(list(enumerate(steps))):
            if Trait.CACHES_BY_KEY in step.op.traits and step.input_properties.allows_hoisting:
                loader = self._build_indexed_nodes(steps[:index], KeyFeedNode(keys.source))
                return self._append_nodes(steps[index + 1 :], StreamNode(keys, step, (loader,)))
        return self._append_nodes(steps, keys)

    def _append_nodes(self, steps: Sequence[Step], node: Node) -> Node:
        for group, next_group in pairwise([*self._group_fusible_steps(steps), []]):
            node = self._build_node(group, node, _find_next_batch_op(group, next_group))
        return node

    def _build_node(self, steps: list[Step], upstream: Node, next_batch_op: BatchOp | None) -> Node:
        step = steps[0]
        match step.op:
            case SampleOp(is_async=True):
                return AsyncMapNode(upstream, step, self._collating_ops.get(step))
            case SampleOp() | BatchOp():
                return self._build_segment(steps, upstream, next_batch_op)
            case PrefetchOp(capacity=capacity):
                return PrefetchNode(upstream, step, capacity)
            case GeneratorOp():
                return GeneratorNode(upstream, step, self._collating_ops.get(step))
        return self._build_stream_node(step, upstream)

    def _build_stream_node(self, step: Step, upstream: Node | None) -> StreamNode:
        return StreamNode(upstream, step, tuple(map(self.build_nodes, step.inputs)))

    def _build_segment(self, steps: list[Step], upstream: Node, next_batch_op: BatchOp | None) -> SegmentNode:
        collating_op = self._collating_ops.get(steps[-1]) if all(map(_allows_stacking, steps)) else None
        stages = FusedStages(next(self._segment_numbers), tuple(steps), next_batch_op, collating_op)
        if stages.is_offloadable:
            return SegmentNode(upstream, stages, self._executors[steps[-1].id])
        # Work that costs less than the transfer stays inline. It calls no user code, so that is unobservable.
        return SegmentNode(upstream, stages, "inline")

    def _group_fusible_steps(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        group: list[Step] = []
        for step in steps:
            if group and not self._can_fuse(group, step):
                yield group
                group = []
            group.append(step)
        if group:
            yield group

    def _can_fuse(self, group: list[Step], step: Step) -> bool:
        """Return whether `step` can run in the same task as `group`."""
        op = step.op
        last_op = group[-1].op
        if not (_can_precede_in_task(last_op) and _can_follow_in_task(op)):
            return False
        if Trait.STARTS_TASK in op.traits:
            return False
        replacement_route = self._skip_routes.by_replacing_step.get(group[-1])
        # Only a batch can wait for a replacement within the segment, unless checkpoints track each sample.
        if replacement_route and (replacement_route.is_replayed or not isinstance(op, BatchOp)):
            return False
        runs_with_next_stage = Trait.RUNS_WITH_NEXT_STAGE in last_op.traits
        if self._executors[step.id] != self._executors[group[-1].id] and not runs_with_next_stage:
            return False
        earlier_ops = [earlier.op for earlier in group if isinstance(earlier.op, SampleOp)]
        # A task of whole batches and the `ReorderTracker` of `ordered=False` both need one output for each input.
        needs_one_to_one = isinstance(op, BatchOp) or not op.options.ordered
        if needs_one_to_one and not all(map(_is_one_to_one, earlier_ops)):
            return False
        if op.options.rate or any(earlier.options.rate for earlier in earlier_ops):
            return runs_with_next_stage and isinstance(op, SampleOp)
        limits = {
            earlier.options.concurrency for earlier in earlier_ops if Trait.OFFLOADABLE in earlier.traits
        }
        return op.options.concurrency is None or limits <= {op.options.concurrency}


def _find_next_batch_op(group: list[Step], next_group: list[Step]) -> BatchOp | None:
    """Return the batch that follows `group`, if the tasks of `group` may be made as large as its batches."""
    if not all(map(_allows_stacking, group)):
        return None
    if next_group and isinstance(next_group[0].op, BatchOp) and next_group[0].op.is_fusible:
        return next_group[0].op
    return None


def _allows_stacking(step: Step) -> bool:
    return step.op.options.ordered and not isinstance(step.op, GroupingOp | IteratorTaskOp)


def _can_precede_in_task(op: Op) -> bool:
    return isinstance(op, SampleOp) and not op.is_async and not isinstance(op, IteratorTaskOp)


def _can_follow_in_task(op: Op) -> bool:
    if isinstance(op, BatchOp):
        return op.is_fusible
    return isinstance(op, SampleOp) and not op.is_async and not isinstance(op, GroupingOp)


def _is_one_to_one(op: SampleOp) -> bool:
    return op.options.ordered and not op.may_drop_samples and not isinstance(op, GroupingOp)
