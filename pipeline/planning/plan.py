"""The plan of a pipeline: the result of the planner's passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.ops.base import Op
from pipeline.ops.kinds import infer_stream_properties
from pipeline.ops.properties import StreamProperties
from pipeline.ops.source_hints import SourceHints
from pipeline.ops.stage_id import InputId, StageId
from pipeline.planning.nodes import (
    IndexNode,
    Node,
    SegmentNode,
    StreamNode,
    get_node_steps,
    get_upstream_node,
)
from pipeline.planning.passes.assign_executors import assign_executors
from pipeline.planning.passes.fuse import NodeBuilder
from pipeline.planning.passes.lower import lower_pipeline
from pipeline.planning.passes.mark_replacement import mark_replacement_steps
from pipeline.planning.passes.partition import find_partition_root, mark_partitioned_steps
from pipeline.planning.passes.push_down import push_down_hints, push_down_shards
from pipeline.planning.skip_routes import SkipRoutes
from pipeline.planning.steps import Step, iter_steps


@dataclass(frozen=True, eq=False)
class Plan:
    root: Node  # produces the consumer's items
    properties: StreamProperties
    steps: list[Step]  # each is followed by the steps of its inputs
    nodes: list[Node]  # each follows the nodes that it reads
    nodes_by_stage: dict[StageId, Node]
    indexes_by_owner: dict[InputId | None, IndexNode]  # for each nested pipeline; None is the outermost
    steps_by_source_number: dict[int, Step]  # by the `SOURCE` column of a sample's key
    skip_routes: SkipRoutes
    partition_count: int | None
    partition_root: Node | None  # the last node that runs once for each partition

    @property
    def segments(self) -> list[SegmentNode]:
        return [node for node in self.nodes if isinstance(node, SegmentNode)]


def build_plan(ops: Sequence[Op], partition_count: int | None = None) -> Plan:
    steps = lower_pipeline(ops)
    steps = push_down_hints(steps, SourceHints())
    steps = push_down_shards(steps)
    if partition_count:
        steps = mark_partitioned_steps(steps)
    steps = mark_replacement_steps(steps)
    skip_routes = SkipRoutes(steps)
    executors = assign_executors(steps)
    root = NodeBuilder(executors, skip_routes).build_nodes(steps)

    all_steps = list(iter_steps(steps))
    nodes = list(_iter_nodes(root))
    return Plan(
        root=root,
        properties=infer_stream_properties(ops),
        steps=all_steps,
        nodes=nodes,
        nodes_by_stage={step.id: node for node in nodes for step in get_node_steps(node)},
        indexes_by_owner={node.source.id.owner: node for node in nodes if isinstance(node, IndexNode)},
        steps_by_source_number={step.id.source_number: step for step in all_steps},
        partition_count=partition_count,
        partition_root=find_partition_root(root) if partition_count else None,
        skip_routes=skip_routes,
    )


def _iter_nodes(node: Node) -> Iterator[Node]:
    upstream = get_upstream_node(node)
    if upstream is not None:
        yield from _iter_nodes(upstream)
    if isinstance(node, StreamNode):
        for input_node in node.inputs:
            yield from _iter_nodes(input_node)
    yield node
