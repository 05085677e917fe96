"""Passes that move part of a stage's work into the source."""

from dataclasses import replace

from pipeline.ops.base import Op, Trait
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.kinds import BatchOp, SampleOp
from pipeline.ops.sharding import ShardOp
from pipeline.ops.source_hints import SourceHints
from pipeline.planning.steps import Step, StepSequence


def push_down_hints(steps: StepSequence, hints: SourceHints) -> StepSequence:
    """Give each step the hints of the steps after it. `hints` are those of the enclosing pipeline."""
    rewritten: list[Step] = []
    for step in reversed(steps):
        later_hints = hints
        hints = _update_hints(step.op, hints)
        inputs = tuple(push_down_hints(input_steps, hints) for input_steps in step.inputs)
        rewritten.append(replace(step, inputs=inputs, source_hints=later_hints))
    return tuple(reversed(rewritten))


def _update_hints(op: Op, hints: SourceHints) -> SourceHints:
    if Trait.NEEDS_STABLE_ORDER in op.traits:
        hints = replace(hints, shuffle_capacity=0, open_file_count=1, needs_stable_order=True)
    if Trait.CACHES_BY_KEY in op.traits:
        hints = replace(hints, is_cached=True)
    if Trait.ALLOWS_UNEVEN_RANKS in op.traits:
        hints = replace(hints, allows_uneven_ranks=True)
    if isinstance(op, BatchOp | GeneratorOp):  # it may join the consecutive lines of one record
        hints = replace(hints, open_file_count=1)
    if not _only_moves_samples(op):
        hints = replace(hints, precedes_costly_stage=True)
    hints = replace(hints, max_output_count=_infer_max_input_count(op, hints.max_output_count))
    return op.update_source_hints(hints)


def _only_moves_samples(op: Op) -> bool:
    if isinstance(op, BatchOp):
        return op.collate is None
    return Trait.IGNORES_VALUES in op.traits


def _infer_max_input_count(op: Op, max_output_count: int | None) -> int | None:
    """Return how many inputs `op` needs for `max_output_count` outputs, or None if that is unknown."""
    if max_output_count is None:
        return None
    if isinstance(op, BatchOp):
        return op.get_batch_size() * max_output_count
    if isinstance(op, SampleOp) and not op.may_drop_samples:
        return max_output_count
    return None


def push_down_shards(steps: StepSequence) -> StepSequence:
    """Move each `shard` into its source where possible, so that a rank reads only its own share."""
    rewritten = [replace(step, inputs=tuple(map(push_down_shards, step.inputs))) for step in steps]
    for index, step in enumerate(rewritten):
        if isinstance(step.op, ShardOp) and step.op.can_push_down(step.input_properties):
            rewritten[0] = replace(rewritten[0], pushed_shard=step.op)
            rewritten[index] = replace(step, is_pushed_down=True)
    return tuple(rewritten)
