"""Giving a call of user code in the user's process the random numbers that it would get in a worker.

A draw is a call of a random number generator (RNG). `rng_switcher` intercepts draws from Python code. To find draws
from native code, a stage's first calls are probed: the RNG states are compared before and after each.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from pipeline.workers.captured_rngs import CapturedRng, seed_captured_rngs
from pipeline.workers.consumer_state import ConsumerState
from pipeline.workers.rng_states import SavedStates, are_states_equal, get_torch_rng, save_states
from pipeline.workers.rng_switcher import RngContext, rng_switcher, suspend_interception
from pipeline.workers.seeding import reseed_global_rngs, reseed_torch
from pipeline.workers.snapshot.user_code import get_package_name

_PROBED_CALL_COUNT = 8
_PROBED_DRAW_COUNT = 8  # in each of those calls, the states are compared between this many intercepted draws
# How long a call may reserve the RNGs (keep its states in them), which delays a consumer whose item is ready.
# Without a limit, a call that waits for that consumer would deadlock.
_PROBE_RESERVATION_SECONDS = 0.02
_NATIVE_DRAW_RESERVATION_SECONDS = 5.0
# These packages' draws choose a retry's delay or a request's id, so they do not make a stage's output random.
_NETWORK_PACKAGES = frozenset({
    "aiobotocore", "azure", "backoff", "botocore", "gcsfs", "google", "redis", "s3fs", "s3transfer", "stamina",
    "tenacity", "urllib3",
})  # fmt: skip


class UserCall(NamedTuple):
    """One call of user code. The generators are seeded once for each distinct `UserCall`."""

    seed: int
    captured_rngs: list[CapturedRng]
    identity: object = None  # distinguishes calls with the same seed, such as the attempts for one sample


@dataclass(slots=True)
class NativeDrawProbe:
    """Learns from a stage's first calls whether it draws in native code, which the hooks cannot intercept."""

    remaining_call_count: int = _PROBED_CALL_COUNT
    has_native_draws: bool = False


