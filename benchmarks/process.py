"""A contender's process, and the CPU time and memory of its process tree."""

import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any, Self

import psutil

from benchmarks import runner

CALL_TIMEOUT_SECONDS = 300


def list_process_tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return []


def query_process_tree(root: psutil.Process, method_name: str) -> list[Any]:
    """Call the `psutil.Process` method `method_name` on `root` and its descendants, and return the results."""
    results = []
    for process in list_process_tree(root):
        with suppress(psutil.NoSuchProcess):
            results.append(getattr(process, method_name)())
    return results


def get_pss_bytes(root: psutil.Process) -> int:
    """Return the total proportional set size (PSS) of `root` and its descendants."""
    return sum(memory.pss for memory in query_process_tree(root, "memory_full_info"))


class ContenderProcess:
    def __init__(self, workload_name: str, contender_name: str) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._root = psutil.Process(self._pool.submit(os.getpid).result())
        self._last_call: Future[Any] = self._pool.submit(runner.start_runner, workload_name, contender_name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = list_process_tree(self._root)
        if self._last_call.done():
            with suppress(RuntimeError):  # the process has already exited
                wait([self._pool.submit(runner.stop_runner)], timeout=10)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._pool.shutdown()

    def call_method(self, method_name: str, *arguments: object) -> Any:
        """Call a method of the process's `ContenderRunner`, and return its result."""
        self._last_call = self._pool.submit(runner.call_runner, method_name, *arguments)
        return self._last_call.result(CALL_TIMEOUT_SECONDS)

    def call_with_peak_pss(self, method_name: str, *arguments: object) -> tuple[Any, int]:
        """Like `call_method`, but also return the peak PSS in bytes. Sampling is slow: do not time this call."""
        self._last_call = self._pool.submit(runner.call_runner, method_name, *arguments)
        peak_bytes = 0
        deadline = time.monotonic() + CALL_TIMEOUT_SECONDS
        while not self._last_call.done() and time.monotonic() < deadline:
            peak_bytes = max(peak_bytes, get_pss_bytes(self._root))
            wait([self._last_call], timeout=0.02)
        return self._last_call.result(0), peak_bytes

    def get_cpu_seconds(self) -> tuple[float, float]:
        """Return the CPU seconds of the process tree, including exited children, and of the root process alone."""
        cpu_times = query_process_tree(self._root, "cpu_times")
        total_seconds = sum(
            entry.user + entry.system + entry.children_user + entry.children_system for entry in cpu_times
        )
        root_times = self._root.cpu_times()
        return total_seconds, root_times.user + root_times.system
