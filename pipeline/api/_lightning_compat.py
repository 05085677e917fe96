"""The code that depends on PyTorch Lightning's private API.

Lightning's public protocol, `sampler.set_epoch`, is not enough after a resume:

- From a loader with no length, it fetches the first batch before it sets the epoch.
- With `max_steps`, it may give the rest of the saved epoch, even if that is empty, the next epoch's number.

So the method that loads the loaders' states, just before that fetch, is wrapped. Other loaders are
unaffected. If the method doesn't exist, a warning is logged and a loader follows Lightning's epoch numbers.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from pipeline.util.errors import logger

_MODULE_NAMES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_METHOD_NAME = "_load_combined_loader_states"
_WRAPPER_MARKER = "headrace_loader_class"
_OFFSET_ATTRIBUTE = "headrace_epoch_offsets"  # on the fit loop, which outlives a reloaded loader


def patch_lightning(loader_class: type) -> None:
    """Make Lightning set the epoch of a `loader_class` before it fetches. Do nothing unless it is imported."""
    for module in filter(None, map(sys.modules.get, _MODULE_NAMES)):
        if hasattr(module, _WRAPPER_MARKER):
            continue
        setattr(module, _WRAPPER_MARKER, loader_class)
        loop_class = getattr(module, "_FitLoop", None)
        method = getattr(loop_class, _METHOD_NAME, None)
        if method is None:
            logger.warning("Lightning may resume in another epoch, because it has no %s.", _METHOD_NAME)
        else:
            setattr(loop_class, _METHOD_NAME, _wrap_method(method, loader_class))


def _wrap_method(method: Callable[[Any], None], loader_class: type[Any]) -> Callable[[Any], None]:
    @wraps(method)
    def load_loader_states(fit_loop: Any) -> None:
        loads_states = fit_loop.restarting and bool(fit_loop._combined_loader_states_to_load)
        method(fit_loop)
        trainer_epoch = fit_loop.epoch_progress.current.processed
        offsets = vars(fit_loop).setdefault(_OFFSET_ATTRIBUTE, {})
        for index, loader in enumerate(fit_loop._combined_loader.flattened):
            if not isinstance(loader, loader_class):
                continue
            if loads_states:
                offsets[index] = _get_saved_epoch(loader, fit_loop) - trainer_epoch
            loader.trainer_epoch_offset = offsets.get(index, 0)
            if not loads_states:
                loader.set_epoch(trainer_epoch + loader.trainer_epoch_offset)

    return load_loader_states


def _get_saved_epoch(loader: Any, fit_loop: Any) -> int:
    """Return the epoch of the last training step. A loader that was exhausted is at the start of the next."""
    was_exhausted = loader.position == 0 and fit_loop.epoch_loop.batch_progress.current.ready > 0
    return int(loader.epoch - was_exhausted)
