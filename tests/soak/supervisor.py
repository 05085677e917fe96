"""Runs one trial in a child process, restarts the child after each kill, and verifies its output."""

import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import psutil

from tests.soak.consumer import Consumer, SavedRun
from tests.soak.trial import Trial
from tests.support.resources import is_process_alive, list_spawned_pids

# A forked child has the same temporary files as the reference run, and needs no time to import.
FORK_CONTEXT = multiprocessing.get_context("fork")
_MAX_FAULTS_PER_TRIAL = 15
_CLEANUP_TIMEOUT_SECONDS = 10


class TrialFailure(Exception):
    """The trial produced wrong output, hung or leaked a process."""


@dataclass
class TrialResult:
    seed: int
    faults: Counter = field(default_factory=Counter)
    item_count: int = 0
    failure: str | None = None


def run_trial(seed, timeout):
    """Run the trial for `seed`. It fails as hung if it sends no report for `timeout` seconds."""
    result = TrialResult(seed)
    trial = None
    try:
        trial, expected = Trial.generate(seed)
        with tempfile.TemporaryDirectory() as directory:
            _Supervisor(trial, expected, result, Path(directory), timeout).run()
    except TrialFailure as failure:
        result.failure = f"{trial}\n{failure}"
    except Exception:
        result.failure = f"{trial}\n{traceback.format_exc()}"
    return result


class _Supervisor:
    def __init__(self, trial, expected, result, directory, timeout):
        self._trial = trial
        self._expected = expected
        self._result = result
        self._timeout = timeout
        self._call_log_path = directory / "calls"
        self._stderr_path = directory / "stderr"
        self._call_log_path.touch()
        self._stderr_path.touch()
        self._saved_run = SavedRun()
        self._checkpoint_index = 0
        self._item_index = 0

    def run(self):
        for attempt in itertools.count():
            if not self._run_attempt(attempt):
                break
            self._result.faults["process killed"] += 1
            self._item_index = self._checkpoint_index
        if self._item_index < len(self._expected):
            raise TrialFailure(f"the consumer ended after {self._item_index} of {len(self._expected)} items")

    def _run_attempt(self, attempt):
        """Run one consumer process. Return True if an injected fault killed it, and False if it finished."""
        connection, child_connection = FORK_CONTEXT.Pipe(duplex=False)
        child = FORK_CONTEXT.Process(target=self._run_consumer, args=(child_connection, attempt))
        with child_connection:
            child.start()
        try:
            with connection:
                was_killed = self._receive_reports(connection)
            child.join()
            deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
            while leaked_pids := list(filter(is_process_alive, list_spawned_pids())):
                if time.monotonic() > deadline:
                    raise TrialFailure(f"leaked processes:\n{self._dump_stacks(leaked_pids)}")
                time.sleep(0.02)
            stderr_text = self._stderr_path.read_text()
            expected_exit_code = -signal.SIGKILL if was_killed else 0
            if stderr_text or child.exitcode != expected_exit_code:
                raise TrialFailure(
                    f"the consumer exited with status {child.exitcode} and stderr:\n{stderr_text}"
                )
            return was_killed
        finally:
            for pid in list_spawned_pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            child.join()

    def _receive_reports(self, connection):
        is_kill_pending = False
        while connection.poll(self._timeout):
            try:
                message_type, value = connection.recv()
            except EOFError:
                return is_kill_pending
            match message_type:
                case "item":
                    self._verify_item(value)
                case "state":
                    self._saved_run = value
                    self._checkpoint_index = self._item_index
                case "fault":
                    self._result.faults[value] += 1
                case "kill pending":
                    is_kill_pending = True
        raise TrialFailure(
            f"the consumer hung after {self._item_index} items\n{self._dump_stacks(list_spawned_pids())}"
        )

    def _verify_item(self, item):
        expected_item = (
            self._expected[self._item_index] if self._item_index < len(self._expected) else "the end"
        )
        if item != expected_item:
            raise TrialFailure(
                f"the output differs at item {self._item_index}: expected {expected_item}, got {item}"
            )
        self._item_index += 1
        self._result.item_count += 1

    def _dump_stacks(self, pids):
        """Abort `pids` so that faulthandler writes their thread stacks, and return the stderr log."""
        # Workers come before their fork server, whose exit would terminate them.
        for pid in sorted(pids, reverse=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                with self._stderr_path.open("a") as stderr:
                    print(f"\n{process}, child of {process.ppid()}", file=stderr)
                process.send_signal(signal.SIGABRT)
                process.resume()
                deadline = time.monotonic() + 2
                while is_process_alive(pid) and time.monotonic() < deadline:
                    time.sleep(0.01)
        return self._stderr_path.read_text()

    def _run_consumer(self, connection, attempt):
        os.dup2(os.open(self._stderr_path, os.O_WRONLY | os.O_APPEND), 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["PYTHONFAULTHANDLER"] = "1"
        faulthandler.enable()

        async def main():
            fault_count = _MAX_FAULTS_PER_TRIAL - self._result.faults.total()
            consumer = Consumer(
                self._trial,
                self._call_log_path,
                lambda *report: connection.send(report),
                attempt,
                fault_count,
            )
            await consumer.run(self._saved_run)

        if self._trial.loop == "trio":
            anyio.run(main, backend="trio")
        else:
            anyio.run(main, backend_options={"use_uvloop": self._trial.loop == "uvloop"})
