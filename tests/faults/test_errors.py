"""Every exception from user code reaches the consumer, at the position of the failing sample."""

import asyncio
import collections
import threading
import traceback

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, PipelineError, StageError, WorkerCrashed, stage
from tests.support.execution import (
    read_until_error,
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)
from tests.support.samples import Dataset, inject_fault, raise_value_error

fail_on_7 = inject_fault({7}, raise_value_error)


def test_error_classes_form_documented_hierarchy():
    assert issubclass(WorkerCrashed, StageError)
    assert issubclass(StageError, PipelineError)
    assert issubclass(CheckpointMismatch, PipelineError)


def test_stage_error_any_exception_type_keeps_cause_and_traceback(executor):
    class TwoArgumentError(Exception):
        def __init__(self, code, text):
            super().__init__(f"{code} {text}")

    class UnpicklableError(Exception):
        def __init__(self):
            super().__init__("unpicklable attribute")
            self.lock = threading.Lock()

    builtin_types = [KeyError, IndexError, StopIteration, StopAsyncIteration, SystemExit, GeneratorExit]
    builtin_types += [KeyboardInterrupt, TimeoutError, MemoryError, asyncio.CancelledError]
    error_factories = [*builtin_types, lambda: TwoArgumentError(404, "gone"), UnpicklableError]

    def raise_for_sample(sample):
        if sample >= 100:
            raise error_factories[sample - 100]()
        return sample

    # A single loader raises each exception type, one per epoch.
    failing_samples = iter(range(100, 200))
    pipeline = st.source(lambda: iter([0, 1, 2, next(failing_samples), 4])) | st.map(
        raise_for_sample, executor=executor
    )
    with Loader(pipeline | st.batch(2), workers=1) as loader:
        for index, make_error in enumerate(error_factories):
            batches, error = read_until_error(loader)
            assert to_builtin(batches) == [[0, 1]]
            assert error.stage == "map(raise_for_sample)"
            assert error.where == "sample 3"
            assert error.sample == 100 + index
            assert "map(raise_for_sample)" in str(error)
            assert "sample 3" in str(error)
            traceback_text = "".join(traceback.format_exception(error.__cause__))
            assert all(
                part in traceback_text
                for part in ["in raise_for_sample", type(make_error()).__name__, str(make_error())]
            ), traceback_text
            if make_error in builtin_types:
                assert type(error.__cause__) is make_error


async def fail_on_7_async(sample):
    return fail_on_7(sample)


async def generate_until_failure():
    for sample in range(20):
        yield fail_on_7(sample)


@stage
async def failing_stage(samples):
    async for sample in samples:
        yield fail_on_7(sample)


NUMBERS = st.source(range(20))
FAILING_PIPELINES = {
    "source": st.source(Dataset(20, fail_on_7)),
    "source, a generator": st.source(lambda: (fail_on_7(i) for i in range(20))),
    "source, async": st.source(generate_until_failure),
    "map": NUMBERS | st.map(fail_on_7),
    "map, async": NUMBERS | st.map(fail_on_7_async, concurrency=4),
    "filter": NUMBERS | st.filter(lambda x: fail_on_7(x) >= 0),
    "random_map": NUMBERS | st.random_map(lambda x, rng: fail_on_7(x)),
    "reorder": NUMBERS | st.reorder(fail_on_7, 1),
    "failing_stage": NUMBERS | failing_stage(),
}


@pytest.mark.parametrize("name", FAILING_PIPELINES)
def test_stage_error_follows_all_complete_batches(name):
    batches, error = run_until_error(FAILING_PIPELINES[name] | st.batch(3) | st.prefetch(4))
    assert to_builtin(batches) == [[0, 1, 2], [3, 4, 5]]
    assert name.partition(",")[0] in error.stage
    assert error.where == "sample 7"
    assert repr(error.__cause__) == "ValueError('not this one')"


@pytest.mark.parametrize("name", FAILING_PIPELINES)
def test_stage_error_beyond_take_or_break_is_discarded(name):
    assert run_epoch(FAILING_PIPELINES[name] | st.prefetch(20) | st.take(7)) == list(range(7))
    with Loader(FAILING_PIPELINES[name] | st.prefetch(20)) as loader:
        assert [next(iter(loader)) for _ in range(2)] == [0, 0]


def test_stage_error_in_async_for_is_not_an_exception_group(run_async):
    async def main():
        async with Loader(
            st.interleave(FAILING_PIPELINES["map"], FAILING_PIPELINES["source, async"])
        ) as loader:
            return [sample async for sample in loader]

    with pytest.raises(StageError, match="sample 7"):
        run_async(main)


@pytest.mark.parametrize("error_type", [IndexError, StopIteration])
def test_dataset_index_error_or_stop_iteration_raises_stage_error(error_type):
    def raise_error():
        raise error_type

    items, error = run_until_error(st.source(Dataset(5, inject_fault({3}, raise_error))))
    assert (items, type(error.__cause__)) == ([0, 1, 2], error_type)


