"""`batch` and `unbatch`."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any, Unpack, overload

from pipeline.extension import (
    Allocator,
    BatchOp,
    ChangePoint,
    Chunk,
    Columns,
    GroupedChunk,
    Length,
    Nondeterminism,
    OpenStream,
    OptionKeywords,
    Options,
    Ownership,
    PlanContext,
    RowBlock,
    SampleCopier,
    Samples,
    SampleStacker,
    SavedStage,
    Signature,
    Stage,
    StageContext,
    StreamProperties,
    Trait,
    compare_pass,
    get_callable_name,
    group_chunks,
    is_async,
    keep_infinite_length,
    split_batch,
    validate_bool,
    validate_callable,
    validate_int,
    validate_positive,
)
from stages.collation.batch_columns import BatchColumns
from stages.collation.collate import Collator
from stages.collation.flat_samples import collate_flat_samples
from stages.collation.padding import LengthAxis, Pad, PaddableColumns, Padder, validate_padding
from stages.collation.row_block import allocate_block
from stages.collation.row_errors import raise_null_error
from stages.collation.stacked_rows import stack_samples
from stages.collation.streaming import collate_rows, group_into_lists
from stages.stage_function import stage_function
from stages.transforms.balance import (
    BatchSizes,
    balance_groups,
    count_delivered_samples,
    plan_batch_sizes,
    plan_remaining_sizes,
)
from stages.transforms.flat_map import ChunkParts, FlattenOp
from stages.transforms.function_op import FunctionOp

type CollateFunction = Callable[[list[Any]], object]

BATCH_ITEM_TEMPLATE = "the batch that starts with {}"  # for error messages; {} describes its first sample


@overload
def batch[A, B](
    size: int,
    drop_last: bool = False,
    *,
    collate: Callable[[list[A]], B],
    max_wait: float | None = None,
    **options: Unpack[OptionKeywords],
) -> Stage[A, B]: ...
@overload
def batch(
    size: int,
    drop_last: bool = False,
    pad: Pad = None,
    lengths: bool = False,
    collate: CollateFunction | None = None,
    max_wait: float | None = None,
    length_axis: LengthAxis = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]: ...
@stage_function
def batch(
    size: int,
    drop_last: bool = False,
    pad: Pad = None,
    lengths: bool = False,
    collate: CollateFunction | None = None,
    max_wait: float | None = None,
    length_axis: LengthAxis = None,
    **options: Unpack[OptionKeywords],
) -> Stage[Any, Any]:
    """Collate each `size` consecutive samples into a batch.

    Args:
        size: The number of samples in a full batch.
        drop_last: Discard the last batch if it has fewer than `size` samples.
        pad: Pad variable-length fields to the longest in the batch, with one value or a dict of values
            by field.
        lengths: Also return the unpadded lengths of the padded fields. Requires `pad`.
        collate: A function or `async def` of a list of samples, to use instead of `stages.collate`.
        max_wait: Yield an incomplete batch once its first sample has waited this many seconds.
        length_axis: The axis of a sample's field that `lengths` measures, or a dict of axes by field. It is
            required if an axis other than the first is padded. A field with one axis ignores it.
        **options: The shared stage options. Those that control calls, such as `retries`, require `collate`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `size` is less than 1, `max_wait` is negative, `pad` is combined with `collate`,
            `max_wait` is combined with `drop_last`, or an argument lacks the one that it requires.

    Example:
        >>> import stages as st
        >>> (st.source(range(5)) | st.batch(2)).peek(3)
        [array([0, 1]), array([2, 3]), array([4])]
        >>> (st.source("a b c".split()) | st.batch(2, drop_last=True, collate="+".join)).peek(2)
        ['a+b']
    """
    validate_padding(pad, lengths, length_axis)
    if collate is not None and pad is not None:
        raise ValueError("pad applies only to the default collate: pad in your function, or omit collate")
    stage_options = Options(**options)
    size = validate_int("size", size, 1)
    validate_bool("drop_last", drop_last)
    if max_wait is not None:
        validate_positive("max_wait", max_wait, allow_zero=True)
        if drop_last:
            raise ValueError(
                "max_wait yields incomplete batches, which drop_last would discard: pass only one"
            )
    has_call_options = stage_options.has_error_or_rate_options or not stage_options.ordered
    if collate is None:
        if has_call_options:
            raise ValueError(
                "timeout, retries, rate, on_error and ordered apply only to calls of your code: "
                "pass collate= too, or omit them"
            )
    elif has_call_options or is_async(collate):
        # Only a `SampleOp` supports these options and async functions, so one op makes lists and a second collates.
        list_op = _CollateOp(size, drop_last, max_wait, Options(), collate=list)
        return Stage(list_op, FunctionOp("batch", collate, stage_options, is_numbered=False))
    else:
        validate_callable("collate", collate)
    return Stage(_CollateOp(size, drop_last, max_wait, stage_options, pad, lengths, length_axis, collate))


@stage_function
def unbatch() -> Stage[Any, Any]:
    """Yield each row of each batch as a sample with the structure of the batch.

    Raises:
        StageError: During iteration, if an item is not a batch or its fields differ in row count.

    Example:
        >>> import stages as st
        >>> (st.source([{"word": ["a", "b"]}]) | st.unbatch()).peek(2)
        [{'word': 'a'}, {'word': 'b'}]
    """
    return Stage(_UnbatchOp("unbatch", split_batch))


class _UnbatchOp(FlattenOp):
    def split_chunk(self, chunk: Chunk, context: StageContext) -> ChunkParts:
        if len(chunk):
            joined = BatchColumns.join_batches(chunk.samples)
            if joined is not None:
                return ChunkParts(*joined)
        return super().split_chunk(chunk, context)


class _CollateOp(BatchOp):
    kind = "batch"
    change_point = ChangePoint.NEXT_ITEM

    def __init__(
        self,
        size: int,
        drop_last: bool,
        max_wait: float | None,
        options: Options,
        pad: Pad = None,
        with_lengths: bool = False,
        length_axis: LengthAxis = None,
        collate: CollateFunction | None = None,
    ) -> None:
        self._size = size
        self._drop_last = drop_last
        self._max_wait = max_wait
        self._pad = pad
        self._with_lengths = with_lengths
        self._length_axis = length_axis
        self._makes_lists = collate is not None
        self.options = options
        self.is_fusible = max_wait is None
        self.accepts_columns = collate is None
        if collate is not None and collate is not list:
            self.collate = collate
            self.label = get_callable_name(collate)
            self.traits = Trait.CALLS_USER_CODE | Trait.OFFLOADABLE

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(self.name).as_order_dependent()
        if self._max_wait is not None:
            properties = properties.with_nondeterminism(Nondeterminism.CONTENT)
        return properties.with_item_template(BATCH_ITEM_TEMPLATE)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if upstream is None or upstream.is_infinite or self._max_wait is not None:
            return keep_infinite_length(upstream)
        return Length((self._plan_sizes(upstream).batch_count,))

    def get_signature(self, context: PlanContext) -> Signature:
        return {"size": self._size, "drop_last": self._drop_last}

    def adapt_settings(self, saved: SavedStage, context: PlanContext) -> Signature | None:
        if not saved.differs_only_in({"size"}, self.get_signature(context)):
            return None
        length = self._find_balanced_length(context)
        if length is None:
            return {}
        earlier_counts = self._get_earlier_counts(length, context)
        counts = count_delivered_samples(
            length, earlier_counts, context.get_saved_state(), saved.signature["size"], self._drop_last
        )
        return {"given": counts}

    def get_identity(self) -> object:
        identity: list[object] = [
            self._size,
            self._drop_last,
            self._pad,
            self._with_lengths,
            self._max_wait,
            self.is_fusible,
            self._makes_lists,
            self.collate,
            self.accepts_columns and self._pad is None,
        ]
        if self._length_axis is not None:  # omitted by default, so that existing disk cache keys stay valid
            identity.append(self._length_axis)
        return identity

    def get_padding_options(self) -> dict[str, object]:
        return {"pad": self._pad, "lengths": self._with_lengths, "length_axis": self._length_axis}

    def get_batch_size(self) -> int:
        return self._size

    def get_stacker(self) -> SampleStacker | None:
        if self._makes_lists or self._pad is not None:
            return None
        return stack_samples

    def allocate_block(self, sample: object, capacity: int, copier: SampleCopier) -> RowBlock | None:
        if self.get_stacker() is None:
            return None
        return allocate_block(sample, capacity, copier)

    def count_batched_samples(self, upstream: Length, batch_count: int, size: int | None = None) -> int:
        return plan_batch_sizes(upstream, size or self._size, self._drop_last).count_samples(batch_count)

    def _plan_sizes(self, upstream: Length) -> BatchSizes:
        return plan_batch_sizes(upstream, self._size, self._drop_last)

    def _find_balanced_length(self, context: PlanContext) -> Length | None:
        """Return the input's length if the batch sizes depend on the lengths of other ranks, and else None."""
        if not context.input_properties.is_sharded or self._max_wait is not None:
            return None
        length = context.infer_upstream_length()
        if length is None or len(length.sizes) == 1 or length.is_infinite:
            return None
        return length

    def _get_earlier_counts(self, length: Length, context: PlanContext) -> list[int]:
        """Return how many samples of this pass each rank received in batches of another size."""
        for change in reversed(context.list_setting_changes()):
            if compare_pass(change, dict(context.request.pass_path)) == 0 and "given" in change["settings"]:
                return list(change["settings"]["given"])
        return [0] * len(length.sizes)

    def _plan_balanced_sizes(self, context: PlanContext) -> BatchSizes | None:
        length = self._find_balanced_length(context)
        if length is None:
            return None
        return plan_remaining_sizes(
            length, self._get_earlier_counts(length, context), self._size, self._drop_last
        )

    async def group_inputs(self, upstream: OpenStream, context: StageContext) -> AsyncGenerator[GroupedChunk]:
        unbalanced_chunks = group_chunks(upstream, context, self._size, self._max_wait)
        grouped_chunks = unbalanced_chunks
        if context.input_properties.is_sharded and self._max_wait is None:
            grouped_chunks = balance_groups(unbalanced_chunks, self._plan_balanced_sizes, context)
        async with aclosing(unbalanced_chunks), aclosing(grouped_chunks):
            async for grouped_chunk in grouped_chunks:
                if grouped_chunk.ends[0] == self._size or not self._drop_last:
                    yield grouped_chunk

    def collate_columns(self, columns: Columns, ends: list[int], allocate: Allocator) -> Samples | None:
        batches = self._try_collate_columns(columns, ends, allocate)
        # Collating row by row would accept an all-null numeric column as a list of None, which has no dtype.
        if batches is None and (null_batch := columns.find_null_batch(ends)):
            row, name = null_batch
            raise_null_error(row, (name,))
        return batches

    def _try_collate_columns(self, columns: Columns, ends: list[int], allocate: Allocator) -> Samples | None:
        if self._pad is None:
            return columns.to_batches(ends, allocate)
        if not isinstance(columns, PaddableColumns):
            return None
        padder = Padder(allocate, self._pad, self._with_lengths, self._length_axis)
        return columns.to_padded_batches(ends, allocate, padder)

    def collate_list(self, samples: list[Any], ends: list[int]) -> list[Any] | None:
        if self._makes_lists or self._pad is not None:
            return None
        return collate_flat_samples(samples, ends)

    def make_batches(
        self, samples: Iterator[object], ends: list[int], allocate: Allocator, ownership: Ownership
    ) -> Iterator[object]:
        if self._makes_lists:
            return group_into_lists(samples, ends, copy=bool(ownership))
        if self._pad is None:
            return collate_rows(samples, ends, allocate, ownership)
        copy_objects = ownership is Ownership.SOURCE
        collator = Collator(
            allocate, self._pad, self._with_lengths, self._length_axis, copy_objects=copy_objects
        )
        sample_lists = group_into_lists(samples, ends, copy=ownership is Ownership.USER)
        return map(collator.collate_batch, sample_lists, [0, *ends], strict=False)
