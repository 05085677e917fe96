"""The kinds of op. The planner chooses how to run a stage by its kind alone."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

from pipeline.data.bitmap import Bitmap
from pipeline.data.chunk import ChunkStream, GroupedChunk
from pipeline.data.columns import Columns, RowBlock, Samples
from pipeline.data.copying import Ownership, SampleCopier
from pipeline.data.keys import BoolArray
from pipeline.data.permutation import KeyOrder, Length, keep_infinite_length
from pipeline.data.slab_pool import Allocator
from pipeline.ops.base import Op, Signature, SkipTrait, Trait
from pipeline.ops.context import OpenStream, PlanContext, SampleContext, StageContext, StreamRequest
from pipeline.ops.kernels import Kernel, ResultOwnership
from pipeline.ops.properties import Nondeterminism, StreamProperties, find_first_name

type GetOrder = Callable[[StreamRequest], KeyOrder]


class KeyProducerOp(Op):
    """Gives its outputs new keys. A key identifies a sample: (source, position, salt)."""

    def format_position(self, position: int) -> str:
        """Describe the output at `position`, for an error message."""
        return f"sample {position}"

    def restore_position(self, position: int, context: PlanContext) -> int:
        """Return what a key's `position` would be without the setting changes in `context.request`."""
        return position


class SourceOp(KeyProducerOp):
    """The first op of a pipeline."""

    def get_index_advice(self) -> str:
        """Return what to do with a later stage that needs random access, if this op has none."""
        return "give source() a list, or another object with __len__ and __getitem__"

    def start_epoch(self, epoch: int) -> None:
        """Prepare to read `epoch`. This is also called on each worker's copy of the op."""

    def preview_samples(self) -> Samples:
        """Return some of the first samples, to infer field types, or none if that would run user code."""
        return []

    def make_indexed(self, later_ops: Sequence[Op], consumer: Op) -> tuple[Op, ...]:
        """Return this op and `later_ops`, changed if possible to give the next op, `consumer`, random access."""
        return (self, *later_ops)

    def count_selectable_samples(self) -> int | None:
        """Return the number of samples if `select_samples` is implemented. This may read all the data."""
        return None

    def select_samples(self, mask: Bitmap, selection: Signature) -> SourceOp:
        """Return a sequential source of the samples at which `mask` is true. `selection` describes `mask`."""
        raise NotImplementedError


class IndexedSourceOp(SourceOp):
    """A source with random access. Its input is the keys to load, already ordered by any hoisted `OrderOp`."""

    def get_length(self, context: PlanContext) -> Length:
        raise NotImplementedError

    def get_index_advice(self) -> str:
        return 'pass on_error="replace" to the source, so that it skips no sample'

    def build_source_order(self, context: PlanContext) -> KeyOrder:
        """Return the positions that this pass reads."""
        return KeyOrder(self.get_length(context), lambda keys: keys)

    def make_shuffle_op(self) -> Op | None:
        """Return the op that randomizes the order for a later shuffle buffer, as a stream of files does."""
        return None


class SampleOp(Op):
    """A stateless function of one sample, or of one position for a source. Adjacent ones run in one task."""

    traits = Trait.COMMUTES_WITH_SHARD | Trait.PROPAGATES_EXECUTOR
    result_ownership = ResultOwnership.REUSED
    is_async = False  # the kernel is a `RowKernel` whose function returns an awaitable

    def make_kernel(self, context: SampleContext) -> Kernel:
        """Return the code to run. This is called for each task, where the task runs."""
        raise NotImplementedError

    @property
    def may_drop_samples(self) -> bool:
        return self.options.drops_failures

    def get_skip_traits(self) -> SkipTrait:
        if self.options.ordered:
            return SkipTrait.PASSES_PLACEHOLDERS
        return SkipTrait.PASSES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT

    def is_single_sample(self, position: int) -> bool:
        """Return False if the input with the source position `position` stands for several samples.

        An example is the unreadable rest of a file, whose number of records is unknown.
        """
        return True

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        if self.is_async and self.options.executor not in (None, "inline", "thread"):
            raise ValueError(
                f"{self.name} is an `async def`, which runs on an event loop: "
                'leave executor out, or pass "thread"'
            )
        properties = upstream
        if not self.options.ordered:
            properties = properties.with_replay(self.name, Nondeterminism.ORDER)
            properties = properties.with_nondeterminism(Nondeterminism.ORDER)
        if self.may_drop_samples:
            return properties.as_streamed(self.name)
        return properties

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if self.may_drop_samples:
            return keep_infinite_length(upstream)
        return upstream


