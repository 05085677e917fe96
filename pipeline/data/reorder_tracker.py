"""Checkpoint states for a stage that emits its inputs in a different order.

The stage's state consists of the upstream state at the oldest input that it still holds, and the set of
later inputs that it holds. On resume the upstream replays from that input, and the tracker drops the
inputs that were already emitted. A stage therefore resumes exactly if receiving its held inputs again
rebuilds its internal state.

An ordinal is an input's index in arrival order. To release an input is to emit it. The saved entry has these fields:

- "first": the ordinal of the oldest held input.
- "reach": one more than the highest released ordinal.
- "held": the held ordinals below "reach", as offsets from "first".
- "done": with `by_key`, and instead of the others, the key hashes of the inputs released after the oldest.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.data.chunk import Chunk
from pipeline.data.keys import BoolArray, HashArray, IntArray, Keys, hash_keys
from pipeline.data.skip_journal import make_frontier_entry
from pipeline.data.state import State, StateFn

_NOT_RELEASED = np.iinfo(np.int64).max
_MIN_LOG_CAPACITY = 256


@dataclass(slots=True)
class _InputLog:
    """One row for each input, sorted by ordinal.

    Rows are only appended and marked as released, so a `StateFn` that was created earlier stays valid.
    """

    ordinals: IntArray
    keys: Keys
    release_numbers: IntArray  # n for the n-th release, 0 if released before the resume, or _NOT_RELEASED
    chunk_starts: list[int]  # the first ordinal of each input chunk
    chunk_state_fns: list[StateFn]
    released_end: int  # one more than the highest ordinal that was released before this log was created
    row_count: int

    def get_state_after(self, ordinal: int) -> State:
        """Return the upstream's state after the input `ordinal`."""
        chunk_index = bisect_right(self.chunk_starts, ordinal) - 1
        return self.chunk_state_fns[chunk_index](ordinal + 1 - self.chunk_starts[chunk_index])


def make_replay_mask(saved: dict[str, Any]) -> BoolArray:
    """Return whether each input is held, from "first" up to "reach" of the entry `saved`."""
    is_held = np.zeros(max(saved.get("reach", 0) - saved.get("first", 0), 0), bool)
    is_held[saved.get("held", [])] = True
    return is_held


