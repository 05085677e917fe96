"""Sample keys, which identify samples and determine all of their randomness.

A key is a row of three integers: the source, the position in that source, and a salt that
distinguishes the uses of one position (each `repeat` pass, each pick in sampling with replacement, each
output of `flat_map`).

The hashes are implemented here, not taken from numpy's generators, whose streams may change
between releases: a checkpoint must select the same samples after an upgrade.
"""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool_]
type IntArray = NDArray[np.int64]
type HashArray = NDArray[np.uint64]
type Keys = NDArray[np.int64]

SOURCE, POSITION, SALT = range(3)
_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def hash_values(*parts: int | str) -> int:
    """Return a 64-bit hash of `parts` that is the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


def splitmix64(numbers: IntArray | HashArray, seed: int | HashArray) -> HashArray:
    """Return output n of the SplitMix64 generator seeded with `seed`, for each n in `numbers`."""
    state: HashArray = (
        numbers.view(np.uint64) * _SPLITMIX_INCREMENT + np.asarray(seed, np.uint64) + _SPLITMIX_INCREMENT
    )
    state ^= state >> 30
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> 27
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> 31
    return state


def draw_uniform(numbers: IntArray | HashArray, seed: int) -> NDArray[np.float64]:
    """Return a uniform value in [0, 1) for each of `numbers`, determined by that number and `seed`."""
    return (splitmix64(numbers, seed) >> 11) * 2.0**-53


def make_key_range(source: int, start: int, stop: int) -> Keys:
    """Return the keys of the positions `range(start, stop)` in `source`."""
    keys = np.zeros((stop - start, 3), np.int64)
    keys[:, SOURCE] = source
    keys[:, POSITION] = np.arange(start, stop)
    return keys


def with_positions(keys: Keys, positions: IntArray) -> Keys:
    """Return a copy of `keys` with `positions` in the position column."""
    keys = keys.copy()
    keys[:, POSITION] = positions
    return keys


def salt_keys(keys: Keys, numbers: IntArray) -> Keys:
    """Return a copy of `keys` with each salt mixed with the corresponding element of `numbers`."""
    keys = keys.copy()
    keys[:, SALT] = splitmix64(numbers, keys[:, SALT].view(np.uint64)).view(np.int64)
    return keys


def hash_keys(keys: Keys, seed: int = 0) -> HashArray:
    """Return a 64-bit hash of each key and `seed`."""
    return splitmix64(keys[:, SALT], splitmix64(keys[:, POSITION], splitmix64(keys[:, SOURCE], seed)))
