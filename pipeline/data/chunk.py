"""Chunks: the unit of data that stages pass to each other."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.columns import Columns, Samples, take_samples
from pipeline.data.keys import IntArray, Keys
from pipeline.data.state import StateFn, concat_state_fns, offset_state_fn, remap_state_fn

type ChunkStream = AsyncGenerator[Chunk]


@dataclass(slots=True)
class Chunk:
    """Consecutive samples with their keys and resume states. No stream yields an empty chunk.

    `keys` has a row (source, position, salt) for each sample. `items` holds the samples, and is None until a
    random-access source has loaded them. `get_state_at(i)` returns the state that resumes at sample `i`.
    """

    keys: Keys
    items: Samples | None
    get_state_at: StateFn
    nbytes: int = 0

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def samples(self) -> list[Any]:
        """The samples as a list. Columns are converted to rows on first use."""
        if not isinstance(self.items, list):
            assert self.items is not None
            self.items = list(self.items)
        return self.items

    def slice(self, start: int, stop: int | None = None) -> Chunk:
        keys = self.keys[start:stop]
        if len(keys) == len(self.keys):
            return self
        items = None
        if self.items is not None:
            items = self.items[start:stop]
        return Chunk(keys, items, offset_state_fn(self.get_state_at, start), self.estimate_nbytes(len(keys)))

    def take(self, rows: IntArray) -> Chunk:
        """Return the samples at the ascending indices `rows`."""
        if len(rows) == len(self.keys):
            return self
        items = None
        if self.items is not None:
            items = take_samples(self.items, rows)
        get_state_at = remap_state_fn(self.get_state_at, rows + 1)
        return Chunk(self.keys[rows], items, get_state_at, self.estimate_nbytes(len(rows)))

    def estimate_nbytes(self, sample_count: int) -> int:
        return self.nbytes * sample_count // len(self.keys)

    def with_state_fn(self, get_state_at: StateFn) -> Chunk:
        return Chunk(self.keys, self.items, get_state_at, self.nbytes)

    def without_items(self) -> Chunk:
        """Return the keys and states alone, which keep no sample in memory."""
        return Chunk(self.keys, None, self.get_state_at, self.nbytes)


class GroupedChunk(NamedTuple):
    """A chunk of complete groups, such as uncollated batches. Group `i` ends before sample `ends[i]`."""

    chunk: Chunk
    ends: list[int]


def concat_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Return consecutive chunks of one stream as one chunk."""
    if len(chunks) == 1:
        return chunks[0]
    keys = np.concatenate([chunk.keys for chunk in chunks])
    items = concat_samples([chunk.items for chunk in chunks if chunk.items is not None])
    starts = list(accumulate(map(len, chunks), initial=0))
    get_state_at = concat_state_fns([chunk.get_state_at for chunk in chunks], starts)
    return Chunk(keys, items, get_state_at, sum(chunk.nbytes for chunk in chunks))


def concat_samples(parts: list[Samples]) -> Samples | None:
    """Return the samples of all `parts`, as columns if possible, or None if there are no parts."""
    if not parts:
        return None
    if isinstance(parts[0], Columns):
        columns = parts[0].concat(parts[1:])
        if columns is not None:
            return columns
    samples: list[Any] = []
    for part in parts:
        samples.extend(part)  # copies a list in one step, unlike `chain`
    return samples
