"""Slabs: reusable memory maps that batches are written into.

They are pooled because a page fault on new memory costs far more than a write to a mapped page.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from math import prod

import numpy as np
from numpy.typing import NDArray

type Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
type ByteArray = NDArray[np.uint8]

# Smaller fields use heap memory, so that a retained label doesn't pin a slab.
MIN_SLAB_ARRAY_BYTES = 64 * 1024
_MIN_SLAB_BYTES = 8 * 1024 * 1024
_ALIGNMENT_BYTES = 64
_MFD_CLOEXEC = 1
# A slab starts with one status byte for each process that may hold views of it. These are their offsets.
PRODUCER_STATUS_OFFSET = 0
CONSUMER_STATUS_OFFSET = 1
# The values of a status byte. A retired slab is replaced instead of reused.
FREE = 0
IN_USE = 1
_RETIRED = 2

_fork_count = 0


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def create_shared_file(nbytes: int, label: str = "slab") -> int:
    """Return the descriptor of a new anonymous file of `nbytes` that processes can map and share."""
    if sys.platform == "linux":
        # Through libc, because not every Python build has os.memfd_create.
        libc = ctypes.CDLL(None, use_errno=True)
        descriptor: int = libc.memfd_create(f"headrace-{label}".encode(), _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
    else:
        import tempfile  # slow to import

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_file(descriptor: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    """Map the whole file. The mapping keeps no descriptor open."""
    if sys.platform == "win32":  # it holds a handle there, and Python 3.14 has no `trackfd`
        return mmap.mmap(descriptor, 0, access=access)
    return mmap.mmap(descriptor, 0, access=access, trackfd=False)


def lease_slab(slab: mmap.mmap, holder: int) -> ByteArray:
    """Return `slab` as an array, and set its status byte at offset `holder` until all views are freed."""
    slab[holder] = IN_USE
    view = np.frombuffer(slab, np.uint8)
    weakref.finalize(view, _release_slab, slab, holder, os.getpid(), _fork_count).atexit = False
    return view


def _release_slab(slab: mmap.mmap, holder: int, pid: int, fork_count_at_lease: int) -> None:
    if os.getpid() != pid:
        return
    # A child that the user forked during the lease maps these pages too, so they must not be overwritten.
    is_shared_with_child = holder == CONSUMER_STATUS_OFFSET and fork_count_at_lease != _fork_count
    slab[holder] = _RETIRED if is_shared_with_child else FREE


class SlabPool:
    """A pool of at most `limit` slabs, each in a numbered slot. Other processes can map `shared` slabs."""

    def __init__(self, limit: int, *, shared: bool = False) -> None:
        self.limit = limit
        self.shared = shared
        self.slots: dict[int, mmap.mmap] = {}
        self.unsent_descriptors: dict[int, int] = {}  # of shared slabs, by slot
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> tuple[int, ByteArray] | None:
        """Lease a slab of at least `nbytes`, and return its slot and its memory.

        Return None if all `limit` slabs are held, or if a new slab can't be allocated.
        """
        with self._lock:
            idle_slabs = {slot: slab for slot, slab in self.slots.items() if IN_USE not in slab[:2]}
            reusable_slots = [
                slot
                for slot, slab in idle_slabs.items()
                if len(slab) >= nbytes and slab[CONSUMER_STATUS_OFFSET] == FREE
            ]
            if reusable_slots:
                slot = min(reusable_slots, key=lambda slot: len(idle_slabs[slot]))
            else:
                # Replace a slab that is too small or retired, or else fill the next slot.
                slot = next(iter(idle_slabs), len(self.slots))
                if slot >= self.limit:
                    return None
                try:
                    self.slots[slot] = self._create_slab(slot, max(nbytes + nbytes // 4, _MIN_SLAB_BYTES))
                except OSError:
                    return None
            return slot, lease_slab(self.slots[slot], PRODUCER_STATUS_OFFSET)

    def _create_slab(self, slot: int, nbytes: int) -> mmap.mmap:
        if not self.shared:
            slab = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # only some kernels have huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            return slab
        descriptor = create_shared_file(nbytes)
        try:
            slab = map_file(descriptor)
        except OSError:
            os.close(descriptor)
            raise
        if slot in self.unsent_descriptors:
            os.close(self.unsent_descriptors[slot])
        self.unsent_descriptors[slot] = descriptor
        return slab


class Arena:
    """A bump allocator for one task's results. It falls back to heap memory when it gets no slab."""

    def __init__(self, pool: SlabPool) -> None:
        self._pool = pool
        self.leases: list[tuple[int, ByteArray]] = []
        self.nbytes = 0
        self._offset = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialized array, like `np.empty`."""
        nbytes = prod(shape) * dtype.itemsize
        self.nbytes += nbytes
        if nbytes < MIN_SLAB_ARRAY_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        if not self.leases or self._offset + nbytes > len(self.leases[-1][1]):
            lease = self._pool.take(_ALIGNMENT_BYTES + nbytes)
            if lease is None:
                return np.empty(shape, dtype)
            self.leases.append(lease)
            self._offset = _ALIGNMENT_BYTES  # after the status bytes
        start = self._offset
        self._offset += nbytes + -nbytes % _ALIGNMENT_BYTES
        return np.ndarray(shape, dtype, self.leases[-1][1], start)
