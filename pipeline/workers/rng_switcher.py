"""Sharing the random number generators of the user's process between the user's own code and inline stages.

Inline stages run on a thread of that process. A draw is a call of a generator. The consumer is the code that
iterates the loader, and it "waits" while it is inside `next()`.

The generators hold the states of one owner at a time: the user, or an `RngContext`. Each intercepted draw takes
a lock and, if its thread is not the owner, exchanges the states first. A context becomes the owner only
while its loader's consumer waits, so the consumer's draws are correct even if they are not intercepted.

A consumer outside `next()` may be blocked by the stage, for example on a lock that the stage holds around its
draw. To avoid a deadlock, that call of the stage bypasses the wait, and restores the user's states after each draw.
"""

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Protocol

from pipeline.util.notifier import Notifier
from pipeline.workers.draw_hooks import CallSite, DrawHooks
from pipeline.workers.native_draws import NativeDrawDetector
from pipeline.workers.rng_states import (
    Rng,
    SavedStates,
    get_global_rngs,
    get_torch_rng,
    restore_states,
    save_states,
)

_RESERVATION_POLL_SECONDS = 0.0002
# The consumer counts as blocked if it uses less CPU time than this in one interval.
_BLOCKED_INTERVAL_SECONDS = 0.05
_BLOCKED_CPU_SECONDS = 0.0025
_SUSPENDED: CallSite = (0, 0)  # in `locked_sites`, marks a `suspend_interception` block


class DrawCancelled(BaseException):
    """Raised in place of a draw whose epoch has ended, because no consumer will wait for it."""


class _ThreadState(threading.local):
    # No __init__: a garbage collection can run a draw hook on this thread before __init__ returns.
    context: RngContext | None = None

    @cached_property
    def locked_sites(self) -> list[CallSite]:
        """The draws in progress, each of which holds the lock."""
        return []


_thread_state = _ThreadState()
consumer_states_changed = Notifier()


@contextmanager
def suspend_interception() -> Iterator[None]:
    """Let this thread, which holds `rng_switcher.lock`, read and set the states."""
    _thread_state.locked_sites.append(_SUSPENDED)
    try:
        yield
    finally:
        _thread_state.locked_sites.pop()


class Consumer(Protocol):
    """The part of `ConsumerState` that a context reads."""

    epoch_number: int
    parent: RngContext | None

    @property
    def is_waiting(self) -> bool: ...
    def read_consumer_cpu_seconds(self) -> float: ...


