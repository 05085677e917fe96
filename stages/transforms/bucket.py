"""`bucket`: batches of samples with similar lengths."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, repeat
from typing import Any, Unpack

import numpy as np

from pipeline.extension import (
    Buffer,
    BufferingOp,
    ChunkStream,
    ColumnOutput,
    Demand,
    IntArray,
    OpenStream,
    OptionKeywords,
    Options,
    PlanContext,
    RowFunction,
    Samples,
    Signature,
    SkipTrait,
    Stage,
    StageContext,
    StreamProperties,
    Trait,
    validate_callable,
    validate_int,
)
from stages.collation.collate import Collator
from stages.collation.padding import LengthAxis, Pad, validate_padding
from stages.stage_function import stage_function
from stages.transforms.batch import BATCH_ITEM_TEMPLATE, CollateFunction
from stages.transforms.function_op import FunctionOp, TagOp
from stages.transforms.tagged_pool import TaggedBuffer

_NO_LIMIT = 2**62


@stage_function
def bucket(
    length: Callable[[Any], int],
    boundaries: Sequence[int],
    size: int | None = None,
    max_tokens: int | None = None,
    pad: Pad = 0,
    lengths: bool = False,
    length_axis: LengthAxis = None,
    collate: CollateFunction | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Group samples of similar length into padded batches.

    A bucket yields a batch when it is full. Incomplete batches are yielded at the end of the epoch.

    Args:
        length: A function that returns the length of a sample.
        boundaries: The inclusive upper bounds of the buckets, ascending. A last bucket has no upper bound.
        size: The maximum number of rows in a batch.
        max_tokens: The maximum of a batch's row count times its longest length. A longer sample fails.
        pad: The padding value, or a dict of values by field.
        lengths: Also return the unpadded lengths of the padded fields.
        length_axis: The axis of a sample's field that `lengths` measures, or a dict of axes by field. It is
            required if an axis other than the first is padded. A field with one axis ignores it.
        collate: A function or `async def` of a list of samples, to use instead of padding and stacking them.
        **options: The shared stage options, which apply to the calls of `length` and of `collate`.

    Raises:
        TypeError: `length` or `collate` is not callable, or another argument has the wrong type.
        ValueError: `boundaries` are not strictly increasing, `size` and `max_tokens` are both None,
            one of them is less than 1, or `collate` is combined with `pad`, `lengths` or `length_axis`.

    Example:
        >>> import numpy as np
        >>> import stages as st
        >>> sequences = [np.ones(length, int) for length in (1, 5, 2, 6)]
        >>> batches = st.source(sequences) | st.bucket(len, boundaries=[3], size=2)
        >>> [batch.shape for batch in batches.peek(2)]
        [(2, 2), (2, 6)]
    """
    upper_bounds = [validate_int("a boundary", boundary) for boundary in boundaries]
    if any(low >= high for low, high in pairwise(upper_bounds)):
        raise ValueError(f"boundaries must be strictly increasing, not {upper_bounds}")
    if size is None and max_tokens is None:
        raise ValueError("bucket requires size, max_tokens or both")
    validate_padding(pad, lengths, length_axis)
    row_limit = _validate_limit("size", size)
    token_limit = _validate_limit("max_tokens", max_tokens)
    stage_options = Options(**options)
    tag_op = _LengthTagOp(length, token_limit, stage_options)
    if collate is None:
        return Stage(tag_op, _BucketOp(upper_bounds, row_limit, token_limit, pad, lengths, length_axis))
    if pad not in (0, None) or lengths or length_axis is not None:
        raise ValueError(
            "pad, lengths and length_axis apply only to the default collate: pad in your function, or omit collate"
        )
    collate_op = FunctionOp("bucket", validate_callable("collate", collate), stage_options, is_numbered=False)
    return Stage(tag_op, _BucketListOp(upper_bounds, row_limit, token_limit, None, False, None), collate_op)


def _validate_limit(name: str, limit: int | None) -> int:
    if limit is None:
        return _NO_LIMIT
    return validate_int(name, limit, 1)


class _LengthTagOp(TagOp):
    def __init__(self, get_length: RowFunction, max_tokens: int, options: Options) -> None:
        super().__init__("bucket", get_length, options)
        self._max_tokens = max_tokens

    def get_identity(self) -> list[object]:
        return [*super().get_identity(), self._max_tokens]

    def make_tag(self, value: object) -> int:
        if type(value) is not int or value < 0:
            value = validate_int("a length", value)
        if value > self._max_tokens:
            raise ValueError(f"the sample's length, {value}, exceeds max_tokens={self._max_tokens}")
        return value


