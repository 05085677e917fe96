"""`mix`: a seeded, weighted random merge of pipelines."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from pipeline.extension import (
    ChangePoint,
    ChunkStream,
    IntArray,
    Length,
    MergeElider,
    MergeInput,
    Options,
    Pipeline,
    PlanContext,
    SavedStage,
    Signature,
    SkipTrait,
    StageContext,
    StreamProperties,
    Trait,
    UnsupportedChangeError,
    count_available_choices,
    interleave_chunks,
    open_merge_inputs,
    validate_choice,
    validate_positive,
    with_counter,
    with_entries,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import TagOp
from stages.transforms.merge_op import (
    MergeInputs,
    StreamMergeOp,
    infer_length_until_first_end,
    make_lookahead_frontier,
    update_expected_totals,
    validate_pipelines,
)
from stages.transforms.mix_schedule import (
    ScheduledMixByCountOp,
    ScheduledMixBySizeOp,
    WeightFunction,
    WeightSchedule,
)
from stages.transforms.tagged_rows import remove_tags
from stages.transforms.virtual_time import (
    Lookahead,
    choose_by_virtual_time,
    compute_lookahead,
    make_sizes_state_fn,
)
from stages.transforms.weight_history import WeightHistory
from stages.transforms.weights import draw_weighted_indices, normalize_weights

# The draws after an input's last available sample are wasted, so their number follows the last chunk's size.
_MIN_DRAW_COUNT = 16384
_MAX_DRAW_COUNT = 65536  # the samples of a larger chunk would leave the CPU cache before they are collated
_MAX_JOINED_PREFIX_SAMPLES = 256  # later chunks are longer, and joining would convert their columns to rows


@stage_function
def mix[T](
    pipelines: Sequence[Pipeline[T]],
    weights: ArrayLike | WeightFunction,
    stop: Literal["first", "all"] = "first",
    size: Callable[[T], float] | None = None,
) -> Pipeline[T]:
    """Merge `pipelines` in a random order, in proportion to `weights`.

    The order depends on the loader's seed and the epoch. Each pipeline's samples keep their order.

    Args:
        pipelines: One or more pipelines.
        weights: One finite, non-negative number for each pipeline. A pipeline with weight 0 is not read.
            For a schedule, a function that returns such numbers, given the count that this mix has drawn in
            the epoch: of samples, or of units of `size`. It is called for each sample, ahead of the consumer,
            so its result must depend on the count alone.
        stop: End the epoch when the `"first"` pipeline ends, or when `"all"` have ended. Pipelines whose
            current weight is 0 do not count.
        size: A function that returns the size of a sample, such as its token count. If set, `weights`
            are proportions of the total size instead of the number of samples.

    Raises:
        TypeError: `pipelines` is not a sequence of pipelines, `weights` are not numbers, or `size` is
            not callable.
        ValueError: `pipelines` is empty, `weights` are invalid or differ from it in length, or `stop` is
            unknown.

    Example:
        >>> import stages as st
        >>> mixed = st.mix([st.source([1, 2, 3]), st.source([10])], weights=[3, 1], stop="all")
        >>> sorted(mixed.peek(4))
        [1, 2, 3, 10]
        >>> def get_weights(count):
        ...     return [1, 0] if count < 2 else [0, 1]
        >>> st.mix([st.source([1, 2, 3]), st.source([10, 20])], get_weights).peek(5)
        [1, 2, 10, 20]
    """
    if isinstance(pipelines, Pipeline):
        raise TypeError("mix requires a list of pipelines, such as mix([first, second], weights)")
    validate_choice("stop", stop, "first", "all")
    inputs = validate_pipelines("mix", pipelines)
    stops_at_first_end = stop == "first"
    if callable(weights):
        schedule = WeightSchedule(weights, len(inputs))
        if size is None:
            return Pipeline(ScheduledMixByCountOp(inputs, schedule, stops_at_first_end))
        return Pipeline(ScheduledMixBySizeOp(_add_size_tags(inputs, size), schedule, stops_at_first_end))
    input_weights = normalize_weights(weights)
    if len(input_weights) != len(inputs):
        raise ValueError(
            f"expected {len(inputs)} weights, one for each pipeline, and got {len(input_weights)}"
        )
    is_used = input_weights > 0
    inputs = tuple(compress(inputs, is_used))
    if size is None:
        return Pipeline(_MixByCountOp(inputs, weights, stops_at_first_end))
    return Pipeline(_MixBySizeOp(_add_size_tags(inputs, size), weights, stops_at_first_end))


def _add_size_tags[T](inputs: MergeInputs, size: Callable[[T], float]) -> MergeInputs:
    size_op = _SizeTagOp("mix", size, Options())
    return tuple((*ops, size_op) for ops in inputs)


class _MixOp(StreamMergeOp):
    kind = "mix"
    traits = Trait.RANDOM
    change_point = ChangePoint.FRONTIER

    def __init__(self, inputs: MergeInputs, weights: ArrayLike, stops_at_first_end: bool) -> None:
        """`weights` are the user's. `inputs` omits the pipelines whose weight is 0."""
        super().__init__(inputs)
        normalized = normalize_weights(weights)
        self._weights = normalized[normalized > 0]
        self._given_weights: list[float] = np.asarray(weights).tolist()
        self._stops_at_first_end = stops_at_first_end

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = super().infer_properties(upstream)
        if self._stops_at_first_end:
            return properties.as_order_dependent()
        return properties

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        if self._stops_at_first_end:
            return infer_length_until_first_end(context)
        return super().infer_length(upstream, context)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"weights": self._weights.tolist(), "stop": "first" if self._stops_at_first_end else "all"}

    def get_details(self, context: PlanContext) -> Signature:
        return {"weights": self._given_weights}

    def adapt_settings(self, saved: SavedStage, context: PlanContext) -> Signature | None:
        saved_weights = saved.signature["weights"]
        was_scheduled = isinstance(saved_weights, str)
        if was_scheduled or not saved.differs_only_in({"weights"}, self.get_signature(context)):
            return None
        given_weights = saved.details.get("weights", saved_weights)
        if list(map(bool, given_weights)) != list(map(bool, self._given_weights)):
            raise UnsupportedChangeError("other pipelines have the weight 0")
        return {"weights": saved_weights}

    def get_identity(self) -> object:
        return [self._weights, self._stops_at_first_end]


