"""Stream lengths, and the lazily computed order in which a random-access source is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from pipeline.data.keys import POSITION, HashArray, IntArray, Keys, hash_values, splitmix64, with_positions

INFINITE_LENGTH = 2**62
# Up to this size a permutation is a lookup table. Above it, a cipher needs constant memory and resume time.
_MAX_TABLE_SIZE = 2**18
_FEISTEL_ROUND_COUNT = 6


@dataclass(frozen=True)
class Length:
    """A stream's length. `sizes` has one entry, or one for each rank after `shard(remainder="balance")`."""

    sizes: tuple[int, ...]
    rank: int = 0

    @property
    def local(self) -> int:
        """The length on this rank."""
        return self.sizes[self.rank]

    @staticmethod
    def total(lengths: Sequence[Length]) -> Length:
        """Return the sum of `lengths` for each rank. An unsharded length counts on every rank."""
        sharded = max(lengths, key=lambda length: len(length.sizes))
        rank_count = len(sharded.sizes)
        sizes = [length._broadcast_sizes(rank_count) for length in lengths]
        sums = tuple(min(sum(rank_sizes), INFINITE_LENGTH) for rank_sizes in zip(*sizes, strict=True))
        return Length(sums, sharded.rank)

    @property
    def is_infinite(self) -> bool:
        """Whether this is `INFINITE_LENGTH`, possibly divided by a batch size or a shard count."""
        return self.local >= INFINITE_LENGTH // 2**20

    def map_sizes(self, function: Callable[[int], int]) -> Length:
        """Return the length with `function` applied to each rank's size."""
        return Length(tuple(min(function(size), INFINITE_LENGTH) for size in self.sizes), self.rank)

    def _broadcast_sizes(self, rank_count: int) -> tuple[int, ...]:
        if len(self.sizes) == rank_count:
            return self.sizes
        return (self.local,) * rank_count


def keep_infinite_length(length: Length | None) -> Length | None:
    """Return the length after a stage that yields an unknown number of items, but ends only with its input."""
    if length is None or not length.is_infinite:
        return None
    return Length((INFINITE_LENGTH,))


@dataclass(frozen=True)
class KeyOrder:
    """A lazy sequence of sample keys (source, position, salt).

    `resolve_keys` takes keys whose position is an index into this sequence, and returns the keys at those indices.
    """

    length: Length
    resolve_keys: Callable[[Keys], Keys]

    def reindex(self, length: Length, map_positions: Callable[[IntArray], IntArray]) -> KeyOrder:
        """Return an order of `length` whose entry p is this order's entry `map_positions(p)`."""

        def resolve_keys(keys: Keys) -> Keys:
            return self.resolve_keys(with_positions(keys, map_positions(keys[:, POSITION])))

        return KeyOrder(length, resolve_keys)


def make_permutation(size: int, seed: int) -> Callable[[IntArray], IntArray]:
    """Return a vectorized pseudorandom bijection on `range(size)`, determined by `seed`."""
    if size > _MAX_TABLE_SIZE:
        return _make_feistel_permutation(size, seed)
    get_table = cache(lambda: _build_permutation_table(size, seed))
    return lambda positions: get_table()[positions]


@lru_cache(maxsize=2)  # the orders of all ranks share one table
def _build_permutation_table(size: int, seed: int) -> IntArray:
    """Return the positions in the order of their hashes."""
    positions = np.arange(size).view(np.uint64)
    hashes = splitmix64(positions, seed)
    # `sort` takes a third of the time of `argsort`, so each position replaces the low bits of its hash.
    position_mask = np.uint64(2 ** size.bit_length() - 1)
    entries: HashArray = np.sort(hashes & ~position_mask | positions)
    if ((entries[1:] ^ entries[:-1]) <= position_mask).any():  # the low bits decide the order of two hashes
        return np.argsort(hashes)
    entries &= position_mask
    return entries.view(np.int64)


def _make_feistel_permutation(size: int, seed: int) -> Callable[[IntArray], IntArray]:
    bit_count = (size - 1).bit_length()
    round_seeds = [hash_values(seed, round_index) for round_index in range(_FEISTEL_ROUND_COUNT)]

    def encrypt_positions(positions: IntArray) -> IntArray:
        """Apply a Feistel network, which permutes `range(2**bit_count)`."""
        blocks = positions.view(np.uint64)
        low_bit_count = bit_count // 2
        for round_seed in round_seeds:
            high_bit_count = bit_count - low_bit_count
            low_half = blocks & ((1 << low_bit_count) - 1)
            high_half = blocks >> low_bit_count
            round_output = splitmix64(low_half, round_seed) >> (64 - high_bit_count)
            blocks = (low_half << high_bit_count) | (high_half ^ round_output)
            low_bit_count = high_bit_count
        return blocks.view(np.int64)

    def permute_positions(positions: IntArray) -> IntArray:
        # Cycle walking: encrypt each result again until it is below `size`.
        result = encrypt_positions(positions)
        out_of_range = np.flatnonzero(result >= size)
        while len(out_of_range):
            result[out_of_range] = encrypt_positions(result[out_of_range])
            out_of_range = out_of_range[result[out_of_range] >= size]
        return result

    return permute_positions
