"""Checksums that detect in-place changes to large data, without keeping a copy of it.

A checksum is comparable only with an earlier one of the same object in the same process. Don't store it.
"""

import hashlib
import pickle
import sys
import zlib
from collections.abc import Buffer, Callable, Iterator
from functools import cache
from itertools import batched
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_BLOCK_BYTES = 64 * 1024
_BLOCKS_PER_CALL = 256  # bounds the temporary copy of a non-contiguous array
_ITEMS_PER_PICKLE = 1024  # bounds the pickler's memo


def compute_checksum(value: object, on_definition: Callable[[object], None] | None = None) -> bytes:
    """Return a checksum of `value` and of all the data that pickling it would reach.

    Classes, functions, modules, unpicklable objects and immutable arrays contribute only their identity.
    Replacing an object by an equal one may change the checksum. `on_definition` is called with each
    class, function and module.
    """
    digest = hashlib.sha256()
    pickler = _ChecksumPickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    pickler.on_definition = on_definition
    for part in _split_container(value):
        pickler.dump(part)
        pickler.clear_memo()
    return digest.digest()


def _split_container(value: Any) -> Iterator[object]:
    if type(value) is dict:
        yield from batched(value, _ITEMS_PER_PICKLE, strict=False)
        yield from batched(value.values(), _ITEMS_PER_PICKLE, strict=False)
    elif type(value) in (list, tuple):
        for start in range(0, len(value), _ITEMS_PER_PICKLE):
            yield value[start : start + _ITEMS_PER_PICKLE]
    else:
        yield value


class _ChecksumPickler(pickle.Pickler):
    """Its output is only hashed, so a reduction to `tuple` can hold any summary of an object."""

    on_definition: Callable[[object], None] | None

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, type | FunctionType | ModuleType):
            if self.on_definition:
                self.on_definition(value)
            return tuple, (id(value),)
        if isinstance(value, np.ndarray):
            return tuple, _summarize_array(value)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return tuple, _summarize_tensor(value)
        try:
            reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            return tuple, (id(value),)
        if isinstance(reduction, str):  # the name of a global
            return tuple, (id(value),)
        constructor, arguments, *state = reduction
        return tuple, (getattr(constructor, "__name__", None), arguments), *state


def _summarize_array(array: np.ndarray) -> tuple[object, ...]:
    if is_immutable_array(array):
        return array.shape, array.strides, array.ctypes.data
    if array.dtype.hasobject:
        return array.shape, array.tolist()
    mask = getattr(array, "_mask", None)  # of a masked array
    return array.shape, array.dtype.str, compute_block_checksums(array), mask


def _summarize_tensor(tensor: Any) -> tuple[object, ...]:
    try:
        return _summarize_array(tensor.detach().numpy())
    except TypeError, RuntimeError:  # a device, dtype or layout that numpy lacks
        return id(tensor), tensor.is_inference() or tensor._version


def is_immutable_array(array: np.ndarray) -> bool:
    """Return whether `array` is read-only, and so is the memory that it is a view of."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:
            return False
        owner = owner.base
    if isinstance(owner, Buffer):
        return memoryview(owner).readonly
    return owner is None


def get_block_length(array: np.ndarray) -> int:
    """Return the number of elements of `array` that one block checksum covers."""
    return max(_BLOCK_BYTES // max(array.itemsize, 1) // 4, 1) * 4  # a block is whole 32-bit words


def flatten_array(array: np.ndarray, *, transpose: bool) -> Any:
    """Return a sliceable and assignable 1-D view of `array`, in Fortran order if `transpose` is true."""
    array = np.asarray(array)
    if transpose:
        array = array.T
    if array.ndim == 1 or array.flags.c_contiguous:
        return array.reshape(-1)
    return array.flat


def compute_block_checksums(array: np.ndarray) -> bytes:
    """Return 8 bytes for each block of `flatten_array(array, transpose=array.flags.f_contiguous)`.

    `array` must not hold Python objects. A changed block keeps its checksum with a probability of 2**-32.
    """
    if not array.nbytes:
        return b""
    block_length = get_block_length(array)
    if array.size <= block_length:
        return zlib.crc32(np.ndarray.tobytes(array, "A")).to_bytes(8)
    elements = flatten_array(array, transpose=array.flags.f_contiguous)
    weights = _make_weights(block_length * array.itemsize // 4)
    checksums = []
    step = block_length * _BLOCKS_PER_CALL
    for start in range(0, array.size, step):
        data = np.ascontiguousarray(elements[start : start + step]).view(np.uint8)
        tail_start = len(data) - len(data) % (len(weights) * 4)
        # A multilinear hash is faster than CRC-32. With 64-bit words, two changed sign bits would cancel.
        words = data[:tail_start].view(np.uint32).reshape(-1, len(weights))
        checksums.append(np.einsum("ij,j->i", words, weights).tobytes())
        if tail_start < len(data):
            checksums.append(zlib.crc32(data[tail_start:].data).to_bytes(8))
    return b"".join(checksums)


def find_changed_blocks(previous: bytes, current: bytes) -> list[int]:
    """Return the indices at which two results of `compute_block_checksums` of equal length differ."""
    is_changed = np.frombuffer(previous, np.uint64) != np.frombuffer(current, np.uint64)
    indices: list[int] = np.flatnonzero(is_changed).tolist()
    return indices


@cache
def _make_weights(count: int) -> np.ndarray:
    """Return pseudorandom odd 64-bit integers, without calling an RNG, which the loader may intercept."""
    return np.frombuffer(hashlib.shake_128().digest(count * 8), np.uint64) | np.uint64(1)
