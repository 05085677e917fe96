"""Reading several streams concurrently, and interleaving their samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream, concat_chunks
from pipeline.data.columns import Columns, Samples
from pipeline.data.keys import BoolArray, IntArray
from pipeline.data.state import State, StateFn, offset_state_fn
from pipeline.ops.context import Demand, StageContext
from pipeline.ops.stage_id import InputId
from pipeline.runtime.channel import Channel, get_read_ahead_capacity, open_channel
from pipeline.util.notifier import Notifier

# Larger chunks are not joined, because a stage would hold more than its share of memory.
_MAX_JOINED_BYTES = 1024 * 1024


class MergeInput:
    """One input of a merge, read a few samples at a time. `get_state_at(0)` is its current state."""

    def __init__(self, channel: Channel, saved_state: State) -> None:
        self.channel = channel
        self.get_state_at: StateFn = lambda offset: saved_state
        self.taken_count = 0
        self._chunk: Chunk | None = None
        self._offset = 0
        self._last_state_fn: StateFn = self.get_state_at  # of the last chunk from the channel
        self._last_start = 0  # the offset of that chunk in `_chunk`

    def count_available(self) -> int:
        """Return how many samples can be taken now. Errors are left to `wait_for_sample`, in stream order."""
        if self._chunk is None and self.channel.chunks:
            self._chunk = self.channel.get_nowait()
            assert self._chunk is not None
            self._offset = 0
            self._last_start = 0
            self._last_state_fn = self._chunk.get_state_at
            self.get_state_at = self._chunk.get_state_at
        if self._chunk is None:
            return 0
        return len(self._chunk) - self._offset

    def extend_available(self) -> int:
        """Like `count_available`, but first append the channel's next chunk if it is ready and small."""
        chunk = self._chunk
        channel = self.channel
        if chunk is None or not channel.chunks or self._offset < self._last_start:
            return self.count_available()
        remainder = chunk.slice(self._offset)
        if remainder.nbytes + channel.chunks[0].nbytes <= min(_MAX_JOINED_BYTES, channel.max_bytes):
            # The state function of `chunk` may refer to earlier chunks, which would form an unbounded chain.
            get_state_at = offset_state_fn(self._last_state_fn, self._offset - self._last_start)
            next_chunk = channel.get_nowait()
            assert next_chunk is not None
            self._chunk = concat_chunks([remainder.with_state_fn(get_state_at), next_chunk])
            self._offset = 0
            self._last_start = len(remainder)
            self._last_state_fn = next_chunk.get_state_at
            self.get_state_at = self._chunk.get_state_at
        return self.count_available()

    async def wait_for_sample(self) -> bool:
        """Wait until a sample is available. Return False at the end, or raise the stream's error."""
        if not self.count_available():
            await self.channel.wait_readable()
        return bool(self.count_available() or self.channel.get_nowait())

    def peek_samples(self, max_count: int) -> Chunk:
        assert self._chunk is not None
        return self._chunk.slice(self._offset, self._offset + max_count)

    def take_samples(self, count: int) -> Chunk:
        assert self._chunk is not None
        samples = self.peek_samples(count)
        self.taken_count += count
        self._offset += count
        self.get_state_at = offset_state_fn(self._chunk.get_state_at, self._offset)
        if self._offset == len(self._chunk):
            self._chunk = None
        return samples


@contextmanager
def open_merge_inputs(
    context: StageContext,
    streams: Sequence[ChunkStream] | None = None,
    masks: Sequence[BoolArray | None] | None = None,
) -> Iterator[list[MergeInput]]:
    """Read `streams`, by default the op's inputs, into channels that share one `readable` notifier.

    `masks` has the `StreamRequest.needed_outputs` of each of the op's inputs. By default all samples are needed.
    """
    capacity = 1
    demands = [Demand() for _ in streams or context.input_streams]
    if streams is None:
        capacity = get_read_ahead_capacity(context)
        masks = masks or [None] * len(demands)
        streams = [
            open_input(replace(context.request, demand=demand, needed_outputs=mask))
            for open_input, demand, mask in zip(context.input_streams, demands, masks, strict=True)
        ]
    readable = Notifier()
    with ExitStack() as stack:
        inputs = []
        for input_index, stream in enumerate(streams):
            channel = stack.enter_context(open_channel(stream, context, capacity))
            channel.readable = readable
            channel.demand = demands[input_index]
            inputs.append(MergeInput(channel, _get_input_state(context, input_index)))
        yield inputs


def _get_input_state(context: StageContext, input_index: int) -> State:
    prefix = InputId(context.stage_id, input_index).prefix
    return {key: entry for key, entry in context.request.state.items() if key.startswith(prefix)}


def interleave_chunks(
    inputs: Sequence[MergeInput],
    choices: IntArray,
    get_merge_state_at: StateFn,
    convert_samples: Callable[[Samples], Samples] = lambda samples: samples,
) -> Chunk:
    """Take one sample from `inputs[choice]` for each of `choices`, which must all be available.

    `convert_samples` is applied to the samples from each input, before they are interleaved.
    """
    state_fns = [each.get_state_at for each in inputs]

    def count_choices(stop: int) -> list[int]:
        counts: list[int] = np.bincount(choices[:stop], minlength=len(state_fns)).tolist()
        return counts

    def get_state_at(offset: int) -> State:
        state = dict(get_merge_state_at(offset))
        for get_input_state_at, used_count in zip(state_fns, count_choices(offset), strict=True):
            state |= get_input_state_at(used_count)
        return state

    counts = count_choices(len(choices))
    parts = [each.take_samples(count) for each, count in zip(inputs, counts, strict=True) if count]
    nbytes = sum(part.nbytes for part in parts)
    part_samples = [convert_samples(part.items) for part in parts if part.items is not None]
    if len(parts) == 1:
        return Chunk(parts[0].keys, part_samples[0], get_state_at, nbytes)
    # The smallest dtype gets numpy's radix sort.
    order = choices.astype(np.min_scalar_type(len(inputs))).argsort(kind="stable")
    rows = np.empty_like(choices)
    rows[order] = np.arange(len(choices))
    keys = np.concatenate([part.keys for part in parts]).take(rows, 0)
    return Chunk(keys, _take_joined_rows(part_samples, rows), get_state_at, nbytes)


def _take_joined_rows(parts: list[Samples], rows: IntArray) -> Samples:
    """Return the samples at the indices `rows` of the concatenation of `parts`."""
    if isinstance(parts[0], Columns):
        columns = parts[0].concat(parts[1:])
        if columns is not None:
            return columns.take(rows)
    samples = np.fromiter(chain.from_iterable(parts), object, len(rows))
    selected: list[object] = samples.take(rows).tolist()
    return selected


def count_available_choices(inputs: Sequence[MergeInput], choices: IntArray) -> int:
    """Return the length of the longest prefix of `choices` whose samples are all available."""
    available_counts = [each.count_available() for each in inputs]
    count = min(len(choices), sum(available_counts))
    needed_counts = np.bincount(choices[:count], minlength=len(inputs))
    for input_index in np.flatnonzero(needed_counts > available_counts).tolist():
        # With many inputs, ending at each input's chunk boundary would make the output chunks short.
        available_count = inputs[input_index].extend_available()
        if needed_counts[input_index] > available_count:
            offsets = np.flatnonzero(choices[:count] == input_index)
            if len(offsets) > available_count:
                count = int(offsets[available_count])
    return count
