"""`repeat`: several passes over the upstream stages within one epoch."""

import itertools
import operator
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from pipeline.extension import (
    INFINITE_LENGTH,
    POSITION,
    BoolArray,
    Chunk,
    ChunkStream,
    GetOrder,
    IntArray,
    KeyOrder,
    Keys,
    Length,
    OpenStream,
    OrderOp,
    Placeholder,
    PlanContext,
    Signature,
    SourceHints,
    StageContext,
    StreamProperties,
    StreamRequest,
    Trait,
    TypePreservingStage,
    hash_values,
    salt_keys,
    validate_int,
    with_entries,
    with_positions,
)
from stages.stage_function import stage_function

# An infinite repeat of an empty stream would hang. One empty pass is no proof, as a filter may be random.
_MAX_CONSECUTIVE_EMPTY_PASSES = 20


@stage_function
def repeat(times: int | None = None) -> TypePreservingStage:
    """Run all earlier stages `times` times in each epoch. Each pass has its own shuffles and random draws.

    Args:
        times: The number of passes. With None the epoch is infinite, unless the input is empty. `len` assumes
            that an input of unknown length is not empty.

    Raises:
        TypeError: `times` is not an int.
        ValueError: `times` is negative.

    Example:
        >>> import stages as st
        >>> (st.source(["a", "b"]) | st.repeat(2)).peek(10)
        ['a', 'b', 'a', 'b']
    """
    if times is not None:
        times = validate_int("times", times)
    return TypePreservingStage(_RepeatOp(times))


def _make_pass_request(request: StreamRequest, pass_index: int, context: PlanContext) -> StreamRequest:
    request = request.enter_pass(context.state_key, pass_index)
    if pass_index == 0:
        return request
    return replace(request, seed=hash_values(request.seed, "pass", pass_index))


def _salt_pass_keys(keys: Keys, pass_index: int, context: PlanContext) -> Keys:
    """Change the salt of each sample's key (source, position, salt), so that each pass has its own seeds."""
    if pass_index == 0:
        return keys
    # The stage id distinguishes the passes of nested repeats.
    salt = hash_values(str(context.stage_id), pass_index) >> 1
    return salt_keys(keys, np.full(len(keys), salt))


def _validate_partition_lengths(pass_length: Length | None, context: PlanContext) -> None:
    """Raise if an endless `repeat` would end in some partitions, because they have no samples."""
    if pass_length is None or context.request.partition_index is None:
        return
    if 0 in pass_length.sizes and any(pass_length.sizes):
        raise ValueError(
            f"its input has {sum(pass_length.sizes)} samples for partitions={len(pass_length.sizes)}, so some "
            'partitions would end while the others are endless: pass shard(remainder="pad")'
        )


def _has_only_skipped_samples(chunk: Chunk) -> bool:
    if not isinstance(chunk.items, list):
        return False
    return all(type(sample) is Placeholder and not sample.is_elided for sample in chunk.items)