class FilterOp(SampleOp):
    """Keeps the samples for which its kernel returns a true value."""

    result_ownership = ResultOwnership.AS_INPUT

    @property
    def may_drop_samples(self) -> bool:
        return True

    def get_skip_traits(self) -> SkipTrait:
        # Whether it would have kept the skipped sample is unknown, so no placeholder can pass.
        if self.options.ordered:
            return SkipTrait.NONE
        return SkipTrait.REMOVES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT


class GroupingOp(Op):
    """Needs its inputs in groups, such as batches, which the scheduler does not divide among tasks."""

    def get_list_size(self) -> int | None:
        """Return the size of the groups if each input has one output, which may depend on its whole group."""
        return None

    def group_inputs(self, upstream: OpenStream, context: StageContext) -> AsyncGenerator[GroupedChunk]:
        raise NotImplementedError


class SampleStacker(Protocol):
    def __call__(
        self, samples: Iterator[object], max_count: int, max_bytes: int, spare_count: int, allocate: Allocator
    ) -> tuple[Samples, list[object]]:
        """Copy up to `max_count` leading `samples`, or about `max_bytes` of them, into columns.

        Leave up to `spare_count` unused rows on each side, where a batch can be completed from other tasks.
        Return the columns, and a list with the sample that was read but does not fit them, if any.
        """


class BatchOp(GroupingOp):
    """Groups samples on the engine's thread, and collates each group at the end of a task."""

    collate: Callable[[Any], Any] | None = None  # the user's function, applied to each of `make_batches`
    is_fusible = True  # the groups can be formed before the preceding sample ops have run
    accepts_columns = True  # `collate_columns` gives the same batches as `make_batches`

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.COMBINES_SAMPLES

    def collate_columns(self, columns: Columns, ends: list[int], allocate: Allocator) -> Samples | None:
        """Return the batches of `columns`, or None if the rows have to go through `make_batches`."""
        return columns.to_batches(ends, allocate)

    def collate_list(self, samples: list[Any], ends: list[int]) -> list[Any] | None:
        """Return the batches of `samples` if all their fields are immutable, or None to use `make_batches`."""
        return None

    def make_batches(
        self, samples: Iterator[Any], ends: list[int], allocate: Allocator, ownership: Ownership
    ) -> Iterator[Any]:
        """Yield the complete batches among `samples`. Raise `RowError` for a sample that does not fit."""
        raise NotImplementedError

    def get_batch_size(self) -> int:
        """Return the number of samples in a full batch."""
        raise NotImplementedError

    def get_stacker(self) -> SampleStacker | None:
        """Return the function with which the preceding segment's tasks may store their samples by column."""
        return None

    def allocate_block(self, sample: object, capacity: int, copier: SampleCopier) -> RowBlock | None:
        """Return columns for `capacity` inputs like `sample`, if possible. Add their size to `copier.nbytes`."""
        return None

    def count_batched_samples(self, upstream: Length, batch_count: int, size: int | None = None) -> int:
        """Return how many samples the first `batch_count` batches contain, with `size` as the batch size if set."""
        raise NotImplementedError


class RowError(Exception):
    """Identifies the sample that cannot be collated. The reason is its `__cause__`."""

    def __init__(self, row: int, sample: Any = None) -> None:
        self.row = row
        self.sample = sample


