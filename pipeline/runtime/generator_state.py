"""Listing the values that a user's `@stage` generator can still read, and so may have buffered.

`generator_inputs.py` uses this to decide which queue items to put back if the epoch ends early.
"""

import asyncio
import gc
import inspect
import logging
import operator
import sys
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import AsyncGeneratorType, BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from pipeline.data.copying import SCALAR_TYPES, TEXT_TYPES, is_tensor
from pipeline.util.code_owners import CodeOwner, get_file_owner
from pipeline.util.generator_flow import RemainingFlow, analyze_remaining_flow

type UserGenerator = AsyncGeneratorType[Any, Any]

# Objects of these types may be shared by unrelated values, so their identity proves nothing.
ATOMIC_TYPES = SCALAR_TYPES | TEXT_TYPES

# These refer to much of the process or hold memoized results, and are not buffers.
_IGNORED_TYPES = (CodeType, FrameType, asyncio.AbstractEventLoop, logging.Logger, type(cache(abs)))
# A container with more values than this before the first input is read is a lookup table. It is inspected only
# if its length changes, or if it has changed by the time of a first output that lags behind the inputs.
_MAX_INITIAL_VALUE_COUNT = 4096
_MAX_CHECKED_TABLE_VALUE_COUNT = 2**16
_MAX_CHECKED_TABLE_BYTES = 2**22
_TABLE_TYPES = (dict, list, tuple, deque, set, frozenset)
_ARRAY_BYTES_PER_VALUE = 1024  # a checksum of this many bytes takes as long as visiting one value
_HAVE_GC_TYPE_FLAG = 1 << 14
# Since 3.15, a loop over a built-in sequence has no iterator object: the frame's stack holds the sequence
# and an index, which can't be read.
_HAS_VIRTUAL_ITERATORS = sys.version_info >= (3, 15)


@dataclass(slots=True)
class RetainedValues:
    """The input samples and leaves (numbers, strings, arrays) reachable from some variables, once per reference."""

    values: list[object] = field(default_factory=list)
    set_members: list[object] = field(default_factory=list)  # numbers and strings only
    new_atom_ids: set[int] = field(default_factory=set)  # numbers and strings that have gained references
    visited_by_id: dict[int, object] = field(default_factory=dict)
    visit_count: int = 0


