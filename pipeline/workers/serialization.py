"""Pickling of stages, tasks and results between the user's process and its own workers."""

import io
import pickle
import sys
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType, TracebackType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np

from pipeline.data.copying import is_tensor
from pipeline.data.slab_pool import MIN_SLAB_ARRAY_BYTES
from pipeline.tasks.task import Task, TaskResult
from pipeline.util.errors import format_exception

type BufferCallback = Callable[[pickle.PickleBuffer], bool]  # returns True to keep the buffer in the pickle
type LoadFn = Callable[[Buffer, Sequence[Buffer]], object]  # receives a pickle and its out-of-band buffers

# A class that is sent to a worker by value is sent back as its `id`. Unpickling it by value again would
# overwrite the methods of the user's class with copies.
_classes_by_id: WeakValueDictionary[int, type] = WeakValueDictionary()
_ids_by_class: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_NO_CLASS_IDS = pickle.dumps([])


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles tracebacks, tensors, filenames and unimportable modules."""

    def __init__(self, buffer_callback: BufferCallback | None = None) -> None:
        self._file = io.BytesIO()
        self._classes_by_value: list[type] = []
        self.has_copied_classes = False
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL, buffer_callback)

    def dumps(self, value: object) -> bytes:
        """Return the pickle of `value`, followed by a pickle of the ids of the classes sent by value."""
        self.dump(value)
        class_ids = [(id(cls), cls) for cls in self._classes_by_value]
        _classes_by_id.update(class_ids)
        self.dump(class_ids)
        pickled = self._file.getvalue()
        self._classes_by_value.clear()
        self._file.__init__()  # type: ignore[misc]  # unlike `truncate`, this does not copy `pickled`
        return pickled

    def reducer_override(self, value: object) -> object:
        if type(value) is np.ndarray:
            return NotImplemented
        if isinstance(value, type | FunctionType):
            return self._reduce_definition(value)
        if isinstance(value, BaseException | TracebackType):
            from tblib.pickling_support import pickle_exception, pickle_traceback

            if isinstance(value, BaseException):
                return pickle_exception(value)
            return pickle_traceback(value)
        if isinstance(value, CodeType):
            # cloudpickle replaces the filename, which tracebacks and warnings need.
            return _make_code, (value.co_filename, *self.dispatch_table[CodeType](value))
        if is_tensor(value):
            return _reduce_tensor(value)
        return NotImplemented

    def _reduce_definition(self, value: type | FunctionType) -> object:
        if isinstance(value, type) and value in _ids_by_class:
            return _get_class_by_id, (_ids_by_class[value],)
        if _needs_registration(value.__module__):
            with _register_by_value(value.__module__):
                reduced = super().reducer_override(value)
        else:
            reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and value.__module__ != "builtins":
            self._classes_by_value.append(value)
            self.has_copied_classes = True
        return reduced


def _make_code(
    filename: str, constructor: Callable[..., CodeType], arguments: tuple[object, ...]
) -> CodeType:
    return constructor(*arguments).replace(co_filename=filename)


def is_importable_module(module_name: str) -> bool:
    """Return whether the functions and classes of `module_name` are pickled by name."""
    if module_name == "__main__" or not sys.modules.get(module_name):
        return False
    prefixes = tuple(f"{name}." for name in cloudpickle.list_registry_pickle_by_value())
    return _is_importable(module_name.partition(".")[0]) and not f"{module_name}.".startswith(prefixes)


def _needs_registration(module_name: str) -> bool:
    """Return whether cloudpickle would refer by name to a module that a worker cannot import."""
    if not sys.modules.get(module_name) or _is_importable(module_name.partition(".")[0]):
        return False
    return module_name not in cloudpickle.list_registry_pickle_by_value()


@contextmanager
def _register_by_value(module_name: str) -> Iterator[None]:
    module = sys.modules[module_name]
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@cache
def _is_importable(package_name: str) -> bool:
    """Return False for a module that was loaded from an explicit path outside `sys.path`."""
    if package_name == "__main__":
        return True
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package_name, None) for finder in finders)


def _get_class_by_id(class_id: int) -> type:
    return _classes_by_id[class_id]


def _reduce_tensor(tensor: Any) -> object:
    """Reduce to an array, which can be sent in shared memory. Torch copies a view's whole storage twice."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.requires_grad:
        return NotImplemented
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except TypeError, RuntimeError:  # a dtype or layout that numpy lacks
        return NotImplemented


def dumps(value: object, buffer_callback: BufferCallback | None = None) -> bytes:
    """Pickle `value` for `loads`."""
    return Pickler(buffer_callback).dumps(value)


def make_buffer_collector(buffers: list[memoryview]) -> BufferCallback:
    """Return a callback that appends uncopied views of large buffers to `buffers`."""

    def collect_buffer(buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < MIN_SLAB_ARRAY_BYTES
        if not is_small:
            buffers.append(buffer.raw())
        return is_small

    return collect_buffer


def dump_parts(value: object, pickler_class: Callable[[BufferCallback], Pickler] = Pickler) -> list[Buffer]:
    """Return the pickle of `value`, followed by uncopied views of its large buffers."""
    buffers: list[memoryview] = []
    pickled = pickler_class(make_buffer_collector(buffers)).dumps(value)
    return [pickled, *buffers]


def dump_task(task: object) -> list[Buffer]:
    """Return what `dump_parts` would, but with the faster `pickle` if the task has only the keys of its samples."""
    if isinstance(task, Task) and task.items is None and task.file_log is None and not task.used_attempts:
        return [pickle.dumps(task, pickle.HIGHEST_PROTOCOL) + _NO_CLASS_IDS]
    return dump_parts(task)


def loads(data: Buffer, buffers: Iterable[Buffer] = (), *, remote: bool = False) -> Any:
    """Unpickle `data`. A worker passes `remote=True`, so that it sends back by-value classes as ids."""
    return load_next(pickle.Unpickler(io.BytesIO(data), buffers=buffers), remote=remote)


def load_next(unpickler: pickle.Unpickler, *, remote: bool) -> Any:
    """Read one result of `Pickler.dumps` from `unpickler`."""
    value = unpickler.load()
    class_ids = unpickler.load()
    if remote:
        for class_id, cls in class_ids:
            _classes_by_id[class_id] = cls
            _ids_by_class[cls] = class_id
    return value


def dump_result(result: TaskResult | Exception, buffer_callback: BufferCallback | None = None) -> bytes:
    """Pickle `result`. An unpicklable exception or failed sample is replaced, so that no failure is lost."""
    if isinstance(result, Exception):
        return dumps(_make_picklable(result))
    for failure in result.failures:
        failure.error = _make_picklable(failure.error)
        if not _can_round_trip(failure.sample):
            failure.sample = None
    return dumps(result, buffer_callback)


def _make_picklable(error: BaseException) -> BaseException:
    if _can_round_trip(error):
        return error
    substitute = RuntimeError(f"{format_exception(error)} (the exception itself can't be pickled)")
    return substitute.with_traceback(error.__traceback__)


def _can_round_trip(value: object) -> bool:
    try:
        loads(dumps(value))
    except Exception:
        return False
    return True
