"""Which inputs an `@stage` generator had read when it produced each output.

The last such input is the output's "frontier". A resume must replay the same inputs up to it, even if other
samples fail this time. See `data/skip_journal.py`.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from pipeline.data.chunk import Chunk
from pipeline.data.keys import POSITION
from pipeline.data.skip_journal import make_frontier_entry
from pipeline.data.state import State
from pipeline.runtime.context import RuntimeContext


class _Entry(NamedTuple):
    output_count: int
    get_state: Callable[[], State]  # after the last input that was read with that many outputs


class FrontierLog:
    """The generator's event loop adds inputs, and the engine's thread adds frontiers to its outputs."""

    def __init__(self, context: RuntimeContext) -> None:
        self._state_key = context.state_key
        # The outputs that a resume discards share one entry.
        self._min_output_count: int = context.get_saved_state() - 1
        self._entries: deque[_Entry] = deque()
        self._last_added_count = -1
        self._last_used_entry = _Entry(-1, dict)

    def add_input(self, output_count: int, inputs: Chunk, row: int) -> None:
        output_count = max(output_count, self._min_output_count)
        entry = _Entry(output_count, partial(inputs.get_state_at, row + 1))
        if output_count == self._last_added_count:
            self._entries[-1] = entry
        else:
            self._entries.append(entry)
        self._last_added_count = output_count

    def add_frontiers(self, outputs: Chunk) -> Chunk:
        start = int(outputs.keys[0, POSITION])
        entries = [self._last_used_entry]
        while self._entries and self._entries[0].output_count < start + len(outputs):
            entries.append(self._entries.popleft())
        self._last_used_entry = entries[-1]
        get_state_at = outputs.get_state_at
        state_key = self._state_key

        def get_state_with_frontier_at(offset: int) -> State:
            entry = entries[bisect_left(entries, start + offset, key=attrgetter("output_count")) - 1]
            return get_state_at(offset) | make_frontier_entry(state_key, entry.get_state)

        return outputs.with_state_fn(get_state_with_frontier_at)
