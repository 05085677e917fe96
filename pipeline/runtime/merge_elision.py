"""Dividing a buffer's mask among the inputs of a merge whose choices don't depend on sample values.

A resume can predict those choices, given the points at which inputs ended. So the merge keeps a `DropLog` of its
attempts to read a sample, in which an attempt that found the end of an input has no output. See `elision.py`.
"""

from collections.abc import Callable

import numpy as np

from pipeline.data.chunk import Chunk
from pipeline.data.drop_log import DropLog, decode_flags
from pipeline.data.keys import BoolArray, IntArray
from pipeline.ops.context import StageContext

# Takes output indices, counted from the saved state, and the indices of the inputs that ended before them.
# Returns the input index for each, or for a prefix.
type PredictChoices = Callable[[range, list[int]], IntArray]


class MergeElider:
    """One pass of a merge. It does nothing unless a buffer follows."""

    def __init__(self, context: StageContext) -> None:
        entry_key = f"{context.state_key}:reads"
        self._needed_outputs = context.request.needed_outputs
        self._input_count = len(context.input_streams)
        self._log = DropLog(entry_key)
        self._attempt_count = 0
        self._has_output = np.zeros(0, bool)  # for each attempt that is replayed
        if self._needed_outputs is not None and entry_key in context.request.state:
            self._has_output = decode_flags(context.request.state[entry_key])

    def split_mask(self, predict_choices: PredictChoices, ended_indices: list[int]) -> list[BoolArray] | None:
        """Return `needed_outputs` for each input. The inputs at `ended_indices` ended before the saved state."""
        if self._needed_outputs is None:
            return None
        parts = [np.zeros(0, np.int64)]
        start = 0
        for flags in np.split(self._has_output, np.flatnonzero(~self._has_output)):
            output_count = int(flags.sum())
            if start >= self._has_output.sum():
                break
            # The additional choice is the attempt that found the end of an input.
            choices = predict_choices(range(start, start + output_count + 1), ended_indices)
            parts.append(choices[:output_count])
            if len(choices) <= output_count:
                break
            ended_indices = [*ended_indices, int(choices[-1])]
            start += output_count
        choices = np.concatenate(parts)[: len(self._needed_outputs)]
        is_needed = self._needed_outputs[: len(choices)]
        return [is_needed[choices == input_index] for input_index in range(self._input_count)]

    def record_end(self) -> None:
        """Record that the chosen input had no more samples."""
        self._attempt_count += 1

    def record_outputs(self, outputs: Chunk) -> Chunk:
        """Return `outputs`, the merge's next chunk, with the log's entry in each state."""
        if self._needed_outputs is None:
            return outputs
        start = self._attempt_count
        self._attempt_count += len(outputs)
        return self._log.add_outputs(outputs, start, np.arange(start, self._attempt_count))
