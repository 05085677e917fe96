"""`pack`: concatenating token sequences into rows of a fixed length."""

from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pipeline.extension import (
    Chunk,
    ChunkStream,
    IntArray,
    Length,
    PlanContext,
    Signature,
    SkipTrait,
    Stage,
    StageContext,
    State,
    StateFn,
    StreamOp,
    StreamProperties,
    concat_chunks,
    estimate_nbytes,
    find_placeholders,
    get_read_only_samples,
    hash_keys,
    keep_infinite_length,
    make_frontier_entry,
    remove_rows,
    salt_keys,
    validate_bool,
    validate_int,
)
from stages.stage_function import stage_function
from stages.transforms.pack_best_fit import BestFitPackOp
from stages.transforms.pack_fields import (
    ROW_ITEM_TEMPLATE,
    FieldLayout,
    PackedRow,
    PackPad,
    validate_pad,
)
from stages.transforms.pack_rows import build_rows

_SAMPLE_SUFFIX = ":sample"


@stage_function
def pack(length: int, split: bool = True, pad: PackPad = 0, window: int = 1) -> Stage[Any, PackedRow]:
    """Concatenate token sequences into rows of `length` tokens.

    A sample is a one-dimensional array or list of integers, or a dict of equally long sequences of numbers,
    such as `input_ids`, `labels` and `loss_mask`. A row is a dict of `tokens`, or of the sample's fields, with
    `segment_ids` and `positions`. A segment is the part of one sample that lies in one row. Segment ids count
    from 1 in each row, with 0 for padding. Positions count from 0 in each segment.

    Args:
        length: The number of tokens in a row.
        split: Allow a sample to span rows. If False, a sample that does not fit starts another row, and
            one longer than `length` fails.
        pad: The value that fills the unused end of every field, or a dict of values by field. A field that
            the dict omits is filled with 0.
        window: With `split=False`, the number of rows that are open at once. Each sample goes to the fullest
            row that has room for it. If none has, the fullest row is yielded.

    Raises:
        TypeError: `length` or `window` is not an int, `split` is not a bool, or `pad` is neither an int nor
            a dict of numbers.
        ValueError: `length` or `window` is less than 1, or `window` exceeds 1 with `split=True`.

    Example:
        >>> import stages as st
        >>> rows = (st.source([[1, 2, 3], [4, 5]]) | st.pack(4)).peek(2)
        >>> [row["tokens"].tolist() for row in rows]
        [[1, 2, 3, 4], [5, 0, 0, 0]]
        >>> [row["segment_ids"].tolist() for row in rows]
        [[1, 1, 1, 2], [1, 0, 0, 0]]
        >>> samples = [{"input_ids": ids, "labels": ids} for ids in ([1, 2], [3, 4, 5], [6, 7])]
        >>> rows = (st.source(samples) | st.pack(4, split=False, pad={"labels": -100}, window=2)).peek(2)
        >>> [row["labels"].tolist() for row in rows]
        [[1, 2, 6, 7], [3, 4, 5, -100]]
    """
    row_length = validate_int("length", length, 1)
    validate_bool("split", split)
    pad = validate_pad(pad)
    window = validate_int("window", window, 1)
    if window == 1:
        return Stage(_PackOp(row_length, split, pad))
    if split:
        raise ValueError(f"window={window} requires split=False, because split=True already fills every row")
    return Stage(BestFitPackOp(row_length, pad, window))


class _PackOp(StreamOp):
    """Its state is the number of tokens of the next sample that earlier rows contain."""

    kind = "pack"

    def __init__(self, row_length: int, allows_split: bool, pad: PackPad) -> None:
        self._row_length = row_length
        self._allows_split = allows_split
        self._pad = pad

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.REMOVES_PLACEHOLDERS | SkipTrait.REPLAYS_INPUT | SkipTrait.COMBINES_SAMPLES

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = upstream.as_streamed(self.name).with_replay(self.name)
        return properties.with_item_template(ROW_ITEM_TEMPLATE)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return keep_infinite_length(upstream)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"length": self._row_length, "split": self._allows_split}

    def get_identity(self) -> object:
        return [self._row_length, self._allows_split, self._pad]

    async def transform_stream(self, chunks: ChunkStream, context: StageContext) -> ChunkStream:
        packer = _Packer(self._row_length, self._allows_split, self._pad, context)
        async for chunk in chunks:
            if context.request.skips.has_placeholders:
                chunk = packer.remove_placeholders(chunk)
            assert chunk.items is not None
            samples, error = packer.layout.convert_samples(get_read_only_samples(chunk.items))
            if samples:
                packer.add_chunk(Chunk(chunk.keys[: len(samples)], samples, chunk.get_state_at))
            if packer.pending_token_count >= self._row_length:
                yield packer.take_full_rows()
            if error:
                raise context.make_error(error, chunk.keys[len(samples)], chunk.samples[len(samples)])
        if packer.pending_token_count > 0:
            yield packer.pack_remaining_rows()


class _PackedRows(NamedTuple):
    chunk: Chunk
    consumed_count: int  # the number of samples that end within these rows
    token_offset: int  # the number of tokens of the next sample that these rows contain


