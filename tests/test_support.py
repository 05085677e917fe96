"""The test helpers whose failure would let other tests pass silently."""

import threading
import time
from pathlib import Path

import pytest

from tests.support.execution import wait_until_stable
from tests.support.scripts import start_python

pytestmark = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")

BUSY_SCRIPT = """
import pathlib, sys, time

deadline = time.monotonic() + 0.5
while time.monotonic() < deadline:
    pass
pathlib.Path(sys.argv[1]).touch()
time.sleep(60)
"""


def test_wait_until_stable_with_busy_thread_waits_for_its_result():
    results = []

    def spin_then_append():
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            pass
        results.append(None)

    thread = threading.Thread(target=spin_then_append)
    thread.start()
    result_count = wait_until_stable(lambda: len(results))
    thread.join()
    assert result_count == 1


def test_wait_until_stable_with_busy_child_process_waits_for_its_result(tmp_path):
    result_path = tmp_path / "result"
    with start_python("-c", BUSY_SCRIPT, result_path):
        assert wait_until_stable(result_path.exists)
