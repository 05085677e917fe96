"""Worker crashes and sample timeouts."""

import os
import signal
import threading
import time

import pytest

import stages as st
from pipeline import Loader, WorkerCrashed
from tests.support.execution import read_until_error, run_epoch, run_until_error, to_builtin, wait_until
from tests.support.resources import is_process_alive
from tests.support.samples import (
    draw_random_int,
    hang_holding_gil,
    inject_fault,
    make_large_row,
    raise_sigsegv,
)


def make_crash_once_fault(marker_path):
    def kill_process():
        if not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return kill_process


@pytest.mark.parametrize("fault_location", ["map", "reader"])
def test_worker_killed_mid_epoch_leaves_batches_unchanged(tmp_path, fault_location):
    fault = inject_fault({21}, make_crash_once_fault(tmp_path / "died"))
    upstream = {
        "map": st.source(range(40)) | st.map(fault, executor="process"),
        "reader": st.source(lambda: map(fault, range(40)), executor="process") | st.map(int),
    }[fault_location]
    downstream = st.map(make_large_row) | st.random_map(draw_random_int) | st.batch(4)
    actual = to_builtin(run_epoch(upstream | downstream, workers=2))
    assert actual == to_builtin(run_epoch(upstream | downstream, workers=0))
    assert (tmp_path / "died").exists()


def test_worker_killed_while_idle_is_replaced():
    with Loader(
        st.source(range(20)) | st.map(lambda _: os.getpid(), executor="process"), workers=2
    ) as loader:
        killed_pids = set(loader)
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_process_alive, killed_pids)))
        pids = list(loader)
    assert len(pids) == 20
    assert not killed_pids & set(pids)


@pytest.mark.parametrize("fault", [raise_sigsegv, lambda: os._exit(0)], ids=["segfault", "exit"])
def test_worker_repeated_crash_reports_stage_and_sample(fault):
    stages = st.map(abs, executor="process") | st.map(inject_fault({13}, fault), name="parse") | st.batch(4)
    with Loader(st.source(range(40)) | stages, workers=2) as loader:
        for _ in range(2):
            batches, error = read_until_error(loader)
            assert to_builtin(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
            assert isinstance(error, WorkerCrashed)
            assert (error.stage, error.where) == ("parse", "sample 13")


@pytest.mark.parametrize(("fault", "options"), [(raise_sigsegv, {}), (hang_holding_gil, {"timeout": 0.5})])
def test_worker_crash_or_timeout_is_skipped_with_on_error(fault, options):
    errors = []
    skipping_stage = st.map(
        inject_fault({5}, fault), executor="process", on_error=errors.append, max_failures=1, **options
    )
    actual = to_builtin(run_epoch(st.source(range(9)) | skipping_stage | st.batch(4), workers=2))
    assert actual == [[0, 1, 2, 3], [4, 6, 7, 8]]
    assert [error.sample for error in errors] == [5]


def test_timeout_sample_holding_gil_raises():
    hanging_stage = st.map(inject_fault({5}, hang_holding_gil), executor="process", timeout=0.5)
    items, error = run_until_error(st.source(range(9)) | hanging_stage, workers=1)
    assert (items, error.where) == ([0, 1, 2, 3, 4], "sample 5")
    assert isinstance(error.__cause__, TimeoutError)


@pytest.mark.parametrize("executor", ["inline", "thread"])
def test_timeout_blocked_thread_is_abandoned(executor):
    release = threading.Event()
    skipping_stage = st.map(
        inject_fault({2}, release.wait), executor=executor, timeout=0.3, on_error="skip", max_failures=1
    )
    try:
        assert run_epoch(st.source(range(5)) | skipping_stage) == [0, 1, 3, 4]
    finally:
        release.set()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_timeout_applies_per_sample_not_per_batch(executor):
    def delay_sample(sample):
        time.sleep(0.04)
        return sample

    slow_stage = st.map(delay_sample, executor=executor, timeout=0.35)
    actual = to_builtin(run_epoch(st.source(range(12)) | slow_stage | st.batch(12), workers=1))
    assert actual == [list(range(12))]


def test_loader_close_terminates_hung_worker(tmp_path):
    def signal_and_hang():
        (tmp_path / "hanging").touch()
        hang_holding_gil()

    hang_on_1 = inject_fault({1}, signal_and_hang)
    pipeline = st.source(range(2)) | st.map(hang_on_1, executor="process") | st.map(lambda _: os.getpid())
    with Loader(pipeline | st.batch(1) | st.prefetch(2), workers=1) as loader:
        batches = iter(loader)
        (pid,) = next(batches).tolist()
        wait_until((tmp_path / "hanging").exists)
    assert not is_process_alive(pid)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fork server killed", "fork server stopped", "worker stopped", "both"])
def test_external_signal_to_worker_or_fork_server_leaves_batches_unchanged(fault):
    def make_row_with_pids(sample):
        time.sleep(0.002)
        return make_large_row(sample), os.getpid(), os.getppid()

    signal_number = signal.SIGKILL if "killed" in fault else signal.SIGSTOP
    slow_stage = st.map(make_row_with_pids, executor="process")
    rows = []
    with Loader(st.source(range(400)) | slow_stage | st.batch(4), workers=2) as loader:
        for batch, worker_pids, fork_server_pids in loader:
            rows += batch[:, -1].tolist()
            if len(rows) == 20:
                target_pids = worker_pids if fault == "worker stopped" else fork_server_pids
                pid = int(target_pids[0])
                os.kill(pid, signal_number)
                if fault == "both":
                    os.kill(int(worker_pids[0]), signal.SIGKILL)
    assert rows == list(range(400))
    assert not is_process_alive(pid)


@pytest.mark.slow
def test_timeout_retries_and_on_error_match_across_executors(tmp_path, executor):
    def fail_intermittently(sample):
        with (tmp_path / str(sample)).open("a") as attempts:
            attempts.write("x")
        attempt = (tmp_path / str(sample)).stat().st_size
        while (sample == 2 or (sample, attempt) == (4, 1)) and not (tmp_path / "finished").exists():
            time.sleep(0.01)
        if sample == 6 or (sample, attempt) == (7, 1):
            raise KeyError(sample)
        return sample

    errors = []
    retrying_stage = st.map(
        fail_intermittently, executor=executor, timeout=0.5, retries=1, on_error=errors.append, max_failures=2
    )
    try:
        assert run_epoch(st.source(range(9)) | retrying_stage, workers=2) == [0, 1, 3, 4, 5, 7, 8]
    finally:
        (tmp_path / "finished").touch()
    assert [(error.sample, type(error.__cause__)) for error in errors] == [(2, TimeoutError), (6, KeyError)]
    assert [(tmp_path / str(sample)).stat().st_size for sample in (2, 4, 6, 7)] == [2] * 4
