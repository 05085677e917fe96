"""Accelerate's private names.

Accelerate replaces each loader that it prepares with an instance of torch's class, and has no hook for
another class. The two functions that do so are wrapped to keep `stages.torch.DataLoader`, and other loaders are
unaffected. If that fails, a warning is logged and Accelerate's loader is used, which yields the same batches.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.data import IterableDataset

from pipeline.extension import logger

_DEFINING_MODULE_NAME = "accelerate.data_loader"
_MODULE_NAMES = ("accelerate", "accelerate.accelerator", _DEFINING_MODULE_NAME)
_FUNCTION_NAMES = ("prepare_data_loader", "skip_first_batches")
_WRAPPER_MARKER = "headrace_loader_class"
_SAMPLING_PARAMETERS = frozenset({"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"})


def patch_accelerate(loader_class: type) -> None:
    """Make Accelerate preserve instances of `loader_class`. Do nothing unless it has been imported."""
    for module in filter(None, map(sys.modules.get, _MODULE_NAMES)):
        for name in _FUNCTION_NAMES:
            function = vars(module).get(name)
            if function is None:
                if module.__name__ == _DEFINING_MODULE_NAME:
                    _warn_fallback(f"{_DEFINING_MODULE_NAME}.{name} does not exist")
            elif not hasattr(function, _WRAPPER_MARKER):
                setattr(module, name, _wrap_function(function, loader_class))


def _warn_fallback(reason: str) -> None:
    logger.warning(
        "Accelerate will use torch's DataLoader instead of stages.torch.DataLoader, because %s.", reason
    )


def _wrap_function(function: Callable[..., object], loader_class: type) -> Callable[..., object]:
    @wraps(function)
    def prepare_loader(dataloader: object, *args: object, **kwargs: object) -> object:
        prepared = function(dataloader, *args, **kwargs)
        if isinstance(dataloader, loader_class):
            _replace_base_loader(prepared, dataloader, loader_class)
        return prepared

    setattr(prepare_loader, _WRAPPER_MARKER, loader_class)
    return prepare_loader


def _replace_base_loader(prepared: Any, original: Any, loader_class: type) -> None:
    """Replace the loader inside `prepared` by a `loader_class` with the same arguments."""
    base_loader = vars(prepared).get("base_dataloader")
    if base_loader is None:
        _warn_fallback(f"its {type(prepared).__name__} has no base_dataloader attribute")
        return
    if isinstance(base_loader, loader_class):
        return
    # `DataLoaderDispatcher` corrects a saved position by editing the keys of torchdata's state.
    if prepared.use_stateful_dataloader and type(prepared).__name__ == "DataLoaderDispatcher":
        return
    arguments = _get_loader_arguments(base_loader, loader_class)
    prepared.base_dataloader = loader_class(
        **arguments, snapshot_every_n_steps=original.snapshot_every_n_steps
    )
    prepared.dl_state_dict = prepared.base_dataloader.state_dict()


def _get_loader_arguments(loader: Any, loader_class: type) -> dict[str, object]:
    """Return the arguments for a `loader_class` that is equivalent to torch's `loader`."""
    names = set(inspect.signature(loader_class).parameters) - _SAMPLING_PARAMETERS
    names.remove("snapshot_every_n_steps")
    arguments = {name: getattr(loader, name) for name in names}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return arguments | {"batch_sampler": loader.batch_sampler}
    arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if not isinstance(loader.dataset, IterableDataset):
        arguments["sampler"] = loader.sampler
    return arguments
