"""The pass for `Loader(partitions=)`, which runs one instance of the pipeline for each partition."""

from dataclasses import replace

from pipeline.ops.base import Trait
from pipeline.ops.iterator_source import IteratorSourceOp, IteratorTaskOp
from pipeline.ops.kinds import ConsumerOp, SourceOp
from pipeline.ops.sharding import ShardOp
from pipeline.planning.nodes import Node, PrefetchNode, StreamNode
from pipeline.planning.steps import Step, StepSequence


def mark_partitioned_steps(steps: StepSequence, has_later_shard: bool = False) -> StepSequence:
    """Mark the steps after the last `shard`. Raise ValueError if `steps` can't run once for each partition."""
    rewritten: list[Step] = []
    for step in reversed(steps):
        has_later_shard = has_later_shard or isinstance(step.op, ShardOp)
        _validate_step(step, has_later_shard)
        inputs = tuple(mark_partitioned_steps(input_steps, has_later_shard) for input_steps in step.inputs)
        rewritten.append(replace(step, inputs=inputs, is_seeded_by_partition=not has_later_shard))
    return tuple(reversed(rewritten))


def find_partition_root(root: Node) -> Node:
    """Return the last node that runs for each partition. Later ones only transfer or buffer the items."""
    node = root
    while isinstance(node, PrefetchNode | StreamNode) and node.upstream is not None:
        if isinstance(node, StreamNode) and not isinstance(node.step.op, ConsumerOp):
            break
        node = node.upstream
    return node


def _validate_step(step: Step, has_later_shard: bool) -> None:
    op = step.op.source if isinstance(step.op, IteratorTaskOp) else step.op
    if Trait.RUNS_LAST in op.traits and step.id.owner is not None:
        raise ValueError(f"with partitions, {op.name} must be in the outermost pipeline: move it to the end")
    if not isinstance(op, SourceOp) or step.inputs:
        return
    if step.output_properties.tracks_delivery or (isinstance(op, IteratorSourceOp) and op.is_one_shot):
        raise ValueError(
            f"each partition reads the source, and {op.name} can be read only once: "
            "pass a function that returns a new iterator, or leave partitions out"
        )
    if not has_later_shard:
        raise ValueError(
            f"every partition would read all samples of source {step.id}, {op.name}: "
            "with partitions, each source needs a shard() after it"
        )
