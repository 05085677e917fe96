"""Loading one rank's state on another rank of the same world size, when no position can be computed.

All ranks have taken the same number of steps. So the other rank runs the epoch from its start, and discards
that many items.
"""

from collections.abc import Sequence

from pipeline.data.state import State
from pipeline.ops.changes import ChangePoint, SettingChange
from pipeline.planning.plan import Plan
from pipeline.planning.resharding import preserves_step_count
from pipeline.planning.steps import Step, list_downstream_steps
from pipeline.util.errors import CheckpointMismatch, logger

DISCARD_KEY = "discard"  # the state entry that counts the items to discard


def make_replay_state(
    plan: Plan, step_count: int, changes: Sequence[SettingChange], extended_steps: Sequence[Step]
) -> State:
    """Return the state that resumes after `step_count` items, or raise if a replay would give other items.

    `extended_steps` have a larger `NonDecreasingInt` setting than in the checkpoint.
    """
    if step_count == 0:
        return {}
    if reason := _find_obstacle(plan, changes, extended_steps):
        raise CheckpointMismatch(
            f"the state was saved by another rank, and this rank can't replay the epoch, because {reason}: "
            "load each rank's own state, or continue with set_epoch(state['epoch'] + 1)"
        )
    logger.info("the state was saved by another rank, so this rank replays %d items", step_count)
    if skipping_step := next((step for step in plan.steps if step.op.options.skips_failures), None):
        logger.warning(
            "the state was saved by another rank, so it doesn't list the samples that %s skipped on this rank. "
            "The replay is exact only if the same samples fail again",
            skipping_step.op.name,
        )
    return {DISCARD_KEY: step_count}


def _find_obstacle(
    plan: Plan, changes: Sequence[SettingChange], extended_steps: Sequence[Step]
) -> str | None:
    if plan.properties.nondeterminism:
        return "the order of its samples depends on timing"
    for step in extended_steps:
        if not all(map(preserves_step_count, list_downstream_steps(plan.steps, step))):
            return f"stage {step.id}, {step.op.name}, has changed"
    steps_by_key = {str(step.id): step for step in plan.steps}
    for change in changes:
        step = steps_by_key[change["stage"]]
        # Any other change took effect at a position that only the saving rank knows.
        if step.op.change_point is not ChangePoint.NEXT_PASS or change["passes"]:
            return f"stage {step.id}, {step.op.name}, has changed during the epoch"
    return None
