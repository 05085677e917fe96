"""For each stage that skips failures, the later stages that a skipped sample affects.

Some of them count positions, and need a `Placeholder` to stand for the skipped sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from pipeline.ops.base import SkipTrait
from pipeline.ops.kinds import BatchOp, SampleOp
from pipeline.ops.stage_id import StageId
from pipeline.planning.steps import Step, StepSequence


@dataclass(frozen=True)
class SkipRoute:
    downstream: StepSequence  # all later steps, through any enclosing merges
    reachable: StepSequence  # the prefix of `downstream` that can receive a placeholder
    aligning: StepSequence  # the steps of `downstream` that use sample positions, such as `zip` and `shard`
    is_replayed: bool  # a later stage resumes by rereading its input, so checkpoints record the skips

    @property
    def last_counting_step(self) -> Step | None:
        """The last reachable step that needs a placeholder."""
        counting_traits = SkipTrait.REPLAYS_INPUT | SkipTrait.ALIGNS_POSITIONS
        return next((step for step in reversed(self.reachable) if step.skip_traits & counting_traits), None)

    @property
    def last_aligning_step(self) -> Step | None:
        return next((step for step in reversed(self.aligning) if self.can_align(step)), None)

    def can_align(self, step: Step) -> bool:
        """Return whether every skip can leave a placeholder in the input of `step`."""
        return step in self.reachable and not self._has_trait_before(step, SkipTrait.STORES_SAMPLES)

    def has_stable_keys(self, step: Step) -> bool:
        """Return whether a skip leaves the keys and values of the other inputs of `step` unchanged."""
        return not self._has_trait_before(step, SkipTrait.COMBINES_SAMPLES)

    def _has_trait_before(self, step: Step, trait: SkipTrait) -> bool:
        return any(trait in earlier.skip_traits for earlier in self.downstream[: self.downstream.index(step)])


class SkipRoutes:
    """The `SkipRoute` of each stage of a plan that skips failures."""

    def __init__(self, steps: StepSequence) -> None:
        self.by_stage: dict[StageId, SkipRoute] = {}
        # With `on_error="replace"`, a step is reachable if its input positions don't depend on sample values.
        self.by_replacing_step: dict[Step, SkipRoute] = {}
        for step, downstream in _iter_downstream_steps(steps, ()):
            if isinstance(step.op, SampleOp) and step.op.options.drops_failures:
                self.by_stage[step.id] = _make_route(step, downstream, _count_reachable_steps(downstream))
            if step.replaces_failures:
                self.by_replacing_step[step] = _make_replacement_route(step, downstream)
        routes = self.by_stage.values()
        last_steps = (
            step for route in routes for step in (route.last_counting_step, route.last_aligning_step)
        )
        # The steps from whose output placeholders are removed.
        self.last_steps = set(filter(None, last_steps))
        # The shards that no placeholder can reach. They select samples by key and not by position.
        self.key_selecting_steps = {
            step
            for route in (*routes, *self.by_replacing_step.values())
            for step in route.aligning
            if not route.can_align(step)
            and SkipTrait.CAN_SELECT_BY_KEY in step.skip_traits
            and route.has_stable_keys(step)
        }
        for step, route in self.by_replacing_step.items():
            self._validate_replacement(step, route)

    def _validate_replacement(self, replacing_step: Step, route: SkipRoute) -> None:
        """Raise ValueError if a sample that fails on only one rank could shift the samples of a later `shard`."""
        for step in route.aligning:
            selects_by_key = step in self.key_selecting_steps and route.has_stable_keys(step)
            if not (route.can_align(step) or selects_by_key):
                raise ValueError(
                    f'{replacing_step.output_properties.replaced_by} has on_error="replace", so ranks may disagree '
                    f"on the positions at {step.op.name}: put {step.op.name} directly after the source"
                )

    def list_upstream_keys(self, step: Step) -> list[str]:
        """Return the state keys of the skipping stages before `step`."""
        return [str(stage_id) for stage_id, route in self.by_stage.items() if step in route.downstream]


def _iter_downstream_steps(
    steps: StepSequence, outer_steps: StepSequence
) -> Iterator[tuple[Step, StepSequence]]:
    """Yield each step with all later steps, through any enclosing merges."""
    for index, step in enumerate(steps):
        downstream = (*steps[index + 1 :], *outer_steps)
        for input_steps in step.inputs:
            yield from _iter_downstream_steps(input_steps, (step, *downstream))
        yield step, downstream


def _passes_placeholders(step: Step) -> bool:
    return SkipTrait.PASSES_PLACEHOLDERS in step.skip_traits


def _count_reachable_steps(downstream: StepSequence) -> int:
    reachable_count = len(list(takewhile(_passes_placeholders, downstream)))
    if reachable_count == len(downstream):
        return reachable_count
    if SkipTrait.REMOVES_PLACEHOLDERS in downstream[reachable_count].skip_traits:
        return reachable_count + 1
    return reachable_count


def _make_replacement_route(step: Step, downstream: StepSequence) -> SkipRoute:
    streamed = tuple(later for later in downstream if not later.is_hoisted)
    reachable = takewhile(
        lambda later: _passes_placeholders(later) or isinstance(later.op, BatchOp), streamed
    )
    return _make_route(step, streamed, len(list(reachable)))


def _make_route(step: Step, downstream: StepSequence, reachable_count: int) -> SkipRoute:
    properties = step.output_properties
    has_replay = any(SkipTrait.REPLAYS_INPUT in later.skip_traits for later in downstream)
    return SkipRoute(
        downstream=downstream,
        reachable=downstream[:reachable_count],
        aligning=tuple(later for later in downstream if SkipTrait.ALIGNS_POSITIONS in later.skip_traits),
        # An order that depends on timing is resumed by key, which a skip does not affect.
        is_replayed=has_replay and not (properties.nondeterminism or properties.unresumable_reason),
    )
