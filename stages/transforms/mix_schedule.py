"""`mix` with weights that are a function of the count drawn so far."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.extension import (
    ChunkStream,
    IntArray,
    Length,
    MergeElider,
    MergeInput,
    PlanContext,
    Signature,
    SkipTrait,
    StageContext,
    State,
    StateFn,
    StreamProperties,
    Trait,
    count_available_choices,
    draw_uniform,
    hash_keys,
    interleave_chunks,
    is_async,
    open_merge_inputs,
    with_counter,
    with_entries,
)
from stages.transforms.merge_op import (
    MergeInputs,
    StreamMergeOp,
    infer_length_until_first_end,
    make_lookahead_frontier,
    update_expected_totals,
)
from stages.transforms.tagged_rows import get_tags, remove_tags
from stages.transforms.weights import FloatArray, normalize_weights

type WeightFunction = Callable[[Any], ArrayLike]  # of an int, or of a float if `size` returns floats

_BLOCK_LENGTH = 512  # the number of draws that are computed ahead, in all or for each input
_MAX_BLOCK_WEIGHT_COUNT = 8192  # in a mix by count, blocks grow until they have this many weights
_MAX_EXACT_INT = 2**53  # in a float
_PLAIN_NUMBER_TYPES = frozenset([int, float])


class WeightSchedule:
    """Calls the user's `function` and validates its results. The constructor does so for the count 0."""

    def __init__(self, function: WeightFunction, input_count: int) -> None:
        if is_async(function):
            raise TypeError("weights must be a list or a plain function, not an `async def`")
        self.function = function
        self._input_count = input_count
        self.compute_weights(0)

    def compute_weights(self, count: float) -> list[float]:
        """Return the weights after `count` samples or units of size, scaled so that the largest is 1."""
        result: Any = self.function(count)
        # numpy would take ten times as long to validate a few Python numbers.
        is_plain = type(result) in (list, tuple) and _PLAIN_NUMBER_TYPES.issuperset(map(type, result))
        if is_plain and len(result) == self._input_count and 0 < sum(result) < math.inf and min(result) >= 0:
            max_weight = max(result)
            return [weight / max_weight for weight in result]
        try:
            weights: list[float] = normalize_weights(result).tolist()
            if len(weights) != self._input_count:
                raise ValueError(f"expected {self._input_count} weights, one for each pipeline")
        except (TypeError, ValueError) as error:
            raise type(error)(f"weights({count}) returned {result!r}: {error}") from None
        return weights

    def compute_block(self, counts: range) -> tuple[FloatArray, Exception | None]:
        """Return a row of weights for each of `counts` up to the first failure, and its error."""
        with suppress(Exception):  # the loop below finds the count that fails
            weights = self._compute_plain_block(counts)
            if weights is not None:
                return weights, None
        rows: list[list[float]] = []
        try:
            rows.extend(map(self.compute_weights, counts))
        except Exception as error:
            return np.array(rows), error
        return np.array(rows), None

    def _compute_plain_block(self, counts: range) -> FloatArray | None:
        """Validate all results at once. Return None unless each is a valid list or tuple of Python numbers."""
        numbers: list[float] = []
        input_count = self._input_count
        result: Any
        for result in map(self.function, counts):
            if (type(result) is not list and type(result) is not tuple) or len(result) != input_count:
                return None
            numbers += result
        if not _PLAIN_NUMBER_TYPES.issuperset(map(type, numbers)):
            return None
        # numpy reduces across long rows much faster than within short ones.
        weights = np.array(numbers, np.float64).reshape(-1, input_count).T.copy()
        max_weights = weights.max(axis=0)
        if not (weights.min() >= 0 and max_weights.min() > 0 and max_weights.max() < _MAX_EXACT_INT):
            return None
        scaled: FloatArray = (weights / max_weights).T
        return scaled


