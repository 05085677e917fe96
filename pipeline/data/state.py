"""Resume states, and the functions that compute them lazily."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.keys import IntArray

# JSON with one entry for each stateful stage. A missing entry means that the stage is at its start.
type State = dict[str, Any]
# Maps an offset in a chunk to the state from which the stream continues with that sample. It is cheap to
# create, runs only when a state is saved, may run on any thread, and never refers to samples.
type StateFn = Callable[[int], State]


@dataclass(slots=True)
class _OffsetStateFn:
    get_state_at: StateFn
    start: int

    def __call__(self, offset: int) -> State:
        return self.get_state_at(self.start + offset)


def offset_state_fn(get_state_at: StateFn, start: int) -> StateFn:
    """Return the state function of the samples from offset `start` on."""
    if isinstance(get_state_at, _OffsetStateFn):
        # Flattened, so that repeated slicing builds no call chain.
        return _OffsetStateFn(get_state_at.get_state_at, get_state_at.start + start)
    return _OffsetStateFn(get_state_at, start)


def remap_state_fn(get_state_at: StateFn, ends: Sequence[int] | IntArray, start: int = 0) -> StateFn:
    """Return the state function of outputs, where output `i` has consumed the inputs before `ends[i]`."""

    def get_output_state_at(offset: int) -> State:
        if offset == 0:
            return get_state_at(start)
        return get_state_at(int(ends[offset - 1]))

    return get_output_state_at


def concat_state_fns(state_fns: Sequence[StateFn], starts: Sequence[int]) -> StateFn:
    """Return the state function of consecutive chunks, where chunk `i` begins at offset `starts[i]`."""

    def get_state_at(offset: int) -> State:
        index = max(bisect_left(starts, offset) - 1, 0)
        return state_fns[index](offset - starts[index])

    return get_state_at


def with_counter(state_key: str, start: int, get_state_at: StateFn | None = None) -> StateFn:
    """Return a state function whose entry `state_key` counts samples, from `start` at offset 0."""
    if get_state_at is None:
        return lambda offset: {state_key: start + offset}
    return lambda offset: get_state_at(offset) | {state_key: start + offset}


def with_entries(entries: State, get_state_at: StateFn) -> StateFn:
    """Return `get_state_at` with `entries` added at every offset."""
    return lambda offset: get_state_at(offset) | entries
