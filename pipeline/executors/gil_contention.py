"""Detecting samples that are too fast to gain from several threads.

Each native call that releases the GIL wakes another thread, and that switch takes longer than a fast sample.
Four threads then index small tensors at a tenth of the rate of one.
"""

import sys

from pipeline.tasks.task import TaskResult

_MAX_FAST_SAMPLE_SECONDS = 25e-6
# Contention does not slow a fast sample down to this time.
_MIN_SLOW_SAMPLE_SECONDS = 2e-3
# Tasks run concurrently again after this many consecutive ones have been slow on their own.
_PROBE_TASK_COUNT = 3
_FIRST_PROBE_INTERVAL_TASKS = 8
_MIN_BUSY_CORE_COUNT = 0.5  # threads that use less are waiting for I/O


class ContentionDetector:
    """Times single tasks at growing intervals, and asks for one task at a time while their samples are fast."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._remaining_probe_count = 0
        self._concurrent_task_count = 0
        self._next_probe_task_count = _FIRST_PROBE_INTERVAL_TASKS

    @property
    def prefers_serial_tasks(self) -> bool:
        return self._remaining_probe_count > 0 and sys._is_gil_enabled()

    def record_result(self, result: TaskResult, *, has_run_alone: bool) -> None:
        metrics = result.metrics
        if metrics is None or not result.input_count:
            return
        sample_seconds = metrics.wall_seconds / result.input_count
        if sample_seconds >= _MIN_SLOW_SAMPLE_SECONDS:
            self._remaining_probe_count = 0
        elif has_run_alone and sample_seconds < _MAX_FAST_SAMPLE_SECONDS:
            self._remaining_probe_count = _PROBE_TASK_COUNT
            self._concurrent_task_count = 0
            self._next_probe_task_count = _FIRST_PROBE_INTERVAL_TASKS
        elif has_run_alone:
            self._remaining_probe_count = max(self._remaining_probe_count - 1, 0)
        elif metrics.cpu_seconds * self._thread_count > _MIN_BUSY_CORE_COUNT * metrics.wall_seconds:
            self._count_concurrent_task()

    def _count_concurrent_task(self) -> None:
        self._concurrent_task_count += 1
        if self._concurrent_task_count == self._next_probe_task_count:
            self._next_probe_task_count *= 4
            self._remaining_probe_count = _PROBE_TASK_COUNT
