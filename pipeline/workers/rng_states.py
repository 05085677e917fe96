"""One interface to the random number generators of `random`, numpy and torch."""

import ctypes
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

type Rng = Any  # an instance of one of `get_rng_types()`
type SavedStates = list[tuple[Rng, Any]]


def get_rng_types() -> tuple[type, ...]:
    """Return the generator classes of the libraries that are imported."""
    rng_types: tuple[type, ...] = (random.Random,)
    if bit_generator_class := getattr(sys.modules.get("numpy.random"), "BitGenerator", None):
        rng_types += (bit_generator_class, np.random.Generator, np.random.RandomState)
    if torch_class := getattr(sys.modules.get("torch"), "Generator", None):
        rng_types += (torch_class,)
    return rng_types


def get_torch_rng() -> Rng | None:
    """Return torch's global CPU generator, or None if torch is not imported."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def get_global_rngs() -> list[Rng]:
    """Return the generators behind the functions of `random`, `numpy.random` and, if imported, torch."""
    methods: tuple[Any, ...] = (random.getstate, np.random.get_state)
    rngs = [method.__self__ for method in methods]
    if torch_rng := get_torch_rng():
        rngs.append(torch_rng)
    return rngs


def save_states(rngs: Iterable[Rng]) -> SavedStates:
    """Return each of `rngs` with its current state."""
    return [(rng, _get_state(rng)) for rng in rngs]


def restore_states(states: SavedStates) -> None:
    """Set each generator in a result of `save_states` to its saved state."""
    for rng, state in states:
        _set_state(rng, state)


def are_states_equal(first: SavedStates, second: SavedStates) -> bool:
    """Return whether the generators in `first` have the same states in `second`, which may be longer."""
    pairs = zip(first, second, strict=False)
    return all(_make_comparable(state) == _make_comparable(other) for (_, state), (_, other) in pairs)


def read_fingerprint(rng: Rng) -> bytes:
    """Return bytes that change with each draw from `rng`, which is one of `get_global_rngs()`."""
    if isinstance(rng, np.random.RandomState):
        rng = np.random.get_bit_generator()
    elif not isinstance(rng, random.Random):
        state = rng.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)  # `numpy()` takes twice as long
    # The state is stored in the object. Copying its memory is over 10 times as fast as `_get_state`.
    header_bytes = object.__basicsize__
    return ctypes.string_at(id(rng) + header_bytes, type(rng).__basicsize__ - header_bytes)


def seed_rng(rng: Rng, seed: int) -> None:
    """Put `rng` in a state that depends only on its type and the 64-bit `seed`."""
    if isinstance(rng, random.Random):
        rng.seed(seed)
    elif isinstance(rng, np.random.Generator):
        seed_rng(rng.bit_generator, seed)
    elif isinstance(rng, np.random.BitGenerator):
        rng.state = type(rng)(seed).state
    elif isinstance(rng, np.random.RandomState):
        rng.seed([seed & 0xFFFFFFFF, seed >> 32])
    else:
        rng.manual_seed(seed)


def _get_state(rng: Rng) -> object:
    if isinstance(rng, random.Random):
        return rng.getstate()
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    if isinstance(rng, np.random.BitGenerator):
        return rng.state
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    return rng.get_state()


def _set_state(rng: Rng, state: Any) -> None:
    if isinstance(rng, random.Random):
        rng.setstate(state)
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, np.random.BitGenerator):
        rng.state = state
    else:
        rng.set_state(state)


def _make_comparable(state: Any) -> object:
    if isinstance(state, dict):  # numpy's, which may contain arrays
        return pickle.dumps(state)
    if hasattr(state, "numpy"):  # torch's
        return state.numpy().tobytes()
    return state
