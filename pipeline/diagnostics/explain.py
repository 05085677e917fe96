"""`Loader.explain`: the plan as a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.diagnostics.text_table import format_table
from pipeline.ops.iterator_source import IteratorSourceOp
from pipeline.ops.kinds import StreamOp
from pipeline.planning.nodes import (
    AsyncMapNode,
    GeneratorNode,
    IndexNode,
    IteratorSourceNode,
    Node,
    PrefetchNode,
    SegmentNode,
    StreamNode,
    get_upstream_node,
)
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step
from pipeline.runtime.engine import get_max_buffer_bytes, make_consumer_channel
from pipeline.runtime.resources import summarize_executor
from pipeline.runtime.task_limits import get_max_started_tasks


class Explanation(str):
    """Text that a notebook or the interactive prompt shows without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class _Row(NamedTuple):
    stages: str
    location: str
    capacity: str


def explain_plan(plan: Plan, worker_count: int, memory: int | None) -> Explanation:
    max_bytes = get_max_buffer_bytes(plan, memory)

    def iter_rows(node: Node, depth: int) -> Iterator[_Row]:
        upstream = get_upstream_node(node)
        if upstream is not None:
            yield from iter_rows(upstream, depth)
        if isinstance(node, StreamNode):
            for input_node in node.inputs:
                yield from iter_rows(input_node, depth + 1)
        row = _describe_node(node, plan, worker_count, _format_bytes(max_bytes))
        if row:
            yield row._replace(stages="  " * depth + row.stages)
        if node is plan.partition_root:
            stages = f"(the above for each of this rank's share of {plan.partition_count} partitions)"
            yield _Row(stages, "the same workers, dividing their limits", "1 chunk and 2 tasks each, or more")

    header = _Row("stages", "where", "holds at most")
    consumer_row = _Row("(consumer)", "your loop", _describe_consumer_capacity(plan, memory))
    return Explanation(format_table([header, *iter_rows(plan.root, 0), consumer_row], left_aligned_count=3))


def _describe_consumer_capacity(plan: Plan, memory: int | None) -> str:
    channel = make_consumer_channel(plan, memory)
    if not channel.capacity:
        return "nothing: items are made on demand"
    unit = "chunks" if channel.counts_chunks else "items"
    if channel.max_bytes > get_max_buffer_bytes(plan, memory):
        return f"{channel.capacity} {unit}"
    return f"{channel.capacity} {unit}, {_format_bytes(channel.max_bytes)}"


def _describe_node(node: Node, plan: Plan, worker_count: int, max_bytes_text: str) -> _Row | None:
    read_ahead = f"{max_bytes_text} read ahead"
    match node:
        case IndexNode(source, order_steps):
            stages = f"positions of {_join_names([source, *order_steps])}"
            return _Row(stages, "the loader's thread, before anything is read", "")
        case SegmentNode():
            return _describe_segment(node, worker_count, max_bytes_text)
        case AsyncMapNode(step=step):
            loop = "a private loop" if step.op.options.executor == "thread" else "your loop"
            return _Row(step.op.name, f"async x{step.op.options.concurrency or 1}, on {loop}", max_bytes_text)
        case PrefetchNode(step=step, capacity=capacity):
            location = "the consumer's queue" if node is plan.root else "a queue"
            return _Row(step.op.name, location, f"{capacity} items")
        case IteratorSourceNode(step=Step(op=IteratorSourceOp() as op)):
            return _Row(op.name, "a thread, or an event loop if it is async", read_ahead)
        case GeneratorNode(step=step):
            return _Row(step.op.name, "an event loop", read_ahead)
        case StreamNode(step=Step(op=StreamOp() as op)):
            return _Row(op.name, op.execution_summary, read_ahead)
    return None


def _describe_segment(segment: SegmentNode, worker_count: int, max_bytes_text: str) -> _Row:
    location, parallelism = summarize_executor(segment, worker_count)
    if len(segment.stages.steps) > 1:
        location = f"fused: {location}"
    stages = _join_names(segment.stages.steps)
    if not parallelism:
        return _Row(stages, f"{location}, an actor for each CPU", f"4 tasks an actor, {max_bytes_text}")
    return _Row(
        stages, f"{location} x{parallelism}", f"{get_max_started_tasks(parallelism)} tasks, {max_bytes_text}"
    )


def _join_names(steps: Sequence[Step]) -> str:
    return " | ".join(step.op.name for step in steps)


def _format_bytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.3g} MiB"
