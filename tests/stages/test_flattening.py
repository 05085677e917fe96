"""`flat_map` and `map_batches`."""

import itertools

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state, to_builtin
from tests.support.samples import draw_random_int, get_pid_and_thread_id, inject_fault, raise_value_error


@pytest.mark.parametrize("container", [list, tuple, iter, np.array])
def test_flat_map_any_iterable_is_flattened(container):
    assert run_epoch(st.source([2, 0, 3]) | st.flat_map(lambda n: container(range(n)))) == [0, 1, 0, 1, 2]


def test_flat_map_reused_output_array_is_copied():
    def yield_reused_array(sample):
        row = np.zeros(1, int)
        for child in range(3):
            row[0] = sample + child
            yield row

    actual = to_builtin(run_epoch(st.source([0, 3]) | st.flat_map(yield_reused_array) | st.batch(6)))
    assert actual == [[[x] for x in range(6)]]


@pytest.mark.parametrize(
    "make_invalid_result", [lambda: None, lambda: (1 // x for x in [0])], ids=["None", "generator"]
)
def test_flat_map_error_reports_parent_sample(make_invalid_result):
    def expand_sample(sample):
        if sample == 2:
            return make_invalid_result()
        return [sample, sample]

    def build_pipeline(**options):
        return st.source(range(4)) | st.flat_map(expand_sample, **options)

    items, error = run_until_error(build_pipeline())
    assert (items, error.where, error.sample) == ([0, 0, 1, 1], "sample 2", 2)
    assert run_epoch(build_pipeline(on_error="skip", max_failures=1)) == [0, 0, 1, 1, 3, 3]


def test_flat_map_child_rng_is_independent_of_other_parents():
    def get_last_draws(first_child_count):
        return run_epoch(
            st.source([first_child_count, 3]) | st.flat_map(range) | st.random_map(draw_random_int)
        )[-3:]

    assert get_last_draws(0) == get_last_draws(5)


@pytest.mark.parametrize(
    "upstream_stage", [st.map(abs), st.filter(lambda x: x % 7)], ids=["indexed", "stream"]
)
def test_map_batches_any_executor_receives_same_groups(executor, upstream_stage):
    def build_pipeline(executor=None):
        return (
            st.source(range(50))
            | upstream_stage
            | st.map_batches(lambda samples: [samples[:] for _ in samples], 8, executor=executor)
        )

    groups = itertools.batched(run_epoch(st.source(range(50)) | upstream_stage), 8, strict=False)
    expected = [list(samples) for samples in groups for _ in samples]
    with Loader(build_pipeline(executor), workers=2) as loader:
        steps = [(item, save_state(loader)) for item in loader]
    assert [item for item, _ in steps] == expected
    for step in (3, 8, 41):
        assert resume_epoch(build_pipeline(), steps[step - 1][1]) == expected[step:]


def test_map_batches_default_size_is_256():
    def get_group_sizes(samples):
        return [len(samples)] * len(samples)

    assert run_epoch(st.source(range(300)) | st.map_batches(get_group_sizes)) == [256] * 256 + [44] * 44


@pytest.mark.parametrize("executor_name", ["inline", "process"])
def test_map_batches_error_is_attributed_to_failing_sample(executor_name):
    def build_pipeline(**options):
        check_sample = inject_fault({5, 6}, raise_value_error)
        return st.source(range(10)) | st.map_batches(
            lambda samples: [-check_sample(x) for x in samples], 4, executor=executor_name, **options
        )

    items, error = run_until_error(build_pipeline(), workers=1)
    assert (items, error.where, error.sample) == ([0, -1, -2, -3, -4], "sample 5", 5)
    assert isinstance(error.__cause__, ValueError)
    actual = run_epoch(build_pipeline(on_error="skip", max_failures=2), workers=1)
    assert actual == [0, -1, -2, -3, -4, -7, -8, -9]


@pytest.mark.parametrize(
    "function", [lambda samples: samples[1:], lambda samples: samples * 2, lambda _: None]
)
def test_map_batches_wrong_result_count_raises(function):
    items, error = run_until_error(st.source(range(4)) | st.map_batches(function))
    assert items == []
    assert "map_batches" in error.stage


@pytest.mark.parametrize("middle_stage", [st.flat_map(lambda x: [x]), st.map_batches(list, 2)], ids=repr)
def test_flat_map_and_map_batches_propagate_upstream_executor(middle_stage):
    actual = run_epoch(
        st.source(range(4), executor="process") | middle_stage | st.map(get_pid_and_thread_id), workers=1
    )
    assert get_pid_and_thread_id()[0] not in {pid for pid, _ in actual}
