"""The iterator of a DataLoader with worker processes."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import torch
from torch.utils.data import DataLoader

from stages.torch._compat import init_sharded_worker
from stages.torch.dataloader.epoch import Epoch
from stages.torch.dataloader.messages import WorkerIdentity
from stages.torch.dataloader.pending_batch import PendingBatch
from stages.torch.dataloader.progress import EpochProgress, SamplerState
from stages.torch.dataloader.reader import advance_epoch
from stages.torch.dataloader.sockets import wait_for_sockets
from stages.torch.dataloader.supervisor import SupervisorPool, WorkerSupervisor


class _Deadline:
    """The loader's `timeout` for one batch. The clock starts once the fork server has finished its imports."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._expiry_time: float | None = None

    def get_remaining_seconds(self, supervisor: WorkerSupervisor | None) -> float | None:
        """Return the time left, or None if there is no limit yet. Raise RuntimeError once it has expired."""
        if not self._timeout_seconds or supervisor is None or not supervisor.is_loaded:
            return None
        if self._expiry_time is None:
            self._expiry_time = time.monotonic() + self._timeout_seconds
        remaining_seconds = self._expiry_time - time.monotonic()
        if remaining_seconds <= 0:
            raise RuntimeError(f"DataLoader timed out after {self._timeout_seconds} seconds")
        return remaining_seconds


