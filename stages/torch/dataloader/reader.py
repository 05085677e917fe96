"""Reading batches from one copy of the dataset, in a worker or in the user's process."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, TypedDict

from torch.utils.data import IterableDataset, StackDataset, Subset, get_worker_info

from pipeline.extension import Allocator, RngState, capture_rng_state, restore_rng_state, serialization
from stages.sources.gathering import TensorRows
from stages.torch.dataloader.buffer_copy import BufferCopier, iter_samples
from stages.torch.dataloader.collate import DefaultCollator, collate_columns, is_default_collate
from stages.torch.dataloader.getitems_guard import GetItemsGuard
from stages.torch.dataloader.read_only import is_read_only_dataset


class ReaderState(TypedDict):
    """The position of a `DatasetReader`. The keys are part of the saved state's format."""

    fresh: bool  # the next batch is the first of an epoch
    ended: bool  # the iterable dataset is exhausted
    epochs: int  # the number of epochs started
    saved: bytes | None  # the snapshot: the pickled `state_dict` of the dataset and of its iterator
    skip: int  # the number of batches read since the snapshot
    origin: RngState | None  # the global RNG states at the snapshot
    random: RngState | None  # the global RNG states after the latest batch


INITIAL_READER_STATE = ReaderState(
    fresh=True, ended=False, epochs=0, saved=None, skip=0, origin=None, random=None
)


class DatasetExhausted(Exception):
    """An iterable dataset has no more batches."""


@dataclass
class ReaderConfig:
    """The arguments of the loader that a reader needs."""

    dataset: Any
    collate_fn: Callable[[Any], object]
    worker_init_fn: Callable[[int], None] | None
    batch_size: int | None
    is_batched: bool
    drop_last: bool
    snapshot_interval: int | None  # in batches, for an iterable dataset


