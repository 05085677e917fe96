"""The identifier of a stage within a plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeline.data.keys import hash_values


class InputId(NamedTuple):
    """A nested pipeline of the stage `parent`: one input of a merge, or one branch."""

    parent: StageId
    input_index: int

    @property
    def prefix(self) -> str:
        """The start of the string form of every stage id within this input."""
        return f"{self.parent}.{self.input_index}."


@dataclass(frozen=True)
class StageId:
    """A stage's number, within the input `owner` if it is nested.

    A stage with `Trait.SHARES_STAGE_NUMBER` has the previous stage's number and a `suffix`. The string form, such
    as `0.1.2:cache`, names checkpoint entries and is hashed into seeds and keys, so it never changes.
    """

    owner: InputId | None
    number: int
    suffix: str = ""

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return f"{self.prefix}{self.number}{self.suffix}"

    @property
    def prefix(self) -> str:
        """The part of the string form that all stages with this `owner` share."""
        return self.owner.prefix if self.owner else ""

    @property
    def input_path(self) -> tuple[int, ...]:
        """The indices of the inputs that contain this stage, outermost first."""
        if self.owner is None:
            return ()
        return (*self.owner.parent.input_path, self.owner.input_index)

    @property
    def is_first(self) -> bool:
        """Whether this is the first stage of its pipeline or branch."""
        return self.number == 0 and not self.suffix

    @cached_property
    def source_number(self) -> int:
        """The value of the `SOURCE` column in the sample keys that this stage creates."""
        return hash_values(str(self)) >> 1

    def is_within(self, owner: InputId | None) -> bool:
        """Return whether this stage belongs to `owner` at any depth. None is the outermost pipeline."""
        if self.owner == owner:
            return True
        return self.owner is not None and self.owner.parent.is_within(owner)