class _MixByCountOp(_MixOp):
    """Chooses an input at random for each output sample. Each choice, or draw, has a consecutive number.

    The checkpoint state is the number of the next draw, and the inputs that have ended.
    """

    traits = _MixOp.traits | Trait.KEEPS_COLUMNS

    async def read_stream(self, context: StageContext) -> ChunkStream:
        draw_number: int = context.get_saved_state()
        ended_key = f"{context.state_key}:ended"
        ended_indices: list[int] = context.request.state.get(ended_key, [])
        history = WeightHistory(self._weights, context)
        max_draw_count = _MIN_DRAW_COUNT
        elider = MergeElider(context)
        masks = elider.split_mask(partial(_predict_choices, history, context), ended_indices)
        with open_merge_inputs(context, masks=masks) as inputs:
            while len(ended_indices) < len(inputs):
                weights, weighted_count = history.get_draw_weights(draw_number)
                weights = weights.copy()
                weights[ended_indices] = 0
                update_expected_totals(inputs, context, weights / weights.sum())
                draw_count = int(min(_count_usable_draws(inputs, context), weighted_count, max_draw_count))
                draw_numbers = np.arange(draw_number, draw_number + draw_count)
                choices = draw_weighted_indices(weights.cumsum(), draw_numbers, context.seed)
                if await inputs[choices[0]].wait_for_sample():
                    choices = choices[: count_available_choices(inputs, choices)]
                    max_draw_count = min(max(4 * len(choices), _MIN_DRAW_COUNT), _MAX_DRAW_COUNT)
                    get_counter_at = with_counter(context.state_key, draw_number)
                    get_state_at = with_entries({ended_key: ended_indices}, get_counter_at)
                    yield elider.record_outputs(interleave_chunks(inputs, choices, get_state_at))
                    draw_number += len(choices)
                elif self._stops_at_first_end:
                    return
                else:
                    # A new list, because the state functions of earlier chunks refer to the old one.
                    ended_indices = [*ended_indices, int(choices[0])]
                    elider.record_end()


