"""Sending the pickled dataset to the fork server, in memory that both processes map.

The user's process compares each epoch's pickle with that memory, so it detects every change to the dataset
without keeping a second copy, and rewrites only the file that changed.
"""

import ctypes
import mmap
import os
from collections.abc import Buffer, Sequence
from typing import Any

import numpy as np
import torch

from pipeline.extension import (
    SnapshotPickler,
    SnapshotReader,
    SnapshotWriter,
    create_shared_file,
    describe_unpicklable,
    format_exception,
    map_file,
)
from stages.torch._compat import COLLATE_FN_MAP, get_untyped_storage
from stages.torch.dataloader._multiprocessing_compat import get_registered_reducer, set_spawning_popen
from stages.torch.dataloader.reader import ReaderConfig

# The offset and the size in bytes of each buffer in a file.
type FileLayout = list[tuple[int, int]]

_MAX_DESCRIPTOR_COUNT = 150  # what one message can carry, in addition to the files
_ALIGNMENT_BYTES = 64

_inherited_descriptors: list[int] = []  # in the fork server


class _InheritedDescriptor:
    """The pickled form of a descriptor, with the interface of `multiprocessing.reduction.DupFd`."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return os.dup(_inherited_descriptors[self._index])


class _DescriptorCollector:
    """Collects descriptors during pickling, with the interface of a `multiprocessing` Popen object."""

    DupFd = _InheritedDescriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        if len(self.descriptors) == _MAX_DESCRIPTOR_COUNT:
            raise ValueError(f"it has more than {_MAX_DESCRIPTOR_COUNT} shared tensors, values and pipes")
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    def get_file_ids(self) -> list[tuple[int, int]]:
        return [(stat.st_dev, stat.st_ino) for stat in map(os.fstat, self.descriptors)]

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


class _SharingPickler(SnapshotPickler):
    """Pickles shared tensors and `multiprocessing` objects by reference, so that they remain shared."""

    def reduce_other(self, value: object) -> Any:
        reducer = get_registered_reducer(type(value))
        if reducer is None or callable(value) or _is_unshared_memory(value):
            return super().reduce_other(value)
        if reducer.__module__.startswith(("torch", "multiprocessing")):
            return reducer(value)
        return super().reduce_other(value)


def _is_unshared_memory(value: object) -> bool:
    if isinstance(value, torch.TypedStorage):
        value = get_untyped_storage(value)
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and not value.is_shared()


class _SharedFile:
    """An in-memory file that holds a copy of `buffers`."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.layout: FileLayout = []
        file_bytes = 0
        for size in _get_sizes(buffers):
            self.layout.append((file_bytes, size))
            padding_bytes = -size % _ALIGNMENT_BYTES
            file_bytes += size + padding_bytes
        self.descriptor = create_shared_file(file_bytes + 1, "dataset")  # an empty file can't be mapped
        try:
            for (offset, _), buffer in zip(self.layout, buffers, strict=True):
                self._write_buffer(memoryview(buffer), offset)
            self._contents = np.frombuffer(map_file(self.descriptor), np.uint8)
        except BaseException:
            self.close()
            raise

    def has_contents(self, buffers: Sequence[Buffer]) -> bool:
        """Return whether the file holds exactly `buffers`."""
        if _get_sizes(buffers) != [size for _, size in self.layout]:
            return False
        memcmp = ctypes.CDLL(None).memcmp
        for (offset, size), buffer in zip(self.layout, buffers, strict=True):
            array = np.frombuffer(buffer, np.uint8)
            if memcmp(self._contents[offset:].ctypes, array.ctypes, ctypes.c_size_t(size)) != 0:
                return False
        return True

    def close(self) -> None:
        os.close(self.descriptor)

    def _write_buffer(self, view: memoryview, offset: int) -> None:
        while view:
            written_bytes = os.pwrite(self.descriptor, view, offset)
            view = view[written_bytes:]
            offset += written_bytes


def _get_sizes(buffers: Sequence[Buffer]) -> list[int]:
    return [memoryview(buffer).nbytes for buffer in buffers]


class SharedDataset:
    """A pickle in one file and its large arrays in another, because `set_epoch` changes only the first."""

    def __init__(self) -> None:
        self._files: dict[int, _SharedFile] = {}
        self._collector = _DescriptorCollector()

    def update(self, config: ReaderConfig) -> bool:
        """Store the current contents of `config` and the settings, and return whether they have changed.

        Raises:
            TypeError: `config` can't be pickled.
        """
        collector = _DescriptorCollector()
        pickled, *arrays = _dump_shared(config, collector)
        has_changed = collector.get_file_ids() != self._collector.get_file_ids()
        self._collector.close()
        self._collector = collector
        for file_index, buffers in enumerate(([pickled], arrays)):
            if file_index in self._files:
                if self._files[file_index].has_contents(buffers):
                    continue
                self._files.pop(file_index).close()
            self._files[file_index] = _SharedFile(buffers)
            has_changed = True
        return has_changed

    def get_layouts(self) -> list[FileLayout]:
        """Return the `layouts` for `open_shared_dataset`."""
        return [file.layout for _, file in sorted(self._files.items())]

    def get_descriptors(self) -> list[int]:
        """Return the `descriptors` for `open_shared_dataset`."""
        return [file.descriptor for _, file in sorted(self._files.items())] + self._collector.descriptors

    def close(self) -> None:
        self._collector.close()
        while self._files:
            _, file = self._files.popitem()
            file.close()


def _dump_shared(config: ReaderConfig, collector: _DescriptorCollector) -> list[Buffer]:
    writer = SnapshotWriter((config, COLLATE_FN_MAP), _SharingPickler)
    set_spawning_popen(collector)
    try:
        return writer.dump_snapshot()
    except Exception as error:
        subject = describe_unpicklable(config, _SharingPickler)
        collector.close()
        raise TypeError(
            f"{subject} can't be pickled for a worker ({format_exception(error)}): "
            'pass multiprocessing_context="fork", or create the unpicklable object in worker_init_fn'
        ) from error
    finally:
        set_spawning_popen(None)


def open_shared_dataset(layouts: list[FileLayout], descriptors: list[int]) -> SnapshotReader:
    """Start loading a `SharedDataset`. The mappings are copy-on-write, so workers can modify arrays."""
    buffers: list[memoryview] = []
    for layout, descriptor in zip(layouts, descriptors, strict=False):
        view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY, trackfd=False))
        buffers += [view[offset : offset + size] for offset, size in layout]
    while _inherited_descriptors:
        os.close(_inherited_descriptors.pop())
    _inherited_descriptors.extend(map(os.dup, descriptors[len(layouts) :]))
    return SnapshotReader(buffers)


def load_reader_config(snapshot_reader: SnapshotReader) -> ReaderConfig:
    """Finish loading a `SharedDataset` in a worker."""
    config, collate_fn_map = snapshot_reader.load_value()
    COLLATE_FN_MAP.clear()
    COLLATE_FN_MAP.update(collate_fn_map)
    assert isinstance(config, ReaderConfig)
    return config
