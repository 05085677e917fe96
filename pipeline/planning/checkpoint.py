"""The stored form of a loader's position: JSON with positions, and never samples."""

import json
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, NamedTuple

from pipeline.data.skip_journal import SkipJournal, remove_journal_entries
from pipeline.data.state import State
from pipeline.ops.changes import PLANNER_NAMES, ChangePoint, SavedStage, SettingChange, UnsupportedChangeError
from pipeline.ops.context import Ranks, StreamRequest
from pipeline.ops.sharding import ShardOp
from pipeline.planning.context import StepContext
from pipeline.planning.plan import Plan
from pipeline.planning.replay import DISCARD_KEY, make_replay_state
from pipeline.planning.resharding import find_reshard_plan
from pipeline.planning.setting_changes import Progress, find_frontiers, make_setting_change
from pipeline.planning.signatures import SourceSettings, check_stage_kinds, parse_saved_stages
from pipeline.planning.signatures import StageSignature as StageSignature
from pipeline.planning.signatures import collect_signatures as collect_signatures
from pipeline.planning.steps import Step
from pipeline.util.errors import CheckpointMismatch, logger

FORMAT_VERSION = 2

type Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class ResumePosition:
    epoch: int
    delivered_count: int
    state: State
    skips: SkipJournal = field(default_factory=SkipJournal)
    changes: tuple[SettingChange, ...] = ()  # those that `strict=False` has accepted in this epoch
    frontiers: dict[str, Progress] = field(default_factory=dict)  # of the checkpoint that was loaded


def save_checkpoint(position: ResumePosition, seed: int, signatures: list[StageSignature]) -> Checkpoint:
    body = {
        "format": FORMAT_VERSION,
        "seed": seed,
        "epoch": position.epoch,
        "position": position.delivered_count,
        "stages": [signature.make_stored_entry() for signature in signatures],
        "marks": remove_journal_entries(position.state),  # each stage's resume state
        "skips": position.skips.make_records(position.state),
        "aligns_skips": position.skips.aligns_positions,
    }
    if position.changes:
        body["changes"] = position.changes
    if frontiers := find_frontiers(signatures[0].context.plan.steps, position.state, position.frontiers):
        body["frontiers"] = frontiers
    return add_checksum(body)


def add_checksum(body: Checkpoint) -> Checkpoint:
    """Return a deep copy of `body` with its checksum."""
    text = _dump_canonical_json(body)
    checkpoint: Checkpoint = json.loads(text)
    return checkpoint | {"checksum": _compute_checksum(text)}


class PartitionInfo(NamedTuple):
    """How the checkpoint of one partition is loaded."""

    ranks: Ranks  # the partition's index and count, which replace this process's ranks
    is_epoch_start: bool  # no partition has delivered an item
    logs_differences: bool
    source_settings: SourceSettings  # shared by all partitions


def load_checkpoint(
    stored: object, plan: Plan, seed: int, *, strict: bool = True, partition: PartitionInfo | None = None
) -> ResumePosition:
    """Return the position in `stored`. Raise `CheckpointMismatch` unless it is intact and matches `plan`."""
    checkpoint = parse_checkpoint(stored)
    if checkpoint["seed"] != seed:
        raise CheckpointMismatch(
            f"the state was saved with seed={checkpoint['seed']}, and this loader has seed={seed}"
        )
    return _CheckpointLoader(checkpoint, plan, partition, strict=strict).load_position()


