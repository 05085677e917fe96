"""Storage for `(tag, sample)` pairs, which lets a stage order the samples by their tags alone."""

from itertools import accumulate, chain
from typing import Any

import numpy as np

from pipeline.extension import (
    BoolArray,
    Buffer,
    ColumnOutput,
    Columns,
    IntArray,
    Samples,
    SourceRows,
    copy_sample,
)
from stages.collation.sample_pool import SamplePool, extend_array
from stages.transforms.tagged_rows import split_tags


class TaggedPool:
    """Stores each sample and its ordinal (its index in the input stream) at a free index."""

    def __init__(self) -> None:
        self._pool = SamplePool()
        self._ordinals = np.empty(0, np.int64)
        self._is_source_data = np.empty(0, bool)  # whether each sample's defensive copy is still deferred

    def put_samples(self, ordinals: IntArray, tagged_samples: Samples) -> tuple[list[Any], list[int]]:
        """Store the samples of `tagged_samples`, and return their tags and their indices."""
        tags, samples = split_tags(tagged_samples)
        indices = self._pool.put_samples(samples.originals if isinstance(samples, SourceRows) else samples)
        if len(self._ordinals) < self._pool.capacity:
            self._ordinals = extend_array(self._ordinals, self._pool.capacity)
            self._is_source_data = extend_array(self._is_source_data, self._pool.capacity)
        self._ordinals[indices] = ordinals
        self._is_source_data[indices] = isinstance(samples, SourceRows)
        return tags, indices.tolist()

    def pop_samples(self, indices: list[int]) -> ColumnOutput:
        """Remove and return the samples at `indices`, in that order."""
        index_array = np.fromiter(indices, np.int64, len(indices))
        samples = self._pool.pop_samples(index_array)
        if isinstance(samples, list):  # the pool's columns are copies
            samples = _protect_source_data(samples, self._is_source_data[index_array])
        return ColumnOutput(self._ordinals[index_array], samples)

    def pop_groups(self, groups: list[list[int]]) -> ColumnOutput:
        """Remove and return the samples at the indices in `groups`, as one batch for each group."""
        ordinals, samples, _ = self.pop_samples(list(chain.from_iterable(groups)))
        return ColumnOutput(ordinals, samples, list(accumulate(map(len, groups))))


def _protect_source_data(samples: list[Any], is_source_data: BoolArray) -> Samples:
    """Return `samples` as `SourceRows` if a source owns them all, and else with copies of those that it owns."""
    if samples and is_source_data.all():
        return SourceRows(samples)
    for row in np.flatnonzero(is_source_data).tolist():
        samples[row] = copy_sample(samples[row])
    return samples


class TaggedBuffer(Buffer):
    """A buffer whose inputs are `(tag, sample)`. It keeps the samples in `pool`."""

    def __init__(self) -> None:
        self.pool = TaggedPool()

    def add_samples(self, ordinals: IntArray, samples: Samples) -> ColumnOutput:
        raise NotImplementedError

    def add_columns(self, ordinals: IntArray, columns: Columns) -> ColumnOutput:
        return self.add_samples(ordinals, columns)