def _count_usable_draws(inputs: list[MergeInput], context: StageContext) -> int:
    """Return an upper bound on the number of draws whose samples can be yielded now."""
    if context.allows_read_ahead:
        return 1 + sum(each.count_available() for each in inputs)
    return context.request.demand.sample_count


def _predict_choices(
    history: WeightHistory, context: StageContext, offsets: range, ended_indices: list[int]
) -> IntArray:
    """Return the input index of the draws at `offsets` from the saved state, up to any change of weights."""
    draw_number = context.get_saved_state() + offsets.start
    weights, weighted_count = history.get_draw_weights(draw_number)
    weights = weights.copy()
    weights[ended_indices] = 0
    draw_numbers = draw_number + np.arange(int(min(len(offsets), weighted_count)))
    return draw_weighted_indices(weights.cumsum(), draw_numbers, context.seed)


class _SizeTagOp(TagOp):
    def make_tag(self, value: object) -> float:
        if type(value) is not int and isinstance(value, np.generic):
            value = value.item()
        if type(value) is int and value >= 0:
            return value
        return validate_positive("a size", value, allow_zero=True)


def _extend_first_chunks(inputs: list[MergeInput]) -> list[int]:
    """Join the short first chunks of each of `inputs`, and return the indices of those that have grown.

    An output chunk ends where any input's chunk does, and has a cost for every input.
    """
    extended_indices = []
    for index, each in enumerate(inputs):
        available_count = each.count_available()
        if each.taken_count + available_count >= _MAX_JOINED_PREFIX_SAMPLES:
            continue
        if each.extend_available() > available_count:
            extended_indices.append(index)
    return extended_indices


class _MixBySizeOp(_MixOp):
    """Weighted fair queuing, as `virtual_time` defines it. The state is each input's cumulative size."""

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.NONE

    async def read_stream(self, context: StageContext) -> ChunkStream:
        total_sizes: list[float] = context.get_saved_state([0.0] * len(self.inputs))
        history = WeightHistory(self._weights, context)
        unused_lookaheads: dict[int, Lookahead] = {}
        with open_merge_inputs(context) as inputs:
            while True:
                update_expected_totals(inputs, context)
                active_indices = [index for index, each in enumerate(inputs) if await each.wait_for_sample()]
                if not active_indices or (self._stops_at_first_end and len(active_indices) < len(inputs)):
                    return
                for index in _extend_first_chunks(inputs):
                    unused_lookaheads.pop(index, None)
                lookaheads = {
                    index: unused_lookaheads.get(index)
                    or compute_lookahead(
                        inputs[index],
                        total_sizes[index],
                        partial(history.compute_virtual_times, index),
                        context.seed,
                    )
                    for index in active_indices
                }
                choices = choose_by_virtual_time(lookaheads)
                get_state_at = make_sizes_state_fn(context.state_key, total_sizes, lookaheads, choices)
                total_sizes = get_state_at(len(choices))[context.state_key]
                peeked_counts = {index: len(each.virtual_times) for index, each in lookaheads.items()}
                entry = make_lookahead_frontier(context.state_key, inputs, peeked_counts)
                yield interleave_chunks(inputs, choices, with_entries(entry, get_state_at), remove_tags)
                used_counts = np.bincount(choices, minlength=len(inputs)).tolist()
                unused_lookaheads = {
                    index: each.skip_samples(used_counts[index])
                    for index, each in lookaheads.items()
                    if used_counts[index] < peeked_counts[index]
                }
