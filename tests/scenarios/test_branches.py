"""`branch` and `branch_rows` route each sample or row to one of two arms and keep the input order."""

import threading

import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_epochs, run_until_error, to_builtin
from tests.support.samples import (
    CallRecorder,
    draw_random_int,
    get_pid_and_thread_id,
    identity,
    inject_fault,
    raise_value_error,
)

ROWS = np.random.default_rng(0).random((25, 1), "float32")


@pytest.mark.parametrize("threshold", [0.5, 10, -10])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), None], ids=["(N,)", "(N, 1)", "samples"])
def test_branch_by_threshold_sends_each_row_to_one_arm(threshold, shape):
    low_recorder = CallRecorder()
    high_recorder = CallRecorder()
    arms = (lambda x: np.exp(low_recorder(x)), lambda x: np.tanh(high_recorder(x)))
    if shape:
        stages = st.batch(25) | st.branch_rows(lambda x: (x < threshold).reshape(shape), *arms)
    else:
        stages = st.branch(lambda x: x[0] < threshold, *map(st.map, arms)) | st.batch(25)
    (actual,) = run_epoch(st.arrays(ROWS) | stages)
    mask = threshold > ROWS
    np.testing.assert_allclose(actual, np.where(mask, np.exp(ROWS), np.tanh(ROWS)), rtol=1e-5, strict=True)
    for recorder, rows in [(low_recorder, ROWS[mask]), (high_recorder, ROWS[~mask])]:
        assert len(recorder.seen) == (min(len(rows), 1) if shape else len(rows))
        assert np.ravel(recorder.seen).tolist() == rows.tolist()


def make_nested_batch(rows):
    """Return a nested batch of `rows` that includes a ragged field and a text field."""
    numbers = np.array(rows, "int8")
    return {
        "pair": (numbers, {"grid": numbers.repeat(4).reshape(-1, 2, 2)}),
        "ragged": [np.arange(i) for i in rows],
        "text": [str(i) for i in rows],
    }


@pytest.mark.parametrize("mask", [[True, False, False, True], [True] * 4, [False] * 4])
@pytest.mark.parametrize(
    "container", [list, np.array, lambda mask: np.array(mask)[:, None]], ids=["list", "(N,)", "(N, 1)"]
)
def test_split_rows_and_merge_rows_nested_batch_round_trips(mask, container):
    true_rows, false_rows = st.split_rows(make_nested_batch(range(4)), container(mask))
    assert repr(true_rows) == repr(make_nested_batch([i for i in range(4) if mask[i]]))
    assert repr(false_rows) == repr(make_nested_batch([i for i in range(4) if not mask[i]]))
    assert repr(st.merge_rows(true_rows, false_rows, container(mask))) == repr(make_nested_batch(range(4)))


def test_branch_rows_arms_may_change_batch_structure(executor):
    branch_stage = st.branch_rows(
        lambda x: x % 3 == 0, lambda x: make_nested_batch(2 * x), make_nested_batch, executor=executor
    )
    actual = run_epoch(st.source(range(6)) | st.batch(4) | branch_stage, workers=1)
    assert to_builtin(actual) == to_builtin([make_nested_batch([0, 1, 2, 6]), make_nested_batch([4, 5])])


def mask_first_two(batch):
    return np.arange(len(batch)) < 2


@pytest.mark.parametrize(
    ("mask", "if_true", "error_type", "message_parts"),
    [
        (lambda x: mask_first_two(x).astype(int), identity, TypeError, ["bool", "int64"]),
        (lambda x: None, identity, TypeError, ["bool"]),
        (mask_first_two, lambda x: None, TypeError, ["if_true", "None"]),
        (lambda x: mask_first_two(x) | True, lambda x: None, TypeError, ["if_true", "None"]),
        (lambda x: mask_first_two(x)[1:], identity, ValueError, ["(4,)", "(5,"]),
        (lambda x: x > 0, identity, ValueError, ["(5, 4)", "(5,"]),
        (mask_first_two, lambda x: x[:1], ValueError, ["(1, 4)", "(2, 4)"]),
        (lambda x: mask_first_two(x) | True, lambda x: x[:1], ValueError, ["(1, 4)", "(5, 4)"]),
        (mask_first_two, lambda x: x[:, :1], ValueError, ["(2, 1)", "(3, 4)"]),
        (mask_first_two, lambda x: x.astype("int32"), (TypeError, ValueError), ["int32", "float64"]),
        (mask_first_two, lambda x: {"x": x}, (TypeError, ValueError), ["'x'"]),
    ],
)
def test_branch_rows_invalid_mask_or_arm_result_raises_with_details(mask, if_true, error_type, message_parts):
    batches, error = run_until_error(
        st.arrays(np.ones((5, 4))) | st.batch(5) | st.branch_rows(mask, if_true, identity)
    )
    assert batches == []
    assert "branch_rows" in error.stage
    assert isinstance(error.__cause__, error_type)
    assert all(part in str(error) for part in message_parts), error