def is_stateful(value: object) -> bool:
    """Return whether `value` has both `state_dict` and `load_state_dict`."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def advance_epoch(state: ReaderState) -> ReaderState:
    """Return a copy of `state` that resumes at the start of the next epoch."""
    return state | {"fresh": True, "ended": False}


class DatasetReader:
    """Reads and collates batches, and tracks a state from which another reader can resume."""

    def __init__(self, config: ReaderConfig, collator: DefaultCollator) -> None:
        self._config = config
        self._dataset = config.dataset
        self._is_iterable = isinstance(config.dataset, IterableDataset)
        self._uses_default_collate = config.is_batched and is_default_collate(config.collate_fn)
        self._collator = collator
        self._iterator: Any = None
        self._guards: dict[int, GetItemsGuard] = {}  # by the `id` of a dataset
        self._is_stateful = is_stateful(config.dataset)
        self._state = INITIAL_READER_STATE.copy()

    def start_epoch(self) -> None:
        """Start an epoch, and create a new iterator if the dataset is iterable."""
        self._state |= {"fresh": False, "ended": False, "skip": 0}
        self._state["epochs"] += 1
        if self._is_iterable:
            self._state["origin"] = capture_rng_state()
            self._open_iterator(None)
            if self._config.snapshot_interval != 1:
                self._take_snapshot()

    def restore_state(self, state: ReaderState) -> None:
        """Continue from the `state` of another reader."""
        self._state = state.copy()
        dataset_state = None
        iterator_state = None
        if state["saved"]:
            dataset_state, iterator_state = serialization.loads(state["saved"], remote=True)
        is_mid_epoch = self._is_iterable and not state["fresh"] and not state["ended"]
        if dataset_state is not None:
            self._dataset.load_state_dict(dataset_state)
        elif self._is_iterable:
            # A persistent worker's dataset may count its epochs, or shuffle at the start of each.
            for _ in range(state["epochs"] - int(is_mid_epoch)):
                next(iter(self._dataset), None)
        if is_mid_epoch:
            if state["origin"]:
                restore_rng_state(state["origin"])
            self._open_iterator(iterator_state)
            self._replay_batches(state["skip"])
        if state["random"]:
            restore_rng_state(state["random"])
        if state["fresh"]:
            self.start_epoch()

    def capture_state(self, *, in_worker: bool) -> ReaderState:
        """Return the state after the latest batch. Only a worker's state includes the global generators."""
        state = self._state
        if in_worker:
            state["random"] = capture_rng_state()
        if self._is_stateful and (not in_worker or self._is_snapshot_due()):
            self._take_snapshot()
            state["origin"] = state["random"]
        return state.copy()

    def read_batch(self, index: object, allocate: Allocator) -> object:
        """Return the batch for the sampler's `index`. An iterable dataset ignores `index`.

        Raises:
            DatasetExhausted: An iterable dataset has no more batches.
        """
        if self._is_iterable:
            return self._read_iterable_batch(allocate)
        if self._config.is_batched:
            return self._read_indexed_batch(index, allocate)
        if is_read_only_dataset(self._dataset):
            return self._config.collate_fn(self._dataset[index])
        return self._convert_sample(self._dataset[index])

    def _open_iterator(self, iterator_state: object) -> None:
        self._iterator = iter(self._dataset)
        self._is_stateful = is_stateful(self._dataset) or is_stateful(self._iterator)
        if iterator_state is not None:
            self._iterator.load_state_dict(iterator_state)

    def _replay_batches(self, batch_count: int) -> None:
        """Read and discard batches. They are collated, because `collate_fn` may draw random numbers."""
        config = self._config
        for _ in range(batch_count):
            with suppress(Exception):  # already raised when this batch was first read
                if config.is_batched:
                    config.collate_fn(list(islice(self._iterator, config.batch_size)))
                else:
                    config.collate_fn(next(self._iterator))

    def _is_snapshot_due(self) -> bool:
        if not self._is_iterable or self._state["ended"]:
            return True
        interval = self._config.snapshot_interval
        if not interval:
            return False
        return self._state["skip"] >= interval

    def _take_snapshot(self) -> None:
        if not self._is_stateful:
            return
        states = [None, None]
        if is_stateful(self._dataset):
            states[0] = self._dataset.state_dict()
        if self._iterator is not self._dataset and is_stateful(self._iterator):
            states[1] = self._iterator.state_dict()
        self._state |= {"saved": serialization.dumps(states), "skip": 0}

    def _convert_sample(self, sample: object) -> object:
        """Return the output for `sample` with `batch_size=None`."""
        if get_worker_info() is None:  # a worker sends the output before it reads the next sample
            (sample,) = BufferCopier(self._dataset).collect_samples([sample])
        return self._config.collate_fn(sample)

    def _read_samples(self, dataset: Any, indices: Any) -> Any:
        """Return the samples of `dataset` at `indices`, read in the same order as torch reads them."""
        dataset, indices = _resolve_subsets(dataset, indices)
        if _inherits_get_items(dataset, StackDataset):
            return self._wrap_members(dataset).__getitems__(indices)
        if getattr(dataset, "__getitems__", None):
            return self._call_get_items(dataset, indices)
        if is_read_only_dataset(dataset):
            return [dataset[index] for index in indices]
        stop_errors: list[StopIteration] = []
        samples = BufferCopier(dataset).collect_samples(iter_samples(dataset, indices, stop_errors))
        if stop_errors:
            raise stop_errors.pop()
        return samples

    def _call_get_items(self, dataset: object, indices: Any) -> Any:
        if id(dataset) not in self._guards:
            self._guards[id(dataset)] = GetItemsGuard(dataset)
        samples = self._guards[id(dataset)].read_samples(indices)
        if self._uses_default_collate or get_worker_info() is not None:
            return samples
        # `collate_fn` may return its argument, which the next call could overwrite.
        return BufferCopier(dataset).copy_sample(samples)

    def _wrap_members(self, stack: Any) -> Any:
        """Return a shallow copy of the StackDataset `stack` that reads its members with `_read_samples`."""
        wrapped = copy.copy(stack)
        if isinstance(stack.datasets, dict):
            wrapped.datasets = {name: self._wrap_member(member) for name, member in stack.datasets.items()}
        else:
            wrapped.datasets = tuple(map(self._wrap_member, stack.datasets))
        return wrapped

    def _wrap_member(self, member: object) -> object:
        return SimpleNamespace(__getitems__=partial(self._read_samples, member))

    def _read_indexed_batch(self, indices: Any, allocate: Allocator) -> object:
        dataset, indices = _resolve_subsets(self._dataset, indices)
        has_get_items = bool(getattr(dataset, "__getitems__", None))
        if self._uses_default_collate and not has_get_items and type(indices) is list and indices:
            return self._collate_indices(dataset, indices, allocate)
        samples = self._read_samples(dataset, indices)
        if self._uses_default_collate and type(samples) is list and samples:
            return self._collate_list(samples, allocate)
        return self._config.collate_fn(samples)

    def _collate_list(self, samples: list[object], allocate: Allocator) -> object:
        if self._collator.prefers_columns:
            return collate_columns(samples)
        batch, _ = self._collator.collate_samples(
            samples[0], islice(samples, 1, None), len(samples), allocate
        )
        return batch

    def _collate_indices(self, dataset: Any, indices: list[object], allocate: Allocator) -> object:
        """Return the batch at `indices` of a dataset without `__getitems__`."""
        if tensor_rows := TensorRows.from_dataset(dataset, indices):
            tensors: Any = tensor_rows.to_batches([len(indices)], allocate)[0]
            return list(tensors)
        if self._collator.prefers_columns and is_read_only_dataset(dataset):
            return collate_columns([dataset[index] for index in indices])
        stop_errors: list[StopIteration] = []
        samples = iter_samples(dataset, indices, stop_errors)
        copier = BufferCopier(dataset)
        batch = None
        for first_sample in samples:  # runs at most once
            batch, _ = self._collator.collate_samples(first_sample, samples, len(indices), allocate, copier)
        if stop_errors:
            raise stop_errors.pop()
        return batch

    def _read_iterable_batch(self, allocate: Allocator) -> object:
        config = self._config
        state = self._state
        if state["ended"]:
            raise DatasetExhausted
        state["skip"] += 1
        batch_size = config.batch_size or 1
        rows = islice(self._iterator, batch_size)
        for first_sample in rows:  # runs at most once
            if not config.is_batched:
                return self._convert_sample(first_sample)
            copier = BufferCopier(self._dataset)
            min_row_count = batch_size if config.drop_last else 1
            if self._uses_default_collate:
                batch, row_count = self._collator.collate_samples(
                    first_sample, rows, batch_size, allocate, copier, min_row_count
                )
                state["ended"] = row_count < batch_size
                if row_count >= min_row_count:
                    return batch
            else:
                samples = copier.collect_samples(chain((first_sample,), rows))
                state["ended"] = len(samples) < batch_size
                if len(samples) >= min_row_count:
                    return config.collate_fn(samples)
            break
        state["ended"] = True
        raise DatasetExhausted


def _inherits_get_items(dataset: object, base_class: Any) -> bool:
    return getattr(type(dataset), "__getitems__", None) is base_class.__getitems__


def _resolve_subsets(dataset: Any, indices: Any) -> tuple[Any, Any]:
    """Return the underlying dataset and indices. `Subset.__getitems__` would read a batch without copying."""
    while _inherits_get_items(dataset, Subset):
        indices = [dataset.indices[index] for index in indices]
        dataset = dataset.dataset
    return dataset, indices