class GeneratorState:
    """Compares the variables of `generator` with those before it read from `samples`."""

    def __init__(self, generator: UserGenerator, samples: AsyncIterator[object]) -> None:
        self._generator = generator
        self._samples = samples
        self._initial_values: dict[str, RetainedValues] = {}
        self._initial_checksums: dict[str, list[int]] = {}
        self._ignored_by_id: dict[int, object] = {id(samples): samples, id(generator): generator}
        self._tables_by_id: dict[int, tuple[Sized, int]] = {}  # each with its initial length
        self._table_checksums: dict[int, int] = {}

    def record_initial_state(self) -> list[object]:
        """Record the variables, before the first input is read. Return their leaves."""
        frame = self._generator.ag_frame
        assert frame is not None
        code = frame.f_code
        created_names = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
        for name, value in _get_variables(frame, [*code.co_names, *frame.f_locals]).items():
            may_be_buffer = name in created_names and isinstance(value, list | deque | np.ndarray)
            retained = self._find_values([value], (), records_tables=not may_be_buffer)
            self._initial_values[name] = retained
            self._initial_checksums[name] = _compute_checksums(retained.values)
        return [value for retained in self._initial_values.values() for value in retained.values]

    def reclassify_changed_tables(self) -> None:
        """Treat each large container that has changed since `record_initial_state` as a buffer."""
        for key, (table, _) in list(self._tables_by_id.items()):
            if _compute_table_checksum(table) != self._table_checksums[key]:
                del self._tables_by_id[key]

    def is_initial_value(self, value: object) -> bool:
        """Return whether a variable referred to `value` before the first input was read."""
        return any(id(value) in retained.visited_by_id for retained in self._initial_values.values())

    def may_yield_again(self) -> bool:
        """Return whether the suspended generator may yield before it reads another input."""
        if _analyze_generator(self._generator).may_yield_again:
            return True
        return any(
            isinstance(referent, AsyncGeneratorType) and referent is not self._samples
            for referent in gc.get_referents(self._generator)
        )

    def may_flush(self) -> bool:
        """Return whether the suspended generator may yield after its current loop."""
        return _analyze_generator(self._generator).may_flush

    def find_changed_values(self, input_ids: Container[int], *, skips_counters: bool) -> RetainedValues:
        """Return the values in the live variables that have changed, and in the loops in progress.

        With `skips_counters`, a variable that is a number is omitted unless its id is in `input_ids`.
        """
        frame = self._generator.ag_frame
        assert frame is not None
        flow = _analyze_generator(self._generator)
        changed = self._find_values(_list_loop_iterators(self._generator), input_ids)
        for name, value in _get_variables(frame, flow.live_names).items():
            if skips_counters and type(value) in SCALAR_TYPES and id(value) not in input_ids:
                continue
            retained = self._find_values([value], input_ids)
            may_be_input = name in flow.assigned_names and id(value) in input_ids
            if may_be_input or not self._is_unchanged(name, retained):
                new_values = self._list_new_values(name, retained)
                changed.new_atom_ids.update(id(each) for each in new_values if type(each) in ATOMIC_TYPES)
                if self._is_large_variable(name):  # such as a model that counts its calls
                    retained.values = new_values
                changed.values += retained.values
                changed.set_members += retained.set_members
                changed.visit_count += retained.visit_count
            elif retained.visit_count > _MAX_INITIAL_VALUE_COUNT:
                changed.visit_count += retained.visit_count
        return changed

    def _is_unchanged(self, name: str, retained: RetainedValues) -> bool:
        initial = self._initial_values.get(name)
        return (
            initial is not None
            and len(initial.set_members) == len(retained.set_members)
            and list(map(id, initial.values)) == list(map(id, retained.values))
            and self._initial_checksums[name] == _compute_checksums(retained.values)
        )

    def _list_new_values(self, name: str, retained: RetainedValues) -> list[object]:
        """Return `retained.values` without the numbers and strings that the variable `name` had initially."""
        initial = self._initial_values.get(name, RetainedValues())
        initial_counts = Counter(id(value) for value in initial.values if type(value) in ATOMIC_TYPES)
        new_values = []
        for value in retained.values:
            initial_counts[id(value)] -= 1
            if initial_counts[id(value)] < 0:
                new_values.append(value)
        return new_values

    def _is_large_variable(self, name: str) -> bool:
        initial = self._initial_values.get(name)
        return initial is not None and initial.visit_count > _MAX_INITIAL_VALUE_COUNT

    def _find_values(
        self, roots: Iterable[object], input_ids: Container[int], *, records_tables: bool = False
    ) -> RetainedValues:
        retained = RetainedValues()
        visited_by_id = retained.visited_by_id
        stack = list(roots)
        while stack:
            value = stack.pop()
            retained.visit_count += 1
            if id(value) in input_ids or type(value) in ATOMIC_TYPES:
                retained.values.append(value)
            elif id(value) in visited_by_id or self._is_ignored(value):
                continue
            elif records_tables and _is_large_container(value):
                self._tables_by_id[id(value)] = (value, len(value))
                self._table_checksums[id(value)] = _compute_table_checksum(value)
            elif isinstance(value, set | frozenset):
                retained.visit_count += len(value)
                retained.set_members += [member for member in value if type(member) in ATOMIC_TYPES]
                stack += [member for member in value if type(member) not in ATOMIC_TYPES]
            elif isinstance(value, np.ndarray) or is_tensor(value) or not _has_referents(value):
                if isinstance(value, np.ndarray):
                    retained.visit_count += value.nbytes // _ARRAY_BYTES_PER_VALUE
                retained.values.append(value)
            else:
                stack += _list_children(value)
            visited_by_id[id(value)] = value
        return retained

    def _is_ignored(self, value: object) -> bool:
        if id(value) in self._tables_by_id:
            table, initial_length = self._tables_by_id[id(value)]
            return len(table) == initial_length
        if isinstance(value, type | ModuleType):
            return not _is_user_namespace(value)
        is_engine_object = type(value).__module__.startswith("pipeline.")
        return is_engine_object or id(value) in self._ignored_by_id or isinstance(value, _IGNORED_TYPES)


def _analyze_generator(generator: UserGenerator) -> RemainingFlow:
    assert generator.ag_frame is not None
    return analyze_remaining_flow(generator.ag_code, generator.ag_frame.f_lasti)


