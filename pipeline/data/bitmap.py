"""A sequence of flags that takes one bit for each, with rank and select queries."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from pipeline.data.keys import BoolArray, HashArray, IntArray

_WORD_BITS = 64
# A multiple of `_WORD_BITS`, and small enough for temporary arrays to stay in the CPU cache.
_BLOCK_SIZE = 2**15


def iter_block_ranges(size: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of consecutive blocks of `range(size)`. Each start is a multiple of 64."""
    for start in range(0, size, _BLOCK_SIZE):
        yield start, min(start + _BLOCK_SIZE, size)


class Bitmap:
    """`size` immutable flags. `make_mask(start, stop)` returns their values, one block at a time."""

    def __init__(self, size: int, make_mask: Callable[[int, int], BoolArray]) -> None:
        self._size = size
        self._words: HashArray = np.zeros(size // _WORD_BITS + 1, "<u8")
        for start, stop in iter_block_ranges(size):
            packed = np.packbits(make_mask(start, stop), bitorder="little")
            self._words.view(np.uint8)[start // 8 :][: len(packed)] = packed
        # The number of true flags before each word, and then their total.
        self._ranks = np.zeros(len(self._words) + 1, np.min_scalar_type(size))
        np.bitwise_count(self._words, out=self._ranks[1:])
        self._ranks.cumsum(out=self._ranks)

    def __len__(self) -> int:
        return self._size

    def unpack_mask(self, start: int, stop: int) -> BoolArray:
        """Return the flags from `start` to `stop`."""
        packed = self._words.view(np.uint8)[start // 8 : stop // 8 + 1]
        return np.unpackbits(packed, bitorder="little")[start % 8 :][: stop - start].view(bool)

    def slice(self, start: int, stop: int) -> Bitmap:
        """Return a copy of the flags from `start` to `stop`."""
        return Bitmap(stop - start, lambda first, end: self.unpack_mask(start + first, start + end))

    def count_before(self, indices: IntArray) -> IntArray:
        """Return the number of true flags before each of `indices`, which may be `len(self)`."""
        word_indices, bit_indices = np.divmod(indices, _WORD_BITS)
        low_bits = self._words[word_indices] & ((1 << bit_indices.astype(np.uint64)) - 1)
        counts: IntArray = self._ranks[word_indices].astype(np.int64) + np.bitwise_count(low_bits)
        return counts

    def make_selector(self) -> Callable[[IntArray], IntArray]:
        """Return a function that maps each n to the index of true flag number n.

        It takes constant time if the true flags are spread evenly.
        """
        true_count = int(self._ranks[-1])
        stride = true_count // len(self._words) + 1
        # The word of every `stride`-th true flag. A binary search for each query would miss the CPU cache often.
        first_words = np.empty(-(-true_count // stride), np.min_scalar_type(len(self._words)))
        for start, stop in iter_block_ranges(len(first_words)):
            sampled_ranks = (np.arange(start, stop) * stride).astype(self._ranks.dtype)
            first_words[start:stop] = self._ranks.searchsorted(sampled_ranks, "right") - 1
        end_ranks = self._ranks[1:]

        def select_indices(ranks: IntArray) -> IntArray:
            word_indices = first_words[ranks // stride].astype(np.int64)
            rows = np.flatnonzero(end_ranks[word_indices] <= ranks)
            while len(rows):
                word_indices[rows] += 1
                rows = rows[end_ranks[word_indices[rows]] <= ranks[rows]]
            ranks_in_word = (ranks - self._ranks[word_indices]).astype(np.uint8)
            return word_indices * _WORD_BITS + _select_bits(self._words[word_indices], ranks_in_word)

        return select_indices


def _select_bits(words: HashArray, ranks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the index of set bit number `ranks[i]` in each `words[i]`, by binary search."""
    bit_indices = np.zeros(len(words), np.uint8)
    for width in (32, 16, 8, 4, 2, 1):
        low_counts = np.bitwise_count(words & (2**width - 1))
        is_high = ranks >= low_counts
        shifts = is_high * np.uint8(width)
        ranks = ranks - is_high * low_counts
        words = words >> shifts
        bit_indices += shifts
    return bit_indices