class ReorderTracker:
    """Assigns ordinals to a stage's inputs, and computes the state after each release of an input.

    With `by_key`, the state lists the sample keys of the released inputs, so the input order may differ after a resume.
    """

    def __init__(self, name: str, state: State, *, by_key: bool = False, stage_key: str = "") -> None:
        saved = state.get(name, {})
        self._stage_key = stage_key or name
        self._name = name
        self._by_key = by_key
        self._next_ordinal: int = saved.get("first", 0)
        self._replay_end: int = saved.get("reach", 0)
        self._replay_held_ordinals = np.array(saved.get("held", []), np.int64) + self._next_ordinal
        self._hashes_to_skip: HashArray = np.array(saved.get("done", []), np.uint64)
        self._release_count = 0
        empty = np.empty(0, np.int64)
        self._log = _InputLog(empty, np.empty((0, 3), np.int64), empty, [], [], self._replay_end, 0)

    @property
    def is_replaying(self) -> bool:
        """Whether the next input precedes one that was released before the resume."""
        return self._next_ordinal < self._replay_end

    def admit(self, chunk: Chunk) -> tuple[Chunk, IntArray]:
        """Record `chunk`. Return its samples that were not released before the resume, and their ordinals."""
        sample_count = len(chunk)
        if self._log.row_count + sample_count > len(self._log.ordinals):
            self._compact_log(sample_count)
        log = self._log
        ordinals = np.arange(self._next_ordinal, self._next_ordinal + sample_count)
        rows = slice(log.row_count, log.row_count + sample_count)
        log.ordinals[rows] = ordinals
        log.keys[rows] = chunk.keys
        log.release_numbers[rows] = _NOT_RELEASED
        log.chunk_state_fns.append(chunk.get_state_at)
        log.chunk_starts.append(self._next_ordinal)
        log.row_count += sample_count
        self._next_ordinal += sample_count

        if len(self._hashes_to_skip):
            hashes = hash_keys(chunk.keys)
            is_pending = ~np.isin(hashes, self._hashes_to_skip)
            self._hashes_to_skip = np.setdiff1d(self._hashes_to_skip, hashes)
        elif ordinals[0] < self._replay_end:
            is_pending = ordinals >= self._replay_end
            start, stop = self._replay_held_ordinals.searchsorted([ordinals[0], self._next_ordinal])
            is_pending[self._replay_held_ordinals[start:stop] - ordinals[0]] = True
        else:
            return chunk, ordinals
        log.release_numbers[rows][~is_pending] = 0
        return chunk.take(np.flatnonzero(is_pending)), ordinals[is_pending]

    def release(self, ordinals: IntArray | list[int]) -> tuple[Keys, StateFn]:
        """Mark `ordinals` as emitted, in that order. Return their keys and the output chunk's `StateFn`."""
        # The state is computed later, so it must use the values that these attributes have now.
        log = self._log
        row_count = log.row_count
        prior_release_count = self._release_count
        next_ordinal = self._next_ordinal
        hashes_to_skip = self._hashes_to_skip
        replay_held = self._replay_held_ordinals
        name = self._name
        stage_key = self._stage_key
        by_key = self._by_key

        rows = log.ordinals[:row_count].searchsorted(ordinals)
        self._release_count += len(rows)
        log.release_numbers[rows] = np.arange(prior_release_count + 1, self._release_count + 1)

        def get_state_at(index: int) -> State:
            logged = log.ordinals[:row_count]
            is_released = log.release_numbers[:row_count] <= prior_release_count + index
            held = logged[~is_released]
            oldest = int(held[0]) if len(held) else next_ordinal
            chunk_index = bisect_right(log.chunk_starts, min(oldest, next_ordinal - 1)) - 1
            upstream_state = log.chunk_state_fns[chunk_index](oldest - log.chunk_starts[chunk_index])
            released_end = max(log.released_end, int(logged[is_released].max(initial=-1)) + 1)
            frontier = min(released_end, next_ordinal)  # a resume replays the inputs before this ordinal
            get_frontier_state = upstream_state.copy
            if frontier > oldest:
                get_frontier_state = partial(log.get_state_after, frontier - 1)
            get_lookahead_state = partial(log.get_state_after, next_ordinal - 1)
            state = upstream_state | make_frontier_entry(stage_key, get_frontier_state, get_lookahead_state)
            if by_key:
                hashes = hash_keys(log.keys[:row_count][is_released & (logged > oldest)])
                return state | {name: {"done": sorted([*hashes.tolist(), *hashes_to_skip.tolist()])}}
            not_replayed = replay_held[replay_held >= next_ordinal]
            offsets = np.append(held[held < released_end], not_replayed) - oldest
            return state | {name: {"first": oldest, "reach": released_end, "held": offsets.tolist()}}

        return log.keys.take(rows, 0), get_state_at

    def _compact_log(self, new_row_count: int) -> None:
        """Start a new log with only the rows that later states need, and capacity for `new_row_count` more."""
        old_log = self._log
        logged = old_log.ordinals[: old_log.row_count]
        is_held = old_log.release_numbers[: old_log.row_count] == _NOT_RELEASED
        # With `by_key`, a state lists the released rows after the oldest held one.
        is_needed = np.logical_or.accumulate(is_held) if self._by_key else is_held
        rows = np.flatnonzero(is_needed)
        capacity = 2 * (len(rows) + new_row_count) + _MIN_LOG_CAPACITY
        released_end = max(old_log.released_end, int(logged[~is_held].max(initial=-1)) + 1)
        # States refer to the chunks of the held inputs and of the last released one.
        chunk_ends = np.searchsorted(
            old_log.chunk_starts, np.append(logged[is_held], released_end - 1), "right"
        )
        chunk_indices = (np.unique(chunk_ends[chunk_ends > 0]) - 1).tolist()
        log = _InputLog(
            ordinals=np.empty(capacity, np.int64),
            keys=np.empty((capacity, 3), np.int64),
            release_numbers=np.empty(capacity, np.int64),
            chunk_starts=[old_log.chunk_starts[index] for index in chunk_indices],
            chunk_state_fns=[old_log.chunk_state_fns[index] for index in chunk_indices],
            released_end=released_end,
            row_count=len(rows),
        )
        log.ordinals[: len(rows)] = old_log.ordinals[rows]
        log.keys[: len(rows)] = old_log.keys.take(rows, 0)
        log.release_numbers[: len(rows)] = old_log.release_numbers[rows]
        self._log = log
