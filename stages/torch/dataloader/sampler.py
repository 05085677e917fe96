"""Advancing the sampler at the same moments as torch does, and resuming it at a saved position."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from pipeline.extension import capture_rng_state, restore_rng_state
from stages.torch.dataloader.progress import EpochProgress, RngSnapshot, SamplerState
from stages.torch.dataloader.reader import is_stateful

# An index or a batch of indices, and the sampler's state after it.
type IndexWithState = tuple[object, SamplerState]


class _LazyIterator:
    """Holds the iterator of `sampler`, which a `BatchSampler` creates only when its first batch is requested.

    It is separate from `ResumableSampler`, because a reference cycle would keep the iterator after a `break`.
    """

    def __init__(self, sampler: Any, iterator_state: object = None) -> None:
        self.iterator: Any = None
        self._sampler = sampler
        self._iterator_state = iterator_state

    def open_iterator(self) -> Any:
        self.iterator = iter(self._sampler)
        if self._iterator_state is not None:
            self.iterator.load_state_dict(self._iterator_state)
        return self.iterator

    def iter_batches(self, batch_sampler: BatchSampler) -> Iterator[list[int]]:
        yield from BatchSampler(self.open_iterator(), batch_sampler.batch_size, batch_sampler.drop_last)


class ResumableSampler:
    """Wraps a sampler or a batch sampler, and records the states from which its order can be reproduced."""

    def __init__(self, sampler: Any, generator: torch.Generator | None) -> None:
        self.state: SamplerState = None
        self.rng_snapshots: list[RngSnapshot] = []
        self._sampler = sampler
        self._batch_sampler: BatchSampler | None = None
        self._inner_sampler = sampler  # the one that may be stateful
        if type(sampler) is BatchSampler:
            self._batch_sampler = sampler
            self._inner_sampler = sampler.sampler
        candidates = [generator]
        candidates += [getattr(nested, "generator", None) for nested in _iter_nested_samplers(sampler)]
        self._generators = [candidate for candidate in candidates if isinstance(candidate, torch.Generator)]
        self._inner = _LazyIterator(self._inner_sampler)
        self._indices: Iterator[Any] = iter(())
        self._is_stateful: bool | None = None  # unknown until the iterator exists
        self._peeked_index: IndexWithState | None = None

    def __iter__(self) -> Iterator[object]:
        """Start an epoch. torch's base iterator calls this whenever it would start the sampler."""
        self.rng_snapshots = [self._capture_rng_snapshot()]
        self._peeked_index = None
        self._inner = _LazyIterator(self._inner_sampler)
        self.state = self._capture_state()
        self._open_indices()
        return self._indices

    def __len__(self) -> int:
        return len(self._sampler)

    def read_next_index(self) -> IndexWithState | None:
        """Return the next index or batch of indices with the state after it, or None at the end."""
        if index_with_state := self._peeked_index:
            self._peeked_index = None
            return index_with_state
        if len(self.rng_snapshots) == 1:
            self.rng_snapshots.append(self._capture_rng_snapshot())
        for index in self._indices:
            if self._is_stateful is None:
                self._is_stateful = is_stateful(self._inner_sampler) or is_stateful(self._inner.iterator)
            if self._is_stateful:
                self._update_state(index)
            return index, self.state
        return None

    def restore_position(self, progress: EpochProgress) -> None:
        """Move to the position in `progress`. This modifies the global generators, which the caller restores."""
        self.rng_snapshots = list(progress.rng_snapshots)
        self.state = progress.sampler_state
        if self.state:
            sampler_state, iterator_state, skip_count = copy.deepcopy(self.state)
            self._restore_rng_snapshot(self.rng_snapshots[-1])
            if sampler_state is not None:
                self._inner_sampler.load_state_dict(sampler_state)
        else:
            iterator_state = None
            skip_count = progress.position
            self._restore_rng_snapshot(self.rng_snapshots[0])
        self._inner = _LazyIterator(self._inner_sampler, iterator_state)
        self._open_indices()
        if len(self.rng_snapshots) == 1:  # no index had been read
            self.set_generator_states(progress.generator_states)
            return
        if not progress.sampler_state:
            self._restore_rng_snapshot(self.rng_snapshots[1])
        deque(islice(self._indices, skip_count), maxlen=0)
        # A lazy sampler must shuffle now, while the generators have their saved states.
        self._peeked_index = self.read_next_index()

    def get_generator_states(self) -> list[bytes]:
        """Return the states of the loader's and the samplers' own generators."""
        return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def set_generator_states(self, states: Sequence[bytes]) -> None:
        """Restore `states` from `get_generator_states`."""
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))

    def _open_indices(self) -> None:
        if self._batch_sampler is None:
            self._indices = self._inner.open_iterator()
        else:
            self._indices = self._inner.iter_batches(self._batch_sampler)

    def _update_state(self, index: Any) -> None:
        if self._batch_sampler is None or len(index) >= self._batch_sampler.batch_size:
            self.state = self._capture_state()
        elif self.state:
            # A short batch has exhausted the sampler, whose state may already be that of the next epoch.
            self.state = [*self.state[:2], 1]

    def _capture_state(self) -> SamplerState:
        sampler_state = _copy_state_dict(self._inner_sampler)
        iterator_state = None
        if self._inner.iterator is not self._inner_sampler:
            iterator_state = _copy_state_dict(self._inner.iterator)
        if sampler_state is None and iterator_state is None:
            return None
        return [sampler_state, iterator_state, 0]

    def _capture_rng_snapshot(self) -> RngSnapshot:
        return capture_rng_state(), tuple(self.get_generator_states())

    def _restore_rng_snapshot(self, snapshot: RngSnapshot) -> None:
        global_state, generator_states = snapshot
        restore_rng_state(global_state)
        self.set_generator_states(generator_states)


def _copy_state_dict(value: Any) -> object:
    if not is_stateful(value):
        return None
    return copy.deepcopy(value.state_dict())


def _iter_nested_samplers(sampler: object) -> Iterator[object]:
    yield sampler
    for name in ("sampler", "batch_sampler"):
        nested = getattr(sampler, name, None)
        if nested is not None and nested is not sampler:
            yield from _iter_nested_samplers(nested)
