"""Lazy imports of optional libraries, with an error that names the extra to install."""

import importlib
from importlib.util import find_spec
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import and return `module_name`, which `headrace[extra]` installs."""
    require_optional(module_name, extra)
    return importlib.import_module(module_name)


def require_optional(module_name: str, extra: str) -> None:
    """Raise ModuleNotFoundError unless the package of `module_name` is installed. Don't import it."""
    package = module_name.partition(".")[0]
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f'this stage needs {package}, which is not installed: pip install "headrace[{extra}]"',
            name=package,
        )
