"""The base class of a DataLoader's iterators: seeds, saved progress and `async for`."""

import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pipeline.extension import CheckpointMismatch, DaemonThreadPool, preserve_rng_state
from stages.torch._compat import BaseIterator
from stages.torch.dataloader.progress import EpochProgress
from stages.torch.dataloader.reader import INITIAL_READER_STATE, ReaderConfig
from stages.torch.dataloader.sampler import IndexWithState, ResumableSampler

_RANK_SEED_SHIFT_BITS = 32


class Epoch(BaseIterator):
    """One pass over `loader`, from the start or from `saved_progress`."""

    def __init__(self, loader: Any, saved_progress: EpochProgress | None) -> None:
        self._config = _make_reader_config(loader)
        self._worker_count: int = loader.num_workers
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._is_datapipe = isinstance(loader.dataset, IterDataPipe | MapDataPipe)
        self._thread_pool: DaemonThreadPool | None = None
        index_sampler = loader.batch_sampler if self._config.is_batched else loader.sampler
        self._sampler = ResumableSampler(index_sampler, loader.generator)
        if saved_progress is None:
            super().__init__(loader, self._sampler)
            self.progress = self._create_progress(loader, is_first_epoch=True)
        else:
            with preserve_rng_state():
                super().__init__(loader, self._sampler)
                self._sampler.restore_position(saved_progress)
            self.progress = self._restore_progress(saved_progress)

    def __del__(self) -> None:
        if hasattr(self, "progress"):
            with suppress(Exception):
                self.update_progress()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await self._wait_until_ready()
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def update_progress(self) -> None:
        """Update the fields of `progress` that are too expensive to capture after each batch."""
        self.progress.generator_states = self._sampler.get_generator_states()

    async def _wait_until_ready(self) -> None:
        """Wait until `next` would not block. It consumes no batch, so it is safe to cancel."""
        raise NotImplementedError

    def _read_next_index(self) -> IndexWithState | None:
        if self._is_iterable:
            return None, None
        return self._sampler.read_next_index()

    def _create_progress(self, loader: DataLoader[Any], *, is_first_epoch: bool) -> EpochProgress:
        if self._worker_count:
            self.reset_sampler(loader, is_first_epoch=is_first_epoch)
        base_seed, shared_seed = self.get_seeds()
        return EpochProgress(
            base_seed=base_seed,
            shared_seed=shared_seed,
            rank=self.rank,
            sampler_state=self._sampler.state,
            rng_snapshots=self._sampler.rng_snapshots,
            reader_states=[INITIAL_READER_STATE] * max(self._worker_count, 1),
        )

    def _restore_progress(self, saved: EpochProgress) -> EpochProgress:
        """Restore the seeds in `saved`, and return a copy of it for this epoch to update."""
        has_dataset_state = any(state["saved"] for state in saved.reader_states)
        if saved.rank != self.rank and self._is_iterable and has_dataset_state:
            raise CheckpointMismatch(
                f"rank {saved.rank} saved this state, and this is rank {self.rank}. The IterableDataset's "
                f"state_dict may select the samples of rank {saved.rank}: save and load each rank's own state"
            )
        if saved.is_finished or self._is_iterable:
            self._sampler.set_generator_states(saved.generator_states)
        progress = replace(
            saved,
            early_positions=list(saved.early_positions),
            reader_states=list(saved.reader_states),
            rng_snapshots=self._sampler.rng_snapshots,
        )
        if saved.rank != self.rank:  # one rank's checkpoint must not give every rank the same random numbers
            progress.rank = self.rank
            progress.base_seed ^= self.rank << _RANK_SEED_SHIFT_BITS
            progress.reader_states = [
                state | {"random": None, "origin": None} for state in saved.reader_states
            ]
        self.restore_position(progress.base_seed, progress.shared_seed, progress.yielded_count)
        if progress.shared_seed is not None:
            apply_random_seed(self._config.dataset, torch.Generator().manual_seed(progress.shared_seed))
        return progress

    def _start_thread(self, name: str) -> DaemonThreadPool:
        """Create `_thread_pool`, whose thread exits at `_stop_thread` or when this epoch is dropped."""
        self._thread_pool = DaemonThreadPool(1, name)
        weakref.finalize(self, self._thread_pool.close)
        return self._thread_pool

    def _stop_thread(self) -> None:
        if self._thread_pool:
            self._thread_pool.close(wait=True)
            self._thread_pool = None


def _make_reader_config(loader: Any) -> ReaderConfig:
    has_workers = loader.num_workers > 0
    return ReaderConfig(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        batch_size=loader.batch_size,
        is_batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        snapshot_interval=loader.snapshot_every_n_steps if has_workers else 1,
    )