class InlineSeeder(RngContext):
    """Seeds the generators at the first draw of each call that `get_call` reports.

    A call that does not draw is not delayed.
    """

    consumer_state: ConsumerState

    def __init__(
        self,
        consumer_state: ConsumerState,
        epoch_number: int,
        captured_rngs: list[CapturedRng],
        get_call: Callable[[], UserCall],
        *,
        records_draws: bool = False,
    ) -> None:
        super().__init__(consumer_state, epoch_number, [captured.rng for captured in captured_rngs])
        self.get_call = get_call
        self.records_draws = records_draws  # this costs two copies of the states for each call that draws
        self._has_drawn = False
        self._probe: NativeDrawProbe | None = None  # set while the current call is probed
        self._probed_draw_count = 0
        self._probed_states: SavedStates = []  # after the latest intercepted draw, and empty during one
        self._seeded_call: UserCall | None = None
        self._seeded_states: SavedStates = []  # just after seeding, and saved only to detect draws
        self._is_torch_seeded = False
        self._is_draw_ignored = False  # `detect_draws` does not report the draw in progress
        self._replacement: tuple[UserCall, int] | None = None  # set by `replace_seed`

    def prepare_draw(self) -> None:
        if self._probe:
            self._compare_probed_states(self._probe)
        self._seed_call(saves_states=self.records_draws)
        if self.records_draws:
            self._is_draw_ignored = _is_network_library_draw() and not self._are_states_changed()

    def finish_draw(self) -> None:
        if self._is_draw_ignored and self._seeded_states:
            with suspend_interception():
                self._seeded_states = rng_switcher.save_shared_states()
        if self._probe and self._probed_draw_count < _PROBED_DRAW_COUNT:
            self._probed_draw_count += 1
            with suspend_interception():
                self._probed_states = rng_switcher.save_shared_states()

    def replace_seed(self, seed: int) -> None:
        """Use `seed` for the rest of the current call."""
        self._replacement = (self.get_call(), seed)

    def make_child(self, call: UserCall, *, records_draws: bool = False) -> InlineSeeder:
        """Return a seeder with its own states for `call`, which may run on another thread."""
        return InlineSeeder(
            self.consumer_state,
            self.epoch_number,
            call.captured_rngs,
            lambda: call,
            records_draws=records_draws,
        )

    def get_seed(self) -> int:
        return self._get_effective_call().seed

    def isolate(self) -> InlineSeeder:
        return self.make_child(UserCall(0, []))

    def watch_draws(self) -> Callable[[], bool]:
        self.records_draws = True
        return self._has_call_drawn

    def detect_draws(self) -> bool:
        """Return whether a call has changed a generator. This needs `records_draws`."""
        return self._has_drawn or self._are_states_changed()

    def add_draws(self, child: InlineSeeder) -> None:
        """Count the draws of the finished `child` as this seeder's."""
        self._has_drawn |= child.detect_draws()

    def call_with_probe[T](
        self, probe: NativeDrawProbe, function: Callable[[object], T], sample: object
    ) -> T:
        """Call `function` with the generators seeded in advance, if `probe` requires that."""
        if probe.has_native_draws:
            self._reserve_rngs(_NATIVE_DRAW_RESERVATION_SECONDS, blocking=True)
        elif not probe.remaining_call_count:
            return function(sample)
        else:
            blocking = not self.consumer_state.has_waited
            is_reserved = self._reserve_rngs(_PROBE_RESERVATION_SECONDS, blocking=blocking)
            if not is_reserved:
                return function(sample)
        if not probe.has_native_draws:
            self._probe = probe
            self._probed_draw_count = 0
            self._probed_states = self._seeded_states
        try:
            return function(sample)
        finally:
            if self._probe:
                self._probe = None
                self._compare_probed_states(probe)
                probe.remaining_call_count -= 1
                # The reservation expired during the call, so further probes would only delay the consumer.
                if rng_switcher.owner is not self:
                    probe.remaining_call_count = 0
            self.reserved_until = 0.0

    def _compare_probed_states(self, probe: NativeDrawProbe) -> None:
        """Record a native draw if the generators have changed since the latest intercepted one."""
        probe.has_native_draws |= self._differs_from(self._probed_states)
        self._probed_states = []

    def _reserve_rngs(self, seconds: float, *, blocking: bool) -> bool:
        if not rng_switcher.acquire_for(self, blocking=blocking):
            return False
        try:
            with suspend_interception():
                self._seed_call(saves_states=True)
            self.reserved_until = time.monotonic() + seconds
        finally:
            rng_switcher.lock.release()
        return True

    def _get_effective_call(self) -> UserCall:
        call = self.get_call()
        if self._replacement and self._replacement[0] == call:
            return call._replace(seed=self._replacement[1])
        return call

    def _seed_call(self, *, saves_states: bool) -> None:
        call = self._get_effective_call()
        if call != self._seeded_call:
            if self.records_draws and not self._has_drawn:
                self._has_drawn = self._are_states_changed()
            reseed_global_rngs(call.seed)
            seed_captured_rngs(call.captured_rngs, call.seed)
            self._seeded_call = call
            self._seeded_states = rng_switcher.save_shared_states() if saves_states else []
            self._is_torch_seeded = get_torch_rng() is not None
        elif not self._is_torch_seeded and (torch_rng := get_torch_rng()):  # the call has imported torch
            reseed_torch(call.seed)
            self._is_torch_seeded = True
            if self._seeded_states:
                self._seeded_states += save_states([torch_rng])

    def _has_call_drawn(self) -> bool:
        if self._seeded_call is None or self._seeded_call != self._get_effective_call():
            return False
        return self._are_states_changed()

    def _are_states_changed(self) -> bool:
        """Return whether the generators have changed since they were last seeded."""
        return self._differs_from(self._seeded_states)

    def _differs_from(self, earlier_states: SavedStates) -> bool:
        if not earlier_states:
            return False
        with rng_switcher.lock, suspend_interception():
            states = rng_switcher.save_shared_states() if rng_switcher.owner is self else self.saved_states
        return not are_states_equal(earlier_states, states)


def _is_network_library_draw() -> bool:
    """Return whether the caller of the intercepted draw is in one of `_NETWORK_PACKAGES`."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package_name = get_package_name(frame.f_globals.get("__name__"))
        if package_name not in ("pipeline", "random"):
            return package_name in _NETWORK_PACKAGES
        frame = frame.f_back
    return False
