"""`interleave`: merging pipelines round-robin, or as their samples become ready."""

import numpy as np

from pipeline.extension import (
    ChunkStream,
    IntArray,
    MergeElider,
    MergeInput,
    Nondeterminism,
    Pipeline,
    PlanContext,
    Signature,
    StageContext,
    StateFn,
    StreamProperties,
    Trait,
    interleave_chunks,
    open_merge_inputs,
    validate_bool,
    with_entries,
)
from stages.stage_function import stage_function
from stages.transforms.merge_op import MergeInputs, StreamMergeOp, update_expected_totals, validate_pipelines


@stage_function
def interleave[T](*pipelines: Pipeline[T], ordered: bool = True) -> Pipeline[T]:
    """Run `pipelines` concurrently, and yield one sample from each in rotation until all have ended.

    Args:
        *pipelines: One or more pipelines. One that ends leaves the rotation.
        ordered: Wait for the next pipeline in the rotation, so that the output is deterministic. If False,
            skip pipelines that have no sample ready.

    Raises:
        TypeError: An argument is not a pipeline, or `ordered` is not a bool.
        ValueError: No pipeline is given.

    Example:
        >>> import stages as st
        >>> st.interleave(st.source([1, 2, 3]), st.source(["a"])).peek(4)
        [1, 'a', 2, 3]
    """
    validate_bool("ordered", ordered)
    return Pipeline(_InterleaveOp(validate_pipelines("interleave", pipelines), ordered))


class _InterleaveOp(StreamMergeOp):
    """Its state is the index of the input that is next in the rotation."""

    kind = "interleave"
    traits = Trait.KEEPS_COLUMNS

    def __init__(self, inputs: MergeInputs, is_ordered: bool) -> None:
        super().__init__(inputs)
        self._is_ordered = is_ordered

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        properties = super().infer_properties(upstream)
        if self._is_ordered:
            return properties
        return properties.with_nondeterminism(Nondeterminism.ORDER)

    def get_signature(self, context: PlanContext) -> Signature:
        return {"in_turn": self._is_ordered}

    def get_identity(self) -> object:
        return [self._is_ordered]

    async def read_stream(self, context: StageContext) -> ChunkStream:
        ended_key = f"{context.state_key}:ended"
        saved_ended_indices: list[int] = context.request.state.get(ended_key, [])

        def predict_choices(offsets: range, ended_indices: list[int]) -> IntArray:
            first_index = context.get_saved_state()
            if ended_indices != saved_ended_indices:
                first_index = ended_indices[-1]
            indices = np.roll(np.arange(len(self.inputs)), -first_index)
            return np.resize(indices[~np.isin(indices, ended_indices)], len(offsets))

        elider = MergeElider(context)
        masks = elider.split_mask(predict_choices, saved_ended_indices)
        ended_indices: list[int] = []
        with open_merge_inputs(context, masks=masks) as inputs:
            # The indices of the inputs that have not ended, starting with the next one to read.
            rotation = np.roll(np.arange(len(inputs)), -context.get_saved_state())
            while len(rotation):
                update_expected_totals(inputs, context)
                if not self._is_ordered:
                    rotation = await _rotate_to_ready_input(inputs, rotation)
                if not await inputs[rotation[0]].wait_for_sample():
                    # A new list, because the state functions of earlier chunks refer to the old one.
                    ended_indices = [*ended_indices, int(rotation[0])]
                    elider.record_end()
                    rotation = rotation[1:]
                    continue
                choices = self._choose_inputs(inputs, rotation, context)
                last_offset = int(np.flatnonzero(rotation == choices[-1])[0])
                rotation = np.roll(rotation, -1 - last_offset)
                get_state_at = _make_state_fn(context.state_key, np.append(choices, rotation[0]))
                if masks is not None:  # only `predict_choices` needs this entry
                    get_state_at = with_entries({ended_key: ended_indices}, get_state_at)
                yield elider.record_outputs(interleave_chunks(inputs, choices, get_state_at))

    def _choose_inputs(self, inputs: list[MergeInput], rotation: IntArray, context: StageContext) -> IntArray:
        """Return the input index of each next sample, cycling until an input has no sample available."""
        if not self._is_ordered:
            rotation = np.array([index for index in rotation if inputs[index].count_available()])
        sample_count = min(
            inputs[index].count_available() * len(rotation) + offset for offset, index in enumerate(rotation)
        )
        if not context.allows_read_ahead:
            sample_count = min(sample_count, context.request.demand.sample_count)
        return np.tile(rotation, sample_count // len(rotation) + 1)[:sample_count]


async def _rotate_to_ready_input(inputs: list[MergeInput], rotation: IntArray) -> IntArray:
    """Wait until an input has a sample, has failed or has ended, and return `rotation` starting with it."""

    def list_ready_offsets() -> list[int]:
        return [
            offset
            for offset, index in enumerate(rotation)
            if inputs[index].count_available() or inputs[index].channel.is_readable()
        ]

    if not list_ready_offsets():
        for index in rotation:
            inputs[index].channel.request_chunk()
        await inputs[0].channel.readable.wait_until(list_ready_offsets)  # all inputs share this notifier
    return np.roll(rotation, -list_ready_offsets()[0])


def _make_state_fn(state_key: str, input_indices: IntArray) -> StateFn:
    return lambda offset: {state_key: int(input_indices[offset])}
