"""The iterator of a DataLoader with `num_workers=0`."""

from concurrent.futures import Future
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.graph_settings import apply_sharding

from pipeline.extension import Arena, Notifier, SlabPool, preserve_rng_state
from stages.torch.dataloader.collate import DefaultCollator
from stages.torch.dataloader.epoch import Epoch
from stages.torch.dataloader.pending_batch import PendingBatch
from stages.torch.dataloader.progress import EpochProgress
from stages.torch.dataloader.reader import DatasetExhausted, DatasetReader


class InlineEpoch(Epoch):
    """Reads each batch on the calling thread, or on a background thread under `async for`."""

    def __init__(
        self,
        loader: DataLoader[Any],
        saved_progress: EpochProgress | None,
        slab_pool: SlabPool,
        collator: DefaultCollator,
    ) -> None:
        if loader.timeout:
            raise AssertionError(f"timeout={loader.timeout} requires num_workers > 0")  # torch's error type
        self._slab_pool = slab_pool
        self._read_future: Future[PendingBatch | None] | None = None
        super().__init__(loader, saved_progress)
        if self._is_datapipe:
            apply_sharding(self._config.dataset, self.world_size, self.rank)
        self._pin_batch = self.make_pin_function()
        self._reader = DatasetReader(self._config, collator)
        if saved_progress is None:
            self._reader.start_epoch()
        else:
            with preserve_rng_state():
                self._reader.restore_state(self.progress.reader_states[0] | {"epochs": 0})

    def update_progress(self) -> None:
        if self._read_future is None:  # otherwise the reader is one batch ahead of the consumer
            super().update_progress()
            self.progress.reader_states = [self._reader.capture_state(in_worker=False)]

    def get_next_batch(self) -> object:
        if future := self._read_future:
            self._read_future = None
            pending = future.result()
        else:
            pending = self._read_batch()
        progress = self.progress
        if pending is None:
            progress.is_finished = True
            self._stop_thread()
            raise StopIteration
        if not self._is_iterable:
            progress.position += 1
        progress.sampler_state = pending.sampler_state
        batch = pending.pop_batch()
        progress.yielded_count += 1
        return batch

    def _read_batch(self) -> PendingBatch | None:
        """Return the next batch or its error, or None at the end of the epoch."""
        index_with_state = self._read_next_index()
        if index_with_state is None:
            return None
        pending = PendingBatch(*index_with_state)
        try:
            batch = self._reader.read_batch(pending.index, Arena(self._slab_pool).empty)
            if self.pins_memory:
                batch = self._pin_batch(batch)
            pending.outcome = (batch,)
        except DatasetExhausted:
            return None
        except Exception as error:
            pending.outcome = error
        return pending

    async def _wait_until_ready(self) -> None:
        if self._read_future is None:
            self.update_progress()  # a state that is saved after a cancellation must exclude this batch
            thread_pool = self._thread_pool or self._start_thread("headrace-dataset")
            self._read_future = thread_pool.submit(self._read_batch)
        notifier = Notifier()
        self._read_future.add_done_callback(lambda _: notifier.notify())
        await notifier.wait_until(self._read_future.done)
