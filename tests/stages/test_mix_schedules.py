"""`mix` with weights that are a function of the count drawn so far."""

import itertools

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import resume_epoch, run_epoch, run_until_error, save_state

CORPORA = [st.source(["a", "aaa"] * 1500), st.source(["bbbbb"] * 1500)]


@pytest.mark.parametrize("size", [None, len])
@pytest.mark.parametrize("stop", ["first", "all"])
def test_mix_constant_function_equals_constant_weights(stop, size):
    expected = run_epoch(st.mix(CORPORA, [3, 7], stop, size))
    assert run_epoch(st.mix(CORPORA, lambda count: [3, 7], stop, size)) == expected
    assert run_epoch(st.mix(CORPORA, lambda count: np.array([3, 7]), stop, size)) == expected


@pytest.mark.parametrize(("size", "first_count"), [(None, 600), (len, 300)])
def test_mix_schedule_switches_at_exact_count(size, first_count):
    samples = run_epoch(st.mix(CORPORA, lambda count: [count < 600, count >= 600], size=size))
    assert [sample[0] for sample in samples] == ["a"] * first_count + ["b"] * 1500


def test_mix_schedule_by_size_follows_weights_without_catching_up():
    text = "".join(run_epoch(st.mix(CORPORA, lambda count: [9, 1] if count < 3000 else [1, 3], size=len)))
    assert text[:3000].count("a") == pytest.approx(2700, abs=10)
    assert text[3000:3400].count("a") == pytest.approx(100, abs=10)


@pytest.mark.parametrize("size", [None, len])
def test_mix_schedule_resumes_with_saved_count(size):
    pipeline = st.mix(CORPORA, lambda count: [1000, count], size=size)
    with Loader(pipeline) as loader:
        samples = iter(loader)
        list(itertools.islice(samples, 777))
        state = save_state(loader)
        assert resume_epoch(pipeline, state) == list(samples)


@pytest.mark.parametrize("size", [None, abs])
def test_mix_schedule_with_only_zero_weights_left_ends_epoch(size):
    inputs = [st.source([1, 1]), st.source([2])]
    assert run_epoch(st.mix(inputs, lambda count: [1, 0], "all", size)) == [1, 1]


@pytest.mark.parametrize("size", [None, abs])
@pytest.mark.parametrize("invalid_weights", [[0], [-1], [1, 1], [float("nan")], None], ids=repr)
def test_mix_schedule_invalid_weights_raise_when_reached(invalid_weights, size):
    def get_weights(count):
        return [1] if count < 3 else invalid_weights

    assert run_epoch(st.mix([st.source([1] * 3)], get_weights, size=size)) == [1] * 3
    samples, error = run_until_error(st.mix([st.source([1] * 4)], get_weights, size=size))
    assert samples == [1] * 3
    assert f"weights(3) returned {invalid_weights}" in str(error)


async def get_weights_async(count):
    return [1, 1]


@pytest.mark.parametrize(
    ("weights", "error_type"), [(lambda count: [1], ValueError), (get_weights_async, TypeError)]
)
def test_mix_invalid_schedule_raises_at_build_time(weights, error_type):
    with pytest.raises(error_type, match="weights"):
        st.mix(CORPORA, weights)
