"""Seeding, saving and restoring the global random number generators of `random`, numpy and torch."""

import pickle
import random
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.data.keys import splitmix64
from pipeline.workers.call_timeout import suspend_call_timeout
from pipeline.workers.captured_rngs import CapturedRng, seed_captured_rngs
from pipeline.workers.rng_states import Rng, are_states_equal, get_global_rngs, get_torch_rng, save_states
from pipeline.workers.rng_switcher import get_current_rng_context
from pipeline.workers.snapshot.import_hooks import call_after_import

# The state of `random`, numpy's state words, numpy's other fields, and torch's state if torch is imported.
type RngState = tuple[tuple[Any, ...], bytes, tuple[Any, ...], bytes | None]
type TwisterState = tuple[tuple[Any, ...], bytes]

# `random` and `numpy.random` are Mersenne Twisters. Each state word is the high half of seed * multiplier.
_STATE_WORD_COUNT = 624
# Keeps seed 0 from giving the all-zero state, which generates only zeros.
_SEED_XOR_CONSTANT = 0x9E3779B97F4A7C15
_PYTHON_STATE_VERSION = 3

_is_worker_process = False
_latest_seed: int | None = None  # in a pipeline's worker, that of the current call


class _MersenneTwisterSeeder:
    """Expands a seed into both Mersenne Twister states, in a buffer that is reused between calls.

    Most of the time goes to creating the Python integers that `setstate` and `set_state` read. Given an
    array or a memoryview instead of a list, `set_state` is slower.
    """

    def __init__(self) -> None:
        multipliers = splitmix64(np.arange(2 * _STATE_WORD_COUNT), 0) | np.uint64(1)
        # The buffer has numpy's words, Python's words, and Python's position, which follows them in its state.
        self._multipliers = np.roll(multipliers, _STATE_WORD_COUNT)
        self._buffer = np.full(2 * _STATE_WORD_COUNT + 1, _STATE_WORD_COUNT << 32, "<u8")
        self._products = self._buffer[:-1]
        self._numpy_words = self._buffer[:_STATE_WORD_COUNT].view("<u4")[1::2]
        self._python_bytes = self._buffer[_STATE_WORD_COUNT:].data
        self._python_layout = struct.Struct("<" + "4xI" * (_STATE_WORD_COUNT + 1))

    def seed_generators(self, seed: int) -> None:
        np.multiply(self._multipliers, seed ^ _SEED_XOR_CONSTANT, self._products)
        random.setstate((_PYTHON_STATE_VERSION, self._python_layout.unpack(self._python_bytes), None))
        if type(np.random.get_bit_generator()) is not np.random.MT19937:
            np.random.seed(seed)
            return
        state: Any = ("MT19937", self._numpy_words.tolist(), _STATE_WORD_COUNT)
        np.random.set_state(state)


class TwisterDrawDetector:
    """Detects draws (calls) from `random` and `numpy.random`, by advancing a private copy of each in step.

    Comparing one output of each takes a hundredth of the time that comparing their states does.
    """

    def __init__(self) -> None:
        self._python_rng = random.Random()
        self._numpy_rng = np.random.RandomState()

    def reset(self) -> None:
        """Make the copies equal to the global generators, by reseeding all of them if they differ."""
        if self.has_drawn():
            seed = self._python_rng.getrandbits(32)
            random.seed(seed)
            self._python_rng.seed(seed)
            np.random.seed(seed)
            self._numpy_rng.seed(seed)

    def has_drawn(self) -> bool:
        """Return whether other code has changed a global generator since `reset`."""
        return random.random() != self._python_rng.random() or np.random.random() != self._numpy_rng.random()


_twister_seeder = _MersenneTwisterSeeder()
# In a worker: the generators that the stages of the current task refer to.
_task_rngs: list[Rng] = []


def mark_worker_process() -> None:
    """Declare that this process is a worker, whose global generators may be reseeded."""
    global _is_worker_process
    if not _is_worker_process and "torch" not in sys.modules:
        call_after_import("torch", "seed", _seed_imported_torch)
    _is_worker_process = True


def _seed_imported_torch(torch: ModuleType) -> None:
    if _latest_seed is not None:
        torch.default_generator.manual_seed(_latest_seed)


def set_task_rngs(rngs: list[Rng]) -> None:
    """In a worker, make `watch_draws` include `rngs`."""
    _task_rngs[:] = rngs


def reseed_global_rngs(seed: int) -> None:
    """Seed `random`, `numpy.random` and, if it is imported, torch from a 64-bit `seed`."""
    _twister_seeder.seed_generators(seed)
    reseed_torch(seed)


def reseed_torch(seed: int) -> None:
    """Seed torch's global generator. If torch is not imported, a worker seeds it on import."""
    global _latest_seed
    _latest_seed = seed
    if generator := get_torch_rng():
        generator.manual_seed(seed)


def capture_twister_state() -> TwisterState:
    """Return the states of `random` and `numpy.random`, as a value that supports `==`."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def capture_rng_state() -> RngState:
    """Return the states of the global generators, as a value that supports `==`."""
    numpy_state: Any = np.random.get_state()
    torch_state = None
    if generator := get_torch_rng():
        torch_state = generator.get_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state


def restore_rng_state(state: RngState) -> None:
    """Set the global generators to a result of `capture_rng_state`."""
    python_state, numpy_words, numpy_fields, torch_state = state
    random.setstate(python_state)
    numpy_state: Any = ("MT19937", np.frombuffer(numpy_words, np.uint32), *numpy_fields)
    np.random.set_state(numpy_state)
    if torch_state:
        tensor = sys.modules["torch"].from_numpy(np.frombuffer(torch_state, np.uint8).copy())
        sys.modules["torch"].default_generator.set_state(tensor)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global generators on exit."""
    state = capture_rng_state()
    try:
        yield
    finally:
        restore_rng_state(state)


@contextmanager
def isolate_rng_state() -> Iterator[None]:
    """Run initialization inside a call of user code, with seed 0. In a worker it suspends the timeout."""
    if context := get_current_rng_context():
        with context.isolate().activate():
            yield
        return
    if not _is_worker_process:
        yield
        return
    global _latest_seed
    call_seed = _latest_seed
    has_torch = get_torch_rng() is not None
    try:
        with suspend_call_timeout(), preserve_rng_state():
            reseed_global_rngs(0)
            yield
    finally:
        _latest_seed = call_seed
        if not has_torch and call_seed is not None:  # torch had no state to preserve
            reseed_torch(call_seed)


def seed_private_rngs(captured_rngs: list[CapturedRng]) -> None:
    """Seed generators that only this thread uses from the current call's seed, if it has one."""
    if context := get_current_rng_context():
        seed_captured_rngs(captured_rngs, context.get_seed())
    elif _is_worker_process and _latest_seed is not None:
        seed_captured_rngs(captured_rngs, _latest_seed)


def watch_draws() -> Callable[[], bool]:
    """Return a function that tells whether user code has since drawn from a generator that the loader seeds."""
    if context := get_current_rng_context():
        return context.watch_draws()
    if not _is_worker_process:
        return lambda: False
    rngs = [*_task_rngs, *get_global_rngs()]
    states = save_states(rngs)

    def has_drawn() -> bool:
        if not are_states_equal(states, save_states(rngs)):
            return True
        torch_rng = get_torch_rng()
        if torch_rng is None or torch_rng in rngs:
            return False
        seeded_rng = type(torch_rng)().manual_seed(torch_rng.initial_seed())
        return not are_states_equal(save_states([seeded_rng]), save_states([torch_rng]))

    return has_drawn