class BatchBufferingOp(BufferingOp):
    """Buffers the samples that a preceding op has tagged, and releases them as batches."""

    traits = Trait.SHARES_STAGE_NUMBER

    def get_skip_traits(self) -> SkipTrait:
        return super().get_skip_traits() | SkipTrait.COMBINES_SAMPLES

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return super().infer_properties(upstream).with_item_template(BATCH_ITEM_TEMPLATE)

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        if not context.allows_read_ahead:  # the buffer then sets the demand, with `request_missing_samples`
            context = context.with_request(replace(context.request, demand=Demand()))
        return super().open_stream(upstream, context)


def request_missing_samples(groups: Iterable[list[int]], size: int, context: StageContext) -> None:
    """Without read-ahead, request at once as many samples as the largest of `groups` needs to reach `size`."""
    if not context.allows_read_ahead:
        context.request.demand.sample_count = size - max(map(len, groups), default=0)


class _BucketOp(BatchBufferingOp):
    kind = "bucket"
    copies_samples = True

    def __init__(
        self,
        boundaries: list[int],
        max_rows: int,
        max_tokens: int,
        pad: Pad,
        with_lengths: bool,
        length_axis: LengthAxis,
    ) -> None:
        self._boundaries = boundaries
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._pad = pad
        self._with_lengths = with_lengths
        self._length_axis = length_axis

    def get_signature(self, context: PlanContext) -> Signature:
        return {"boundaries": self._boundaries, "size": self._max_rows, "max_tokens": self._max_tokens}

    def get_identity(self) -> object:
        identity: list[object] = [
            self._pad,
            self._with_lengths,
            self._boundaries,
            self._max_rows,
            self._max_tokens,
        ]
        if self._length_axis is not None:  # omitted by default, so that existing disk cache keys stay valid
            identity.append(self._length_axis)
        return identity

    def get_padding_options(self) -> dict[str, object]:
        return {"pad": self._pad, "lengths": self._with_lengths, "length_axis": self._length_axis}

    def make_buffer(self, context: StageContext) -> Buffer:
        return _BucketBuffer(self._boundaries, self._max_rows, self._max_tokens, context)

    def combine_samples(self, samples: list[object]) -> object:
        return Collator(np.empty, self._pad, self._with_lengths, self._length_axis).collate_batch(samples)


class _BucketListOp(_BucketOp):
    """Yields each batch as a list of samples, for the op that calls the user's `collate`."""

    copies_samples = False

    def get_identity(self) -> object:
        return [super().get_identity(), "lists"]

    def combine_samples(self, samples: list[object]) -> object:
        return samples


class _BucketBuffer(TaggedBuffer):
    def __init__(self, boundaries: list[int], max_rows: int, max_tokens: int, context: StageContext) -> None:
        super().__init__()
        self._context = context
        self._boundaries = boundaries
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._buckets: list[list[int]] = [[] for _ in range(len(boundaries) + 1)]  # of indices in the pool
        self._max_lengths = [0] * len(self._buckets)  # of each bucket's samples, if `max_tokens` is set

    def add_samples(self, ordinals: IntArray, samples: Samples) -> ColumnOutput:
        buckets = self._buckets
        max_lengths = self._max_lengths
        has_token_limit = self._max_tokens != _NO_LIMIT
        max_rows = self._max_rows
        full_groups = []
        lengths, indices = self.pool.put_samples(ordinals, samples)
        bucket_indices = map(bisect_left, repeat(self._boundaries), lengths)
        for length, bucket_index, index in zip(lengths, bucket_indices, indices, strict=True):
            group = buckets[bucket_index]
            if has_token_limit:
                if length > max_lengths[bucket_index]:
                    max_lengths[bucket_index] = length
                if (len(group) + 1) * max_lengths[bucket_index] > self._max_tokens:
                    full_groups.append(group.copy())
                    group.clear()
                    max_lengths[bucket_index] = length
            group.append(index)
            if len(group) == max_rows:
                full_groups.append(group)
                buckets[bucket_index] = []
                max_lengths[bucket_index] = 0
        if not has_token_limit:  # with one, any sample may release a batch
            request_missing_samples(buckets, self._max_rows, self._context)
        return self.pool.pop_groups(full_groups)

    def drain(self) -> ColumnOutput:
        return self.pool.pop_groups(list(filter(None, self._buckets)))
