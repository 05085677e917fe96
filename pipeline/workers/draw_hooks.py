"""Callbacks before and after each draw (a call of an RNG's method), implemented with `sys.monitoring`.

Comparing RNG states would show a draw only after it has changed the generator, and not which thread made it.
A call site that calls anything else is disabled on its first event, and then runs at full speed.
"""

import random
import sys
from collections.abc import Callable
from functools import partial
from sys import monitoring
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import numpy as np

from pipeline.util.errors import PipelineError
from pipeline.workers.rng_states import Rng, get_rng_types, get_torch_rng

type CallSite = tuple[int, int]  # the id of a code object, and an instruction offset

# The other ids are reserved for debuggers, coverage tools and profilers. CPython's optimizer does not use 5.
_TOOL_IDS = (4, 3, 5)
_TORCH_FUNCTION_NAMES = frozenset({
    "_sample_dirichlet", "_standard_gamma", "alpha_dropout", "bernoulli", "binomial", "cauchy", "dropout",
    "exponential", "feature_alpha_dropout", "feature_dropout", "geometric", "log_normal", "multinomial",
    "normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random",
    "randperm", "rrelu", "uniform",
})  # fmt: skip
# These functions of `torch.nn.functional` make the native call even for a model in evaluation mode.
_DROPOUT_FUNCTION_NAMES = frozenset(
    {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "rrelu"}
)
# `gauss` caches every second result in an attribute, and so uses the state without a native call.
_GAUSS_CODE = random.Random.gauss.__code__


class DrawHooks:
    """Calls `before_draw(rng, site)` and `after_draw(site)` on the drawing thread, until `close`.

    `after_draw` may also be called for a site without a matching `before_draw`.
    """

    def __init__(
        self, before_draw: Callable[[Rng, CallSite], None], after_draw: Callable[[CallSite], None]
    ) -> None:
        self._before_draw = before_draw
        self._after_draw = after_draw
        self._draw_sites: set[CallSite] = set()
        # These functions use numpy's global generator, and are not its bound methods.
        self._numpy_functions: tuple[Any, ...] = (np.random.seed, np.random.sample, np.random.ranf)
        self._numpy_rng = np.random.get_state.__self__  # type: ignore[attr-defined]
        self._cython_function_type = type(np.random.seed)
        self._tool_id = _acquire_tool_id()
        events = monitoring.events
        callbacks: dict[int, Callable[..., object]] = {
            events.CALL: self._handle_call,
            events.C_RETURN: self._handle_return,
            events.C_RAISE: self._handle_return,
            events.PY_START: self._handle_gauss_start,
            events.PY_RETURN: self._handle_gauss_return,
        }
        for event, callback in callbacks.items():
            monitoring.register_callback(self._tool_id, event, callback)
        monitoring.set_local_events(self._tool_id, _GAUSS_CODE, events.PY_START | events.PY_RETURN)
        monitoring.set_events(self._tool_id, events.CALL)

    def close(self) -> None:
        monitoring.free_tool_id(self._tool_id)

    def _handle_call(self, code: CodeType, offset: int, function: object, first_argument: object) -> object:
        site = (id(code), offset)
        rng = None if type(function) is FunctionType else self._find_rng(function, first_argument)
        if rng is None:
            return None if site in self._draw_sites else monitoring.DISABLE
        self._draw_sites.add(site)
        if code.co_name in _DROPOUT_FUNCTION_NAMES and sys._getframe(1).f_locals.get("training") is False:
            return None
        self._before_draw(rng, site)
        return None

    def _handle_return(self, code: CodeType, offset: int, function: object, first_argument: object) -> None:
        self._after_draw((id(code), offset))

    def _handle_gauss_start(self, code: CodeType, offset: int) -> None:
        self._before_draw(sys._getframe(1).f_locals["self"], (id(code), -1))

    def _handle_gauss_return(self, code: CodeType, offset: int, value: object) -> None:
        self._after_draw((id(code), -1))

    def _find_rng(self, function: Any, first_argument: object) -> Rng | None:
        """Return the generator that a call of the native `function` uses, or None."""
        while type(function) is partial:
            function = function.func
        receiver = first_argument
        if type(function) is MethodType:
            receiver = function.__self__
            function = function.__func__
        if type(function) is BuiltinFunctionType:
            receiver = function.__self__
        elif type(function) is self._cython_function_type:
            if function in self._numpy_functions:
                return self._numpy_rng
        elif type(function) is not MethodDescriptorType:
            return None
        if issubclass(type(receiver), get_rng_types()):
            return receiver
        if function.__name__.rstrip("_") in _TORCH_FUNCTION_NAMES and _is_torch_function(function, receiver):
            return get_torch_rng()
        return None


def _is_torch_function(function: object, receiver: object) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    return getattr(function, "__module__", None) == "torch" or issubclass(type(receiver), tensor_class)


def _acquire_tool_id() -> int:
    for tool_id in _TOOL_IDS:
        if monitoring.get_tool(tool_id) is None:
            monitoring.use_tool_id(tool_id, "headrace")
            return tool_id
    tool_names = [monitoring.get_tool(tool_id) for tool_id in _TOOL_IDS]
    raise PipelineError(
        f"inline stages need one of the sys.monitoring tool ids {_TOOL_IDS}, which {tool_names} use: "
        'stop one of these tools, or pass executor="process"'
    )
