"""Copying the instances of plain classes that a pipeline's user code may modify.

Any other instance keeps its identity, on which a program may rely. The code is searched when the first
instance is found in a sample, so other pipelines don't pay for it.
"""

import dis
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from operator import is_
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from pipeline.data.copying import SCALAR_TYPES, TEXT_TYPES, is_optional_instance, is_tensor
from pipeline.ops.base import Op, Trait
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.iterator_source import IteratorSourceOp
from pipeline.planning.steps import FusedStages, Step
from pipeline.util.change_detection import is_immutable_array
from pipeline.util.code_owners import CodeOwner, get_file_owner, is_runtime_package
from pipeline.util.tree import get_children, get_instance_attributes, is_rebuildable, rebuild_structure
from pipeline.workers.captured_rngs import iter_reachable_code
from pipeline.workers.snapshot.user_code import find_code_names, get_package_name

_IMMUTABLE_TYPES = SCALAR_TYPES | TEXT_TYPES
_RESOURCE_METHOD_NAMES = frozenset({"__await__", "__call__", "__del__", "__enter__", "__next__", "close"})
_SIGNAL_METHOD_NAMES = ("add_done_callback", "wait")  # of a future or an event
_DYNAMIC_ACCESS_NAMES = frozenset({"setattr", "vars", "__dict__"})
# An attribute beyond these limits refers to shared data, such as a vocabulary or a parent, and is not copied.
_MAX_DEPTH = 8
_MAX_ITEM_COUNT = 2**14
_MAX_BUFFER_BYTES = 64 * 2**20

type CopyFunction = Callable[[Any], Any]


class _AttributeUsage(NamedTuple):
    mentioned_names: frozenset[str]
    assigned_names: frozenset[str]
    may_add_attributes: bool


class _LimitExceededError(Exception):
    pass


class InstanceCopier:
    """Copies an instance that holds an array, or whose attributes the user code of `ops` may modify."""

    def __init__(self, ops: Sequence[Op]) -> None:
        # An op may refer to its loader, which `_copiers_by_segment` would then keep alive.
        self._op_references = list(map(ref, ops))
        self._uncopied_types: set[type] = set()
        self._usage_by_class: dict[type, _AttributeUsage | None] = {}

    def __call__(self, value: Any, copy_buffer: CopyFunction) -> Any:
        """Return a copy of `value`, or `value` itself. `copy_buffer` copies an array, a tensor or an image."""
        if type(value) in self._uncopied_types:
            return value
        if self.get_usage(type(value)) or _is_data_frame(value):
            return _Traversal(self, copy_buffer).copy_value(value, is_mentioned=False, depth=0)
        self._uncopied_types.add(type(value))
        return value

    @property
    def _ops(self) -> list[Op]:
        return [op for reference in self._op_references if (op := reference())]

    @cached_property
    def argument_ids(self) -> set[int]:
        """The ids of the stages' arguments, such as a dataset to which each of its samples refers."""
        return {id(value) for op in self._ops for value in get_instance_attributes(op).values()}

    def get_usage(self, cls: type) -> _AttributeUsage | None:
        """Return how the user code uses the attributes of `cls`, or None unless that is a plain class."""
        if cls not in self._usage_by_class:
            usage = None
            if _is_plain_class(cls):
                usage = _analyze_usage(iter_reachable_code(self._ops, excluded_class=cls), cls)
            self._usage_by_class[cls] = usage
        return self._usage_by_class[cls]


class _Traversal:
    def __init__(self, copier: InstanceCopier, copy_buffer: CopyFunction) -> None:
        self._copier = copier
        self._copy_buffer = copy_buffer
        self._item_count = 0

    def copy_value(self, value: Any, *, is_mentioned: bool, depth: int) -> Any:
        """Return `value` unless it may be modified. `is_mentioned` says whether user code names its attribute."""
        if type(value) in _IMMUTABLE_TYPES or id(value) in self._copier.argument_ids:
            return value
        if depth > _MAX_DEPTH or self._item_count > _MAX_ITEM_COUNT:
            raise _LimitExceededError
        self._item_count += 1
        if usage := self._copier.get_usage(type(value)):
            return self._copy_instance(value, usage, depth)
        if _is_copied_buffer(value) or (is_mentioned and isinstance(value, bytearray | set)):
            return self._copy_buffer(value)
        if _is_data_frame(value):
            return value.copy(deep=False)  # pandas copies the data on the first write
        if is_rebuildable(value):
            return self._copy_container(value, is_mentioned=is_mentioned, depth=depth)
        return value

    def _copy_container(self, container: Any, *, is_mentioned: bool, depth: int) -> object:
        self._item_count += len(container) if hasattr(container, "__len__") else 0
        if self._item_count > _MAX_ITEM_COUNT:
            raise _LimitExceededError
        children = get_children(container)
        copies = children
        if not _IMMUTABLE_TYPES.issuperset(map(type, children)):
            copies = [
                self.copy_value(child, is_mentioned=is_mentioned, depth=depth + 1) for child in children
            ]
        is_modifiable = is_mentioned and not isinstance(container, tuple)
        if is_modifiable or not all(map(is_, copies, children, strict=True)):
            return rebuild_structure(container, copies)
        return container

    def _copy_instance(self, instance: Any, usage: _AttributeUsage, depth: int) -> object:
        attributes = dict(get_instance_attributes(instance))
        if not attributes or any(map(_is_signal_class, map(type, attributes.values()), strict=False)):
            return instance
        copies = dict(attributes)
        for name, value in attributes.items():
            try:
                is_mentioned = name in usage.mentioned_names
                copies[name] = self.copy_value(value, is_mentioned=is_mentioned, depth=depth + 1)
            except _LimitExceededError:
                if depth:
                    raise
            if not depth:
                self._item_count = 0
        is_assigned = usage.may_add_attributes or not usage.assigned_names.isdisjoint(attributes)
        if not is_assigned and all(map(is_, copies.values(), attributes.values(), strict=True)):
            return instance
        if hasattr(type(instance), "__copy__"):
            copied = instance.__copy__()
        else:
            copied = object.__new__(type(instance))
        if copied is not instance:
            for name, value in copies.items():
                object.__setattr__(copied, name, value)
        return copied


