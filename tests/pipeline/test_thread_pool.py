"""Thread limits, thread replacement and shutdown in `DaemonThreadPool`."""

import threading
from queue import SimpleQueue

import pytest

from pipeline.util.thread_pool import DaemonThreadPool

TIMEOUT_SECONDS = 10


def test_pool_with_excess_jobs_runs_max_threads_concurrently():
    pool = DaemonThreadPool(3, "test-pool")
    barrier = threading.Barrier(3)
    futures = [pool.submit(barrier.wait, TIMEOUT_SECONDS) for _ in range(9)]
    threads = pool.close(wait=True)
    assert sorted(future.result() for future in futures) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [thread.is_alive() for thread in threads] == [False] * 3


def test_submit_with_raising_function_keeps_thread_usable():
    pool = DaemonThreadPool(1, "test-pool")
    failed = pool.submit(int, "text")
    succeeded = pool.submit(int, "7")
    pool.close(wait=True)
    assert isinstance(failed.exception(), ValueError)
    assert succeeded.result() == 7


def test_replace_thread_while_blocked_runs_queued_job():
    pool = DaemonThreadPool(1, "test-pool")
    started_threads = SimpleQueue()
    unblocked = threading.Event()

    def block_thread():
        started_threads.put(threading.current_thread())
        unblocked.wait()

    pool.submit(block_thread)
    queued = pool.submit(abs, -1)
    blocked_thread = started_threads.get(timeout=TIMEOUT_SECONDS)
    pool.replace_thread(blocked_thread)
    assert queued.result(TIMEOUT_SECONDS) == 1
    unblocked.set()
    blocked_thread.join(TIMEOUT_SECONDS)
    assert not blocked_thread.is_alive()
    pool.close(wait=True)


def test_submit_after_close_raises():
    pool = DaemonThreadPool(1, "test-pool")
    pool.close()
    with pytest.raises(RuntimeError, match="is closed"):
        pool.submit(abs, -1)
