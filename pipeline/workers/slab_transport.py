"""Results in shared slabs: a worker packs and sends them, and the consumer maps and unpacks them.

A slab is a reusable block of shared memory, and its slot is its index in the worker's `SlabPool`. A lease is an
array over a slab, which is not reused until the lease is garbage collected.
"""

import mmap
import os
import pickle
import socket
from collections.abc import Buffer, Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pipeline.data.slab_pool import (
    CONSUMER_STATUS_OFFSET,
    FREE,
    IN_USE,
    MIN_SLAB_ARRAY_BYTES,
    PRODUCER_STATUS_OFFSET,
    Arena,
    ByteArray,
    SlabPool,
    lease_slab,
    map_file,
)
from pipeline.workers import protocol, serialization
from pipeline.workers.launch import flush_std_streams

_RESERVED_SLAB_COUNT = 4

# A buffer's location: (slot, start offset, end offset), or None if the buffer is sent through the socket.
type Span = tuple[int, int, int] | None


class SlabMappingError(Exception):
    """A result is in a slab that this process could not map."""


def pack_result(
    dump: Callable[[serialization.BufferCallback], bytes], arena: Arena, *, pickle_in_slab: bool = False
) -> tuple[list[Span], list[Buffer]]:
    """Pickle a result with `dump`, and return the spans of its large buffers and the message's parts.

    Large buffers go into `arena`'s slabs when one is available. With `pickle_in_slab`, so does a large pickle.
    """
    spans: list[Span] = []
    unshared_buffers: list[ByteArray] = []

    def try_serialize_in_band(buffer: pickle.PickleBuffer) -> bool:
        """Return True for a small `buffer`. Otherwise record its span, and return False."""
        if buffer.raw().nbytes < MIN_SLAB_ARRAY_BYTES:
            return True
        data = np.frombuffer(buffer.raw(), np.uint8)
        span = _find_span(data, arena) or _copy_to_slab(data, arena)
        if span is None:
            unshared_buffers.append(data)
        spans.append(span)
        return False

    try:
        pickled = dump(try_serialize_in_band)
        if pickle_in_slab:
            is_small = try_serialize_in_band(pickle.PickleBuffer(pickled))
            if not is_small:
                pickled = b""
    except Exception as error:
        raise TypeError(f"its result can't be pickled to leave the worker process: {error}") from error
    return spans, [pickled, *unshared_buffers]


def _find_span(data: ByteArray, arena: Arena) -> Span:
    for slot, slab in arena.leases:
        start = data.ctypes.data - slab.ctypes.data
        if 0 <= start < len(slab):
            return slot, start, start + len(data)
    return None


def _copy_to_slab(data: ByteArray, arena: Arena) -> Span:
    destination = arena.empty(data.shape, data.dtype)
    span = _find_span(destination, arena)
    if span is not None:
        destination[...] = data
    return span


def _get_slots(spans: list[Span]) -> set[int]:
    return {span[0] for span in spans if span}


def send_result(
    sock: socket.socket,
    slab_pool: SlabPool,
    spans: list[Span],
    parts: Sequence[Buffer],
    metadata: object = None,
) -> None:
    """Send a packed result, and transfer its slabs to the consumer, who reads `metadata` with `get_metadata`."""
    flush_std_streams()
    for slot in _get_slots(spans):
        slab_pool.slots[slot][CONSUMER_STATUS_OFFSET] = IN_USE
    new_descriptors = slab_pool.unsent_descriptors
    slab_pool.unsent_descriptors = {}
    header = (list(new_descriptors), spans, metadata)
    protocol.send_message(sock, header, parts, list(new_descriptors.values()))
    for descriptor in new_descriptors.values():
        os.close(descriptor)


def get_metadata(message: protocol.Message) -> Any:
    """Return the `metadata` that the worker passed to `send_result`."""
    return message.header[2]


class MappedSlabs:
    """The consumer's mappings of one worker's slabs."""

    def __init__(self, max_slabs: int, load_result: serialization.LoadFn = serialization.loads) -> None:
        self.max_slabs = max_slabs
        self._load_result = load_result
        self._slabs: dict[int, mmap.mmap] = {}
        self._leases: WeakValueDictionary[int, ByteArray] = WeakValueDictionary()

    def unpack_result(self, message: protocol.Message) -> object:
        """Return the result in `message`, or the exception that prevented loading it."""
        new_slots, spans, _ = message.header
        try:
            leases = self._lease_slabs(new_slots, spans, message.descriptors)
        except OSError, ValueError, KeyError:
            for slot in new_slots:
                self._slabs.pop(slot, None)
            return SlabMappingError()
        finally:
            message.close()
        # When the user retains most slabs, results are copied so that the remaining slabs stay reusable.
        must_copy = len(self._leases) + _RESERVED_SLAB_COUNT >= self.max_slabs
        self._leases.update(leases)
        unshared_buffers = iter(message.parts[1:])
        buffers: list[ByteArray] = []
        for span in spans:
            if span is None:
                buffers.append(next(unshared_buffers))
            else:
                slot, start, end = span
                buffers.append(leases[slot][start:end])
        pickled = message.parts[0]
        if not len(pickled):
            pickled = buffers.pop()
        try:
            if must_copy:
                buffers = [buffer.copy() for buffer in buffers]
            return self._load_result(pickled, buffers)
        except Exception as error:
            return error

    def detach_worker(self) -> None:
        """Drop the mappings, because the worker has exited. Delivered results remain valid."""
        self._slabs.clear()

    def _lease_slabs(
        self, new_slots: list[int], spans: list[Span], descriptors: list[int]
    ) -> dict[int, ByteArray]:
        self._slabs.update(zip(new_slots, map(map_file, descriptors), strict=True))
        return {slot: lease_slab(self._slabs[slot], CONSUMER_STATUS_OFFSET) for slot in _get_slots(spans)}


class PersistentSlabs(MappedSlabs):
    """Slabs that outlive their worker, so that the next worker writes to pages that are already resident."""

    def __init__(self, max_slabs: int) -> None:
        super().__init__(max_slabs)
        self._descriptors: dict[int, int] = {}
        self._used_bytes: dict[int, int] = {}

    def detach_worker(self) -> None:
        """Keep the slabs for `export_slabs`."""

    def export_slabs(self) -> tuple[dict[int, int], list[int]]:
        """Return the used bytes by slot, and the descriptors. The last worker must have stopped writing."""
        for slot, slab in self._slabs.items():
            slab[PRODUCER_STATUS_OFFSET] = FREE
            has_unread_result = slot not in self._leases and slab[CONSUMER_STATUS_OFFSET] == IN_USE
            if has_unread_result:
                slab[CONSUMER_STATUS_OFFSET] = FREE
        used_bytes = {slot: self._used_bytes[slot] for slot in self._descriptors}
        return used_bytes, list(self._descriptors.values())

    def close(self) -> None:
        self._slabs.clear()
        while self._descriptors:
            _, descriptor = self._descriptors.popitem()
            os.close(descriptor)

    def _lease_slabs(
        self, new_slots: list[int], spans: list[Span], descriptors: list[int]
    ) -> dict[int, ByteArray]:
        leases = super()._lease_slabs(new_slots, spans, descriptors)
        for slot in reversed(new_slots):
            if slot in self._descriptors:
                os.close(self._descriptors[slot])
            self._descriptors[slot] = descriptors.pop()
            self._used_bytes[slot] = 0
        for slot, _, end in filter(None, spans):
            self._used_bytes[slot] = max(self._used_bytes[slot], end)
        return leases
