"""Whether a file or a callable is the user's code, a library's or the runtime's."""

import os
import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
)

OWN_PACKAGES = frozenset({"pipeline", "stages"})
OWN_PACKAGE_PATHS = tuple(str(Path(__file__).parents[2] / package) + os.sep for package in OWN_PACKAGES)
INSTALLATION_DIRECTORY_NAMES = ("site-packages", "dist-packages")
_STANDARD_PATHS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class CodeOwner(Enum):
    USER = auto()
    LIBRARY = auto()  # an installed package, or any native extension
    RUNTIME = auto()  # the standard library or this project


@lru_cache(maxsize=4096)
def get_file_owner(filename: str) -> CodeOwner:
    """Return the owner of the source file `filename`."""
    if filename.startswith(OWN_PACKAGE_PATHS):
        return CodeOwner.RUNTIME
    if any(name in filename for name in INSTALLATION_DIRECTORY_NAMES):
        return CodeOwner.LIBRARY
    return CodeOwner.RUNTIME if filename.startswith(_STANDARD_PATHS) else CodeOwner.USER


def describe_callable(function: object) -> tuple[str, CodeOwner]:
    """Return the name and the owner of `function`, without running any code of the user's objects."""
    while type(function) is partial:
        function = function.func
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is FunctionType:
        return function.__name__, get_file_owner(function.__code__.co_filename)
    if type(function) is MethodDescriptorType:
        return function.__name__, _get_module_owner(_get_string(function.__objclass__, "__module__"))
    if issubclass(type(function), type):
        return _get_string(function, "__name__"), _get_module_owner(_get_string(function, "__module__"))
    call_method = getattr(type(function), "__call__", None)  # noqa: B004
    if type(call_method) is FunctionType:
        return "__call__", get_file_owner(call_method.__code__.co_filename)
    module_name = _get_string(function, "__module__")
    receiver = function.__self__ if type(function) in (BuiltinFunctionType, MethodWrapperType) else None  # type: ignore[attr-defined]
    if not module_name and receiver is not None:  # OpenCV's functions have no module or receiver
        module_name = _get_string(type(receiver), "__module__")
    return _get_string(function, "__name__"), _get_module_owner(module_name)


def _get_string(value: object, attribute_name: str) -> str:
    try:
        attribute = getattr(value, attribute_name)
    except Exception:  # a metaclass or a native proxy may raise anything, which would fail the monitored call
        return ""
    return attribute if isinstance(attribute, str) else ""


def is_runtime_package(package: str) -> bool:
    """Return whether the top-level `package` is part of the standard library or of this project."""
    return package in sys.stdlib_module_names or package in OWN_PACKAGES


def _get_module_owner(module_name: str) -> CodeOwner:
    package = module_name.partition(".")[0]
    if is_runtime_package(package):
        return CodeOwner.RUNTIME
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or (filename and filename.endswith(".py")):
        return get_file_owner(filename or "")
    return CodeOwner.LIBRARY