class RngContext(ABC):
    """A thread's use of the generators on behalf of the loader that has `consumer_state`."""

    def __init__(self, consumer_state: Consumer, epoch_number: int, captured_rngs: list[Rng]) -> None:
        self.consumer_state = consumer_state
        self.epoch_number = epoch_number
        self.captured_rngs = captured_rngs
        self.saved_states: SavedStates = []  # its states while it is not the owner
        self.reserved_until = 0.0  # until this monotonic time, it remains the owner between draws too
        self._wait_seconds = 0.0
        self._bypass_seed: int | None = None  # identifies the latest call that found the consumer blocked
        self._consumer_cpu_seconds = 0.0  # at the start of the latest interval
        self._wait_start_time: float | None = None

    @abstractmethod
    def prepare_draw(self) -> None:
        """Seed the generators if necessary. This context is the owner, and the lock is held."""

    @abstractmethod
    def finish_draw(self) -> None:
        """Record the end of a draw, other than one nested in another. The lock is still held."""

    @abstractmethod
    def get_seed(self) -> int:
        """Return the seed of the current call."""

    @abstractmethod
    def isolate(self) -> RngContext:
        """Return a context with seed 0, whose draws do not affect this one's."""

    @abstractmethod
    def watch_draws(self) -> Callable[[], bool]:
        """Return a function that tells whether the current call has drawn."""

    @property
    def is_cancelled(self) -> bool:
        parent = self.consumer_state.parent
        return self.epoch_number != self.consumer_state.epoch_number or bool(parent and parent.is_cancelled)

    @property
    def wait_seconds(self) -> float:
        """The time that its draws have waited for the consumer. Any thread may read it."""
        start_time = self._wait_start_time
        if start_time is None:
            return self._wait_seconds
        return self._wait_seconds + time.monotonic() - start_time

    def is_consumer_blocked(self) -> bool:
        """Return whether the current call has found the consumer blocked, and it still is."""
        return (
            self._bypass_seed is not None
            and self._bypass_seed == self.get_seed()
            and self._is_consumer_idle()
        )

    def _is_consumer_idle(self) -> bool:
        used_cpu_seconds = self.consumer_state.read_consumer_cpu_seconds() - self._consumer_cpu_seconds
        return abs(used_cpu_seconds) < _BLOCKED_CPU_SECONDS

    def wait_for_consumer(self, *, allows_bypass: bool) -> None:
        """Block until the consumer waits or, with `allows_bypass`, for at most one interval.

        Raises:
            DrawCancelled: The epoch has ended.
        """
        self._wait_start_time = time.monotonic()
        self._bypass_seed = None
        self._consumer_cpu_seconds = self.consumer_state.read_consumer_cpu_seconds()
        deadline = self._wait_start_time + (_BLOCKED_INTERVAL_SECONDS if allows_bypass else math.inf)
        consumer_states_changed.block_until(
            lambda: self.consumer_state.is_waiting or self.is_cancelled or time.monotonic() >= deadline,
            _BLOCKED_INTERVAL_SECONDS,
        )
        if time.monotonic() >= deadline:
            self._bypass_seed = self.get_seed()
        self._wait_seconds = self.wait_seconds
        self._wait_start_time = None
        if self.is_cancelled:
            raise DrawCancelled

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Attribute this thread's draws to this context until the block ends."""
        outer_context = _thread_state.context
        if outer_context:
            outer_context.reserved_until = 0.0
        rng_switcher.add_client(self)
        _thread_state.context = self
        try:
            yield
        finally:
            _thread_state.context = outer_context
            self.reserved_until = 0.0
            rng_switcher.release_thread_locks()
            if rng_switcher.owner is self:
                rng_switcher.return_to_user()
            rng_switcher.remove_client(self)


def get_current_rng_context() -> RngContext | None:
    return _thread_state.context


