"""The pass that decides where the failed samples of `on_error="replace"` are replaced.

That is after the last step with random access. Until then a `Placeholder` stands for the failed sample, so
that no cache stores the replacement under its position, and an indexed `zip` replaces its whole tuple.
"""

from dataclasses import replace

from pipeline.ops.kinds import ConsumerOp, IndexedSourceOp, PrefetchOp
from pipeline.planning.steps import Step, StepSequence, iter_steps


def mark_replacement_steps(steps: StepSequence) -> StepSequence:
    """Set `replaces_failures` on the steps whose output gets the replacements."""
    source = steps[0]
    if not isinstance(source.op, IndexedSourceOp):
        if not source.inputs:
            return steps
        return (replace(source, inputs=tuple(map(mark_replacement_steps, source.inputs))), *steps[1:])
    if not any(step.op.options.replaces_failures for step in iter_steps(steps)):
        return steps
    index = max(index for index, step in enumerate(steps) if _loads_by_position(step))
    return (*steps[:index], replace(steps[index], replaces_failures=True), *steps[index + 1 :])


def _loads_by_position(step: Step) -> bool:
    if step.is_hoisted or isinstance(step.op, PrefetchOp | ConsumerOp):
        return False
    return step.output_properties.allows_hoisting
