"""The base class of ops.

An op is the immutable description of one stage. Whatever changes while the stage runs belongs to
the stream or kernel that the op creates. A new stage subclasses one of the classes in `kinds.py`.
"""

from collections.abc import Sequence
from enum import Flag, auto
from typing import Any

from pipeline.data.permutation import Length
from pipeline.ops.changes import ChangePoint, SavedStage
from pipeline.ops.context import PlanContext
from pipeline.ops.options import Options
from pipeline.ops.properties import StreamProperties
from pipeline.ops.source_hints import SourceHints

type Signature = dict[str, Any]


class Trait(Flag):
    """Facts about an op that decide how the planner may number, move and fuse it."""

    NONE = 0
    SHARES_STAGE_NUMBER = auto()  # not counted in stage ids, so it does not change the seeds of later stages
    RANDOM = auto()  # its output differs between epochs
    REPEATS_INPUT = auto()  # it makes several passes over its upstream, and its state is the pass's index
    RANK_INDEPENDENT = auto()  # its state is the same on every rank

    COMMUTES_WITH_SHARD = auto()  # a later `shard` may be applied before it
    SHUFFLES_STREAM = auto()  # it is a shuffle buffer
    ALLOWS_UNEVEN_RANKS = auto()  # it gives all ranks equal steps, whatever the lengths of their inputs
    NEEDS_STABLE_ORDER = auto()  # an upstream source must keep its file order, even if a shuffle follows
    SELECTS_SUBSET = auto()  # `on_error="replace"` draws only from the samples that it keeps
    IGNORES_VALUES = auto()  # it never inspects a sample
    KEEPS_COLUMNS = auto()  # it only moves samples, so earlier stages may stack them for a later batch
    DEFERRABLE = auto()  # it may move after following ops that ignore values
    RUNS_LAST = auto()  # it moves to the end, and runs as the consumer requests each item
    NEEDS_INDEX = auto()  # it requires random access, which a file source then provides
    SKIPS_AFTER_INDEXING = auto()  # later ops that choose positions move before it, as it ends random access
    CACHES_BY_KEY = auto()  # given random access, it reads the keys, and earlier stages load only its misses

    CALLS_USER_CODE = auto()  # workers reseed global generators for it, and it gets a copy of source data
    OFFLOADABLE = auto()  # its work outweighs the transfer to another executor
    PREFERS_PROCESSES = auto()  # it runs in worker processes unless an executor is chosen or Ray is inherited
    PROPAGATES_EXECUTOR = auto()  # later stages inherit its executor
    STARTS_TASK = auto()  # it is not fused with earlier stages, so that its `ChunkKernel` can run
    RUNS_WITH_NEXT_STAGE = auto()  # it runs on the executor of the next stage


class SkipTrait(Flag):
    """How an op is affected when an earlier stage skips a failed sample (`on_error`).

    A `Placeholder` keeps the position of that sample in the stream. See `data/skip_journal.py`.
    """

    NONE = 0
    PASSES_PLACEHOLDERS = auto()  # it treats a `Placeholder` as a sample, and yields it unchanged
    REMOVES_PLACEHOLDERS = auto()  # it accepts a `Placeholder`, and yields nothing for it
    REPLAYS_INPUT = auto()  # it resumes by reading inputs again, and saves how far as a `Frontier`
    ALIGNS_POSITIONS = auto()  # it pairs or selects samples by position, as `zip` and `shard` do
    CAN_SELECT_BY_KEY = auto()  # it can select by sample key instead, if a skip changes no other key
    STORES_SAMPLES = auto()  # a cache: later passes yield the stored samples, without placeholders
    COMBINES_SAMPLES = auto()  # a missing input changes the keys or values of other outputs


class NonDecreasingInt(int):
    """A signature value that may be larger than in the checkpoint being loaded."""


class Op:
    kind = ""  # the stage type, such as "map"; stored in checkpoints, so it never changes
    label = ""  # the name of the user's function, for messages
    options = Options()
    traits = Trait.NONE
    change_point: ChangePoint | None = None  # set by an op that implements `adapt_settings`
    inputs: tuple[tuple[Op, ...], ...] = ()  # the pipelines that a source merges, or a stage's branches

    @property
    def name(self) -> str:
        if self.options.name:
            return self.options.name
        if self.label:
            return f"{self.kind}({self.label})"
        return self.kind

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.NONE

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        """Return the properties after this stage. Raise ValueError if it cannot follow `upstream`."""
        return upstream

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        """Return the length after this stage, or None if it is unknown."""
        return None

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        """Return the hints for an earlier file source, given the `hints` of the later stages."""
        return hints

    def get_signature(self, context: PlanContext) -> Signature | None:
        """Return the JSON settings that a checkpoint must match, or None if the stage may be added or removed."""
        return {}

    def get_details(self, context: PlanContext) -> Signature:
        """Return JSON that a checkpoint stores beside the signature, but doesn't compare.

        An entry that has the name of a setting is the text that a mismatch message shows for its value.
        """
        return {}

    def format_differences(self, names: list[str], saved: SavedStage, context: PlanContext) -> dict[str, str]:
        """Return the messages for those of the changed settings `names` that need more than both values."""
        return {}

    def adapt_settings(self, saved: SavedStage, context: PlanContext) -> Signature | None:
        """Return the JSON that the stage needs to resume from `saved`, or None if it can't with its settings.

        The stage gets the result from `context.list_setting_changes()` for the rest of the epoch. A true entry
        "changes_keys" says that samples have other keys than before, and so other random draws.

        Raises:
            UnsupportedChangeError: To explain why it can't.
        """
        return None

    def get_identity(self) -> object:
        """Return what decides the output besides the signature. A change rebuilds downstream disk caches."""
        raise NotImplementedError

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        """Return the ops that run in place of this one.

        Each additional op must have `Trait.SHARES_STAGE_NUMBER`, and yield one output for each input.
        """
        return (self,)