class _CheckpointLoader:
    """Compares a checkpoint with a plan, and converts its position for this rank and the plan's settings."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, partition: PartitionInfo | None, *, strict: bool
    ) -> None:
        self._plan = plan
        self._ranks = None
        self._is_epoch_start = not checkpoint["marks"]
        self._logs_differences = True
        self._source_settings: SourceSettings = {}
        self._reshard_plan = None
        if partition:
            self._ranks, self._is_epoch_start, self._logs_differences, self._source_settings = partition
        else:  # resharding assumes equal step counts, which partitions don't have
            self._reshard_plan = find_reshard_plan(plan)
        self._seed: int = checkpoint["seed"]
        self._is_strict = strict
        self._is_format_1 = checkpoint["format"] == 1
        self._position = ResumePosition(
            checkpoint["epoch"],
            checkpoint["position"],
            checkpoint["marks"],
            SkipJournal(checkpoint["skips"], checkpoint["aligns_skips"]),
            tuple(checkpoint.get("changes", ())),
            checkpoint.get("frontiers", {}),
        )
        self._saved_stages = parse_saved_stages(checkpoint["stages"])
        self._saved_ranks = {
            stage.signature["id"]: Ranks(stage.signature["rank"], stage.signature["world_size"])
            for stage in self._saved_stages
            if stage.signature["stage"] == "shard" and "world_size" in stage.signature
        }
        self._differences: list[str] = []  # those that `strict=False` accepts
        self._extended_steps: list[Step] = []  # those with an increased `NonDecreasingInt`
        self._saved_batch_size: int | None = None  # set if the batch of `_reshard_plan` has changed

    def load_position(self) -> ResumePosition:
        signatures = self._collect_signatures()
        check_stage_kinds(self._saved_stages, signatures)
        accepted_indices = set()
        # Sources come first, because added files change the lengths in the signatures of other stages.
        for index, signature in enumerate(signatures):
            is_file_source = signature.step.op.change_point is ChangePoint.NEXT_PASS
            if is_file_source and not signature.accepts(self._saved_stages[index]):
                self._accept_change(signature, self._saved_stages[index])
                accepted_indices.add(index)
        if accepted_indices:
            signatures = self._collect_signatures()
        for index, (saved, signature) in enumerate(zip(self._saved_stages, signatures, strict=True)):
            if index in accepted_indices or saved.signature == signature.entry:
                continue
            if signature.accepts(saved):
                self._extended_steps.append(signature.step)
            else:
                self._accept_change(signature, saved)
        position = self._convert_position()
        if self._logs_differences:
            for difference in self._differences:
                logger.warning("strict=False: %s", difference)
        if self._is_epoch_start:
            return replace(position, changes=())
        return position

    def _make_request(self, ranks: Ranks | None) -> StreamRequest:
        position = self._position
        return StreamRequest(
            self._seed,
            position.epoch,
            position.state,
            skips=position.skips,
            ranks=ranks,
            changes=position.changes,
        )

    def _get_common_saved_ranks(self) -> Ranks | None:
        distinct_ranks = set(self._saved_ranks.values())
        return distinct_ranks.pop() if len(distinct_ranks) == 1 else None

    def _collect_signatures(self) -> list[StageSignature]:
        """Return the signatures that the plan has on the rank that saved the checkpoint."""
        request = replace(self._make_request(self._get_common_saved_ranks()), state={})
        signatures = collect_signatures(self._plan, request, self._source_settings)
        for signature in signatures:
            if self._is_format_1:  # it recorded neither the query parameters of URLs nor `shuffle(files=)`
                signature.entry.pop("query", None)
                signature.entry.pop("open_files", None)
            if ranks := self._saved_ranks.get(signature.entry["id"]):
                signature.entry.update(ranks._asdict())
        return signatures

    def _accept_change(self, signature: StageSignature, saved: SavedStage) -> None:
        """Record that the stage differs from `saved`, or raise `CheckpointMismatch` if it must not."""
        difference = signature.format_differences(saved)
        step = signature.step
        if PLANNER_NAMES.intersection(signature.list_changed_names(saved)):
            raise CheckpointMismatch(difference)
        context = StepContext(self._plan, step, self._make_request(self._get_common_saved_ranks()))
        try:
            change = make_setting_change(
                context, saved, self._position.frontiers, is_epoch_start=self._is_epoch_start
            )
        except UnsupportedChangeError as error:
            if self._is_strict:
                raise CheckpointMismatch(difference) from None
            raise CheckpointMismatch(
                f"{difference}. strict=False can't accept that here, because {error}: finish the epoch with "
                "the saved settings, or skip the rest of it with set_epoch(state['epoch'] + 1)"
            ) from None
        if change is None:
            raise CheckpointMismatch(difference)
        if self._is_strict:
            raise CheckpointMismatch(f"{difference}. To accept that, pass strict=False")
        self._differences.append(difference)
        if self._reshard_plan and step is self._reshard_plan.batch:
            self._saved_batch_size = saved.signature["size"]
        else:
            self._position = replace(self._position, changes=(*self._position.changes, change))

    def _convert_position(self) -> ResumePosition:
        """Return the position for this process's rank and world size."""
        position = self._position
        request = self._make_request(self._ranks)
        moves = [
            (step, self._saved_ranks[str(step.id)], step.op.get_ranks(request))
            for step in self._plan.steps
            if isinstance(step.op, ShardOp)
        ]
        has_moved = any(saved_ranks != ranks for _, saved_ranks, ranks in moves)
        # A replay that has not happened yet is checked again, because settings may have changed since.
        if not has_moved and self._saved_batch_size is None and DISCARD_KEY not in position.state:
            return position
        if self._reshard_plan:
            if position.delivered_count:
                self._check_epoch_length_unchanged()
            [(_, saved_ranks, _)] = moves
            state = self._reshard_plan.convert_state(
                request, position.delivered_count, saved_ranks, self._saved_batch_size
            )
            return replace(position, state=state)
        for step, saved_ranks, ranks in moves:
            if saved_ranks.world_size != ranks.world_size:
                raise CheckpointMismatch(
                    f"stage {step.id}, {step.op.name}, differs from the saved one: world_size was "
                    f"{saved_ranks.world_size} and is {ranks.world_size} (without Loader(partitions=), only an "
                    "indexed pipeline's state can move to another world size)"
                )
        state = make_replay_state(
            self._plan, position.delivered_count, position.changes, self._extended_steps
        )
        skips = SkipJournal([], position.skips.aligns_positions)
        return replace(position, state=state, skips=skips, frontiers={})

    def _check_epoch_length_unchanged(self) -> None:
        """What other ranks have received is computed from the epoch's length, so that must be the saved one."""
        for step in self._extended_steps:
            if step.is_hoisted or step.id.owner is not None:
                raise CheckpointMismatch(
                    f"stage {step.id}, {step.op.name}, has changed, and so has the rank, world size or batch "
                    "size: load each rank's own state, or keep the stage as it was"
                )


