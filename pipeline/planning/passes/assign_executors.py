"""The pass that gives each step an executor: its own option, or the one that it inherits."""

from pipeline.ops.base import Op, Trait
from pipeline.ops.kinds import SampleOp, SourceOp
from pipeline.ops.options import ExecutorSpec
from pipeline.ops.stage_id import StageId
from pipeline.planning.steps import StepSequence

# Kept apart from the steps, which are pickled for workers while a user's executor object can't be.
type ExecutorAssignment = dict[StageId, ExecutorSpec]


def assign_executors(steps: StepSequence, inherited: ExecutorSpec = "inline") -> ExecutorAssignment:
    assignment: ExecutorAssignment = {}
    for step in steps:
        executor = _choose_executor(step.op, inherited)
        assignment[step.id] = executor
        for input_steps in step.inputs:
            if isinstance(step.op, SourceOp):
                assignment |= assign_executors(input_steps)
            else:
                assignment |= assign_executors(input_steps, executor)
        inherited = _get_propagated_executor(step.op, executor, inherited)
    return assignment


def _choose_executor(op: Op, inherited: ExecutorSpec) -> ExecutorSpec:
    if op.options.executor:
        return op.options.executor
    if Trait.PREFERS_PROCESSES in op.traits and inherited != "ray":
        return "process"
    return inherited


def _get_propagated_executor(op: Op, executor: ExecutorSpec, inherited: ExecutorSpec) -> ExecutorSpec:
    """Return the executor that the stage after `op` inherits."""
    if isinstance(op, SampleOp) and op.is_async:
        # An async op that `Op.lower` inserted, such as a URL fetch, must not change what later stages inherit.
        return inherited if Trait.SHARES_STAGE_NUMBER in op.traits else "inline"
    if Trait.PROPAGATES_EXECUTOR in op.traits:
        return executor
    return "inline"