class _RepeatOp(OrderOp):
    """With random access, the op is hoisted: `build_order` repeats the positions before any sample is loaded.

    Otherwise `open_stream` reruns the upstream stages, and the checkpoint state is the current pass's index.
    """

    kind = "repeat"
    traits = OrderOp.traits | Trait.REPEATS_INPUT

    def __init__(self, pass_count: int | None) -> None:
        self._pass_count = pass_count

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        # A stage such as `shuffle` inside an input of `chain` or `zip` is not hoisted, and must rerun for each pass.
        allows_hoisting = upstream.allows_hoisting and not upstream.has_merged_index
        return replace(upstream.as_streamed(self.name), allows_hoisting=allows_hoisting)

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if upstream is not None:
            return upstream.map_sizes(self._count_outputs)
        if self._pass_count is None:
            return Length((INFINITE_LENGTH,))  # assumes that the input is not empty
        return None

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        is_endless = self._pass_count is None
        # The passes may differ from each other, even if a later `take` selects from them.
        return replace(
            hints,
            is_repeated=True,
            needs_stable_order=False,
            allows_uneven_ranks=hints.allows_uneven_ranks or is_endless,
        )

    def get_signature(self, context: PlanContext) -> Signature:
        if not context.is_hoisted:
            return {"times": self._pass_count, "length": None}
        length = context.infer_upstream_length()
        assert length is not None
        return {"times": self._pass_count, "length": max(length.sizes)}

    def get_identity(self) -> object:
        return [self._pass_count]

    def _count_outputs(self, input_count: int) -> int:
        if self._pass_count is None:
            return input_count * INFINITE_LENGTH
        return input_count * self._pass_count

    def build_order(self, upstream: GetOrder, context: PlanContext) -> KeyOrder:
        @lru_cache(maxsize=2)
        def get_pass_order(pass_index: int) -> KeyOrder:
            return upstream(_make_pass_request(context.request, pass_index, context))

        # A run is a range of consecutive passes that have the same length.
        run_bounds = self._list_run_bounds(context)
        pass_lengths = [get_pass_order(pass_index).length for pass_index in run_bounds[:-1]]
        if self._pass_count is None:
            _validate_partition_lengths(pass_lengths[-1], context)
        run_lengths = [
            length.map_sizes(partial(operator.mul, stop - start))
            for length, (start, stop) in zip(pass_lengths, itertools.pairwise(run_bounds), strict=True)
        ]
        run_starts = np.cumsum([0, *(length.local for length in run_lengths[:-1])])

        def locate_positions(positions: IntArray) -> tuple[IntArray, IntArray]:
            """Return the pass index, and the position in that pass, of each of `positions`."""
            if len(pass_lengths) == 1:
                return np.divmod(positions, pass_lengths[0].local)
            runs = run_starts.searchsorted(positions, "right") - 1
            pass_sizes = np.take([length.local for length in pass_lengths], runs)
            pass_offsets, positions = np.divmod(positions - run_starts[runs], pass_sizes)
            return np.take(run_bounds[:-1], runs) + pass_offsets, positions

        def resolve_keys(keys: Keys) -> Keys:
            pass_indices, positions = locate_positions(keys[:, POSITION])
            keys = with_positions(keys, positions)
            pass_starts = (np.flatnonzero(np.diff(pass_indices)) + 1).tolist()
            for start, stop in itertools.pairwise([0, *pass_starts, len(keys)]):
                pass_index = int(pass_indices[start])
                pass_keys = _salt_pass_keys(keys[start:stop], pass_index, context)
                keys[start:stop] = get_pass_order(pass_index).resolve_keys(pass_keys)
            return keys

        return KeyOrder(Length.total(run_lengths), resolve_keys)

    def _list_run_bounds(self, context: PlanContext) -> list[int]:
        """Return 0, the index of each pass at which added files join, and the number of passes."""
        pass_count = self._count_outputs(1)
        changed_passes = [dict(change["passes"]).get(context.state_key) for change in context.request.changes]
        first_passes = {index + 1 for index in changed_passes if index is not None and index + 1 < pass_count}
        return [0, *sorted(first_passes), pass_count]

    def _iter_pass_indices(self, start: int) -> Iterable[int]:
        if self._pass_count is None:
            return itertools.count(start)
        return range(start, self._pass_count)

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        return needed_outputs

    async def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        request = context.request
        empty_pass_count = 0
        for pass_index in self._iter_pass_indices(context.get_saved_state()):
            empty_pass_count += 1
            pass_request = _make_pass_request(request, pass_index, context)
            async with aclosing(upstream(pass_request)) as chunks:
                async for chunk in chunks:
                    if not request.skips.has_placeholders or not _has_only_skipped_samples(chunk):
                        empty_pass_count = 0
                    keys = _salt_pass_keys(chunk.keys, pass_index, context)
                    get_state_at = with_entries({context.state_key: pass_index}, chunk.get_state_at)
                    yield Chunk(keys, chunk.items, get_state_at, chunk.nbytes)
            if self._pass_count is None and empty_pass_count > _MAX_CONSECUTIVE_EMPTY_PASSES:
                _validate_partition_lengths(context.infer_upstream_length(), context)
                return
            request = replace(request, state={})
