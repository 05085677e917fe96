"""Steps: ops together with their position in a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.ops.base import Op, SkipTrait, Trait
from pipeline.ops.iterator_source import IteratorTaskOp
from pipeline.ops.kinds import BatchOp, GroupingOp, OrderOp, SampleOp, SourceOp
from pipeline.ops.properties import StreamProperties
from pipeline.ops.sharding import ShardOp
from pipeline.ops.source_hints import SourceHints
from pipeline.ops.stage_id import StageId

type StepSequence = tuple[Step, ...]  # a pipeline, or one branch


@dataclass(frozen=True, eq=False)
class Step:
    op: Op
    id: StageId
    input_properties: StreamProperties
    output_properties: StreamProperties
    inputs: tuple[StepSequence, ...] = ()
    # Set by the pushdown passes.
    source_hints: SourceHints = field(default_factory=SourceHints)  # from the later steps
    pushed_shard: ShardOp | None = None  # on a source: a later `shard` that the source applies itself
    is_pushed_down: bool = False  # on that `shard`, which then passes its input through
    is_seeded_by_partition: bool = False  # no `shard` follows, so each partition has its own draws
    replaces_failures: bool = False  # the failed samples of `on_error="replace"` are replaced in its output

    @property
    def is_hoisted(self) -> bool:
        """Whether this is an `OrderOp`, such as `shuffle()`, that is applied to sample keys before any loading."""
        return isinstance(self.op, OrderOp) and self.output_properties.allows_hoisting

    @property
    def skip_traits(self) -> SkipTrait:
        if self.is_pushed_down:
            return SkipTrait.PASSES_PLACEHOLDERS
        return self.op.get_skip_traits()


def iter_steps(steps: StepSequence) -> Iterator[Step]:
    """Yield each step, followed by the steps of its inputs."""
    for step in steps:
        yield step
        for input_steps in step.inputs:
            yield from iter_steps(input_steps)


def list_downstream_steps(steps: Sequence[Step], step: Step) -> list[Step]:
    """Return those of a plan's `steps` that the output of `step` goes through, in that order."""
    owner = step.id.owner
    downstream = [later for later in steps[steps.index(step) + 1 :] if later.id.owner == owner]
    if owner is None:
        return downstream
    parent = next(each for each in steps if each.id == owner.parent)
    return [*downstream, parent, *list_downstream_steps(steps, parent)]


class FusedStages:
    """The steps of one task: sample stages, and optionally a batch at the end. Workers receive it once."""

    def __init__(
        self,
        number: int,
        steps: StepSequence,
        next_batch_op: BatchOp | None = None,
        collating_op: BatchOp | None = None,
    ) -> None:
        """`next_batch_op` is a batch that directly follows `steps` and could not be fused with them.

        `collating_op` is a batch that their outputs reach unchanged, directly or through merges.
        """
        self.number = number
        self.steps = steps
        self.sample_ops = [step.op for step in steps if isinstance(step.op, SampleOp)]
        first_op = steps[0].op
        last_op = steps[-1].op
        self.source_op = first_op if isinstance(first_op, SourceOp) else None
        self.batch_op = last_op if isinstance(last_op, BatchOp) else None
        self.calls_user_code = any(Trait.CALLS_USER_CODE in step.op.traits for step in steps)
        self.is_offloadable = any(Trait.OFFLOADABLE in step.op.traits for step in steps)
        # Tasks are divided only between the groups of this step.
        self.grouping_step = next((step for step in steps if isinstance(step.op, GroupingOp)), None)
        # Tasks must run one at a time on one worker, which keeps the iterator open.
        self.is_sequential = isinstance(first_op, IteratorTaskOp)
        # `next_batch_op` itself is not stored, because its `collate` may be unpicklable.
        self.next_batch_size = next_batch_op.get_batch_size() if next_batch_op else None
        self.stacker = collating_op.get_stacker() if collating_op else None

    @property
    def can_split_batches(self) -> bool:
        """Whether the samples of one batch may be made in several tasks and collated afterwards."""
        return bool(self.sample_ops and self.batch_op and self.batch_op.collate is None)