class _ScheduledMixOp(StreamMergeOp):
    """The schedule is user code, so it runs on a thread. Its errors are raised in stream order."""

    kind = "mix"
    traits = Trait.RANDOM

    def __init__(self, inputs: MergeInputs, schedule: WeightSchedule, stops_at_first_end: bool) -> None:
        super().__init__(inputs)
        self._schedule = schedule
        self._stops_at_first_end = stops_at_first_end

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        # Even with stop="all", a weight of 0 may leave samples unread.
        return super().infer_properties(upstream).as_order_dependent()

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return infer_length_until_first_end(context)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"weights": "a function", "stop": "first" if self._stops_at_first_end else "all"}

    def get_identity(self) -> object:
        return [self._schedule.function, self._stops_at_first_end]


class ScheduledMixByCountOp(_ScheduledMixOp):
    """Makes the same draws, and has the same state, as `mix` with constant weights."""

    traits = _ScheduledMixOp.traits | Trait.KEEPS_COLUMNS

    async def read_stream(self, context: StageContext) -> ChunkStream:
        draw_number: int = context.get_saved_state()
        ended_key = f"{context.state_key}:ended"
        ended_indices: list[int] = context.request.state.get(ended_key, [])
        weights = np.empty(0)  # a row for each draw from `draw_number` on
        block_length = _BLOCK_LENGTH
        error = None
        elider = MergeElider(context)
        predict_choices = partial(self._predict_choices, context)
        masks = await context.run_blocking(partial(elider.split_mask, predict_choices, ended_indices))
        with open_merge_inputs(context, masks=masks) as inputs:
            while len(ended_indices) < len(inputs):
                update_expected_totals(inputs, context)
                if not len(weights) and error is None:
                    counts = range(draw_number, draw_number + block_length)
                    weights, error = await context.run_blocking(partial(self._schedule.compute_block, counts))
                    if 2 * block_length * len(inputs) <= _MAX_BLOCK_WEIGHT_COUNT:
                        block_length *= 2
                if error is not None and not len(weights):
                    if any([await each.wait_for_sample() for each in inputs]):
                        raise context.make_error(error)
                    return
                draw_count = (
                    len(weights) if context.allows_read_ahead else context.request.demand.sample_count
                )
                choices = _draw_choices(weights[:draw_count], ended_indices, draw_number, context.seed)
                if not len(choices):
                    return
                if await inputs[choices[0]].wait_for_sample():
                    choices = choices[: count_available_choices(inputs, choices)]
                    get_counter_at = with_counter(context.state_key, draw_number)
                    get_state_at = with_entries({ended_key: ended_indices}, get_counter_at)
                    yield elider.record_outputs(interleave_chunks(inputs, choices, get_state_at))
                    draw_number += len(choices)
                    weights = weights[len(choices) :]
                elif self._stops_at_first_end:
                    return
                else:
                    # A new list, because the state functions of earlier chunks refer to the old one.
                    ended_indices = [*ended_indices, int(choices[0])]
                    elider.record_end()

    def _predict_choices(self, context: StageContext, offsets: range, ended_indices: list[int]) -> IntArray:
        draw_number = context.get_saved_state() + offsets.start
        # `read_stream` raises any error when it reaches that count.
        weights, _ = self._schedule.compute_block(range(draw_number, draw_number + len(offsets)))
        return _draw_choices(weights.reshape(-1, len(self.inputs)), ended_indices, draw_number, context.seed)


def _draw_choices(weights: FloatArray, ended_indices: list[int], draw_number: int, seed: int) -> IntArray:
    """Return an input index for each row of `weights`, up to one in which only ended inputs have a weight."""
    weights = weights.copy()
    weights[:, ended_indices] = 0
    cumulative_weights = weights.cumsum(axis=1)
    total_weights = cumulative_weights[:, -1]
    thresholds = draw_uniform(np.arange(draw_number, draw_number + len(weights)), seed) * total_weights
    choices: IntArray = (cumulative_weights <= thresholds[:, None]).sum(axis=1)
    return choices[np.logical_and.accumulate(total_weights > 0)]