def test_stage_error_in_two_stages_reports_earliest_sample():
    items, error = run_until_error(
        NUMBERS | st.map(fail_on_7, name="early") | st.map(inject_fault({4}, raise_value_error), name="late")
    )
    assert (items, error.stage) == ([0, 1, 2, 3], "late")


def test_stage_error_after_shuffle_reports_source_index():
    pipeline = (
        st.source(list("abcdef"))
        | st.shuffle()
        | st.map(str.upper)
        | st.map(inject_fault({"E"}, raise_value_error))
    )
    _, error = run_until_error(pipeline)
    assert error.sample == "E"
    assert "sample 4" in error.where


@stage
async def pass_through(samples):
    async for sample in samples:
        yield sample


@pytest.mark.parametrize(
    ("buffering_stage", "expected_count"),
    [(st.reorder(lambda x: -x, 4), 4), (st.shuffle(100), 0), (pass_through(), 7)],
)
def test_buffering_stage_upstream_error_raises_when_read(buffering_stage, expected_count):
    items, error = run_until_error(NUMBERS | st.map(fail_on_7, name="parse") | buffering_stage)
    assert (len(items), error.stage, type(error.__cause__)) == (expected_count, "parse", ValueError)


def test_checkpoint_after_error_resumes_at_failed_batch():
    with Loader(NUMBERS | st.map(fail_on_7) | st.batch(3)) as loader:
        read_until_error(loader)
        remaining = resume_epoch(NUMBERS | st.map(int) | st.batch(3), save_state(loader))
    assert [x for batch in to_builtin(remaining) for x in batch] == list(range(6, 20))


def test_on_error_skip_logs_failures_and_keeps_batches_full(executor, caplog):
    skipping_stage = st.map(
        inject_fault({1, 4}, raise_value_error), executor=executor, on_error="skip", max_failures=2
    )
    epochs = run_epochs(st.source(range(8)) | skipping_stage | st.batch(3), 2, workers=2)
    assert to_builtin(epochs) == [[[0, 2, 3], [5, 6, 7]]] * 2
    log_messages = [record.getMessage() for record in caplog.records if record.name == "headrace"]
    assert sum("sample 4" in line for line in log_messages) == 2


def test_max_failures_in_two_stages_is_counted_per_stage():
    def make_skipping_stage(*failing_samples):
        return st.map(inject_fault(failing_samples, raise_value_error), on_error="skip", max_failures=2)

    items, error = run_until_error(
        st.source(range(10)) | make_skipping_stage(0, 1) | make_skipping_stage(2, 4, 6)
    )
    assert (items, error.sample) == ([3, 5], 6)
    assert "max_failures" in str(error)


def test_max_failures_after_resume_includes_earlier_failures():
    pipeline = st.source(range(10)) | st.map(
        inject_fault({1, 6}, raise_value_error), on_error="skip", max_failures=1
    )
    with Loader(pipeline) as loader, Loader(pipeline) as restored:
        samples = iter(loader)
        assert [next(samples) for _ in range(3)] == [0, 2, 3]
        restored.load_state_dict(save_state(loader))
        assert read_until_error(restored)[0] == [4, 5]


def test_on_error_callback_receives_input_of_failing_stage():
    errors = []
    parse = st.map(int, on_error=errors.append, max_failures=5)
    assert run_epoch(st.source([" 1", " x", " 3"]) | st.map(str.strip) | parse) == [1, 3]
    assert [(type(error), error.sample) for error in errors] == [(StageError, "x")]


def test_on_error_skip_does_not_catch_upstream_errors():
    _, error = run_until_error(
        NUMBERS | st.map(fail_on_7, name="strict") | st.map(abs, on_error="skip", max_failures=9)
    )
    assert error.stage == "strict"


def test_on_error_failing_callback_propagates_its_error():
    items, error = run_until_error(NUMBERS | st.map(fail_on_7, on_error=lambda error: 1 / 0, max_failures=5))
    assert (items, type(error.__cause__)) == (list(range(7)), ZeroDivisionError)


def test_map_retries_bound_attempts_per_sample():
    call_counts = collections.Counter()

    def fail_first_attempts(failure_count):
        call_counts[failure_count] += 1
        if call_counts[failure_count] <= failure_count:
            raise_value_error()
        return failure_count

    items, _ = run_until_error(st.source(range(4)) | st.map(fail_first_attempts, retries=2))
    assert (items, call_counts) == ([0, 1, 2], {0: 1, 1: 2, 2: 3, 3: 3})


def test_process_map_unpicklable_result_raises():
    lock_stage = st.map(lambda x: threading.Lock() if x == 7 else x, executor="process")
    items, error = run_until_error(NUMBERS | lock_stage, workers=1)
    assert (items, error.where) == (list(range(7)), "sample 7")
