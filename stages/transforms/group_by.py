"""`group_by`: batches of samples with equal keys."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any, Unpack

import numpy as np

from pipeline.extension import (
    BatchOp,
    Buffer,
    ColumnOutput,
    IntArray,
    OptionKeywords,
    Options,
    PlanContext,
    Samples,
    Signature,
    Stage,
    StageContext,
    is_tensor,
    validate_callable,
    validate_int,
)
from stages.collation.collate import Collator
from stages.stage_function import stage_function
from stages.transforms.batch import CollateFunction, batch
from stages.transforms.bucket import BatchBufferingOp, request_missing_samples
from stages.transforms.function_op import FunctionOp, TagOp
from stages.transforms.tagged_pool import TaggedBuffer


@stage_function
def group_by(
    key: Callable[[Any], Hashable],
    size: int,
    collate: CollateFunction | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Group samples with equal `key(sample)` into batches.

    A group yields a batch when it has `size` samples. Incomplete batches stay in memory, and are yielded at
    the end of the epoch, oldest first.

    Args:
        key: A function that returns a hashable value with few distinct results, such as a rounded aspect ratio.
        size: The number of samples in a full batch.
        collate: A function or `async def` of a list of samples, to use instead of `stages.collate`.
        **options: The shared stage options, which apply to the calls of `key` and of `collate`.

    Raises:
        TypeError: `key` or `collate` is not callable, or `size` is not an int.
        ValueError: `size` is less than 1.

    Example:
        >>> import stages as st
        >>> (st.source(range(5)) | st.group_by(lambda number: number % 2, size=2)).peek(3)
        [array([0, 2]), array([1, 3]), array([4])]
    """
    stage_options = Options(**options)
    tag_op = _KeyTagOp("group_by", key, stage_options)
    group_op = _GroupByOp(validate_int("size", size, 1), makes_lists=collate is not None)
    if collate is None:
        return Stage(tag_op, group_op)
    validate_callable("collate", collate)
    return Stage(tag_op, group_op, FunctionOp("group_by", collate, stage_options, is_numbered=False))


class _KeyTagOp(TagOp):
    def make_tag(self, value: object) -> object:
        if type(value) is int or type(value) is str:
            return value
        if isinstance(value, tuple):
            return tuple(map(self.make_tag, value))
        # A tensor is hashable, but by identity.
        if not isinstance(value, Hashable) or is_tensor(value):
            raise TypeError(
                f"key must return a hashable value, such as a number or a tuple, not {type(value).__name__}"
            )
        if value != value:
            raise ValueError(f"key returned {value!r}, which equals no other key: return None instead")
        hash(value)  # a frozen dataclass may have an unhashable field, which must fail for this sample
        if is_dataclass(value):
            return frozenset([value])  # a task would copy the bare key, which may be compared by identity
        return value


class _GroupByOp(BatchBufferingOp):
    kind = "group_by"

    def __init__(self, size: int, *, makes_lists: bool) -> None:
        self._size = size
        self._makes_lists = makes_lists
        self.copies_samples = not makes_lists
        if not makes_lists:
            [batch_op] = batch(size).ops
            assert isinstance(batch_op, BatchOp)
            self.collating_op = batch_op

    def get_signature(self, context: PlanContext) -> Signature:
        return {"size": self._size}

    def get_identity(self) -> object:
        return [self._size, self._makes_lists]

    def make_buffer(self, context: StageContext) -> Buffer:
        return _GroupBuffer(self._size, context)

    def combine_samples(self, samples: list[object]) -> object:
        if self._makes_lists:
            return samples
        return Collator(np.empty).collate_batch(samples)


class _GroupBuffer(TaggedBuffer):
    def __init__(self, size: int, context: StageContext) -> None:
        super().__init__()
        self._context = context
        self._size = size
        # A full group is removed, so the order of the dict depends only on the buffered samples, as a resume needs.
        self._groups: defaultdict[Hashable, list[int]] = defaultdict(list)  # of indices in the pool

    def add_samples(self, ordinals: IntArray, samples: Samples) -> ColumnOutput:
        groups = self._groups
        size = self._size
        full_groups = []
        for key, index in zip(*self.pool.put_samples(ordinals, samples), strict=True):
            group = groups[key]
            group.append(index)
            if len(group) == size:
                full_groups.append(groups.pop(key))
        request_missing_samples(groups.values(), size, self._context)
        return self.pool.pop_groups(full_groups)

    def drain(self) -> ColumnOutput:
        return self.pool.pop_groups(list(self._groups.values()))
