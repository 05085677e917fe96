"""Keeping the workers' copies of the fused stages equal to the originals.

A snapshot is a pickle of the stages and of what they refer to. An update has the changes since the previous version.
"""

import time
from collections.abc import Buffer, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.planning.steps import FusedStages
from pipeline.tasks.task import Task
from pipeline.util.errors import StageError, format_exception
from pipeline.workers.snapshot.reader import SnapshotReader
from pipeline.workers.snapshot.unpicklable import describe_unpicklable, is_unpicklable
from pipeline.workers.snapshot.writer import SnapshotWriter

# Updates keep replaced objects alive, and a new worker replays them. Beyond this size plus that of the
# snapshot, a new snapshot replaces them.
_MAX_UPDATE_BYTES = 256 * 1024 * 1024


class Update(NamedTuple):
    """The changes of one epoch, or a new snapshot."""

    version: int
    parts: list[bytearray]
    is_snapshot: bool


@dataclass(slots=True)
class TaskWithUpdates:
    """A task for a worker that may not have the latest version of the stages."""

    task: Task
    updates: list[Update]


class StageLoadError(Exception):
    """A worker could not rebuild the stages. Its only argument is the cause."""


class StageSnapshot:
    """The pickled `fused_stages` in `parts`, which are version 0, and the updates since then.

    Raises:
        StageError: A stage cannot be pickled.
    """

    def __init__(self, fused_stages: list[FusedStages]) -> None:
        self.version = 0
        self._fused_stages = fused_stages
        self._writer: SnapshotWriter | None = None
        self._updates: list[Update] = []
        self._remaining_bytes = 0
        self._check_time = time.perf_counter()  # an epoch may start while the constructor runs on a thread
        self.parts = self._dump_snapshot()

    def refresh_version(self, epoch_start_time: float) -> int:
        """Return `version`, after adding an update if an object, a module variable or a setting has changed.

        The check runs only if none has started since `epoch_start_time`, a `time.perf_counter()` value.

        Raises:
            StageError: A stage can no longer be pickled.
        """
        if self._check_time <= epoch_start_time:
            start_time = time.perf_counter()
            self._record_changes()
            self._check_time = start_time
        return self.version

    def attach_updates(self, task: Task, worker_version: int) -> Task | TaskWithUpdates:
        """Return `task` with the updates that follow `worker_version`, if there are any."""
        if worker_version >= self.version:
            return task
        return TaskWithUpdates(task, self._updates[worker_version - self.version :])

    def _record_changes(self) -> None:
        if self._writer and self._remaining_bytes > 0:
            with suppress(Exception):  # a new snapshot either avoids the error or explains it
                if parts := self._writer.dump_changes():
                    self._add_update(parts, is_snapshot=False)
                    self._remaining_bytes -= _count_bytes(parts)
                return
        parts = self._dump_snapshot()
        self._updates = []
        self._add_update(parts, is_snapshot=True)

    def _add_update(self, parts: list[Buffer], *, is_snapshot: bool) -> None:
        self._updates.append(Update(self.version + 1, list(map(bytearray, parts)), is_snapshot))
        self.version += 1

    def _dump_snapshot(self) -> list[Buffer]:
        self._writer = None
        try:
            writer = SnapshotWriter(self._fused_stages, tracks_changes=True)
            parts = writer.dump_snapshot()
        except Exception as error:
            raise _make_pickling_error(self._fused_stages, error) from error
        self._writer = writer
        self._remaining_bytes = _MAX_UPDATE_BYTES + _count_bytes(parts)
        return parts


def _count_bytes(parts: list[Buffer]) -> int:
    return sum(memoryview(part).nbytes for part in parts)


def _make_pickling_error(fused_stages: list[FusedStages], error: Exception) -> StageError:
    """Return an error that names the stage and the attribute that caused `error`."""
    ops = [step.op for stages in fused_stages for step in stages.steps]
    op = next(filter(is_unpicklable, ops), ops[0])
    return StageError(
        f"{op.name} can't be sent to a worker process: {describe_unpicklable(op)} can't be pickled "
        f"({format_exception(error)}). Build it in each worker with per_worker(factory, *args)",
        op.name,
    )


class StageReplica:
    """A worker's copy of the stages. The constructor loads only the parts that forked workers can share."""

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self.version = 0
        self._reader = SnapshotReader(parts)
        self._stages_by_number: dict[int, FusedStages] = {}
        self._error: Exception | None = None

    def load_stages(self) -> None:
        """Rebuild the remaining objects in this process. `get_stages` raises an error that occurs here."""
        try:
            self._stages_by_number = {stages.number: stages for stages in self._reader.load_value()}
        except Exception as error:
            self._error = error

    def apply_updates(self, updates: list[Update]) -> None:
        """Apply those `updates` that are newer than `version`."""
        for update in updates:
            if update.version <= self.version:
                continue
            self.version = update.version
            try:
                self._apply_update(update)
            except Exception as error:
                self._error = error

    def get_stages(self, number: int) -> FusedStages:
        """Return the stages with this `number`.

        Raises:
            StageLoadError: The stages or an update could not be loaded.
        """
        if self._error:
            raise StageLoadError(self._error)
        return self._stages_by_number[number]

    def _apply_update(self, update: Update) -> None:
        if update.is_snapshot:
            self._error = None
            self._reader = SnapshotReader(update.parts)
            self.load_stages()
        elif not self._error:
            self._reader.apply_changes(update.parts)
