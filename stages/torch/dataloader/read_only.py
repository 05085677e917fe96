"""Recognizing a dataset that can't refill a buffer, because its `__getitem__` writes to no existing object.

A copy of a small sample costs a large share of reading it, and numpy doesn't record writes. So the proof comes
from the method's bytecode. An unknown instruction or name only means that the samples are copied.
"""

import builtins
import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from stages.torch.dataloader.buffer_copy import IMMUTABLE_TYPES

_STORAGE_TYPES = frozenset({list, tuple, range, dict, np.ndarray, np.memmap, torch.Tensor})
_PURE_GLOBAL_IDS = frozenset(map(id, (np, torch, int, float, bool, len)))
# Functions, methods and properties of numpy and torch that have no `out` or `inplace` parameter, and dtypes.
_PURE_NAMES = frozenset(
    """
    array as_tensor asarray astype bool clone contiguous copy detach double flatten float float32 float64
    FloatTensor from_numpy half int int32 int64 item long LongTensor numpy permute reshape shape squeeze T
    tensor to tolist transpose uint8 unsqueeze view
    """.split()  # noqa: SIM905
)
# These call no method of a value.
_INERT_OPCODES = frozenset(
    """
    BUILD_LIST BUILD_MAP BUILD_TUPLE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST LOAD_SMALL_INT NOP RESUME
    RETURN_VALUE STORE_FAST
    """.split()  # noqa: SIM905
)
# These write nothing if all values are numeric.
_NUMERIC_OPCODES = frozenset(
    """
    BINARY_SLICE BUILD_SLICE CALL CALL_KW COMPARE_OP JUMP_FORWARD NOT_TAKEN
    POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE PUSH_NULL TO_BOOL
    UNARY_NEGATIVE UNPACK_SEQUENCE
    """.split()  # noqa: SIM905
)


class _Reads(NamedTuple):
    """The inputs of a method that has no instruction that writes to an object."""

    attribute_names: set[str]  # of `self`
    global_names: set[str]
    is_lookup: bool  # it only returns values of the form `self.name[index]`, whose types are then irrelevant


def is_read_only_dataset(dataset: Any) -> bool:
    """Return whether `dataset[index]` provably modifies nothing, as with `return self.x[i] / 255, self.y[i]`."""
    dataset_type: Any = type(dataset)
    if dataset_type in _STORAGE_TYPES:
        return True
    if dataset_type is TensorDataset:
        return _STORAGE_TYPES.issuperset(map(type, dataset.tensors))
    method = getattr(dataset_type, "__getitem__", None)
    if type(method) is not FunctionType or dataset_type.__getattribute__ is not object.__getattribute__:
        return False
    reads = _analyze_method(method.__code__)
    if reads is None:
        return False
    attributes = getattr(dataset, "__dict__", {})
    for name in reads.attribute_names:
        if name not in attributes or hasattr(dataset_type, name):  # it may be a property
            return False
        value = attributes[name]
        if not (reads.is_lookup and type(value) in _STORAGE_TYPES) and not _is_plain_data(value):
            return False
    global_values = [
        method.__globals__.get(name, getattr(builtins, name, None)) for name in reads.global_names
    ]
    return all(id(value) in _PURE_GLOBAL_IDS or _is_plain_data(value) for value in global_values)


def _is_plain_data(value: Any) -> bool:
    """Return whether `value` is a number, a string, or an array or a tensor of those."""
    if type(value) is np.ndarray or type(value) is np.memmap:
        return not value.dtype.hasobject
    return type(value) is torch.Tensor or type(value) in IMMUTABLE_TYPES


@lru_cache(maxsize=64)
def _analyze_method(code: CodeType) -> _Reads | None:
    """Return what the `__getitem__` with `code` reads, or None if it may write to an object."""
    if code.co_argcount != 2 or code.co_kwonlyargcount:
        return None
    self_name, index_name = code.co_varnames[:2]
    attribute_names = set()
    global_names = set()
    is_lookup = True
    operations = list(_iter_operations(code))
    position = 0
    while position < len(operations):
        match operations[position : position + 4]:
            case [("LOAD_FAST", variable), ("LOAD_ATTR", name), *following] if variable == self_name:
                attribute_names.add(name)
                is_indexed = following == [("LOAD_FAST", index_name), ("BINARY_OP", "[]")]
                is_lookup &= is_indexed
                position += 3 if is_indexed else 1
            case [("LOAD_FAST" | "STORE_FAST", variable), *_] if variable == self_name:
                return None
            case [(opname, _), *_] if opname in _INERT_OPCODES:
                pass
            case [("LOAD_GLOBAL", name), *_]:
                global_names.add(name)
                is_lookup = False
            case [(opname, argument), *_] if _is_pure_on_plain_data(opname, argument):
                is_lookup = False
            case _:
                return None
        position += 1
    return _Reads(attribute_names, global_names, is_lookup)


def _is_pure_on_plain_data(opname: str, argument: Any) -> bool:
    if opname == "BINARY_OP":
        return not argument.endswith("=")
    if opname == "LOAD_ATTR":
        return argument in _PURE_NAMES
    return opname in _NUMERIC_OPCODES


def _iter_operations(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each opcode's name and argument, with a combined one such as STORE_FAST_LOAD_FAST as two."""
    for instruction in dis.get_instructions(code):
        opname = instruction.opname.replace("_BORROW", "")
        if opname.count("_FAST") == 2:
            first, _, second = opname.partition("_FAST_")
            yield from zip((f"{first}_FAST", second), instruction.argval, strict=True)
        elif opname == "BINARY_OP":
            yield opname, instruction.argrepr
        else:
            yield opname, instruction.argval
