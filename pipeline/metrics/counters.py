"""The counters of a task and of a stage. They are updated for each task or chunk, never for each sample."""

import os
import threading
from dataclasses import dataclass, field
from math import inf
from time import perf_counter

from pipeline.metrics.histogram import DurationHistogram
from pipeline.util.pickling import reduce_by_position


@dataclass(slots=True)
class TaskMetrics:
    """What one task did. Each list has an element for each of its stages."""

    busy_seconds: list[float]
    dropped_counts: list[int]
    retry_counts: list[int]
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    start_time: float = field(default_factory=perf_counter)
    process_id: int = field(default_factory=os.getpid)
    thread_id: int = field(default_factory=threading.get_native_id)

    __reduce__ = reduce_by_position

    @staticmethod
    def start_task(stage_count: int) -> TaskMetrics:
        """Return the metrics of a task that starts now, on this thread."""
        return TaskMetrics([0.0] * stage_count, [0] * stage_count, [0] * stage_count)


class Stopwatch:
    """Sums the seconds between `start` and `stop` over concurrent callers. Any thread may read it."""

    __slots__ = ("_state",)

    def __init__(self) -> None:
        # The number of running intervals, and the stop times minus the start times. One tuple, read atomically.
        self._state = (0, 0.0)

    def start(self) -> None:
        running_count, total_seconds = self._state
        self._state = (running_count + 1, total_seconds - perf_counter())

    def stop(self) -> None:
        running_count, total_seconds = self._state
        self._state = (running_count - 1, total_seconds + perf_counter())

    def get_seconds(self, now: float) -> float:
        running_count, total_seconds = self._state
        return max(total_seconds + running_count * now, 0.0)


@dataclass(slots=True)
class Gauge:
    """The mean occupancy of a queue, from 0 to 1, over the times that it was read."""

    total: float = 0.0
    reading_count: int = 0

    def record(self, occupancy: float) -> None:
        self.total += min(occupancy, 1.0)
        self.reading_count += 1

    @property
    def mean(self) -> float | None:
        if not self.reading_count:
            return None
        return self.total / self.reading_count


@dataclass(slots=True)
class StageMetrics:
    """What one stage did in one epoch."""

    input_count: int = 0
    output_count: int = 0
    busy_seconds: float = 0.0  # excluding `call_time`
    cpu_seconds: float = 0.0  # the part of `busy_seconds` that was spent computing
    call_time: Stopwatch = field(default_factory=Stopwatch)  # in generators and blocking reads
    input_wait_time: Stopwatch = field(default_factory=Stopwatch)
    occupancy: Gauge = field(default_factory=Gauge)
    latencies: DurationHistogram = field(default_factory=DurationHistogram)  # of each task or chunk
    last_chunk_busy_seconds: float = 0.0  # `get_busy_seconds` at the latest `record_chunk`
    failure_count: int = 0
    retry_count: int = 0
    restart_count: int = 0  # of worker processes
    executor_name: str = "engine"
    first_task_time: float = inf
    parallelism: int = 1  # the number of calls that can run at once

    def get_busy_seconds(self, now: float) -> float:
        return self.busy_seconds + self.call_time.get_seconds(now)

    def record_chunk(self, sample_count: int) -> None:
        """Count an output chunk of a stage that has no tasks. Its latency is the busy time since the previous one."""
        self.output_count += sample_count
        busy_seconds = self.get_busy_seconds(perf_counter())
        self.latencies.record(busy_seconds - self.last_chunk_busy_seconds)
        self.last_chunk_busy_seconds = busy_seconds
