"""Choosing the number of samples in a task."""

import math

from pipeline.tasks.task import TaskResult

_MAX_TASK_SIZE = 16384
_MIN_OUTPUT_RATIO = 1 / 16  # bounds the inputs of a task whose filter drops nearly all
_MAX_FIXED_COST_FRACTION = 1 / 8  # of the duration of a vectorized task


class TaskSizer:
    """Estimates the time and memory per sample of fused stages from their finished tasks, across epochs."""

    def __init__(self) -> None:
        self.sample_seconds = 0.0  # 0 until a task has finished
        self.sample_bytes = 0.0
        self._sample_count = 0
        self._dropped_count = 0
        self._is_columnar = False
        self._is_vectorized = False
        self._min_task_seconds = math.inf  # estimates the fixed cost, because the first task has one sample

    @property
    def output_ratio(self) -> float:
        """The fraction of the inputs that no filter or skip has dropped."""
        return max(1 - self._dropped_count / max(self._sample_count, 1), _MIN_OUTPUT_RATIO)

    def record_result(self, result: TaskResult) -> None:
        if not result.input_count or result.metrics is None:
            return
        sample_seconds = result.metrics.wall_seconds / result.input_count
        if self._sample_count:
            sample_seconds = (self.sample_seconds + sample_seconds) / 2
        self.sample_seconds = sample_seconds
        # The estimate rises at once and falls slowly, because the memory bound depends on it.
        sample_bytes = result.nbytes / result.input_count
        self.sample_bytes = max(sample_bytes, 0.75 * self.sample_bytes + 0.25 * sample_bytes)
        self._is_columnar = result.is_columnar
        self._is_vectorized = result.is_vectorized
        self._min_task_seconds = min(self._min_task_seconds, result.metrics.wall_seconds)
        self._sample_count += result.input_count
        self._dropped_count += len(result.dropped_indices)

    def choose_size(self, max_bytes: int, target_seconds: float, *, grows_slowly: bool = True) -> int:
        """Return the sample count of a task that takes about `target_seconds` and at most `max_bytes`."""
        if not self._sample_count:
            return 1
        memory_limit = max_bytes / max(self.sample_bytes, 1)
        if self._is_columnar:
            # Each column has a fixed cost, so a time limit would shrink the tasks of a wide table to one row.
            return max(1, int(min(_MAX_TASK_SIZE, memory_limit)))
        growth_limit = min(_MAX_TASK_SIZE, 4 * self._sample_count)
        if self._is_vectorized:
            # A source's columns have that fixed cost too, but reading its rows may also be slow.
            target_seconds = max(target_seconds, self._min_task_seconds / _MAX_FIXED_COST_FRACTION)
        elif grows_slowly:
            # Growing with the samples read so far keeps the read-ahead of a short run small.
            growth_limit = min(growth_limit, 4 + self._sample_count // 4)
        time_limit = target_seconds / max(self.sample_seconds, 1e-9)
        return max(1, int(min(growth_limit, time_limit, memory_limit)))
