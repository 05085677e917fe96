"""The nodes of a plan. They are plain data, and the runtime opens each as a stream."""

from dataclasses import dataclass
from functools import cached_property

from pipeline.ops.kinds import BatchOp
from pipeline.ops.options import ExecutorSpec
from pipeline.planning.steps import FusedStages, Step, StepSequence

type Node = SourceNode | StepNode | SegmentNode
type SourceNode = IndexNode | KeyFeedNode | FeedNode | IteratorSourceNode
type StepNode = StreamNode | GeneratorNode | AsyncMapNode | PrefetchNode


@dataclass(frozen=True, eq=False)
class IndexNode:
    """The sample keys of a random-access source, after `order_steps` such as `shuffle()`. Nothing is loaded yet."""

    source: Step
    order_steps: StepSequence


@dataclass(frozen=True, eq=False)
class KeyFeedNode:
    """The keys of `source` that miss a later cache. The cache reads the `IndexNode`, and sends its misses here."""

    source: Step


@dataclass(frozen=True, eq=False)
class FeedNode:
    """The start of a branch: the samples that the enclosing stage sends to it through `StreamRequest.feed`."""


@dataclass(frozen=True, eq=False)
class IteratorSourceNode:
    """The samples of an iterator source, or its positions if it is read in tasks."""

    step: Step
    collating_op: BatchOp | None = None  # the batch that its outputs reach unchanged


@dataclass(frozen=True, eq=False)
class SegmentNode:
    """Fused stages, which run as tasks on `executor`."""

    upstream: Node
    stages: FusedStages
    executor: ExecutorSpec

    @cached_property
    def concurrency(self) -> int | None:
        if self.stages.is_sequential:
            return 1
        return min(filter(None, (step.op.options.concurrency for step in self.stages.steps)), default=None)


@dataclass(frozen=True, eq=False)
class StreamNode:
    """A `StreamOp`. A source that produces its own stream has no `upstream`."""

    upstream: Node | None
    step: Step
    inputs: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class GeneratorNode:
    """An `@stage` generator."""

    upstream: Node
    step: Step
    collating_op: BatchOp | None  # the batch that its outputs reach unchanged


@dataclass(frozen=True, eq=False)
class AsyncMapNode:
    """A sample stage whose function is a coroutine function."""

    upstream: Node
    step: Step
    collating_op: BatchOp | None  # the batch that its outputs reach unchanged


@dataclass(frozen=True, eq=False)
class PrefetchNode:
    upstream: Node
    step: Step
    capacity: int


def get_upstream_node(node: Node) -> Node | None:
    if isinstance(node, IndexNode | KeyFeedNode | FeedNode | IteratorSourceNode):
        return None
    return node.upstream


def get_node_steps(node: Node) -> StepSequence:
    """Return the steps that `node` runs."""
    match node:
        case IndexNode():
            return node.order_steps
        case SegmentNode():
            return node.stages.steps
        case KeyFeedNode() | FeedNode():
            return ()
    return (node.step,)
