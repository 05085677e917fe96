"""The first planner pass: reorder ops, expand each with `Op.lower`, and assign ids and stream properties."""

from collections.abc import Iterator, Sequence

from pipeline.ops.base import Op, Trait
from pipeline.ops.kinds import SourceOp, infer_stream_properties
from pipeline.ops.properties import StreamProperties
from pipeline.ops.stage_id import InputId, StageId
from pipeline.planning.steps import Step, StepSequence


def lower_pipeline(ops: Sequence[Op]) -> StepSequence:
    return _lower_sequence(ops, None, StreamProperties(), [])


def _lower_sequence(
    ops: Sequence[Op], owner: InputId | None, properties: StreamProperties, earlier_ops: list[Op]
) -> StepSequence:
    """Lower a pipeline or a branch. `earlier_ops` collects the ops of the whole plan, in plan order."""
    steps: list[Step] = []
    for op in _iter_lowered_ops(ops, earlier_ops):
        earlier_ops.append(op)
        stage_id = _make_stage_id(op, owner, steps)
        output_properties = infer_stream_properties([op], properties)
        if isinstance(op, SourceOp):
            input_properties = StreamProperties()
        else:
            input_properties = properties.as_streamed(op.name)
        inputs = tuple(
            _lower_sequence(input_ops, InputId(stage_id, index), input_properties, earlier_ops)
            for index, input_ops in enumerate(op.inputs)
        )
        steps.append(Step(op, stage_id, properties, output_properties, inputs))
        properties = output_properties
    return tuple(steps)


def _iter_lowered_ops(ops: Sequence[Op], earlier_ops: Sequence[Op]) -> Iterator[Op]:
    for op in _move_ops(ops):
        yield from op.lower(earlier_ops)


def _move_ops(ops: Sequence[Op]) -> list[Op]:
    """Apply `RUNS_LAST` and `DEFERRABLE`, so that records are shuffled and selected before they are loaded."""
    moved = sorted(ops, key=lambda op: Trait.RUNS_LAST in op.traits)
    for index in range(len(moved) - 1):
        if Trait.DEFERRABLE in moved[index].traits and Trait.IGNORES_VALUES in moved[index + 1].traits:
            moved.insert(index + 1, moved.pop(index))
    return moved


def _make_stage_id(op: Op, owner: InputId | None, earlier_steps: Sequence[Step]) -> StageId:
    previous_number = earlier_steps[-1].id.number if earlier_steps else -1
    if Trait.SHARES_STAGE_NUMBER not in op.traits:
        return StageId(owner, previous_number + 1)
    used_suffixes = {step.id.suffix for step in earlier_steps if step.id.number == previous_number}
    suffix = f":{op.kind}"
    while suffix in used_suffixes:
        suffix += "+"
    return StageId(owner, previous_number, suffix)