class StreamOp(Op):
    """An async generator over chunks, run on the engine's thread. It must not block or call user code."""

    execution_summary = "the loader's thread"  # shown by `explain`
    bottleneck_advice = ""  # replaces the default advice of `stats`

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream.as_streamed(self.name)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        """Translate `StreamRequest.needed_outputs` to the input, or return None if all inputs are needed.

        An input that is not needed may be a `Placeholder`. The mask continues through all passes over the upstream.
        """
        return None

    def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        raise NotImplementedError

    async def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        """Return the output. Override this to open `upstream` with another request, or more than once."""
        async with (
            aclosing(upstream(context.request)) as inputs,
            aclosing(self.transform_stream(inputs, context)) as outputs,
        ):
            async for chunk in outputs:
                yield chunk


class StreamSourceOp(SourceOp, StreamOp):
    """A source that produces its own stream of chunks."""

    def read_stream(self, context: StageContext) -> ChunkStream:
        raise NotImplementedError

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        return self.read_stream(context)


class OrderOp(StreamOp):
    """Selects or reorders samples without inspecting them. Examples are `shuffle()`, `take` and `shard`.

    While the pipeline has random access, the op is "hoisted": applied to sample keys, before any loading.
    """

    traits = Trait.PROPAGATES_EXECUTOR | Trait.IGNORES_VALUES

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        raise NotImplementedError

    def build_order(self, upstream: GetOrder, context: PlanContext) -> KeyOrder:
        """Return the order when hoisted. Override this to call `upstream` with other requests."""
        return self.transform_order(upstream(context.request), context)


class ConsumerOp(StreamOp):
    """Depends on thread-local state of the consumer, such as its current CUDA device and stream."""

    def capture_consumer_context(self) -> object:
        """Return `StageContext.consumer_context`. This runs on the consumer's thread as an epoch starts."""
        return None

    def get_delivery_hook(self) -> Callable[[Any], None] | None:
        """Return a fast function for the consumer's thread to call with each item that it takes."""
        return None


class PrefetchOp(Op):
    """A channel that holds up to `capacity` items."""

    kind = "prefetch"
    traits = Trait.SHARES_STAGE_NUMBER | Trait.COMMUTES_WITH_SHARD

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def get_signature(self, context: PlanContext) -> None:
        return None


def infer_stream_properties(
    ops: Iterable[Op],
    properties: StreamProperties = StreamProperties(),  # noqa: B008  (immutable)
) -> StreamProperties:
    """Return the properties of a stream after `ops`. Raise ValueError for a misplaced op."""
    for op in ops:
        properties = _record_randomness(op, op.infer_properties(properties))
        if isinstance(op, SourceOp) and properties.unindexed_since:
            properties = replace(properties, index_advice=op.get_index_advice())
        properties = _record_replacement(op, properties)
        if Trait.COMMUTES_WITH_SHARD not in op.traits:
            properties = replace(properties, allows_shard_pushdown=False)
    return properties


def _record_replacement(op: Op, properties: StreamProperties) -> StreamProperties:
    """Return `properties`, those after `op`. Raise ValueError if it has `on_error="replace"` and no random access."""
    if not op.options.replaces_failures:
        return properties
    if not properties.allows_hoisting:
        raise ValueError(
            f'on_error="replace" on {op.name} requires an indexed pipeline, but there is no random access after '
            f'{properties.unindexed_since}: {properties.index_advice}, or pass on_error="skip"'
        )
    return replace(properties, replaced_by=properties.replaced_by or op.name)


def _record_randomness(op: Op, properties: StreamProperties) -> StreamProperties:
    if Trait.RANDOM in op.traits:
        if isinstance(op, OrderOp):
            return replace(properties, order_randomized_by=properties.order_randomized_by or op.name)
        return replace(properties, randomized_by=properties.randomized_by or op.name)
    if isinstance(op, SourceOp) or not op.inputs:
        return properties
    name = find_first_name(infer_stream_properties(branch).randomized_by for branch in op.inputs)
    return replace(properties, randomized_by=properties.randomized_by or name)
