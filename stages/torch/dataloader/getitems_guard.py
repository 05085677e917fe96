"""Detecting a `__getitems__` that returns one refilled buffer for several indices.

The earlier values are lost before the call returns. The result can't tell such a buffer from a constant that the
samples share, so a shared value is compared with a snapshot from before the call. Only if it has changed is the
dataset called again, to confirm the refill.
"""

from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from pipeline.extension import (
    find_captured_rngs,
    get_container_kind,
    get_instance_attributes,
    preserve_rng_state,
    restore_states,
    save_states,
)
from stages.torch.dataloader.aliasing import (
    Alias,
    are_samples_equal,
    find_aliases,
    get_address,
    get_nbytes,
    has_children,
    list_children,
)
from stages.torch.dataloader.buffer_copy import IMMUTABLE_TYPES, BufferCopier

_MAX_STATE_BYTES = 8 * 1024 * 1024
_MAX_STATE_VALUE_COUNT = 256
_MAX_CHILD_COUNT = 64  # a longer container is assumed to hold the data


class _Snapshot(NamedTuple):
    """A buffer with a copy of it, or a container with its children."""

    value: object
    contents: Any

    def includes_alias(self, alias: Alias) -> bool:
        offset = alias.address - get_address(self.value)
        return offset == 0 or 0 < offset < get_nbytes(self.value)

    def is_modified(self) -> bool:
        if not has_children(self.value):
            return not are_samples_equal(self.value, self.contents)
        children = list_children(self.value)
        if isinstance(self.value, Mapping) and self.contents:  # growth, as of a vocabulary, loses no value
            children = children[: len(self.contents)]
        return not are_samples_equal(children, self.contents)


class GetItemsGuard:
    """Reads the samples of `dataset` with its `__getitems__`, for one epoch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._initial_snapshots = list(map(_take_snapshot, _list_state(dataset)))
        self._shared_values: list[object] = []  # one for each field of the latest batch that has any

    def read_samples(self, indices: Any) -> Any:
        """Return the result of `__getitems__(indices)`.

        Raises:
            ValueError: It has the same refilled buffer for different indices.
        """
        snapshots = list(map(_take_snapshot, self._shared_values))
        samples = self._dataset.__getitems__(indices)
        if type(samples) is not list or type(indices) is not list or not 1 < len(samples) == len(indices):
            return samples
        aliases = find_aliases(samples, indices, self._dataset)
        self._shared_values = list({alias.path: alias.value for alias in aliases}.values())
        if not aliases:
            return samples
        snapshots += self._pop_initial_snapshots(aliases)
        modified_snapshots = list(filter(_Snapshot.is_modified, snapshots))
        modified_aliases = [
            alias
            for alias in aliases
            if any(snapshot.includes_alias(alias) for snapshot in modified_snapshots)
        ]
        if modified_aliases:
            samples = BufferCopier(self._dataset).copy_sample(samples)
            self._probe_aliases(modified_aliases, indices)
        return samples

    def _pop_initial_snapshots(self, aliases: list[Alias]) -> list[_Snapshot]:
        """Remove and return the snapshots that include any of `aliases`, so that each is compared only once."""
        matching = []
        remaining = []
        for snapshot in self._initial_snapshots:
            if any(map(snapshot.includes_alias, aliases)):
                matching.append(snapshot)
            else:
                remaining.append(snapshot)
        self._initial_snapshots = remaining
        return matching

    def _probe_aliases(self, aliases: list[Alias], indices: list[object]) -> None:
        """Check each of `aliases`, and leave the global generators and the dataset's own unchanged."""
        rng_states = save_states([captured.rng for captured in find_captured_rngs(self._dataset)])
        try:
            with preserve_rng_state():
                for alias in aliases:
                    self._check_alias(alias, indices)
        finally:
            restore_states(rng_states)

    def _check_alias(self, alias: Alias, indices: list[object]) -> None:
        """Raise ValueError if reading an index of `alias` modifies it. A cache entry is written only once."""
        dataset = self._dataset
        snapshot = _take_snapshot(alias.value)
        for row in alias.rows:
            try:
                dataset.__getitems__([indices[row]])
            except Exception:  # it may require a whole batch
                dataset.__getitems__(indices[row + 1 :] + indices[: row + 1])
            if snapshot.is_modified():
                raise ValueError(
                    f"{type(dataset).__name__}.__getitems__ returned the same refilled "
                    f"{type(alias.value).__name__} for the indices {indices[alias.rows[0]]!r} and "
                    f"{indices[alias.rows[-1]]!r}, so one sample overwrote the other: "
                    "return a copy for each index, or remove __getitems__"
                )


def _take_snapshot(value: object) -> _Snapshot:
    if has_children(value):  # its children are aliases of their own
        return _Snapshot(value, list_children(value))
    return _Snapshot(value, BufferCopier().copy_sample(value))


def _list_state(dataset: object) -> list[object]:
    """Return the containers and the smallest buffers that `dataset` refers to."""
    values = [dataset]
    visited_ids = {id(dataset)}
    for value in values:
        for child in _list_referents(value):
            is_new = type(child) not in IMMUTABLE_TYPES and id(child) not in visited_ids
            if is_new and len(values) < _MAX_STATE_VALUE_COUNT:
                visited_ids.add(id(child))
                values.append(child)
    state = []
    total_bytes = 0
    for value in sorted(values[1:], key=get_nbytes):
        total_bytes += get_nbytes(value)
        if total_bytes > _MAX_STATE_BYTES:
            break
        if get_nbytes(value) or (_is_traversable(value) and has_children(value)):
            state.append(value)
    return state


def _list_referents(value: Any) -> list[object]:
    if isinstance(value, Dataset):
        return list(get_instance_attributes(value).values())
    if type(value) is FunctionType:
        return list(value.__closure__ or ())
    if type(value) is CellType:
        with suppress(ValueError):  # the variable is unassigned
            return [value.cell_contents]
    if _is_traversable(value):
        return list_children(value)
    return []


def _is_traversable(value: object) -> bool:
    """Return whether listing the children of `value` is fast and loads no data, unlike for a lazy mapping."""
    if isinstance(value, list | tuple | dict):
        return len(value) <= _MAX_CHILD_COUNT
    return get_container_kind(type(value)) is None
