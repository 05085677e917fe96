"""The consumer process: reads a trial's epochs, injects faults and reports to the supervisor."""

import contextlib
import gc
import os
import random
import signal
from collections import deque
from typing import NamedTuple

import anyio
import psutil

from tests.soak.slow_stage import CALL_RECORD
from tests.soak.trial import EPOCH_COUNT, compute_fingerprint
from tests.soak.world import WORLD_SIZES
from tests.support.execution import save_state
from tests.support.resources import is_process_alive, list_open_resources

# Relative frequency of each fault kind. Faults that restart an interpreter are less frequent.
FAULT_WEIGHTS = {
    "worker killed": 6,
    "worker stopped": 3,
    "fork server killed": 2,
    "consumer cancelled": 3,
    "consumer break": 3,
    "process killed": 3,
    "world size changed": 8,  # only in trials with partitions
}
# Minimum and maximum. A task has far fewer calls, so no sample is blamed for three crashes, which is an error.
_CALLS_BETWEEN_FAULTS = 50, 90
_RETAINED_ITEM_COUNT = 5
_CLEANUP_TIMEOUT_SECONDS = 10


class SavedRun(NamedTuple):
    state: dict | None = None
    skipped_ids: frozenset[int] = frozenset()  # of samples that failed before the save, and load after it


class Consumer:
    def __init__(self, trial, call_log_path, report, attempt, fault_count):
        self._trial = trial
        self._call_log_path = call_log_path
        self._report = report
        self._remaining_fault_count = fault_count
        self._rng = random.Random(f"{trial.seed} {attempt}")
        self._cancel_scope = anyio.CancelScope()
        self._received_count = 0
        self._break_requested = False
        self._resize_requested = False
        self._world_size = self._rng.choice(WORLD_SIZES) if trial.partition_length else 1
        self._retained_items = deque()
        self._skipped_ids = set()

    async def run(self, saved_run):
        initial_resources = list_open_resources()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._inject_faults)
            while saved_run:
                saved_run = await self._run_loader(saved_run)
            tasks.cancel_scope.cancel()
        self._release_items(0)
        deadline = anyio.current_time() + _CLEANUP_TIMEOUT_SECONDS
        while leaked := list_open_resources() - initial_resources:
            assert anyio.current_time() < deadline, f"leaked resources: {leaked}"
            gc.collect()
            await anyio.sleep(0.02)

    async def _run_loader(self, saved_run):
        """Read all remaining epochs and return None, or stop early and return the `SavedRun` for a new loader."""
        skipped_ids = set(saved_run.skipped_ids)
        self._skipped_ids = skipped_ids
        loader = self._trial.create_loader(
            self._call_log_path, skipped_ids, skipped_ids.add, self._world_size
        )
        async with loader:
            if saved_run.state:
                loader.load_state_dict(saved_run.state)
            while loader.epoch < EPOCH_COUNT:
                with anyio.CancelScope() as self._cancel_scope:
                    has_exited_early = await self._read_epoch(loader)
                if self._resize_requested:
                    self._change_world_size()
                    return self._save_run(loader)
                if self._cancel_scope.cancelled_caught or has_exited_early:
                    self._record_fault(
                        "consumer cancelled" if self._cancel_scope.cancelled_caught else "consumer break"
                    )
                    saved_run = self._save_run(loader)
                    if self._rng.random() < 0.2:
                        return saved_run
                    # The stopped iteration may still report failures, which no later state has to record.
                    self._skipped_ids = saved_run.skipped_ids
                    loader.load_state_dict(saved_run.state)
                self._report("state", self._save_run(loader))
        return None

    def _change_world_size(self):
        self._resize_requested = False
        self._break_requested = False
        self._world_size = self._rng.choice([size for size in WORLD_SIZES if size != self._world_size])
        self._record_fault("world size changed")

    def _save_run(self, loader):
        skipped_ids = frozenset(self._skipped_ids)
        return SavedRun(save_state(loader), skipped_ids)

    async def _read_epoch(self, loader):
        """Read the rest of the epoch. Return True if the loop exited early."""
        async for item in loader:
            fingerprint = compute_fingerprint(item)
            self._report("item", (loader.epoch, loader.position, fingerprint))
            self._received_count += 1
            self._retained_items.append((item, fingerprint))
            self._release_items(_RETAINED_ITEM_COUNT)
            if self._received_count % self._trial.save_every == 0:
                self._report("state", self._save_run(loader))
            if self._break_requested:
                self._break_requested = False
                return True
        return False

    def _release_items(self, retained_count):
        while len(self._retained_items) > retained_count:
            item, fingerprint = self._retained_items.popleft()
            assert compute_fingerprint(item) == fingerprint, "an item changed after it was delivered"

    def _record_fault(self, kind):
        self._remaining_fault_count -= 1
        self._report("fault", kind)

    async def _inject_faults(self):
        weights = FAULT_WEIGHTS.copy()
        if self._trial.partition_length is None:
            del weights["world size changed"]
        while True:
            (kind,) = self._rng.choices(list(weights), weights.values())
            received_count = self._received_count
            target_log_size = (
                self._call_log_path.stat().st_size
                + self._rng.randint(*_CALLS_BETWEEN_FAULTS) * CALL_RECORD.size
            )
            while (
                self._call_log_path.stat().st_size < target_log_size or self._received_count == received_count
            ):
                await anyio.sleep(0.002)
            if self._remaining_fault_count <= 0:
                return
            match kind:
                case "consumer cancelled":
                    self._cancel_scope.cancel()
                case "consumer break":
                    self._break_requested = True
                case "world size changed":
                    self._resize_requested = True
                    self._break_requested = True
                case "process killed":
                    self._report("kill pending", None)
                    os.kill(os.getpid(), signal.SIGKILL)
                case _:
                    if await self._send_signal(kind):
                        self._record_fault(kind)

    async def _send_signal(self, kind):
        """Signal the next worker that starts a call, or its fork server. Return whether the signal took effect."""
        with self._call_log_path.open("rb", buffering=0) as call_log:
            call_log.seek(0, os.SEEK_END)
            new_records = call_log.read()
            while not new_records:
                await anyio.sleep(0.001)
                new_records = call_log.read()
        (pid,) = CALL_RECORD.unpack(new_records[-CALL_RECORD.size :])
        try:
            worker = psutil.Process(pid)
            parents = worker.parents()
            if psutil.Process() not in parents[1:2] or not is_process_alive(pid):
                return False
            target = parents[0] if kind == "fork server killed" else worker
            target.send_signal(signal.SIGSTOP if kind == "worker stopped" else signal.SIGKILL)
        except psutil.NoSuchProcess:
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            while is_process_alive(target.pid):
                if kind == "worker stopped" and target.status() == psutil.STATUS_STOPPED:
                    return True
                await anyio.sleep(0.001)
        return kind != "worker stopped"
