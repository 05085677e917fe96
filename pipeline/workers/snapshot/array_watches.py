"""Detecting changes to the elements of an array or a tensor.

A watch's `poll_change` returns a `Patch`, which repeats the change on a worker's copy of the array.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.util.change_detection import (
    compute_block_checksums,
    compute_checksum,
    find_changed_blocks,
    flatten_array,
    get_block_length,
    is_immutable_array,
)
from pipeline.workers.snapshot.watches import Patch, ValueWatch, Watch, reject_change


def watch_array(array: Any) -> BlockWatch | ValueWatch | Watch | None:
    """Watch the elements of a numpy array or a tensor. Return None if they can't change."""
    try:
        view = _view_as_array(array)
    except TypeError, RuntimeError:  # a device, dtype or layout that numpy lacks
        return ValueWatch(array, compute_checksum, reject_change)
    if is_immutable_array(view):
        return None
    if view.dtype == object:
        return Watch(array, _list_objects, _make_objects_patch)
    if view.dtype.hasobject or hasattr(view, "_mask"):
        return ValueWatch(array, compute_checksum, reject_change)
    return BlockWatch(array)


@dataclass
class _ChangedBlocks:
    """The value of a patch. It is not a tuple or a dict, whose contents `ObjectTracker` would start to watch."""

    transpose: bool
    elements_by_start: dict[int, np.ndarray]


class BlockWatch:
    """Patches only the blocks whose checksums differ, so that workers keep sharing the other pages."""

    __slots__ = ("_array", "_checksums", "_layout")

    def __init__(self, array: Any) -> None:
        view = _view_as_array(array)
        self._array = array
        self._layout = (view.shape, view.dtype)
        self._checksums = compute_block_checksums(view)

    def poll_change(self) -> Patch | None:
        """Return a patch if the array has changed since the previous call."""
        view = _view_as_array(self._array)
        if (view.shape, view.dtype) != self._layout:
            return reject_change(self._array)
        checksums = compute_block_checksums(view)
        if checksums == self._checksums:
            return None
        if not view.flags.writeable:
            return reject_change(self._array)
        block_length = get_block_length(view)
        transpose = view.flags.f_contiguous
        elements = flatten_array(view, transpose=transpose)
        starts = [index * block_length for index in find_changed_blocks(self._checksums, checksums)]
        blocks = {start: elements[start : start + block_length].copy() for start in starts}
        self._checksums = checksums
        return Patch(_write_blocks, self._array, _ChangedBlocks(transpose, blocks))


def _view_as_array(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    return array.detach().numpy()


def _write_blocks(array: Any, blocks: _ChangedBlocks) -> None:
    elements = flatten_array(_view_as_array(array), transpose=blocks.transpose)
    for start, block in blocks.elements_by_start.items():
        elements[start : start + len(block)] = block


def _list_objects(array: np.ndarray) -> list[object]:
    return list(array.flat)


def _make_objects_patch(array: np.ndarray) -> Patch:
    if not array.flags.writeable:
        return reject_change(array)
    return Patch(_write_objects, array, _list_objects(array))


def _write_objects(array: np.ndarray, objects: list[object]) -> None:
    array[...] = np.fromiter(objects, object, len(objects)).reshape(array.shape)
