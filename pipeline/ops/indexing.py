"""Giving a sequential source random access, as stages are composed, if a later stage needs it."""

from collections.abc import Sequence

from pipeline.ops.base import Op, Trait
from pipeline.ops.kinds import IndexedSourceOp, OrderOp, PrefetchOp, SampleOp, SourceOp
from pipeline.ops.sharding import ShardOp


class NoRandomAccessError(ValueError):
    """A source can count its samples, but not read them by position."""


def apply_index_requirements(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Return the pipeline `ops`, with an indexed source if an op needs that and the source has one."""
    consumer_index = next((index for index, op in enumerate(ops) if _needs_index(op)), 0)
    if consumer_index:
        ops = (*make_indexed_ops(ops[:consumer_index], ops[consumer_index]), *ops[consumer_index:])
    return tuple(_shuffle_before_buffer(_move_before_skips(ops)))


def make_indexed_ops(ops: Sequence[Op], consumer: Op) -> tuple[Op, ...]:
    """Return the pipeline `ops` with random access for the later op `consumer`, or else unchanged."""
    source = ops[0]
    if not isinstance(source, SourceOp):
        return tuple(ops)
    return source.make_indexed(ops[1:], consumer)


def count_selectable_samples(ops: Sequence[Op]) -> int | None:
    """Return the length of the sequential pipeline `ops`, if its source's `select_samples` can divide it."""
    source = ops[0]
    if not isinstance(source, SourceOp):
        return None
    # An op of the source's own stage may skip corrupt records, which the source counts.
    if not all(_is_one_to_one(op) or op.kind == source.kind for op in ops[1:]):
        return None
    return source.count_selectable_samples()


def _needs_index(op: Op) -> bool:
    return Trait.NEEDS_INDEX in op.traits or op.options.replaces_failures


def _is_one_to_one(op: Op) -> bool:
    return isinstance(op, PrefetchOp) or (isinstance(op, SampleOp) and not op.may_drop_samples)


def _shuffle_before_buffer(ops: Sequence[Op]) -> Sequence[Op]:
    """Insert the source's `make_shuffle_op` if a shuffle buffer follows, and no stage depends on the order."""
    buffer_index = next((index for index, op in enumerate(ops) if Trait.SHUFFLES_STREAM in op.traits), 0)
    if not buffer_index or not isinstance(ops[0], IndexedSourceOp):
        return ops
    insert_index = 1
    for index, op in enumerate(ops[1:buffer_index], 1):
        if not isinstance(op, SampleOp | OrderOp | PrefetchOp) or Trait.NEEDS_STABLE_ORDER in op.traits:
            return ops
        if isinstance(op, OrderOp) and Trait.RANDOM in op.traits:
            return ops
        is_source_stage = op.kind == ops[0].kind and Trait.SKIPS_AFTER_INDEXING not in op.traits
        if Trait.NEEDS_INDEX in op.traits or is_source_stage:
            insert_index = index + 1
    shuffle_op = ops[0].make_shuffle_op()
    if shuffle_op is None:
        return ops
    return (*ops[:insert_index], shuffle_op, *ops[insert_index:])


def _move_before_skips(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Move the ops that choose positions in front of an op that has `Trait.SKIPS_AFTER_INDEXING`."""
    skip_index = next((index for index, op in enumerate(ops) if Trait.SKIPS_AFTER_INDEXING in op.traits), 0)
    if not skip_index:
        return tuple(ops)
    reordered_ops = list(ops)
    for index in range(skip_index + 1, len(ops)):
        op = ops[index]
        if Trait.NEEDS_INDEX in op.traits or isinstance(op, ShardOp):
            reordered_ops.insert(skip_index, reordered_ops.pop(index))
            skip_index += 1
        elif not _is_one_to_one(op):
            break
    return tuple(reordered_ops)