def _is_copied_buffer(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes <= _MAX_BUFFER_BYTES and not is_immutable_array(value)
    if is_tensor(value):
        return bool(value.numel() * value.element_size() <= _MAX_BUFFER_BYTES)
    return is_optional_instance(value, "PIL.Image", "Image")


def _is_data_frame(value: object) -> bool:
    return any(is_optional_instance(value, "pandas", name) for name in ("DataFrame", "Series"))


def _is_plain_class(cls: Any) -> bool:
    """Return whether the instances of `cls` only hold data, and all of it is in their attributes."""
    package_name = get_package_name(cls.__module__)
    if is_runtime_package(package_name) or package_name == "pandas":
        return False
    return cls.__new__ is object.__new__ and _RESOURCE_METHOD_NAMES.isdisjoint(dir(cls))


@lru_cache(maxsize=256)
def _is_signal_class(cls: Any) -> bool:
    """Return whether an object that holds an instance of `cls` is a request, for which its sender waits."""
    return any(hasattr(cls, name) for name in _SIGNAL_METHOD_NAMES)


def _analyze_usage(stage_code: Iterable[CodeType], cls: type) -> _AttributeUsage:
    """Combine `stage_code` with the methods of `cls` that it may call."""
    methods = list(_iter_methods(cls))
    method_code = {code for _, code in methods}
    mentioned_names = {"__setitem__"}
    assigned_names: set[str] = set()
    may_add_attributes = False
    pending = list(stage_code)
    while pending:
        code = pending.pop()
        owner = get_file_owner(code.co_filename)
        if owner is not CodeOwner.RUNTIME:
            names = find_code_names(code).mentioned_names
            mentioned_names |= names
            for receiver_name, name in _iter_assignments(code):
                assigned_names.add(name)
                if owner is CodeOwner.USER and receiver_name in code.co_varnames[: code.co_argcount]:
                    may_add_attributes |= receiver_name not in ("self", "cls") or code in method_code
            may_add_attributes |= owner is CodeOwner.USER and not names.isdisjoint(_DYNAMIC_ACCESS_NAMES)
        pending += [method for name, method in methods if name in mentioned_names]
        methods = [(name, method) for name, method in methods if name not in mentioned_names]
    return _AttributeUsage(frozenset(mentioned_names), frozenset(assigned_names), may_add_attributes)


def _iter_methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    for base in cls.__mro__:
        for name, attribute in vars(base).items():
            functions = [attribute.fget, attribute.fset] if type(attribute) is property else [attribute]
            for function in functions:
                if type(function) is FunctionType and name != "__init__":
                    yield name, function.__code__


def _iter_assignments(code: CodeType) -> Iterator[tuple[object, str]]:
    """Yield the receiver's variable name, if it has one, and the attribute name of each attribute assignment."""
    for previous, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
            receiver_name = previous.argval
            if type(receiver_name) is tuple:  # one instruction may load two variables
                receiver_name = receiver_name[-1]
            yield receiver_name, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_assignments(constant)


_copiers_by_segment: WeakKeyDictionary[FusedStages, InstanceCopier | None] = WeakKeyDictionary()


def register_instance_copier(steps: Sequence[Step], segments: Iterable[FusedStages]) -> InstanceCopier | None:
    """Return one copier for all `steps` of a plan, because a later stage may modify what an earlier one has copied."""
    copier = _make_instance_copier(steps)
    for stages in segments:
        _copiers_by_segment[stages] = copier
    return copier


def get_instance_copier(stages: FusedStages) -> InstanceCopier | None:
    """Return the copier for a task of `stages`. A worker has no plan, and pickles its results for later stages."""
    if stages not in _copiers_by_segment:
        _copiers_by_segment[stages] = _make_instance_copier(stages.steps)
    return _copiers_by_segment[stages]


def _make_instance_copier(steps: Sequence[Step]) -> InstanceCopier | None:
    # A queue gives each item once, and its producer may expect a result in the item.
    if any(step.output_properties.tracks_delivery for step in steps):
        return None
    ops = [
        step.op
        for step in steps
        if Trait.CALLS_USER_CODE in step.op.traits or isinstance(step.op, IteratorSourceOp | GeneratorOp)
    ]
    return InstanceCopier(ops) if ops else None
