"""Ray's private names. Each use first checks that the name still exists."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def disable_api_server() -> None:
    """Keep nodes started by this process from running the API server, which probes cloud metadata addresses.

    It does so even with the dashboard and usage statistics disabled.

    Raises:
        RuntimeError: This version of Ray has no such hook.
    """
    node_class = _require_attribute("ray._private.node", "Node").Node
    if not hasattr(node_class, "start_api_server"):
        raise _make_unsupported_error("ray._private.node.Node.start_api_server")
    node_class.start_api_server = lambda *_, **__: None


@contextmanager
def use_loopback_address() -> Iterator[None]:
    """Keep Ray from substituting the machine's external address for a loopback address.

    The environment variable for this is read when Ray is imported, which may have happened already.

    Raises:
        RuntimeError: This version of Ray has no such setting.
    """
    constants = _require_attribute("ray._private.ray_constants", "ENABLE_RAY_CLUSTER")
    was_enabled = constants.ENABLE_RAY_CLUSTER
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_enabled


@contextmanager
def use_private_rng() -> Iterator[None]:
    """Keep `ray.init` from drawing subscriber ids from the user's global `random` generator.

    This does nothing if Ray's core module no longer refers to `random`.
    """
    core_module = _find_module("ray._raylet")
    if getattr(core_module, "random", None) is not random:
        yield
        return
    core_module.random = random.Random()
    try:
        yield
    finally:
        core_module.random = random


def _find_module(module_name: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        return None


def _require_attribute(module_name: str, attribute: str) -> Any:
    """Return the module `module_name`, after checking that it has `attribute`."""
    module = _find_module(module_name)
    if not hasattr(module, attribute):
        raise _make_unsupported_error(f"{module_name}.{attribute}")
    return module


def _make_unsupported_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"A local cluster can't be restricted to loopback, because this version of Ray has no {name}. "
        "Call ray.init() before creating the loader."
    )