class _Progress(NamedTuple):
    """The state of a mix by size. Each list has an element for each input."""

    total_sizes: list[float]
    credits: list[float]  # the size that the weights have allotted to the input, less the size drawn from it


class _Lookahead(NamedTuple):
    """The samples that one input has ready. An input that has ended has none."""

    sizes: list[float]
    due_credits: list[float]  # the credit at which each sample is drawn: a random fraction of its size


class _Draws(NamedTuple):
    choices: list[int]  # input indices
    progress: list[_Progress]  # before each draw, and after the last
    has_ended: bool = False
    error: Exception | None = None


class ScheduledMixBySizeOp(_ScheduledMixOp):
    """Weighted fair queuing: all credits grow in proportion to the current weights, until a sample is due.

    A change of weights therefore takes effect at once, and no input makes up for its earlier share.
    """

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.NONE

    async def read_stream(self, context: StageContext) -> ChunkStream:
        zeros = [0] * len(self.inputs)
        credits_key = f"{context.state_key}:credits"
        progress = _Progress(context.get_saved_state(zeros), context.request.state.get(credits_key, zeros))
        with open_merge_inputs(context) as inputs:
            while True:
                update_expected_totals(inputs, context)
                lookaheads = [await _read_lookahead(each, context.seed) for each in inputs]
                draws = await context.run_blocking(partial(self._draw_samples, lookaheads, progress))
                if draws.choices:
                    peeked_counts = {
                        index: len(each.sizes) for index, each in enumerate(lookaheads) if each.sizes
                    }
                    frontier = make_lookahead_frontier(context.state_key, inputs, peeked_counts)
                    get_state_at = _make_state_fn(context.state_key, credits_key, draws.progress)
                    yield interleave_chunks(
                        inputs, np.array(draws.choices), with_entries(frontier, get_state_at), remove_tags
                    )
                if draws.error is not None:
                    raise context.make_error(draws.error)
                if draws.has_ended:
                    return
                progress = draws.progress[-1]

    def _draw_samples(self, lookaheads: list[_Lookahead], start: _Progress) -> _Draws:
        """Draw until an input has no sample ready, because its next one might be due before the others."""
        draws = _Draws([], [start])
        total_sizes, credits = start
        offsets = [0] * len(lookaheads)
        active_indices = [index for index, each in enumerate(lookaheads) if each.sizes]
        ended_indices = [index for index, each in enumerate(lookaheads) if not each.sizes]
        while active_indices:
            try:
                weights = self._schedule.compute_weights(sum(total_sizes))
            except Exception as error:
                return draws._replace(error=error)
            if self._stops_at_first_end and any(map(weights.__getitem__, ended_indices)):
                break
            delays = [
                ((lookaheads[index].due_credits[offsets[index]] - credits[index]) / weights[index], index)
                for index in active_indices
                if weights[index]
            ]
            if not delays:
                break
            delay, choice = min(delays)
            size = lookaheads[choice].sizes[offsets[choice]]
            credits = credits.copy()
            for index in active_indices:
                credits[index] += weights[index] * delay
            credits[choice] -= size
            total_sizes = total_sizes.copy()
            total_sizes[choice] += size
            draws.choices.append(choice)
            draws.progress.append(_Progress(total_sizes, credits))
            offsets[choice] += 1
            if offsets[choice] == len(lookaheads[choice].sizes):
                return draws
        return draws._replace(has_ended=True)


async def _read_lookahead(merge_input: MergeInput, seed: int) -> _Lookahead:
    if not await merge_input.wait_for_sample():
        return _Lookahead([], [])
    chunk = merge_input.peek_samples(_BLOCK_LENGTH)
    assert chunk.items is not None
    sizes = get_tags(chunk.items)
    return _Lookahead(sizes, (draw_uniform(hash_keys(chunk.keys), seed) * sizes).tolist())


def _make_state_fn(state_key: str, credits_key: str, progress: list[_Progress]) -> StateFn:
    def get_state_at(offset: int) -> State:
        return {state_key: progress[offset].total_sizes, credits_key: progress[offset].credits}

    return get_state_at