class _Packer:
    """The samples that are not completely packed yet, during one epoch."""

    def __init__(self, row_length: int, allows_split: bool, pad: PackPad, context: PlanContext) -> None:
        self._row_length = row_length
        self._allows_split = allows_split
        self.layout = FieldLayout(None if allows_split else row_length, pad)
        self._state_key = context.state_key
        self._pending_chunks: list[Chunk] = []
        self._token_offset: int = context.get_saved_state()  # within the first pending sample
        self.pending_token_count = -self._token_offset
        # Identifies the sample that was partly packed when the checkpoint was saved.
        self._partial_key_hash: int | None = context.request.state.get(context.state_key + _SAMPLE_SUFFIX)

    def remove_placeholders(self, chunk: Chunk) -> Chunk:
        """Drop the markers of skipped samples. If the partly packed sample is one, reset its offset."""
        rows = find_placeholders(chunk.samples)
        if self._partial_key_hash in hash_keys(chunk.keys[rows]).tolist():
            self._token_offset = 0
            self.pending_token_count = 0
        return remove_rows(chunk, rows)

    def add_chunk(self, chunk: Chunk) -> None:
        self._pending_chunks.append(chunk)
        self.pending_token_count += sum(map(len, map(itemgetter(0), chunk.samples)))

    def take_full_rows(self) -> Chunk:
        """Return all complete rows, and keep the remaining tokens pending."""
        pending = concat_chunks(self._pending_chunks)
        rows = self._pack_rows(pending, includes_partial_row=False)
        newest_chunk = self._pending_chunks[-1]
        remaining_count = len(pending) - rows.consumed_count
        self._pending_chunks = []
        self._token_offset = rows.token_offset
        self.pending_token_count = -rows.token_offset
        if remaining_count:
            # Older chunks held less than one row, so the first row has consumed them.
            self.add_chunk(newest_chunk.slice(len(newest_chunk) - remaining_count))
        return rows.chunk

    def pack_remaining_rows(self) -> Chunk:
        """Return the pending tokens as rows, the last of which is padded."""
        return self._pack_rows(concat_chunks(self._pending_chunks), includes_partial_row=True).chunk

    def _pack_rows(self, pending: Chunk, *, includes_partial_row: bool) -> _PackedRows:
        # All offsets are in tokens, within the concatenation of the rows.
        first_sample = tuple(array[self._token_offset :] for array in pending.samples[0])
        samples = [first_sample, *pending.samples[1:]]
        sample_lengths = list(map(len, map(itemgetter(0), samples)))
        sample_ends = self._compute_sample_ends(sample_lengths)
        row_count, partial_length = divmod(int(sample_ends[-1]), self._row_length)
        if includes_partial_row and partial_length:
            row_count += 1
        row_bounds = np.arange(row_count + 1) * self._row_length
        # The extra entry stands for the sample after the last one.
        sample_starts = np.append(sample_ends - sample_lengths, row_bounds[-1])

        rows = build_rows(self.layout, samples, sample_starts, sample_ends, row_bounds)

        # The sample and the token within it at which each row starts, and at which the last row ends.
        sample_indices = sample_ends.searchsorted(row_bounds, "right")
        token_offsets = (row_bounds - sample_starts[sample_indices]).clip(min=0)
        token_offsets[sample_indices == 0] += self._token_offset
        keys = salt_keys(pending.keys[sample_indices[:-1]], token_offsets[:-1])
        get_state_at = _make_state_fn(self._state_key, pending.without_items(), sample_indices, token_offsets)
        chunk = Chunk(keys, rows, get_state_at, estimate_nbytes(rows))
        return _PackedRows(chunk, int(sample_indices[-1]), int(token_offsets[-1]))

    def _compute_sample_ends(self, sample_lengths: list[int]) -> IntArray:
        if self._allows_split:
            return np.array(sample_lengths, np.int64).cumsum()
        row_length = self._row_length

        def get_next_end(end: int, sample_length: int) -> int:
            if end % row_length + sample_length <= row_length:
                return end + sample_length
            return end + -end % row_length + sample_length  # pads to the start of the next row

        return np.array(list(accumulate(sample_lengths, get_next_end)), np.int64)


def _make_state_fn(
    state_key: str, inputs: Chunk, sample_indices: IntArray, token_offsets: IntArray
) -> StateFn:
    def get_state_at(row: int) -> State:
        sample_index = int(sample_indices[row])
        token_offset = int(token_offsets[row])
        # The state rereads a partly packed sample. The frontier entry records how far the input had been read.
        frontier = make_frontier_entry(
            state_key,
            partial(inputs.get_state_at, sample_index + bool(token_offset)),
            # A row may have ended because the next sample did not fit.
            partial(inputs.get_state_at, min(sample_index + 1, len(inputs))),
        )
        state = inputs.get_state_at(sample_index) | frontier | {state_key: token_offset}
        if token_offset:
            state[state_key + _SAMPLE_SUFFIX] = int(hash_keys(inputs.keys[[sample_index]])[0])
        return state

    return get_state_at