class RngSwitcher:
    """Intercepts draws while it has clients, which are running epochs and active contexts."""

    def __init__(self) -> None:
        self.owner: RngContext | None = None  # None for the user
        self.lock = threading.RLock()
        self._user_states: SavedStates = []  # while a context is the owner
        self._shared_rngs: dict[int, Rng] = {}
        self._clients: set[object] = set()
        # Installing the hooks visits every call site again, so they stay between epochs until the user draws.
        self._idle_consumers: set[Consumer] = set()
        self._clients_lock = threading.Lock()
        self._hooks: DrawHooks | None = None
        self.native_draws = NativeDrawDetector()

    def add_client(self, client: RngContext) -> None:
        with self._clients_lock:
            if self._hooks is None:
                # A thread that was inside a draw when the last hooks were removed still holds the old lock.
                self.lock = threading.RLock()
                self._shared_rngs = {id(rng): rng for rng in get_global_rngs()}
                self.native_draws.reset_states()
                self._hooks = DrawHooks(self._begin_draw, self._end_draw)
            self._shared_rngs.update((id(rng), rng) for rng in client.captured_rngs)
            self._clients.add(client)
            if not client.is_cancelled:
                self._clients.add(client.consumer_state)

    def mark_idle(self, consumer: Consumer) -> None:
        """Record that the epoch of `consumer` has ended."""
        with self._clients_lock:
            if consumer in self._clients:
                self._idle_consumers.add(consumer)
                self._clients.discard(consumer)

    def remove_client(self, client: RngContext | Consumer) -> None:
        with self._clients_lock:
            self._clients.discard(client)
            self._idle_consumers -= {client}
            if not self._idle_consumers:
                self._remove_unused_hooks()

    def _remove_unused_hooks(self) -> None:
        if self._hooks and not self._clients:
            self._hooks.close()
            self._hooks = None
            self._shared_rngs = {}

    def return_to_user(self) -> None:
        """Give the generators the user's states."""
        if self.owner is not None:
            self.acquire_for(None)
            self.lock.release()

    def check_native_draws(self) -> None:
        """Let `native_draws` compare the user's states, if they are in the generators."""
        with self.lock, suspend_interception():
            if self.owner is None:
                self.native_draws.check_states()

    def acquire_for(
        self, context: RngContext | None, *, blocking: bool = True, allows_bypass: bool = False
    ) -> bool:
        """Acquire `lock` with `context` as the owner. Unless `blocking`, return False instead of waiting.

        With `allows_bypass`, a consumer that is not waiting is ignored once it is found to be blocked.
        """
        while True:
            ignores_consumer = allows_bypass and context is not None and context.is_consumer_blocked()
            self.lock.acquire()
            try:
                if self._try_set_owner(context, ignores_consumer=ignores_consumer):
                    return True
            except BaseException:
                self.lock.release()
                raise
            self.lock.release()
            if not blocking:
                return False
            if context and (context.is_cancelled or not context.consumer_state.is_waiting):
                context.wait_for_consumer(allows_bypass=allows_bypass)
            else:
                time.sleep(_RESERVATION_POLL_SECONDS)

    def release_thread_locks(self) -> None:
        """Release the lock for each draw of this thread that an exception, such as Ctrl-C, interrupted."""
        _thread_state.locked_sites.clear()
        with suppress(RuntimeError):
            while True:
                self.lock.release()

    def reset_after_fork(self) -> None:
        """Remove the hooks in a child process, which has none of the threads that hold the locks."""
        if self._hooks:
            self._hooks.close()
        _thread_state.context = None
        RngSwitcher.__init__(self)

    def save_shared_states(self) -> SavedStates:
        """Return the current states of the generators that hold the owning context's states."""
        return save_states(rng for rng, _ in self._user_states)

    def _try_set_owner(self, context: RngContext | None, *, ignores_consumer: bool = False) -> bool:
        owner = self.owner
        if owner is None and context is None:
            return True
        is_reserved = owner is not None and owner.reserved_until > time.monotonic()
        if owner is context and (is_reserved or _thread_state.locked_sites):
            return True
        if is_reserved or (context and context.is_cancelled):
            return False
        if context and not (ignores_consumer or context.consumer_state.is_waiting):
            return False
        if owner is context:
            return True
        with suspend_interception():
            if owner:
                owner.saved_states = self.save_shared_states()
                restore_states(self._user_states)
                self.owner = None
                self.native_draws.record_states()
            elif context:
                self.native_draws.check_states()
            if context:
                self._user_states = save_states([*context.captured_rngs, *get_global_rngs()])
                self.owner = context
                # The consumer reads `owner` without the lock after it stops waiting.
                if not (ignores_consumer or context.consumer_state.is_waiting):
                    self.owner = None
                    return False
                restore_states(context.saved_states)
        return True

    def _begin_draw(self, rng: Rng, site: CallSite) -> None:
        locked_sites = _thread_state.locked_sites
        if locked_sites and locked_sites[-1] is _SUSPENDED:
            return
        # A garbage collection may run this on a thread that holds the lock.
        if not self._clients and self._clients_lock.acquire(blocking=False):
            try:
                self._remove_unused_hooks()
            finally:
                self._clients_lock.release()
        if self._hooks is None:
            return
        if id(rng) not in self._shared_rngs and rng is not get_torch_rng():
            return
        context = _thread_state.context
        self.acquire_for(context, allows_bypass=True)
        locked_sites.append(site)
        if context:
            self._share_torch_rng()
            context.prepare_draw()
        elif rng in self.native_draws.fingerprints:
            with suspend_interception():
                self.native_draws.begin_user_draw(rng)

    def _share_torch_rng(self) -> None:
        """Save the user's state of torch's generator, if torch was imported after the last exchange."""
        torch_rng = get_torch_rng()
        if torch_rng and self._user_states[-1][0] is not torch_rng:
            self._user_states += save_states([torch_rng])

    def _end_draw(self, site: CallSite) -> None:
        locked_sites = _thread_state.locked_sites
        if locked_sites and locked_sites[-1] == site:
            locked_sites.pop()
            context = _thread_state.context
            if context and not locked_sites:
                context.finish_draw()
                if not context.consumer_state.is_waiting:
                    self._try_set_owner(None)
            elif not locked_sites and self.native_draws.drawing_rngs:
                with suspend_interception():
                    self.native_draws.end_user_draws()
            with suppress(RuntimeError):  # the lock was replaced during the draw
                self.lock.release()


rng_switcher = RngSwitcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=rng_switcher.reset_after_fork)
