"""Task assignment and crash counting in `WorkerGroup`."""

import signal

import pytest

from pipeline.workers.protocol import WorkerStatus
from pipeline.workers.worker_group import WorkerGroup, format_exit_status


def make_group(slot_count, **options):
    group = WorkerGroup(**options)
    for slot in range(slot_count):
        group.add_worker(slot)
    return group


def dispatch_tasks(group):
    sent = []

    def send_task(slot, assignment):
        sent.append((slot, assignment.task))
        return True

    group.dispatch_tasks(send_task)
    return sent


def test_dispatch_at_capacity_keeps_remaining_tasks_pending():
    group = make_group(2, max_tasks_per_worker=2)
    for task in "abcde":
        group.submit_task(task)
    assert dispatch_tasks(group) == [(0, "a"), (1, "b"), (0, "c"), (1, "d")]
    completed = group.complete_task(1)
    assert completed.task == "b"
    assert dispatch_tasks(group) == [(1, "e")]


def test_dispatch_with_blocked_pinned_task_sends_later_tasks():
    group = make_group(2, max_tasks_per_worker=1)
    group.submit_task("a", pinned_slot=0)
    group.submit_task("b", pinned_slot=0)
    group.submit_task("c")
    assert dispatch_tasks(group) == [(0, "a"), (1, "c")]
    assert [assignment.task for assignment in group.pending] == ["b"]


def test_dispatch_after_exclusive_task_waits_for_its_result():
    group = make_group(1)
    group.submit_task("a").is_exclusive = True
    group.submit_task("b")
    assert dispatch_tasks(group) == [(0, "a")]
    group.complete_task(0)
    assert dispatch_tasks(group) == [(0, "b")]


def test_requeue_after_exit_resends_tasks_in_order():
    group = make_group(1)
    group.submit_task("a", pinned_slot=0)
    group.submit_task("b", pinned_slot=0)
    dispatch_tasks(group)
    group.remove_worker(0)
    group.submit_task("c", pinned_slot=0)
    assert dispatch_tasks(group) == []
    group.requeue_tasks(0)
    group.add_worker(0)
    assert dispatch_tasks(group) == [(0, "a"), (0, "b"), (0, "c")]


def test_attribute_crash_before_task_started_returns_none():
    group = make_group(1)
    assignment = group.submit_task("a")
    dispatch_tasks(group)
    assert group.attribute_crash(0, WorkerStatus(0, -1, 0, 0)) is None
    assert group.attribute_crash(0, WorkerStatus(assignment.task_id, 0, 0, 0)) is assignment


def test_crash_counts_after_result_restart_from_zero():
    group = make_group(2)
    assert group.count_unattributed_crash() == 0
    group.submit_task("a", pinned_slot=0)
    dispatch_tasks(group)
    assert group.count_unattributed_crash() == 1
    group.count_slot_crash(0)
    group.count_slot_crash(1)
    group.complete_task(0)
    assert group.count_slot_crash(0) == 1
    assert group.count_slot_crash(1) == 2
    assert group.count_unattributed_crash() == 0


@pytest.mark.parametrize(
    ("exit_code", "expected"),
    [
        (3, "exited with status 3"),
        (-signal.SIGSEGV, "was killed by SIGSEGV"),
        (-signal.SIGKILL, "was killed by SIGKILL (possibly out of memory)"),
        (-200, "was killed by signal 200"),
    ],
)
def test_format_exit_status_for_code_names_cause(exit_code, expected):
    assert format_exit_status(exit_code) == expected
