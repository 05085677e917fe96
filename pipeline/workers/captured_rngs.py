"""Finding and seeding captured RNGs: those that a stage's function or dataset refers to, such as `self.rng`."""

import gc
import hashlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import (
    AsyncGeneratorType,
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from numpy import ndarray

from pipeline.data.copying import SCALAR_TYPES, TEXT_TYPES
from pipeline.ops.base import Op, Trait
from pipeline.ops.iterator_source import IteratorTaskOp
from pipeline.ops.kernels import ResultOwnership
from pipeline.planning.steps import FusedStages
from pipeline.workers.rng_states import Rng, get_global_rngs, get_rng_types, seed_rng
from pipeline.workers.snapshot.user_code import get_instance_dict, get_package_name, is_installed_path
from pipeline.workers.snapshot.watches import read_closure

_LEAF_TYPES = SCALAR_TYPES | TEXT_TYPES | {ndarray, Trait, ResultOwnership}
_CONTAINER_ITERATORS: list[tuple[Any, Any]] = [
    (dict, dict.values),
    (list, list.__iter__),
    (tuple, tuple.__iter__),
]
# A longer container holds data and not transforms, so only its first items are searched.
_MAX_CONTAINER_LENGTH = 256
_LONG_CONTAINER_ITEM_COUNT = 4
_MAX_OBJECT_COUNT = 10_000
_INLINE_VALUES_FLAG = 1 << 2  # Py_TPFLAGS_INLINE_VALUES: instances can store attributes without a dict

type _References = Iterator[tuple[object, object]]  # each referent with its name, key or index


class CapturedRng(NamedTuple):
    rng: Rng
    salt: int  # the hash of its attribute path from the stage, which is the same in every process


class CapturedRngCache:
    """Searches each `FusedStages` once per epoch, because `set_epoch` or the user may replace an RNG."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[FusedStages, tuple[int, list[list[CapturedRng]]]] = (
            WeakKeyDictionary()
        )

    def find_rngs(self, stages: FusedStages, epoch: int) -> list[list[CapturedRng]]:
        """Return the captured generators of each step of `stages`."""
        entry = self._entries.get(stages)
        if entry is None or entry[0] != epoch:
            entry = (epoch, [_find_op_rngs(step.op) for step in stages.steps])
            self._entries[stages] = entry
        return entry[1]


def _find_op_rngs(op: Op) -> list[CapturedRng]:
    if isinstance(op, IteratorTaskOp):
        return find_captured_rngs(op.source)  # from the unwrapped source, for the same paths and salts
    if Trait.CALLS_USER_CODE in op.traits:
        return find_captured_rngs(op)
    return []


def seed_captured_rngs(captured_rngs: list[CapturedRng], seed: int) -> None:
    """Give each of `captured_rngs` its own stream for the 64-bit `seed`."""
    for rng, salt in captured_rngs:
        seed_rng(rng, seed ^ salt)


def find_captured_rngs(root: object) -> list[CapturedRng]:
    """Return the generators, other than the global ones, that a breadth-first search reaches from `root`."""
    # Reading an object's `__dict__` makes CPython's access to its attributes slower from then on.
    # Only a salt needs the attribute names, so the first search omits them.
    if not _search_rngs(root, _iter_attribute_values):
        return []
    return _search_rngs(root, _iter_attributes)


def _search_rngs(root: object, iter_attributes: Callable[[object], _References]) -> list[CapturedRng]:
    rng_types = get_rng_types()
    captured_rngs = []
    visited = {id(root): root}  # the values keep the ids unique
    queue = deque([("", root)])
    while queue and len(visited) < _MAX_OBJECT_COUNT:
        path, parent = queue.popleft()
        for name, value in _iter_references(parent, iter_attributes):
            if type(value) in _LEAF_TYPES or id(value) in visited:
                continue
            visited[id(value)] = value
            if not issubclass(type(value), rng_types):
                queue.append((f"{path}/{name}", value))
            elif not isinstance(value, random.SystemRandom) and value not in get_global_rngs():
                digest = hashlib.blake2b(f"{path}/{name}".encode(errors="replace"), digest_size=8).digest()
                captured_rngs.append(CapturedRng(value, int.from_bytes(digest)))
    return captured_rngs


def iter_reachable_code(roots: Iterable[object], excluded_class: type) -> Iterator[CodeType]:
    """Yield the code that the same search reaches from `roots`, other than through `excluded_class`."""
    visited: dict[int, object] = {id(excluded_class): excluded_class}
    queue = deque(roots)
    while queue and len(visited) < _MAX_OBJECT_COUNT:
        for _, value in _iter_references(queue.popleft(), _iter_attribute_values):
            if type(value) in _LEAF_TYPES or id(value) in visited:
                continue
            visited[id(value)] = value
            queue.append(value)
            if type(value) is FunctionType:
                yield value.__code__
            elif type(value) is GeneratorType:
                yield value.gi_code
            elif type(value) is AsyncGeneratorType:
                yield value.ag_code


def _iter_references(value: object, iter_attributes: Callable[[object], _References]) -> _References:
    # `type` and not `isinstance`, which would evaluate a lazy proxy through its `__class__`.
    value_type = type(value)
    if issubclass(value_type, type):
        assert isinstance(value, type)
        yield from _iter_class_references(value)
    elif type(value) is FunctionType:
        yield from _iter_function_references(value)
    elif type(value) is MethodType:
        yield "self", value.__self__
        yield "function", value.__func__
    elif type(value) is BuiltinMethodType:
        yield "self", value.__self__
    elif type(value) is partial:
        yield from enumerate([value.func, value.args, value.keywords])
    elif type(value) is staticmethod or type(value) is classmethod:
        yield "function", value.__func__
    elif not issubclass(value_type, ModuleType):
        yield from _iter_items(value)
        # Loggers, threads, sockets and the like refer to many objects, but not to the user's transforms.
        if value_type is SimpleNamespace or not _is_standard_class(value_type):
            yield from iter_attributes(value)
            if not _is_own_class(value_type):
                yield "class", value_type


def _iter_items(value: Any) -> _References:
    """Yield the items of a built-in container, without calling the methods of a subclass."""
    for container_type, iterate in _CONTAINER_ITERATORS:
        if issubclass(type(value), container_type):
            length = container_type.__len__(value)
            if length > _MAX_CONTAINER_LENGTH:
                length = _LONG_CONTAINER_ITEM_COUNT
            yield from enumerate(list(islice(iterate(value), length)))


def _iter_attribute_values(value: object) -> _References:
    """Yield the values of `_iter_attributes`, if possible without creating the `__dict__` of `value`."""
    if type(value).__flags__ & _INLINE_VALUES_FLAG:
        referents = gc.get_referents(value)  # the attribute values or a dict of them, and the class
        if not [item for item in referents if type(item) is dict and len(item) > _MAX_CONTAINER_LENGTH]:
            return enumerate(referents)
    return _iter_attributes(value)


def _iter_attributes(value: object) -> _References:
    with suppress(AttributeError, TypeError):
        yield from list(get_instance_dict(value).items())
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, descriptor in vars(base).items():
            if type(descriptor) is MemberDescriptorType:
                with suppress(AttributeError):  # an empty slot
                    yield name, descriptor.__get__(value)


def _iter_class_references(cls: type) -> _References:
    """Yield the generators among the class attributes, and the methods other than `__init__`."""
    searched_types = (*get_rng_types(), FunctionType, staticmethod, classmethod)
    for base in cls.__mro__:
        if _is_standard_class(base) or _is_own_class(base):
            continue
        for name, attribute in list(vars(base).items()):
            if name != "__init__" and issubclass(type(attribute), searched_types):
                yield name, attribute


def _iter_function_references(function: FunctionType) -> _References:
    code = function.__code__
    yield from read_closure(function).items()
    if is_installed_path(code.co_filename):
        return
    yield "defaults", function.__defaults__
    yield "keyword defaults", function.__kwdefaults__
    names = list(_iter_names(code))
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if type(value) is ModuleType and _is_user_module(value):
            for attribute_name in names:
                yield f"{name}.{attribute_name}", vars(value).get(attribute_name)


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _is_own_class(cls: type) -> bool:
    return str(cls.__module__).startswith(("pipeline.", "stages."))


def _is_standard_class(cls: type) -> bool:
    return _is_standard_module(str(cls.__module__))


@cache
def _is_standard_module(name: str) -> bool:
    return get_package_name(name) in sys.stdlib_module_names


def _is_user_module(module: ModuleType) -> bool:
    path = vars(module).get("__file__")
    return isinstance(path, str) and not is_installed_path(path)