def _get_variables(frame: FrameType, names: Iterable[str]) -> dict[str, object]:
    """Return the values of those `names` that are bound as local or global variables."""
    local_variables = frame.f_locals
    variables = {}
    for name in names:
        if name in local_variables:
            variables[name] = local_variables[name]
        elif name in frame.f_globals:
            variables[name] = frame.f_globals[name]
    return variables


def _list_loop_iterators(generator: UserGenerator) -> list[object]:
    """Return the iterators of the unfinished loops of `generator`, which are on its frame's stack."""
    referents = gc.get_referents(generator)
    iterators: list[object] = [
        referent
        for referent in referents
        if isinstance(referent, AsyncIterator)
        or (isinstance(referent, Iterator) and operator.length_hint(referent, 1))
    ]
    if _HAS_VIRTUAL_ITERATORS and _analyze_generator(generator).may_yield_again:
        assert generator.ag_frame is not None
        stack_counts = Counter(map(id, referents))
        code = generator.ag_code
        direct_names = set(code.co_varnames) - set(code.co_cellvars)
        variables = generator.ag_frame.f_locals
        stack_counts.subtract(id(variables[name]) for name in direct_names if name in variables)
        stack_counts.subtract([id(generator.__name__), id(generator.__qualname__)])
        iterators += [
            referent
            for referent in {id(each): each for each in referents}.values()
            if isinstance(referent, list | tuple | str | bytes) and stack_counts[id(referent)] > 0
        ]
    return iterators


def _has_referents(value: object) -> bool:
    """Return whether `value` is of a type whose contents the garbage collector can list."""
    return bool(type(value).__flags__ & _HAVE_GC_TYPE_FLAG)


def _is_large_container(value: object) -> TypeGuard[Sized]:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.nbytes > _MAX_INITIAL_VALUE_COUNT * _ARRAY_BYTES_PER_VALUE
    return isinstance(value, _TABLE_TYPES) and len(value) > _MAX_INITIAL_VALUE_COUNT


def _is_user_namespace(namespace: type | ModuleType) -> bool:
    module = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
    if module is None:
        return False
    path = vars(module).get("__file__")
    if path is None:
        return module.__name__ == "__main__"
    return get_file_owner(path) is CodeOwner.USER


def _list_global_values(code: CodeType, global_variables: dict[str, object]) -> list[object]:
    """Return the values of the global variables that `code` and the functions nested in it may use."""
    values = [global_variables[name] for name in code.co_names if name in global_variables]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            values += _list_global_values(constant, global_variables)
    return values


def _list_children(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        children: list[object] = list(value.__closure__ or ())
        if get_file_owner(value.__code__.co_filename) is CodeOwner.USER:
            children += [value.__defaults__, value.__kwdefaults__, *vars(value).values()]
            children += _list_global_values(value.__code__, value.__globals__)
        return children
    if isinstance(value, type | ModuleType):
        attributes = dict(vars(value))
        children = list(value.__bases__) if isinstance(value, type) else []
        return children + [
            attribute
            for name, attribute in attributes.items()
            if callable(attribute) or not name.startswith(("__", "_abc_"))
        ]
    if isinstance(value, BuiltinFunctionType):
        return [value.__self__]
    if inspect.isasyncgen(value):
        if value.ag_frame is None:
            return []
        variables = _get_variables(value.ag_frame, _analyze_generator(value).live_names)
        return [*variables.values(), *_list_loop_iterators(value)]
    return gc.get_referents(value)


def _compute_table_checksum(table: Any) -> int:
    """Return a checksum of the start of a large container, where a preallocated buffer is filled first."""
    if isinstance(table, np.ndarray):
        return zlib.crc32(table.flat[: _MAX_CHECKED_TABLE_BYTES // table.itemsize].tobytes())
    values = table.values() if isinstance(table, dict) else table
    return hash(tuple(map(id, islice(values, _MAX_CHECKED_TABLE_VALUE_COUNT))))


def _compute_checksums(values: list[object]) -> list[int]:
    """Return a checksum of each array among `values`, to detect one that is filled in place."""
    return [
        zlib.crc32(value.tobytes())
        for value in values
        if isinstance(value, np.ndarray) and value.flags.writeable
    ]