def parse_checkpoint(stored: object) -> Checkpoint:
    """Return a validated deep copy of `stored`."""
    if not isinstance(stored, dict) or "format" not in stored:
        raise CheckpointMismatch(
            f"expected the dict that state_dict() gives, got {type(stored).__name__} with no format"
        )
    if stored["format"] not in (1, FORMAT_VERSION):
        raise CheckpointMismatch(
            f"the state has format version {stored['format']!r}, and this release reads 1 and {FORMAT_VERSION}"
        )
    try:
        text = _dump_canonical_json({name: value for name, value in stored.items() if name != "checksum"})
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointMismatch(f"the state is damaged: it is not JSON ({error})") from None
    if stored.get("checksum") != _compute_checksum(text):
        raise CheckpointMismatch("the state is damaged: its content doesn't match its checksum")
    checkpoint: Checkpoint = json.loads(text)
    if checkpoint["format"] == 1:
        return _migrate_format_1(checkpoint)
    return checkpoint


def _migrate_format_1(checkpoint: Checkpoint) -> Checkpoint:
    """Convert checkpoint format version 1 to 2. In version 1, `zip` and `shard` did not count skipped samples."""
    return checkpoint | {"skips": [], "aligns_skips": checkpoint["position"] == 0}


def _dump_canonical_json(body: Checkpoint) -> str:
    return json.dumps(body, sort_keys=True, separators=(",", ":"))


def _compute_checksum(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()
