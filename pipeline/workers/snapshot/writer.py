"""Pickling a value with the module variables and settings that it depends on, and later its changes."""

import os
import pickle
import sys
from collections.abc import Buffer, Callable, Sequence
from typing import NamedTuple

from pipeline.workers.snapshot.data_tracker import get_first_item
from pipeline.workers.snapshot.pickler import Frame, PicklingContext, SnapshotPickler
from pipeline.workers.snapshot.settings import Settings, SettingsTracker
from pipeline.workers.snapshot.tracker import ObjectTracker
from pipeline.workers.snapshot.user_code import SCALAR_TYPES

type PicklerFactory = Callable[[PicklingContext], SnapshotPickler]

_PLAIN_TYPES = SCALAR_TYPES | {dict, list, tuple}


class Manifest(NamedTuple):
    """The first part of a snapshot or an update. The other parts are the frames' buffers."""

    import_paths: list[str]
    module_names: list[str]
    source_lines: dict[str, list[str]]
    settings: Settings | None
    frames: list[bytes]  # each is the pickle of (a list of `Patch`, a value)
    shared_frame_count: int  # this many leading frames may be loaded before a fork


class SnapshotWriter:
    """Pickles `value` once, and then its changes.

    All frames (pickles) come from one pickler, so a change refers to the worker's copy of an object and does
    not repeat it. `dump_changes` requires `tracks_changes`. After an exception the writer can't be used again.
    """

    def __init__(
        self, value: object, make_pickler: PicklerFactory = SnapshotPickler, *, tracks_changes: bool = False
    ) -> None:
        self._value = value
        self._context = PicklingContext()
        self._settings_tracker = SettingsTracker()
        self._object_tracker = ObjectTracker(self._context, tracks_changes=tracks_changes)
        self._assignments = self._object_tracker.track_value(value)
        self._pickler = make_pickler(self._context)

    def dump_snapshot(self) -> list[Buffer]:
        """Return the parts for `SnapshotReader`. They include uncopied views of large arrays."""
        # A frame is loaded before the fork only if all earlier ones are, so plain data comes first.
        shared_values = sorted(self._object_tracker.shared_values, key=_has_instance_items)
        frames = [self._pickler.dump_frame(([], value)) for value in shared_values]
        frames.append(self._pickler.dump_frame((self._assignments, None)))
        frames.append(self._pickler.dump_frame(([], self._value)))
        return self._join_frames(frames, self._settings_tracker.collect_changes())

    def dump_changes(self) -> list[Buffer] | None:
        """Return the parts for `SnapshotReader.apply_changes`, or None if nothing has changed."""
        patches = self._object_tracker.collect_changes()
        settings = self._settings_tracker.collect_changes()
        if not patches and not settings:
            return None
        return self._join_frames([self._pickler.dump_frame((patches, None))], settings)

    def _join_frames(self, frames: Sequence[Frame], settings: Settings | None) -> list[Buffer]:
        unsafe_indices = (index for index, frame in enumerate(frames) if not frame.is_fork_safe)
        manifest = Manifest(
            import_paths=list(map(os.path.abspath, sys.path)),
            module_names=[*self._context.project_modules, *self._pickler.module_names],
            source_lines=self._pickler.source_lines,
            settings=settings,
            frames=[frame.pickled for frame in frames],
            shared_frame_count=next(unsafe_indices, len(frames)),
        )
        return [pickle.dumps(manifest), *(buffer for frame in frames for buffer in frame.buffers)]


def _has_instance_items(value: object) -> bool:
    return isinstance(value, dict | list | tuple) and type(get_first_item(value)) not in _PLAIN_TYPES
