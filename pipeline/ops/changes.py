"""Settings that changed in mid-epoch, when a checkpoint was loaded with `strict=False`."""

import json
from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import Any, NamedTuple, TypedDict

from pipeline.util.errors import PipelineError

# The planner adds these to a stage's signature, and compares them itself.
PLANNER_NAMES = frozenset({"id", "stage", "indexed", "ordered"})


class ChangePoint(Enum):
    """Where a stage's new settings take effect. A stage that resumes by replay must reread the same input."""

    NEXT_ITEM = auto()  # at the resumed position, so no later stage may replay
    FRONTIER = auto()  # after the last output that a later stage replays
    NEXT_PASS = auto()  # in the pass after that output: the next repetition of a `repeat`, or the next epoch


class SettingChange(TypedDict):
    """One change of one stage. Checkpoints store it until the end of the epoch."""

    stage: str  # the stage's state key
    passes: list[tuple[str, int]]  # the key and the pass index of each enclosing `repeat`, outermost first
    mark: Any  # the stage's state entry at the change, in that pass; None at the start of the pass
    settings: dict[str, Any]  # the result of `Op.adapt_settings`


class SavedStage(NamedTuple):
    """What a checkpoint records about a stage."""

    signature: dict[str, Any]
    details: dict[str, Any]  # the result of `Op.get_details`

    def differs_only_in(self, names: Set[str], settings: Mapping[str, Any]) -> bool:
        """Return whether the result `settings` of `Op.get_signature` is the saved one, except for `names`."""
        current = json.loads(json.dumps(settings))
        compared_names = (current.keys() | self.signature.keys()) - names - PLANNER_NAMES
        return all(self.signature.get(name) == current.get(name) for name in compared_names)


class UnsupportedChangeError(PipelineError):
    """`strict=False` can't accept a changed setting. The message gives the reason."""


def compare_pass(change: SettingChange, pass_indices: Mapping[str, int]) -> int:
    """Return -1, 0 or 1 if the pass `pass_indices` precedes, is, or follows the pass of `change`."""
    current = [pass_indices.get(key, 0) for key, _ in change["passes"]]
    changed = [index for _, index in change["passes"]]
    return (current > changed) - (current < changed)
