"""The settings that a checkpoint records about each stage, and their comparison with a loader's."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.ops.base import NonDecreasingInt, Signature
from pipeline.ops.changes import SavedStage
from pipeline.ops.context import StreamRequest
from pipeline.planning.context import StepContext
from pipeline.planning.plan import Plan
from pipeline.planning.steps import Step
from pipeline.util.errors import CheckpointMismatch

DETAILS_NAME = "details"  # the field of an entry that is stored, but not compared

# The signature and details of each source. All partitions share them, because they may take a `stat` of every file.
type SourceSettings = dict[Step, tuple[Signature | None, Signature]]


class StageSignature(NamedTuple):
    """What a checkpoint records about one stage."""

    context: StepContext
    entry: Signature  # as it is compared
    non_decreasing_names: frozenset[str]
    details: Signature

    @property
    def step(self) -> Step:
        return self.context.step

    def make_stored_entry(self) -> Signature:
        if not self.details:
            return self.entry
        return self.entry | {DETAILS_NAME: self.details}

    def list_changed_names(self, saved: SavedStage) -> list[str]:
        names = saved.signature | self.entry
        return sorted(name for name in names if saved.signature.get(name) != self.entry.get(name))

    def accepts(self, saved: SavedStage) -> bool:
        """Return whether the stage's settings are those of `saved`, except for permitted increases."""
        return all(
            name in self.non_decreasing_names and saved.signature[name] < self.entry[name]
            for name in self.list_changed_names(saved)
        )

    def format_differences(self, saved: SavedStage) -> str:
        """Return a sentence that names the stage, and how it differs from `saved`."""
        step = self.step
        names = self.list_changed_names(saved)
        with self.context.wrap_errors():
            texts = step.op.format_differences(names, saved, self.context)
        for name in names:
            texts.setdefault(name, self._format_values(name, saved))
        role = "source" if step.id.is_first else "stage"
        differences = ", ".join(filter(None, texts.values()))
        return f"{role} {step.id}, {step.op.name}, differs from the saved one: {differences}"

    def _format_values(self, name: str, saved: SavedStage) -> str:
        if name not in saved.details and name not in self.details:
            return f"{name} was {saved.signature.get(name)!r} and is {self.entry.get(name)!r}"
        saved_text = saved.details.get(name, "different")
        current_text = self.details.get(name, self.entry.get(name))
        if saved_text == current_text:
            return f"{name} is {current_text}, and differs in a part that is not shown"
        return f"{name} was {saved_text} and is {current_text}"


def collect_signatures(
    plan: Plan, request: StreamRequest, source_settings: SourceSettings
) -> list[StageSignature]:
    """Return the signatures of the stages. Those of sources are read from `source_settings`, or added to it."""
    signatures = []
    for step in plan.steps:
        context = StepContext(plan, step, request)
        settings, details = source_settings.get(step) or _read_settings(context)
        if step.id.is_first and not step.inputs:
            source_settings[step] = (settings, details)
        if settings is None:
            continue
        entry = {"id": str(step.id), "stage": step.op.kind} | settings
        # These two settings decide which entries a state has, so they must match on resume.
        if step.is_hoisted:
            entry["indexed"] = True
        if not step.op.options.ordered:
            entry["ordered"] = False
        non_decreasing_names = frozenset(
            name for name, value in settings.items() if isinstance(value, NonDecreasingInt)
        )
        signatures.append(
            StageSignature(context, json.loads(json.dumps(entry)), non_decreasing_names, details)
        )
    return signatures


def _read_settings(context: StepContext) -> tuple[Signature | None, Signature]:
    op = context.step.op
    with context.wrap_errors():
        settings = op.get_signature(context)
        if settings is None:
            return None, {}
        return settings, op.get_details(context)


def parse_saved_stages(entries: Sequence[Signature]) -> list[SavedStage]:
    """Return the stages in a checkpoint's `entries`."""
    stages = [SavedStage(dict(entry), entry.get(DETAILS_NAME, {})) for entry in entries]
    for stage in stages:
        stage.signature.pop(DETAILS_NAME, None)
    return stages


def check_stage_kinds(saved_stages: Sequence[SavedStage], signatures: Sequence[StageSignature]) -> None:
    """Raise `CheckpointMismatch` unless both have the same stages, whatever their settings."""
    saved_kinds = [(saved.signature["id"], saved.signature["stage"]) for saved in saved_stages]
    current_kinds = [(signature.entry["id"], signature.entry["stage"]) for signature in signatures]
    if saved_kinds == current_kinds:
        return
    saved_text = " | ".join(kind for _, kind in saved_kinds)
    current_text = " | ".join(kind for _, kind in current_kinds)
    message = f"the state was saved for the stages `{saved_text}`, and this loader has `{current_text}`"
    # A source's settings may be the cause, as when `mix` omits an input with weight 0.
    if saved_kinds[0] == current_kinds[0] and not signatures[0].accepts(saved_stages[0]):
        message += f" ({signatures[0].format_differences(saved_stages[0])})"
    raise CheckpointMismatch(message)
