"""`map_batches`: calling a function on lists of samples, within a stream of single samples."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Unpack

from pipeline.extension import (
    Demand,
    GroupedChunk,
    GroupingOp,
    ListKernel,
    OpenStream,
    OptionKeywords,
    Options,
    PlanContext,
    SampleContext,
    Signature,
    SkipTrait,
    Stage,
    StageContext,
    State,
    StateFn,
    copy_sample,
    group_chunks,
    make_frontier_entry,
    validate_int,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import FunctionOp


@stage_function
def map_batches[A, B](
    fn: Callable[[list[A]], Sequence[B]], size: int = 256, **options: Unpack[OptionKeywords]
) -> Stage[A, B]:
    """Call `fn` on lists of samples, and yield its results one by one, in input order.

    Use it for vectorized code, such as a tokenizer or a model. If a call fails, its samples are retried
    one at a time to identify the failing sample.

    Args:
        fn: A synchronous function of a list of samples that returns one result for each.
        size: The maximum number of samples in a list.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `fn` is not callable or is an `async def`, or `size` is not an int.
        ValueError: `size` is less than 1, or an option has an invalid value.

    Example:
        >>> import stages as st
        >>> def count_characters(texts):
        ...     return [len(text) for text in texts]
        >>> (st.source(["a", "bb", "ccc"]) | st.map_batches(count_characters, size=2)).peek(3)
        [1, 2, 3]
    """
    op = _MapBatchesOp(fn, validate_int("size", size, 1), replace(Options(**options), ordered=True))
    if op.is_async:
        raise TypeError(
            "map_batches requires a synchronous function: for an `async def`, use batch | map | unbatch"
        )
    return Stage(op)


class _MapBatchesOp(FunctionOp, GroupingOp):
    def __init__(self, function: Callable[..., object], size: int, options: Options) -> None:
        super().__init__("map_batches", function, options)
        self._size = size

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.PASSES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT

    def get_list_size(self) -> int:
        return self._size

    def get_signature(self, context: PlanContext) -> Signature:
        return {"size": self._size}

    def get_identity(self) -> list[object]:
        return [*super().get_identity(), self._size]

    def make_kernel(self, context: SampleContext) -> ListKernel:
        return ListKernel(
            # A call that mutates its samples and then fails must not affect the single-sample retries.
            function=lambda samples: self._call_function(copy_sample(samples)),
            row_function=lambda sample: self._call_function([sample])[0],
        )

    def _call_function(self, samples: list[object]) -> list[object]:
        sample_count = len(samples)  # the function may mutate the list
        returned = self.function(samples)
        if isinstance(returned, Mapping | str | bytes) or not hasattr(returned, "__iter__"):
            raise TypeError(f"expected a list with a result for each sample, not a {type(returned).__name__}")
        results = list(returned)
        if len(results) != sample_count:
            raise ValueError(f"expected {sample_count} results, one for each sample, and got {len(results)}")
        return results

    def group_inputs(self, upstream: OpenStream, context: StageContext) -> AsyncGenerator[GroupedChunk]:
        # Waiting for a full list would delay a priority queue's samples, and would deadlock inside `branch`,
        # which supplies its inputs through `request.feed`.
        if context.input_properties.is_latency_sensitive or context.request.feed is not None:
            return self._group_available_samples(upstream, context)
        return self._group_by_size(upstream, context)

    async def _group_available_samples(
        self, upstream: OpenStream, context: StageContext
    ) -> AsyncGenerator[GroupedChunk]:
        size = self._size
        async with aclosing(upstream(replace(context.request, demand=Demand(size)))) as chunks:
            async for chunk in chunks:
                yield GroupedChunk(chunk, [*range(size, len(chunk), size), len(chunk)])

    async def _group_by_size(
        self, upstream: OpenStream, context: StageContext
    ) -> AsyncGenerator[GroupedChunk]:
        context = context.with_request(replace(context.request, demand=Demand()))
        properties = context.input_properties
        async with aclosing(group_chunks(upstream, context, self._size)) as grouped_chunks:
            async for chunk, ends in grouped_chunks:
                if not (properties.nondeterminism or properties.tracks_delivery):
                    state_fn = self._make_state_fn(context.state_key, chunk.get_state_at, len(chunk))
                    chunk = chunk.with_state_fn(state_fn)
                yield GroupedChunk(chunk, ends)

    def _make_state_fn(self, state_key: str, get_input_state_at: StateFn, sample_count: int) -> StateFn:
        """Return states that resume at the start of a list, so that the function receives the same list."""
        size = self._size

        def get_state_at(offset: int) -> State:
            delivered_count = offset % size
            if offset >= sample_count or not delivered_count:
                return get_input_state_at(offset)
            # The state rereads the whole list. The frontier entry records how far the outputs were delivered.
            frontier = make_frontier_entry(state_key, partial(get_input_state_at, offset))
            return get_input_state_at(offset - delivered_count) | frontier | {state_key: delivered_count}

        return get_state_at
