"""Loading a snapshot, partly in the fork server and partly in each worker.

A snapshot is the user's objects and settings, as a sequence of pickles (frames) from `SnapshotWriter`.
"""

import importlib
import io
import linecache
import pickle
import sys
from collections import deque
from collections.abc import Buffer, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pipeline.workers import serialization
from pipeline.workers.snapshot.writer import Manifest


class SnapshotReader:
    """Imports the modules of a snapshot, applies its settings, and loads the frames that workers can share."""

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self._file = io.BytesIO()
        self._frames: deque[bytes] = deque()
        self._buffers: deque[Buffer] = deque()
        self._unpickler = pickle.Unpickler(self._file, buffers=_iter_popped(self._buffers))
        self._value: object = None
        shared_frame_count = self._receive_parts(parts)
        for _ in range(shared_frame_count):
            self._value = self._load_frame()

    def load_value(self) -> Any:
        """Load the remaining frames and return the snapshot's value. Call this after the fork."""
        while self._frames:
            self._value = self._load_frame()
        return self._value

    def apply_changes(self, parts: Sequence[Buffer]) -> None:
        """Apply a result of `SnapshotWriter.dump_changes` to the value that `load_value` has returned."""
        self._receive_parts(parts)
        self._load_frame()

    def _receive_parts(self, parts: Sequence[Buffer]) -> int:
        manifest: Manifest = pickle.loads(parts[0])
        sys.path += [path for path in manifest.import_paths if path not in sys.path]
        for module_name in manifest.module_names:
            with suppress(Exception):  # unpickling reports a module that is really required
                importlib.import_module(module_name)
        for filename, lines in manifest.source_lines.items():
            linecache.cache[filename] = (len(lines), None, lines, filename)
        if manifest.settings:
            manifest.settings.apply()
        self._frames += manifest.frames
        self._buffers += parts[1:]
        return manifest.shared_frame_count

    def _load_frame(self) -> object:
        self._file.write(self._frames.popleft())
        self._file.seek(0)
        patches, value = serialization.load_next(self._unpickler, remote=True)
        self._file.seek(0)
        self._file.truncate()
        for patch in patches:
            patch.write(patch.target, patch.value)
        return value


def _iter_popped(buffers: deque[Buffer]) -> Iterator[Buffer]:
    while True:
        yield buffers.popleft()
