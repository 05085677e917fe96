"""The static properties of a stream, which are inferred when stages are composed.

A pipeline is "indexed" while it has random access to its samples, and "streamed" afterwards. An "item" is
one output of a stage: a sample, or something made from samples, such as a batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum


class Nondeterminism(IntEnum):
    """How much of a stream depends on timing."""

    NONE = 0
    ORDER = 1  # the same samples arrive, in any order
    CONTENT = 2  # which samples arrive, or how they are grouped, also varies


@dataclass(frozen=True)
class StreamProperties:
    """What is known about a stream before it runs.

    A field that holds a stage name is None while no stage has that effect. The name is for error messages.
    """

    unindexed_since: str | None = None  # the stage after which there is no random access
    index_advice: str = "move it before that stage"  # what to do with a stage that needs random access
    # A following `shuffle()`, `take` or `shard` can be hoisted: applied to sample indices, before any loading.
    allows_hoisting: bool = True
    allows_shard_pushdown: bool = False  # a following `shard` can be done by the source as it reads
    has_merged_index: bool = False  # the source merges several indexed pipelines, and is indexed itself
    is_sharded: bool = False
    is_latency_sensitive: bool = False  # reading ahead would delay more urgent samples
    tracks_delivery: bool = False  # the source is a queue: items that the consumer never gets are put back
    nondeterminism: Nondeterminism = Nondeterminism.NONE
    unresumable_reason: str | None = None  # why `state_dict()` is unsupported, if it is
    order_varied_by: str | None = None  # the stage that makes an indexed order differ between runs or ranks
    order_randomized_by: str | None = None  # the stage that makes an indexed order differ between epochs
    randomized_by: str | None = None  # the stage that randomizes sample values or a streamed order
    replaced_by: str | None = None  # the stage that has `on_error="replace"`
    # Names an item in error messages, such as "the batch that starts with {}", where {} becomes "sample 7".
    item_template: str = "{}"

    @staticmethod
    def merge(name: str, inputs: Sequence[StreamProperties]) -> StreamProperties:
        """Return the properties after the stage `name`, which streams samples from all `inputs`."""
        return StreamProperties(
            unindexed_since=name,
            allows_hoisting=False,
            is_sharded=any(each.is_sharded for each in inputs),
            is_latency_sensitive=any(each.is_latency_sensitive for each in inputs),
            tracks_delivery=any(each.tracks_delivery for each in inputs),
            nondeterminism=max(each.nondeterminism for each in inputs),
            unresumable_reason=find_first_name(each.unresumable_reason for each in inputs),
            randomized_by=find_first_name(each.randomized_by or each.order_randomized_by for each in inputs),
            replaced_by=find_first_name(each.replaced_by for each in inputs),
        )

    def require_indexed(self, name: str, alternative: str = "") -> None:
        """Raise ValueError, ending with `alternative`, if the stage `name` would have no random access."""
        if self.unindexed_since:
            raise ValueError(
                f"{name} requires an indexed pipeline, but there is no random access "
                f"after {self.unindexed_since}: {self.index_advice}{alternative}"
            )

    def as_streamed(self, name: str) -> StreamProperties:
        """Return the properties after the stage `name`, which ends random access."""
        return replace(self, unindexed_since=self.unindexed_since or name, allows_hoisting=False)

    def as_order_dependent(self) -> StreamProperties:
        """Return the properties after a stage whose output depends on the order of its input."""
        if self.nondeterminism:
            return self.with_nondeterminism(Nondeterminism.CONTENT)
        return self

    def as_unresumable(self, reason: str) -> StreamProperties:
        return replace(self, unresumable_reason=self.unresumable_reason or reason)

    def with_varying_order(self, name: str) -> StreamProperties:
        return replace(self, order_varied_by=self.order_varied_by or name)

    def with_item_template(self, template: str) -> StreamProperties:
        """Return a copy whose `item_template` is the current one inside `template`, such as "a part of {}"."""
        return replace(self, item_template=template.format(self.item_template))

    def with_nondeterminism(self, nondeterminism: Nondeterminism) -> StreamProperties:
        return replace(self, nondeterminism=max(self.nondeterminism, nondeterminism))

    def with_replay(self, name: str, tolerated: Nondeterminism = Nondeterminism.NONE) -> StreamProperties:
        """Return the properties after the stage `name`, which resumes by reading part of its input again.

        The stream becomes unresumable if that input has more nondeterminism than `tolerated`.
        """
        if self.nondeterminism <= tolerated:
            return self
        return self.as_unresumable(f"{name} buffers samples that depend on timing").as_order_dependent()


def find_first_name(names: Iterable[str | None]) -> str | None:
    """Return the first of `names` that is set."""
    return next(filter(None, names), None)
