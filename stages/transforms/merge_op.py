"""Base classes of the sources that merge other pipelines."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from pipeline.extension import (
    IndexedSourceOp,
    IntArray,
    Length,
    MergeInput,
    Op,
    Pipeline,
    PlanContext,
    Signature,
    SkipTrait,
    SourceOp,
    State,
    StreamOp,
    StreamProperties,
    StreamSourceOp,
    find_first_name,
    infer_stream_properties,
    keep_infinite_length,
    make_frontier_entry,
    make_indexed_ops,
)
from stages.transforms.weights import FloatArray

type MergeInputs = tuple[tuple[Op, ...], ...]

_MIN_READ_AHEAD_SAMPLES = 256
# With many inputs, the additional tasks and waits after each low estimate cost more than a limit saves.
_MAX_ESTIMATED_INPUT_COUNT = 16


def validate_pipelines(kind: str, pipelines: Iterable[object]) -> MergeInputs:
    """Return the ops of each of `pipelines`, which are the arguments of the merge `kind`."""
    inputs = []
    for pipeline in pipelines:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"{kind} requires pipelines, such as source(data), not {type(pipeline).__name__}")
        inputs.append(pipeline.ops)
    if not inputs:
        raise ValueError(f"{kind} requires at least one pipeline")
    return tuple(inputs)


def are_all_indexed(inputs: MergeInputs) -> bool:
    return not any(infer_stream_properties(ops).unindexed_since for ops in inputs)


def make_lookahead_frontier(
    state_key: str, inputs: Sequence[MergeInput], peeked_counts: dict[int, int]
) -> State:
    """Return the state entry that records how far each input was read. `peeked_counts` is by input index.

    Samples that a merge has only peeked at affect its order too.
    """
    state_fns = [partial(inputs[index].get_state_at, count) for index, count in peeked_counts.items()]

    def get_lookahead_state() -> State:
        return {key: entry for get_state in state_fns for key, entry in get_state().items()}

    return make_frontier_entry(state_key, dict, get_lookahead_state)


def update_expected_totals(
    inputs: Sequence[MergeInput], context: PlanContext, shares: FloatArray | None = None
) -> None:
    """Limit the read-ahead of each of `inputs` to its share of the samples that a later `take` needs.

    Without `shares`, they are estimated from the samples taken so far.
    """
    output_count = context.source_hints.max_output_count
    if output_count is None or (shares is None and len(inputs) > _MAX_ESTIMATED_INPUT_COUNT):
        return
    taken_counts = np.array([each.taken_count for each in inputs])
    if shares is None:
        shares = _estimate_shares(taken_counts)
    totals = taken_counts + shares * max(output_count - int(taken_counts.sum()), 0) + _MIN_READ_AHEAD_SAMPLES
    for merge_input, total in zip(inputs, totals.tolist(), strict=True):
        channel = merge_input.channel
        # Each small increase would start a task for a few samples.
        if abs(total - channel.demand.expected_total) > _MIN_READ_AHEAD_SAMPLES / 2:
            channel.set_expected_total(int(total))


def _estimate_shares(taken_counts: IntArray) -> FloatArray:
    taken_total = int(taken_counts.sum())
    if taken_total < _MIN_READ_AHEAD_SAMPLES * len(taken_counts):
        # The first estimate is low, because the next one can only prevent work that has not started.
        return np.full(len(taken_counts), 0.5 / len(taken_counts))
    # An upper confidence bound, because too low an estimate makes the consumer wait.
    return (taken_counts + 2 * np.sqrt(taken_counts + 1)) / taken_total


class MergeOp(SourceOp, StreamOp):
    def __init__(self, inputs: MergeInputs) -> None:
        self.inputs = inputs

    @cached_property
    def _input_properties(self) -> list[StreamProperties]:
        return [infer_stream_properties(ops) for ops in self.inputs]

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return StreamProperties.merge(self.name, self._input_properties)

    def get_index_advice(self) -> str:
        return f"apply it to the inputs of {self.kind}, where they have random access"

    def get_identity(self) -> object:
        return []


class StreamMergeOp(MergeOp, StreamSourceOp):
    """A merge that reads its inputs sequentially. By default its length is the sum of theirs."""

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        known_lengths = _infer_known_lengths(context)
        if len(known_lengths) < len(self.inputs):
            return next(filter(None, map(keep_infinite_length, known_lengths)), None)
        return Length.total(known_lengths)


def make_indexed_merge(
    merge_op: MergeOp, indexed_type: type[IndexedMergeOp], later_ops: Sequence[Op], consumer: Op
) -> tuple[Op, ...]:
    """Implement `make_indexed` for the sequential `merge_op`, whose counterpart is `indexed_type`."""
    infer_stream_properties([*later_ops, consumer])  # raises before any scan if a later op ends random access
    inputs = tuple(make_indexed_ops(ops, consumer) for ops in merge_op.inputs)
    if are_all_indexed(inputs):
        return (indexed_type(inputs), *later_ops)
    return (merge_op, *later_ops)


class IndexedMergeOp(MergeOp, IndexedSourceOp):
    """A merge with random access.

    Later stages such as `shuffle` or `shard` choose the positions to read, and the merge requests those
    positions from its input pipelines.
    """

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        merged = super().infer_properties(upstream)
        return StreamProperties(
            has_merged_index=True,
            is_sharded=merged.is_sharded,
            randomized_by=merged.randomized_by,
            replaced_by=merged.replaced_by,
            order_varied_by=find_first_name(each.order_varied_by for each in self._input_properties),
        )

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def get_signature(self, context: PlanContext) -> Signature:
        return {"lengths": self.get_input_sizes(context)}

    def get_input_lengths(self, context: PlanContext) -> list[Length]:
        """Return the length of each input. An indexed pipeline always has one."""
        return _infer_known_lengths(context)

    def get_input_sizes(self, context: PlanContext) -> list[int]:
        """Return the number of samples that each input has on this rank."""
        return [length.local for length in self.get_input_lengths(context)]


def infer_length_until_first_end(context: PlanContext) -> Length | None:
    """Return the length of a merge that may end with any of its inputs. It is known only if none of them ends."""
    lengths = list(map(keep_infinite_length, context.infer_input_lengths()))
    if None in lengths:
        return None
    return lengths[0]


def _infer_known_lengths(context: PlanContext) -> list[Length]:
    return [length for length in context.infer_input_lengths() if length is not None]
