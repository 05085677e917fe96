"""Threads run one task at a time while samples are too fast to gain from more."""

import threading
import time

import stages as st
from pipeline import Loader
from pipeline.executors.gil_contention import ContentionDetector
from pipeline.metrics.counters import TaskMetrics
from pipeline.tasks.task import TaskResult

THREAD_COUNT = 4


def record_tasks(detector, count, sample_seconds, *, cpu_fraction=1.0, has_run_alone=False):
    metrics = TaskMetrics.start_task(1)
    metrics.wall_seconds = 100 * sample_seconds
    metrics.cpu_seconds = cpu_fraction * metrics.wall_seconds
    for _ in range(count):
        detector.record_result(TaskResult(input_count=100, metrics=metrics), has_run_alone=has_run_alone)


def test_detector_with_samples_that_are_fast_alone_stays_serial():
    detector = ContentionDetector(THREAD_COUNT)
    record_tasks(detector, 8, 300e-6, cpu_fraction=0.25)
    assert detector.prefers_serial_tasks
    record_tasks(detector, 50, 10e-6, has_run_alone=True)
    assert detector.prefers_serial_tasks


def test_detector_with_samples_that_are_slow_alone_ends_probe():
    detector = ContentionDetector(THREAD_COUNT)
    record_tasks(detector, 8, 300e-6)
    record_tasks(detector, 3, 300e-6, has_run_alone=True)
    record_tasks(detector, 8, 300e-6)
    assert not detector.prefers_serial_tasks


def test_detector_with_samples_that_wait_for_io_never_probes():
    detector = ContentionDetector(THREAD_COUNT)
    record_tasks(detector, 100, 1e-3, cpu_fraction=0.02)
    assert not detector.prefers_serial_tasks


def test_thread_executor_after_fast_samples_overlaps_slow_ones():
    fast_count = 20_000
    running = set()
    running_counts = []

    def load_sample(index):
        if index >= fast_count:
            running.add(threading.get_ident())
            time.sleep(0.01)
            running_counts.append(len(running))
            running.discard(threading.get_ident())
        return (index,)  # a task checks its time limit only after an output that is not a scalar

    with Loader(st.source(range(fast_count + 100)) | st.map(load_sample, executor="thread")) as loader:
        assert list(loader) == list(zip(range(fast_count + 100)))
    assert max(running_counts) > 1
