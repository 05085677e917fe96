"""What a source needs to know about the stages after it. `passes/push_down.py` collects it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceHints:
    shuffle_capacity: int = 0  # of the next shuffle buffer, if the source may read its files in any order
    open_file_count: int = 1  # the number of files from which that buffer is filled at once
    needs_stable_order: bool = False  # every epoch must have the same samples in the same order
    is_zipped: bool = False  # a later `zip` pairs the samples with those of other sources, in every pass
    is_cached: bool = False  # a later `cache` stores the stream
    is_repeated: bool = False  # a later `repeat` reads the source several times
    is_shard_balanced: bool = False  # the next `shard` has `remainder="balance"`
    is_sharded_before_load: bool = False  # a `shard` precedes the op that loads the source's records
    allows_uneven_ranks: bool = False  # a later stage equalizes the ranks' steps, or the epoch is endless
    precedes_costly_stage: bool = False  # a later stage does more than select or stack samples
    max_output_count: int | None = None  # a later `take` ends the pass after about this many items
