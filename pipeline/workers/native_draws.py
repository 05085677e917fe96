"""Detecting draws by native code from the user's states of the global generators, which no hook intercepts.

The states are compared when an inline task starts or ends, and when the main thread enters or leaves `next()`.
A change while the main thread is inside `next()` is a draw by a running task. Any other change may be the
consumer's, so the running stages become suspects: their next tasks run only while the main thread waits.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.workers.rng_states import Rng, get_global_rngs, read_fingerprint

# A task that has run this long may be blocked. It delays no consumer, and does not become a suspect.
_BLOCKED_TASK_SECONDS = 1.0
# After this many intercepted draws by the user, their generator is not compared until the next `check_states`.
_MAX_CHECKED_DRAW_COUNT = 16


@dataclass(slots=True, eq=False)
class WatchedStage:
    name: str
    suspected_rng: Rng | None = None  # the generator that it may have drawn from
    suspected_time: float = 0.0


@dataclass(slots=True, eq=False)
class WatchedTask:
    stage: WatchedStage
    report_draw: Callable[[str], None]  # receives the names of the stages that may have drawn
    is_exclusive: bool  # the main thread stays inside `next()` until the task ends
    start_time: float

    @property
    def may_be_blocked(self) -> bool:
        return time.monotonic() - self.start_time > _BLOCKED_TASK_SECONDS


class NativeDrawDetector:
    """Call its methods with `rng_switcher.lock` held and the user's states in the generators."""

    def __init__(self) -> None:
        self.tasks: tuple[WatchedTask, ...] = ()
        self.main_thread_waiters: set[object] = set()
        self.has_main_thread_waited = False
        self.is_main_thread_leaving = False
        self.excluded_rngs: set[Rng] = set()  # code outside the stages draws from them natively
        self.fingerprints: dict[Rng, bytes] = {}
        self.drawing_rngs: list[Rng] = []  # of the user's intercepted draws in progress
        self._checked_draw_count = 0

    def reset_states(self) -> None:
        """Discard what is known about the generators, because draws were not intercepted for a time."""
        self.excluded_rngs.clear()
        self.fingerprints.clear()

    def record_states(self) -> None:
        rngs = get_global_rngs()
        self.fingerprints = {rng: read_fingerprint(rng) for rng in rngs if rng not in self.excluded_rngs}

    def check_states(self) -> None:
        """Attribute each change since the states were recorded, and record them again."""
        earlier_fingerprints = self.fingerprints
        self.record_states()
        self._checked_draw_count = 0
        for rng, fingerprint in earlier_fingerprints.items():
            if self.fingerprints.get(rng, fingerprint) != fingerprint:
                self._attribute_draw(rng)

    def begin_user_draw(self, rng: Rng) -> None:
        """Check `rng`, which is in `fingerprints`, before an intercepted draw changes it."""
        self._checked_draw_count += 1
        if self.fingerprints.pop(rng) != read_fingerprint(rng):
            self._attribute_draw(rng)
        elif self._checked_draw_count < _MAX_CHECKED_DRAW_COUNT:
            self.drawing_rngs.append(rng)

    def end_user_draws(self) -> None:
        while self.drawing_rngs:
            rng = self.drawing_rngs.pop()
            self.fingerprints[rng] = read_fingerprint(rng)

    def _attribute_draw(self, rng: Rng) -> None:
        if rng in self.excluded_rngs:
            return
        if self.tasks and self.main_thread_waiters:
            names = " or ".join(dict.fromkeys(task.stage.name for task in self.tasks))
            for task in self.tasks:
                task.report_draw(names)
            return
        suspects = [task.stage for task in self.tasks if not task.may_be_blocked]
        if not suspects or not self.has_main_thread_waited:
            self.excluded_rngs.add(rng)
        for stage in suspects:
            stage.suspected_rng = rng
            stage.suspected_time = time.monotonic()