class ParallelEpoch(Epoch):
    """Assigns indices to the workers round-robin, with `prefetch_factor` batches in flight for each."""

    def __init__(
        self,
        loader: DataLoader[Any],
        saved_progress: EpochProgress | None,
        supervisor_pool: SupervisorPool,
        *,
        use_fork: bool,
    ) -> None:
        if loader.prefetch_factor is None or loader.prefetch_factor <= 0:
            raise AssertionError(  # torch's error type
                f"prefetch_factor must be greater than 0 when num_workers > 0, not {loader.prefetch_factor}"
            )
        super().__init__(loader, saved_progress)
        self._prefetch_factor: int = loader.prefetch_factor
        self._is_ordered: bool = loader.in_order
        self._is_persistent: bool = loader.persistent_workers
        self._timeout_seconds: float = loader.timeout
        self._supervisor_pool = supervisor_pool
        self._use_fork = use_fork
        if self._is_datapipe:
            self._config.worker_init_fn = partial(
                init_sharded_worker, self._config.worker_init_fn, self.world_size, self.rank
            )
        self._pending_batches: deque[PendingBatch] = deque()
        self._supervisor: WorkerSupervisor | None = None
        self._has_delivered_all = False
        if not self.progress.is_finished:
            self._start_workers()
            self._start_prefetching()

    def get_next_batch(self) -> object:
        self._poll_until(self._is_next_ready)
        if not self._pending_batches:
            self._finish_epoch()
            raise StopIteration
        if self.pins_memory:
            self._pin_received_batches()
        pending = self._find_deliverable_batch()
        assert pending
        self._complete_batch(pending)
        if not self._pending_batches:  # some loops never call `next` after the last batch
            self._stop_transient_workers()
        if pending.pin_future:
            _wait_until_pinned(pending)
        batch = pending.pop_batch()
        self.progress.yielded_count += 1
        return batch

    def restart_epoch(self, loader: DataLoader[Any]) -> None:
        """Start the next epoch on persistent workers. As in torch, they first finish the batches in flight."""
        self._poll_until(lambda: all(pending.reader_state for pending in self._pending_batches))
        reader_states = self.progress.reader_states
        if self._supervisor:
            reader_states = self._supervisor.get_reader_states()
        self._pending_batches.clear()
        self.progress = self._create_progress(loader, is_first_epoch=False)
        self.progress.reader_states = list(map(advance_epoch, reader_states))
        if self._supervisor:
            self._supervisor.start_next_epoch(self.progress.shared_seed)
        else:
            self._start_workers()
        self._start_prefetching()

    def close(self) -> None:
        """Stop the workers, and discard the batches that have not been delivered."""
        self._pending_batches.clear()
        self._stop_thread()
        if self._supervisor:
            self._supervisor = None
            self._release_supervisor()

    def _start_workers(self) -> None:
        progress = self.progress
        identities = [
            WorkerIdentity(worker_id, self._worker_count, progress.base_seed, progress.shared_seed)
            for worker_id in range(self._worker_count)
        ]
        self._supervisor = self._supervisor_pool.acquire()
        self._release_supervisor = weakref.finalize(self, self._supervisor_pool.release, self._supervisor)
        try:
            self._supervisor.start_workers(
                self._config,
                identities,
                progress.reader_states,
                self._prefetch_factor,
                use_fork=self._use_fork,
            )
        except BaseException:
            self.close()
            raise

    def _stop_transient_workers(self) -> None:
        if not self._is_persistent:
            self._has_delivered_all = True
            self.close()

    def _finish_epoch(self) -> None:
        if not self._supervisor and not self.progress.is_finished and not self._has_delivered_all:
            raise RuntimeError("this epoch's workers have been stopped: start a new epoch with iter(loader)")
        self.progress.is_finished = True
        self._stop_transient_workers()

    def _start_prefetching(self) -> None:
        self._next_position = self.progress.position
        self._next_worker_id: int = self.progress.next_worker_id
        self._is_worker_active = [not state["ended"] for state in self.progress.reader_states]
        self._pending_counts = Counter[int]()  # by worker id
        self._early_sampler_states: dict[int, SamplerState] = {}  # for `progress.early_positions`
        for _ in range(self._prefetch_factor * self._worker_count):
            self._request_batch()

    def _request_batch(self) -> None:
        """Send the sampler's next index to a worker, skipping batches that were delivered before a resume."""
        if not self._supervisor or not any(self._is_worker_active):
            return
        index_with_state = self._read_next_index()
        while index_with_state and self._next_position in self.progress.early_positions:
            _, self._early_sampler_states[self._next_position] = index_with_state
            self._next_position += 1
            index_with_state = self._sampler.read_next_index()
        if not index_with_state:
            return
        worker_id = self._select_worker()
        pending = PendingBatch(*index_with_state, self._next_position, worker_id)
        self._supervisor.submit_batch(pending)
        self._pending_batches.append(pending)
        self._pending_counts[worker_id] += 1
        self._next_position += 1
        self._next_worker_id = (worker_id + 1) % self._worker_count

    def _select_worker(self) -> int:
        """Return the next active worker in round-robin order, or the least loaded one with in_order=False."""
        worker_id = self._next_worker_id
        if self._is_ordered:
            while not self._is_worker_active[worker_id]:
                worker_id = (worker_id + 1) % self._worker_count
            return worker_id
        rotation = [*range(worker_id, self._worker_count), *range(worker_id)]
        active_ids: list[int] = [candidate for candidate in rotation if self._is_worker_active[candidate]]
        return min(active_ids, key=self._pending_counts.__getitem__)

    def _find_deliverable_batch(self) -> PendingBatch | None:
        for pending in self._pending_batches:
            if pending.reader_state:
                return pending
            if self._is_ordered:
                break
        return None

    def _is_next_ready(self) -> bool:
        """Return whether the next batch or the end of the epoch has arrived, deactivating exhausted workers."""
        while pending := self._find_deliverable_batch():
            if pending.outcome != ():
                return True
            self._is_worker_active[pending.worker_id] = False
            self._complete_batch(pending)
        return not self._pending_batches

    def _complete_batch(self, pending: PendingBatch) -> None:
        """Record `pending` in the progress, and request another batch."""
        assert pending.reader_state
        progress = self.progress
        self._pending_batches.remove(pending)
        self._pending_counts[pending.worker_id] -= 1
        progress.reader_states[pending.worker_id] = pending.reader_state
        progress.next_worker_id = (pending.worker_id + 1) % self._worker_count
        if not self._is_iterable:
            progress.early_positions.append(pending.position)
            self._early_sampler_states[pending.position] = pending.sampler_state
            while progress.position in self._early_sampler_states:
                progress.early_positions.remove(progress.position)
                progress.sampler_state = self._early_sampler_states.pop(progress.position)
                progress.position += 1
        self._request_batch()

    def _poll_workers(self, timeout_seconds: float | None) -> None:
        assert self._supervisor
        try:
            self._supervisor.poll_messages(timeout_seconds)
        except BaseException:  # including KeyboardInterrupt, because a message may be partly read
            self._supervisor.close()
            self.close()
            raise

    def _poll_until(self, predicate: Callable[[], bool]) -> None:
        deadline = _Deadline(self._timeout_seconds)
        while not predicate():
            self._poll_workers(deadline.get_remaining_seconds(self._supervisor))

    async def _wait_until_ready(self) -> None:
        deadline = _Deadline(self._timeout_seconds)
        await anyio.lowlevel.checkpoint()
        if self._supervisor:
            self._poll_workers(0)
        while not self._is_next_ready() and self._supervisor:
            read_sockets, write_sockets = self._supervisor.prepare_sockets()
            with anyio.move_on_after(deadline.get_remaining_seconds(self._supervisor)):
                await wait_for_sockets(read_sockets, write_sockets)
            self._poll_workers(0)

    def _pin_received_batches(self) -> None:
        """Pin on a thread, so that the following batches are pinned during the training step."""
        thread_pool = self._thread_pool
        if thread_pool is None:
            device_index = torch.accelerator.current_device_index()
            thread_pool = self._start_thread("headrace-pin")
            thread_pool.submit(torch.accelerator.set_device_index, device_index).result()
        self._poll_workers(0)
        self._is_next_ready()  # with in_order=False, an exhausted worker's reply may now be first
        pin_batch = self.make_pin_function()
        for pending in self._pending_batches:
            if isinstance(pending.outcome, tuple) and pending.outcome and not pending.pin_future:
                pending.pin_future = thread_pool.submit(pin_batch, pending.outcome[0])


def _wait_until_pinned(pending: PendingBatch) -> None:
    """Replace the outcome of `pending` by the pinned batch, or by the error of pinning it."""
    future = pending.pin_future
    assert future
    pending.pin_future = None
    pending.outcome = future.exception() or (future.result(),)
