"""A compact set of hashes, for detecting duplicate WebDataset keys (`__key__`) in a tar file."""

import numpy as np

from pipeline.extension import IntArray


class HashSet:
    """A set of 64-bit hashes, at 8 bytes each: sorted arrays, each at least twice as long as the next."""

    def __init__(self) -> None:
        self._levels: list[IntArray] = []

    def add_hashes(self, hashes: IntArray) -> list[int]:
        """Add `hashes` in order, and return the indices of those that were already in the set."""
        new_level, first_indices = np.unique(hashes, return_index=True)
        is_duplicate = np.ones(len(hashes), bool)
        is_duplicate[first_indices] = False
        for level in self._levels:
            is_duplicate[first_indices] |= level.take(level.searchsorted(new_level), mode="clip") == new_level
        while self._levels and len(self._levels[-1]) < 2 * len(new_level):
            new_level = np.concatenate([self._levels.pop(), new_level])
            new_level.sort(kind="stable")
        self._levels.append(new_level)
        return np.flatnonzero(is_duplicate).tolist()
