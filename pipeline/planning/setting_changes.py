"""Deciding whether, and from which position on, `strict=False` can apply a stage's changed settings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from pipeline.data.skip_journal import list_frontier_states
from pipeline.data.state import State
from pipeline.ops.base import SkipTrait, Trait
from pipeline.ops.changes import ChangePoint, SavedStage, SettingChange, UnsupportedChangeError
from pipeline.ops.context import StreamRequest
from pipeline.ops.kinds import BatchOp
from pipeline.ops.sharding import ShardOp
from pipeline.planning.context import StepContext, infer_node_length
from pipeline.planning.hoisted_passes import find_last_started_pass
from pipeline.planning.plan import Plan
from pipeline.planning.resharding import preserves_step_count
from pipeline.planning.steps import Step, list_downstream_steps

# How far a stage has been read: the pass index of each enclosing `repeat`, and then its state entry, if any.
# A hoisted `repeat` has no pass index here, because the state entry of its source determines that.
type Progress = list[Any]


def find_frontiers(steps: Sequence[Step], state: State, earlier: dict[str, Progress]) -> dict[str, Progress]:
    """Return, by state key, how far later stages will replay the output of each stage that may change.

    `earlier` is the result for the checkpoint that the epoch resumed from, whose replay may be unfinished.
    """
    frontiers = {}
    states = None
    for step in steps:
        if step.op.change_point not in (ChangePoint.FRONTIER, ChangePoint.NEXT_PASS):
            continue
        downstream = list_downstream_steps(steps, step)
        if not _needs_frontier(step, downstream):
            continue
        states = states or [state, *(state | each for each in list_frontier_states(state))]
        candidates = [_get_progress(step, downstream, each) for each in states]
        frontiers[str(step.id)] = max(*candidates, earlier.get(str(step.id), []))
    return frontiers


def make_setting_change(
    context: StepContext, saved: SavedStage, frontiers: dict[str, Progress], *, is_epoch_start: bool
) -> SettingChange | None:
    """Return the record of how the stage differs from `saved`, or None if it can't accept that difference.

    Raises:
        UnsupportedChangeError: The stage could accept the difference, but not in this pipeline.
    """
    step = context.step
    downstream = list_downstream_steps(context.plan.steps, step)
    pass_keys = _list_pass_keys(downstream)
    pass_path = tuple((key, context.request.state.get(key, 0)) for key in pass_keys)
    pass_request = replace(context.request, pass_path=pass_path)
    with context.wrap_errors():
        settings = step.op.adapt_settings(saved, context.with_request(pass_request))
    if settings is None:
        return None
    progress = _get_progress(step, downstream, context.request.state)
    if not is_epoch_start:
        _validate_downstream(context, downstream, changes_keys=settings.get("changes_keys", False))
        if _needs_frontier(step, downstream):
            if context.state_key not in frontiers:
                raise UnsupportedChangeError("the state was saved by an earlier release")
            progress = frontiers[context.state_key]
    marks = progress[len(pass_keys) :]
    change = SettingChange(
        stage=context.state_key,
        passes=list(zip(pass_keys, progress, strict=False)),
        mark=marks[0] if marks else None,
        settings=settings,
    )
    repeat = _find_hoisted_repeat(step, downstream)
    if repeat is None or is_epoch_start:
        return change
    return _add_hoisted_pass(context.with_request(pass_request), repeat, change)


def _add_hoisted_pass(context: StepContext, repeat: Step, change: SettingChange) -> SettingChange:
    """Return the `change` of an indexed source, with the pass of `repeat` that its position is in."""
    plan = context.plan
    position = change["mark"] or 0
    # Without a pass of `repeat`, the change selects the saved files in all of them.
    saved_request = replace(context.request, changes=(*context.request.changes, change))
    pass_index = find_last_started_pass(plan, repeat, saved_request, position)
    change = change | {"passes": [*change["passes"], (str(repeat.id), pass_index)], "mark": None}

    request = replace(context.request, changes=(*context.request.changes, change))
    for step in list_downstream_steps(plan.steps, repeat):
        if isinstance(step.op, BatchOp):
            _validate_full_batches(StepContext(plan, step, saved_request), step.op, request)
    return change


def _validate_full_batches(context: StepContext, batch: BatchOp, changed_request: StreamRequest) -> None:
    """Raise if the ranks have reached the smaller batches that balance their step counts, and those change."""
    saved_length = context.infer_upstream_length()
    length = context.with_request(changed_request).infer_upstream_length()
    if saved_length is None or length is None or length == saved_length or len(length.sizes) == 1:
        return
    batch_count = -(-context.get_saved_state() // batch.get_batch_size())
    for each, rank in product((saved_length, length), range(len(length.sizes))):
        sample_count = batch.count_batched_samples(replace(each, rank=rank), batch_count)
        if sample_count != batch_count * batch.get_batch_size():
            raise UnsupportedChangeError(f"{batch.name} has begun to balance the ranks' last steps")


def _find_hoisted_repeat(step: Step, downstream: Sequence[Step]) -> Step | None:
    if step.op.change_point is not ChangePoint.NEXT_PASS:
        return None
    return next((later for later in downstream if _repeats(later) and later.is_hoisted), None)


def _list_pass_keys(downstream: Sequence[Step]) -> list[str]:
    return [str(step.id) for step in reversed(downstream) if _repeats(step) and not step.is_hoisted]


def _repeats(step: Step) -> bool:
    return Trait.REPEATS_INPUT in step.op.traits


def _replays_input(step: Step) -> bool:
    return SkipTrait.REPLAYS_INPUT in step.skip_traits or not step.op.options.ordered


def _needs_frontier(step: Step, downstream: Sequence[Step]) -> bool:
    if step.op.change_point is ChangePoint.NEXT_PASS and not any(map(_repeats, downstream)):
        return False
    return any(map(_replays_input, downstream))


def _get_progress(step: Step, downstream: Sequence[Step], state: State) -> Progress:
    progress = [state.get(key, 0) for key in _list_pass_keys(downstream)]
    has_mark = step.op.change_point is ChangePoint.FRONTIER or _find_hoisted_repeat(step, downstream)
    if has_mark and str(step.id) in state:
        progress.append(state[str(step.id)])
    return progress


def _validate_downstream(context: StepContext, downstream: list[Step], *, changes_keys: bool) -> None:
    """Raise if one of the `downstream` steps would repeat or lose samples after the change."""
    step = context.step
    for later in downstream:
        if SkipTrait.STORES_SAMPLES in later.skip_traits:
            raise UnsupportedChangeError(f"{later.op.name} would store a mixture of both")
    if changes_keys or step.op.change_point is ChangePoint.NEXT_ITEM:
        for later in [step, *downstream]:
            if _replays_input(later) or later in context.plan.skip_routes.key_selecting_steps:
                raise UnsupportedChangeError(f"{later.op.name} needs the same input as before to resume")
    if step.op.change_point is ChangePoint.NEXT_PASS:
        repeats = list(filter(_repeats, downstream))
        if not repeats:
            return
        if sum(repeat.is_hoisted for repeat in repeats) > 1:
            raise UnsupportedChangeError("one repeat of an indexed source directly contains another")
        for repeat in repeats:
            if not repeat.is_hoisted:
                _validate_repeat(context.plan, repeat, context.request)
    _validate_ranks_agree(context, downstream)


def _validate_repeat(plan: Plan, repeat: Step, request: StreamRequest) -> None:
    length = infer_node_length(plan, plan.nodes_by_stage[repeat.id], request)
    if length is not None and not length.is_infinite and plan.properties.is_sharded:
        raise UnsupportedChangeError(f"the ranks' step counts assume equally long passes of {repeat.op.name}")


def _validate_ranks_agree(context: StepContext, downstream: list[Step]) -> None:
    """Ranks that divide one stream must all change it at the same position."""
    for index, shard in enumerate(downstream):
        if not isinstance(shard.op, ShardOp) or shard.is_pushed_down:
            continue
        if shard.is_hoisted and not any(map(_repeats, downstream[:index])):
            continue
        if shard.op.get_ranks(context.request).world_size == 1:
            continue
        if context.plan.partition_count:
            raise UnsupportedChangeError(
                f"the partitions are at different positions of the stream that {shard.op.name} divides"
            )
        # The frontier behind two replaying stages depends on how far each rank has read ahead.
        causes = list(filter(_replays_input, downstream[:index]))[1:]
        causes += [later for later in downstream[index + 1 :] if not _keeps_ranks_aligned(later)]
        if causes:
            raise UnsupportedChangeError(
                f"with {causes[0].op.name}, the ranks are at different positions of the stream that "
                f"{shard.op.name} divides"
            )


def _keeps_ranks_aligned(step: Step) -> bool:
    if _replays_input(step):
        return False
    return step.is_hoisted or isinstance(step.op, BatchOp) or _repeats(step) or preserves_step_count(step)