@pytest.mark.parametrize(
    ("call", "error_type"),
    [
        (lambda: st.split_rows(np.ones(2), [1, 0]), TypeError),
        (lambda: st.split_rows({"a": np.ones(2), "b": ["x"] * 3}, [True, False]), ValueError),
        (lambda: st.merge_rows(np.ones(1), np.ones(1), [1, 0]), TypeError),
        (lambda: st.merge_rows(np.ones(1), np.ones(1), [True, True, False]), ValueError),
        (lambda: st.merge_rows(["a", "b"], ["c"], [True, False]), ValueError),
        (
            lambda: st.merge_rows({"a": np.ones(1)}, {"a": np.ones(1), "b": np.ones(1)}, [True, False]),
            ValueError,
        ),
    ],
)
def test_split_rows_and_merge_rows_mismatched_input_raises(call, error_type):
    with pytest.raises(error_type):
        call()


def is_odd(number):
    return number % 2


def test_branch_threaded_arms_run_concurrently_and_keep_order():
    other_arm_ran = threading.Event()

    def wait_for_other_arm(sample):
        assert other_arm_ran.wait(5)
        return sample

    def signal_and_negate(sample):
        other_arm_ran.set()
        return -sample

    waiting_arm = st.map(wait_for_other_arm, executor="thread")
    signaling_arm = st.map(signal_and_negate, executor="thread")
    actual = run_epoch(st.source(range(1, 7)) | st.branch(is_odd, waiting_arm, signaling_arm))
    assert actual == [1, -2, 3, -4, 5, -6]


def test_branch_each_arm_uses_its_own_executor():
    arms = st.map(get_pid_and_thread_id, executor="process"), st.map(get_pid_and_thread_id)
    actual = run_epoch(st.source(range(6)) | st.branch(is_odd, *arms), workers=1)
    assert [pid == get_pid_and_thread_id()[0] for pid, _ in actual] == [True, False] * 3


def test_branch_nested_with_rare_arm_does_not_block():
    def get_expected(number):
        if number % 9999 == 0:
            return str(number)
        if is_odd(number):
            return len(str(number))
        return -number

    inner = st.branch(is_odd, st.map(str) | st.map(len), st.map(lambda x: -x))
    actual = run_epoch(st.source(range(20_000)) | st.branch(lambda x: x % 9999, inner, st.map(str)))
    assert actual == [get_expected(x) for x in range(20_000)]


def test_branch_random_draw_depends_on_sample_key_not_routing():
    def run_two_epochs(predicate):
        arm = st.random_map(draw_random_int)
        return run_epochs(st.source(range(20)) | st.branch(predicate, arm, arm), 2)

    (odd_only, next_epoch) = run_two_epochs(is_odd)
    (all_true, _) = run_two_epochs(lambda _: True)
    assert odd_only[1::2] == all_true[1::2]
    assert len({number for _, number in odd_only + next_epoch}) == 40


@pytest.mark.parametrize("failing_index", range(3), ids=["predicate", "if_true", "if_false"])
def test_branch_error_is_raised_at_failing_sample(failing_index):
    failing_sample = 5 + (failing_index == 2)
    functions = [identity] * 3
    functions[failing_index] = inject_fault({failing_sample}, raise_value_error)
    predicate, if_true, if_false = functions
    stages = st.branch(lambda x: predicate(x) % 2, st.map(if_true), st.map(if_false))
    items, error = run_until_error(st.source(range(20)) | stages)
    assert items == list(range(failing_sample))
    assert error.where == f"sample {failing_sample}"
    assert error.sample == failing_sample
    assert isinstance(error.__cause__, ValueError)
