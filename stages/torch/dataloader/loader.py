"""A subclass of torch's DataLoader that runs on Headrace's workers."""

import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import IterableDataset

from pipeline.extension import SlabPool, validate_positive
from stages.torch._compat import get_persistent_iterator, set_persistent_iterator
from stages.torch.dataloader._accelerate_compat import patch_accelerate
from stages.torch.dataloader.collate import DefaultCollator
from stages.torch.dataloader.epoch import Epoch
from stages.torch.dataloader.inline_epoch import InlineEpoch
from stages.torch.dataloader.parallel_epoch import ParallelEpoch
from stages.torch.dataloader.progress import EpochProgress, dump_progress, load_progress
from stages.torch.dataloader.supervisor import SupervisorPool

_INLINE_SLAB_COUNT = 16


class _LoaderRuntime:
    """The resources and progress that a loader keeps between epochs. A pickle or deep copy omits them."""

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.supervisor_pool = SupervisorPool()
        self.slab_pool = SlabPool(_INLINE_SLAB_COUNT)
        self.collator = DefaultCollator()
        self.close = weakref.finalize(self, self.supervisor_pool.close)
        self.epoch_ref: weakref.ref[Epoch] | None = None
        self.progress: EpochProgress | None = None
        self.should_resume = False  # the next epoch continues from `progress`

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LoaderRuntime, ()

    def get_epoch(self) -> Epoch | None:
        """Return the latest epoch, unless the user has dropped it."""
        if self.epoch_ref is None:
            return None
        return self.epoch_ref()


class DataLoader[T](torch.utils.data.DataLoader[T]):  # type: ignore[misc, unused-ignore]
    """A replacement for `torch.utils.data.DataLoader` that yields the same batches for the same arguments.

    It adds `async for`, `state_dict` and `load_state_dict`, and replaces a worker that crashes.

    Args:
        dataset: A map-style or iterable dataset. This and the following arguments, up to `in_order`, are
            those of `torch.utils.data.DataLoader`.
        multiprocessing_context: With "fork", workers inherit the dataset, so it need not be picklable.
            Otherwise they are forked from a fork server that receives the pickled dataset.
        snapshot_every_n_steps: The number of batches that a worker reads between calls to an iterable
            dataset's `state_dict`. Resuming reads the batches since the last call again. With 0 or None,
            it is called only at the start and the end of an epoch.

    Raises:
        ValueError: `snapshot_every_n_steps` is negative, or torch rejects the other arguments.
        TypeError: During iteration with workers, if the dataset, `collate_fn` or `worker_init_fn` can't be
            pickled.
        WorkerCrashed: During iteration, if a worker crashes three times in a row. It is also a RuntimeError.

    Example:
        >>> from stages.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> batches = iter(loader)
        >>> next(batches)
        tensor([0, 1])
        >>> resumed = DataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    # The signature is explicit because Lightning inspects it to create a loader with another sampler.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        if snapshot_every_n_steps is not None:
            validate_positive("snapshot_every_n_steps", snapshot_every_n_steps, allow_zero=True)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._runtime = _LoaderRuntime()
        patch_accelerate(DataLoader)

    def __iter__(self) -> Any:
        if self._runtime.owner_pid != os.getpid():  # a forked child can't use its parent's workers
            self.close()
        runtime = self._runtime
        saved_progress = runtime.progress if runtime.should_resume else None
        epoch = get_persistent_iterator(self)
        if epoch is None:
            epoch = self._open_epoch(saved_progress)
        else:
            epoch.restart_epoch(self)
        if self.persistent_workers:
            set_persistent_iterator(self, epoch)
        runtime.should_resume = False
        runtime.epoch_ref = weakref.ref(epoch)
        runtime.progress = epoch.progress
        return epoch

    def __aiter__(self) -> Epoch:
        epoch: Epoch = iter(self)  # type: ignore[assignment, unused-ignore]
        return epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, without drawing a random number.

        The result is JSON, except for what the `state_dict` methods of the dataset and the sampler return.
        """
        epoch = self._runtime.get_epoch()
        if epoch is not None:
            epoch.update_progress()
        return dump_progress(self._runtime.progress, self._get_settings())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iteration continue from a saved position.

        Args:
            state_dict: A result of `state_dict()`. One that was saved at the end of an epoch resumes at the
                start of the following epoch. An empty dict starts a new epoch.

        Raises:
            CheckpointMismatch: The state is corrupt, or was saved with another `num_workers`, `batch_size`,
                `drop_last` or kind of dataset.
        """
        saved_progress = None
        if state_dict != {}:
            saved_progress = load_progress(state_dict, self._get_settings())
        set_persistent_iterator(self, None)
        self._runtime.epoch_ref = None
        self._runtime.progress = saved_progress
        self._runtime.should_resume = True

    def close(self) -> None:
        """Stop this loader's processes now, as dropping it would. The next epoch starts them again."""
        runtime = self._runtime
        self._runtime = _LoaderRuntime()
        runtime.close()
        epoch = runtime.get_epoch()
        if epoch is not None:
            epoch.update_progress()
            if isinstance(epoch, ParallelEpoch):
                epoch.close()
        set_persistent_iterator(self, None)
        self._runtime.progress = runtime.progress
        self._runtime.should_resume = runtime.should_resume

    def _open_epoch(self, saved_progress: EpochProgress | None) -> Epoch:
        """Return the epoch that continues from `saved_progress`, or the following one if that has finished."""
        epoch = self._create_epoch(saved_progress)  # restores the generators even if it has finished
        if saved_progress is None or not saved_progress.is_finished:
            return epoch
        if not self.persistent_workers:
            return self._create_epoch(None)
        epoch.restart_epoch(self)
        return epoch

    def _create_epoch(self, saved_progress: EpochProgress | None) -> Epoch:
        if not self.num_workers:
            return InlineEpoch(self, saved_progress, self._runtime.slab_pool, self._runtime.collator)
        context = self.multiprocessing_context or multiprocessing
        use_fork = context.get_start_method(allow_none=True) == "fork"
        return ParallelEpoch(self, saved_progress, self._runtime.supervisor_pool, use_fork=use_fork)

    def _get_settings(self) -> dict[str, object]:
        """Return the settings that must match between a saved state and the loader that loads it."""
        return {
            "num_workers": self.num_workers,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "iterable": isinstance(self.dataset, IterableDataset),
        }
