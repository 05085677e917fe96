"""Batch sizes that give every rank the same number of batches, and so of training steps."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from itertools import accumulate

from pipeline.extension import (
    Chunk,
    GroupedChunk,
    Length,
    PipelineError,
    PlanContext,
    concat_chunks,
    with_counter,
)


class UnbalancedRanksError(PipelineError, ValueError):
    """A rank has fewer samples than another rank has batches."""


@dataclass(frozen=True)
class BatchSizes:
    """One rank's batches: `full_count` batches of `full_size` samples, and then one for each of `tail_sizes`."""

    full_size: int
    full_count: int
    tail_sizes: tuple[int, ...] = ()
    start_index: int = 0  # the samples before it were delivered in batches of another size

    @property
    def batch_count(self) -> int:
        return self.full_count + len(self.tail_sizes)

    def count_samples(self, batch_count: int) -> int:
        """Return the number of samples in the first `batch_count` batches."""
        full_count = min(batch_count, self.full_count)
        return full_count * self.full_size + sum(self.tail_sizes[: batch_count - full_count])


def plan_batch_sizes(length: Length, size: int, drop_last: bool) -> BatchSizes:
    """Return this rank's batch sizes for a stream of `length`. All ranks get the same number of batches."""
    sample_count = length.local
    min_sample_count = min(length.sizes)
    if length.is_infinite:
        return BatchSizes(size, sample_count // size)
    if drop_last:
        return BatchSizes(size, min_sample_count // size)
    batch_count = -(-max(length.sizes) // size)
    if min_sample_count < batch_count:
        raise UnbalancedRanksError(
            f"the ranks cannot take equally many steps: one needs {batch_count} batches of {size}, and another "
            f'has {min_sample_count} samples. Pass shard(remainder="pad"), "drop" or "uneven". If this is the '
            "end of an epoch that was saved with another world size, skip it with set_epoch(loader.epoch + 1)"
        )
    if sample_count == batch_count * size:
        return BatchSizes(size, batch_count)
    # As many full batches as possible, while each remaining batch still gets at least one sample.
    full_count = sample_count // size
    if size > 1:
        full_count = min(full_count, (sample_count - batch_count) // (size - 1))
    tail_count = batch_count - full_count
    tail_size, larger_count = divmod(sample_count - full_count * size, tail_count)
    tail_sizes = (tail_size + 1,) * larger_count + (tail_size,) * (tail_count - larger_count)
    return BatchSizes(size, full_count, tail_sizes)


def plan_remaining_sizes(length: Length, earlier_counts: list[int], size: int, drop_last: bool) -> BatchSizes:
    """Like `plan_batch_sizes`, for the samples after the first `earlier_counts[rank]` of each rank."""
    remaining = tuple(total - count for total, count in zip(length.sizes, earlier_counts, strict=True))
    sizes = plan_batch_sizes(Length(remaining, length.rank), size, drop_last)
    return replace(sizes, start_index=earlier_counts[length.rank])


def count_delivered_samples(
    length: Length, earlier_counts: list[int], sample_index: int, size: int, drop_last: bool
) -> list[int]:
    """Return each rank's sample count at the step where this rank has received `sample_index` samples."""
    plans = [
        plan_remaining_sizes(Length(length.sizes, rank), earlier_counts, size, drop_last)
        for rank in range(len(length.sizes))
    ]
    local = plans[length.rank]
    step_count = bisect_left(
        range(local.batch_count), sample_index - local.start_index, key=local.count_samples
    )
    return [plan.start_index + plan.count_samples(step_count) for plan in plans]


async def balance_groups(
    grouped_chunks: AsyncGenerator[GroupedChunk],
    plan_sizes: Callable[[PlanContext], BatchSizes | None],
    context: PlanContext,
) -> AsyncGenerator[GroupedChunk]:
    """Yield `grouped_chunks` in the sizes that `plan_sizes` returns, or unchanged if it returns None."""
    # By its first chunk a file source has counted its records on a thread. Planning earlier would count them here.
    first_chunk = await anext(grouped_chunks, None)
    sizes = plan_sizes(context)
    async with AsyncExitStack() as stack:
        outputs = await stack.enter_async_context(aclosing(_prepend_chunk(first_chunk, grouped_chunks)))
        del first_chunk
        if sizes is not None:
            outputs = await stack.enter_async_context(aclosing(_regroup_tail(outputs, sizes, context)))
        async for output in outputs:
            yield output


async def _prepend_chunk(
    grouped_chunk: GroupedChunk | None, later_chunks: AsyncGenerator[GroupedChunk]
) -> AsyncGenerator[GroupedChunk]:
    while grouped_chunk:
        yield grouped_chunk
        grouped_chunk = await anext(later_chunks, None)


async def _regroup_tail(
    grouped_chunks: AsyncGenerator[GroupedChunk], sizes: BatchSizes, context: PlanContext
) -> AsyncGenerator[GroupedChunk]:
    """Yield the full batches of `grouped_chunks`, and then the remaining samples in `sizes.tail_sizes`.

    The stage's state is the index of the next sample.
    """
    sample_index: int = context.get_saved_state()
    tail_start = sizes.start_index + sizes.full_count * sizes.full_size
    first_tail_index = max(sample_index, tail_start)
    tail_chunks: list[Chunk] = []
    async for chunk, ends in grouped_chunks:
        chunk = chunk.with_state_fn(with_counter(context.state_key, sample_index, chunk.get_state_at))
        head_length = min(max(tail_start - sample_index, 0), len(chunk))
        sample_index += len(chunk)
        if head_length:
            head_ends = [end for end in ends if end < head_length]
            yield GroupedChunk(chunk.slice(0, head_length), [*head_ends, head_length])
        if head_length < len(chunk):
            tail_chunks.append(chunk.slice(head_length))
    tail_ends = accumulate(sizes.tail_sizes, initial=tail_start)
    remaining_ends = [end - first_tail_index for end in tail_ends if end > first_tail_index]
    if remaining_ends:
        yield GroupedChunk(concat_chunks(tail_chunks), remaining_ends)
