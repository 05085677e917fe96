"""torch's private names. Each has a fallback, or raises an error that names the missing attribute."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

_UTILS_PACKAGE = "torch.utils.data._utils"
_ITERATOR_ATTRIBUTES = (
    "_base_seed",
    "_shared_seed",
    "_rank",
    "_world_size",
    "_num_yielded",
    "_index_sampler",
    "_pin_memory",
    "_pin_memory_device",
    "_IterableDataset_len_called",
)


def _format_unsupported(name: str) -> str:
    return (
        f"stages.torch.DataLoader requires {name}, which torch {torch.__version__} has removed or changed. "
        "Upgrade headrace, install an earlier torch, or use torch.utils.data.DataLoader."
    )


def _find_private(module_name: str, name: str, default: object = None) -> Any:
    try:
        return getattr(import_module(module_name), name, default)
    except ImportError:
        return default


def _require_private(module_name: str, name: str) -> Any:
    """Return the function `name`, or one that raises when it is called, so that other features still work."""

    def raise_unsupported(*args: object, **kwargs: object) -> None:
        raise RuntimeError(_format_unsupported(f"{module_name}.{name}"))

    return _find_private(module_name, name, raise_unsupported)


# With the empty fallback, every batch goes through the public `default_collate`.
COLLATE_MODULE_NAME = f"{_UTILS_PACKAGE}.collate"
COLLATE_FN_MAP: dict[object, object] = _find_private(COLLATE_MODULE_NAME, "default_collate_fn_map", {})
collate_tensors: Callable[[Any], object] = _require_private(COLLATE_MODULE_NAME, "collate_tensor_fn")

# Takes the base seed and the worker id.
generate_numpy_seed: Callable[[int, int], list[int]] = _require_private(
    f"{_UTILS_PACKAGE}.worker", "_generate_state"
)
# Takes the user's `worker_init_fn`, the world size, the rank and the worker id.
init_sharded_worker: Callable[[Callable[[int], None] | None, int, int, int], None] = _require_private(
    "torch.utils.data.dataloader", "_sharding_worker_init_fn"
)
_pin_memory = _require_private(f"{_UTILS_PACKAGE}.pin_memory", "pin_memory")
_create_worker_info = _require_private(f"{_UTILS_PACKAGE}.worker", "WorkerInfo")
_TorchIterator: Any = _find_private("torch.utils.data.dataloader", "_BaseDataLoaderIter", object)

# Without the flag, every `next` takes torch's path, which records a profiler event.
_profiler: Any = torch.autograd.profiler
HAS_PROFILER_FLAG = hasattr(_profiler, "_is_profiler_enabled")


def set_worker_info(worker_id: int, worker_count: int, seed: int, dataset: object) -> None:
    """Set the result of `torch.utils.data.get_worker_info` in this process."""
    info = _create_worker_info(id=worker_id, num_workers=worker_count, seed=seed, dataset=dataset)
    vars(import_module(get_worker_info.__module__))["_worker_info"] = info
    if get_worker_info() is not info:
        raise RuntimeError(_format_unsupported(f"{_UTILS_PACKAGE}.worker._worker_info"))


def get_untyped_storage(storage: Any) -> object:
    """Return the memory of a `TypedStorage`. The public fallback emits a deprecation warning."""
    if hasattr(storage, "_untyped_storage"):
        return storage._untyped_storage
    return storage.untyped()


def get_persistent_iterator(loader: DataLoader[Any]) -> Any:
    """Return the iterator that owns the persistent workers of `loader`, or None."""
    return getattr(loader, "_iterator", None)


def set_persistent_iterator(loader: DataLoader[Any], iterator: Any) -> None:
    """Store `iterator` in torch's attribute, which Lightning clears to stop persistent workers."""
    loader._iterator = iterator


class _LoaderProxy:
    """A view of `loader` in which `index_sampler` replaces the sampler."""

    def __init__(self, loader: DataLoader[Any], index_sampler: Iterable[object]) -> None:
        self._loader = loader
        self._index_sampler = index_sampler

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


class BaseIterator(_TorchIterator):  # type: ignore[misc]
    """torch's base iterator under stable names. It generates the seeds, so they match torch's exactly.

    The constructor and `reset_sampler` each call `iter(index_sampler)`.
    """

    def __init__(self, loader: DataLoader[Any], index_sampler: Iterable[object]) -> None:
        if _TorchIterator is object:
            raise RuntimeError(_format_unsupported("torch.utils.data.dataloader._BaseDataLoaderIter"))
        super().__init__(_LoaderProxy(loader, index_sampler))
        for name in _ITERATOR_ATTRIBUTES:
            if not hasattr(self, name):
                raise RuntimeError(_format_unsupported(f"_BaseDataLoaderIter.{name}"))
        if self._index_sampler is not index_sampler:
            raise RuntimeError(_format_unsupported("DataLoader._index_sampler"))
        self.rank: int = self._rank
        self.world_size: int = self._world_size
        self.pins_memory: bool = self._pin_memory

    def get_seeds(self) -> tuple[int, int | None]:
        """Return the workers' base seed, and the seed that a datapipe shares across ranks."""
        return self._base_seed, self._shared_seed

    def restore_position(self, base_seed: int, shared_seed: int | None, yielded_count: int) -> None:
        """Replace the seeds and the batch count by those of a saved epoch."""
        self._base_seed = base_seed
        self._shared_seed = shared_seed
        self._num_yielded = yielded_count

    def reset_sampler(self, loader: DataLoader[Any], *, is_first_epoch: bool) -> None:
        """Restart the sampler and generate a datapipe's seed, as torch does for each epoch with workers."""
        shared_seed = self._shared_seed
        super()._reset(loader, is_first_epoch)
        if is_first_epoch:  # torch has already started its workers with the previous seed
            self._shared_seed = shared_seed

    def make_pin_function(self) -> Callable[[object], object]:
        """Return a function that pins a batch. It holds no reference to this iterator."""
        device = self._pin_memory_device
        return lambda batch: _pin_memory(batch, device)

    def get_next_batch(self) -> object:
        """Return the next batch, or raise StopIteration."""
        raise NotImplementedError

    def restart_epoch(self, loader: DataLoader[Any]) -> None:
        """Start the next epoch on the same persistent workers."""
        raise NotImplementedError

    def __next__(self) -> Any:
        # torch's method records a profiler event for each call, which is measurable with small batches.
        is_profiling = not HAS_PROFILER_FLAG or _profiler._is_profiler_enabled
        if is_profiling or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch = self.get_next_batch()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> object:
        return self.get_next_batch()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self.restart_epoch(loader)


def is_sole_storage_owner(tensor: torch.Tensor) -> bool:
    """Return whether no other tensor and no array shares the memory of `tensor`."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return False
    storage = tensor.untyped_storage()
    # Memory that is shared with numpy is not resizable. `tensor` and `storage` each count as one use.
    return bool(storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2)
