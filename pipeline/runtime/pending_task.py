"""The scheduler's record of a task."""

import asyncio
from bisect import bisect_right
from dataclasses import dataclass

from pipeline.data.chunk import Chunk
from pipeline.data.keys import IntArray
from pipeline.tasks.task import SeedingMode, TaskResult
from pipeline.util.errors import PipelineError


@dataclass(eq=False, slots=True)
class PendingTask:
    """Inputs that are queued, running or finished."""

    chunk: Chunk
    ends: list[int] | None = None  # the end offset of each batch or other group, if it has whole groups
    ordinals: IntArray | None = None  # the samples' arrival numbers, if results may be reordered
    is_last_part: bool = True  # False if a later task has the rest of its batch or chunk
    is_stacked: bool = False  # it was asked to stack its outputs
    is_piece: bool = False  # it is one worker's share of a batch, and is not resized
    future: asyncio.Future[TaskResult] | None = None  # None while it is queued
    result: TaskResult | PipelineError | None = None
    seeding_mode: SeedingMode = SeedingMode.SEED  # of its latest run
    reserved_bytes: int = 0
    start_time: float = 0.0

    @property
    def group_count(self) -> int:
        return len(self.ends or ())

    def estimate_output_count(self, output_ratio: float) -> float:
        """Return its number of outputs. Until it has finished, assume `output_ratio` for each input."""
        if isinstance(self.result, TaskResult):
            return len(self.result.items)
        return output_ratio * len(self.chunk)

    def split_off(self, offset: int) -> PendingTask:
        """Keep the samples before `offset`, and return a queued task with the others."""
        rest = PendingTask(self.chunk.slice(offset), is_last_part=self.is_last_part, is_piece=self.is_piece)
        self.chunk = self.chunk.slice(0, offset)
        if self.ends:
            group_count = bisect_right(self.ends, offset)
            rest.ends = [end - offset for end in self.ends[group_count:]]
            self.ends = self.ends[:group_count]
        else:
            self.is_last_part = False
        if self.ordinals is not None:
            rest.ordinals = self.ordinals[offset:]
            self.ordinals = self.ordinals[:offset]
        return rest

    def get_result(self) -> TaskResult:
        if isinstance(self.result, PipelineError):
            raise self.result
        assert self.result is not None
        return self.result
