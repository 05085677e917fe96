"""Running a callback once a module is imported, without importing it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

type ModuleCallback = Callable[[ModuleType], object]

_callbacks_by_module: defaultdict[str, dict[str, ModuleCallback]] = defaultdict(dict)


def call_after_import(module_name: str, key: str, callback: ModuleCallback) -> None:
    """Call `callback(module)` now or after the import. It replaces a pending callback with the same `key`."""
    if module := sys.modules.get(module_name):
        callback(module)
        return
    _callbacks_by_module[module_name][key] = callback
    if _CallbackFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _CallbackFinder)


class _CallbackLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for callback in _callbacks_by_module.pop(self.name, {}).values():
            callback(module)


class _CallbackFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks_by_module:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _CallbackLoader(name, spec.loader.path)
        return spec
