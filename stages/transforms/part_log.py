"""The number of parts of each input of `flat_map`, for a later buffer to resume without computing all inputs again.

The log has a 1 for each part, and a 0 at the end of each input. See `pipeline/runtime/elision.py`.
"""

import numpy as np

from pipeline.extension import (
    ELIDED_SAMPLE,
    BoolArray,
    Chunk,
    DropLog,
    IntArray,
    StageContext,
    StateFn,
    decode_flags,
    is_elided,
)


class PartLog:
    """One pass of `flat_map`."""

    def __init__(self, context: StageContext) -> None:
        entry_key = f"{context.state_key}:parts"
        self._log = DropLog(entry_key)
        self._is_mid_input = bool(context.get_saved_state({}))
        self._input_count = 0
        self._saved_counts = np.zeros(0, np.int64)  # for each input that is replayed to its end
        if entry_key in context.request.state:
            input_ends = np.flatnonzero(~decode_flags(context.request.state[entry_key]))
            self._saved_counts = np.diff(input_ends, prepend=-1) - 1

    def find_needed_inputs(self, needed_outputs: BoolArray) -> BoolArray:
        """Return whether each input has a part among `needed_outputs`."""
        bounds = np.append(0, self._saved_counts.cumsum())
        needed_totals = np.append(0, needed_outputs.cumsum())[bounds[bounds <= len(needed_outputs)]]
        needed_inputs: BoolArray = np.diff(needed_totals) > 0
        needed_inputs[:1] |= self._is_mid_input  # its saved count lacks the parts that were delivered
        return needed_inputs

    def expand_elided_inputs(self, chunk: Chunk) -> Chunk:
        """Return `chunk`, the next inputs, with a list of placeholders for each one that was elided."""
        counts = self._saved_counts[self._input_count : self._input_count + len(chunk)].tolist()
        if not counts:
            return chunk
        part_lists = list(chunk.samples)
        for row, count in enumerate(counts):
            if is_elided(part_lists[row]):
                part_lists[row] = [ELIDED_SAMPLE] * count
        return Chunk(chunk.keys, part_lists, chunk.get_state_at, chunk.nbytes)

    def record_parts(self, get_state_at: StateFn, input_count: int, input_indices: IntArray) -> StateFn:
        """Log the next `input_count` inputs, and add the log's entry to the states of their parts.

        Part `i` belongs to the input `input_indices[i]` among them.
        """
        self._input_count += input_count
        flag_indices = input_indices + np.arange(len(input_indices))
        flags = np.zeros(input_count + len(input_indices), np.uint8)
        flags[flag_indices] = 1
        make_entry = self._log.add_flags(flags)
        # The state after the last part resumes at the next input.
        flag_indices = np.append(flag_indices, flag_indices[-1:] + 2)
        return lambda offset: get_state_at(offset) | make_entry(int(flag_indices[offset]))
