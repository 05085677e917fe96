"""`chain`, `zip` and `mix`."""

import itertools

import pytest

import stages as st
from pipeline import Loader
from tests.support.case_counts import choose_count
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)
from tests.support.samples import (
    CallRecorder,
    Dataset,
    draw_random_int,
    get_pid_and_thread_id,
    identity,
    inject_fault,
    raise_value_error,
)


@pytest.fixture(params=["indexed", "stream"])
def make_source(request):
    if request.param == "indexed":
        return lambda items: st.source(list(items))
    return lambda items: st.source(lambda: iter(items))


def test_chain_and_zip_nested_yield_expected_samples(make_source):
    letters = st.chain(make_source("ab"), make_source(""), st.chain(make_source("c")))
    actual = run_epoch(st.zip(letters, st.zip(make_source(range(3)), make_source("xyz"))))
    assert actual == [("a", (0, "x")), ("b", (1, "y")), ("c", (2, "z"))]


def test_indexed_merge_shuffled_reads_only_selected_samples():
    recorder = CallRecorder()
    numbers = st.chain(st.source(Dataset(40, recorder)), st.source(Dataset(60, lambda i: recorder(40 + i))))
    pairs = st.zip(numbers, st.source(range(100)) | st.map(str)) | st.shuffle()
    with Loader(pairs | st.take(20)) as loader:
        actual = list(loader)
        assert len(loader) == 20
    assert sorted(actual) == [(x, str(x)) for x in sorted(recorder.seen)]
    assert min(recorder.seen) < 40 <= max(recorder.seen)


def test_merge_same_input_twice_uses_independent_random_streams():
    pipeline = st.source(range(30)) | st.shuffle() | st.random_map(draw_random_int)
    chained = run_epoch(st.chain(pipeline, pipeline))
    for first, second in [
        zip(*run_epoch(st.zip(pipeline, pipeline)), strict=True),
        (chained[:30], chained[30:]),
    ]:
        assert [x for x, _ in first] != [x for x, _ in second]
        assert len({number for _, number in first + second}) == 60


@pytest.mark.parametrize("lengths", [(3, 5), (5, 3), (0, 1)])
def test_zip_unequal_lengths_raises(make_source, lengths):
    items, error = run_until_error(st.zip(*(make_source(range(length)) for length in lengths)))
    assert "zip" in error.stage
    assert items == [(i, i) for i in range(min(lengths))][: len(items)]


MERGES = {"chain": st.chain, "zip": st.zip, "mix": lambda *parts: st.mix(parts, [1, 1], stop="all")}


@pytest.mark.parametrize("name", MERGES)
def test_merge_input_error_is_raised_in_order(make_source, name):
    def build_merge(function):
        return MERGES[name](make_source(range(10)), make_source(range(10, 20)) | st.map(function))

    items, error = run_until_error(build_merge(inject_fault({14}, raise_value_error)))
    expected = itertools.takewhile(lambda x: x not in (14, (4, 14)), run_epoch(build_merge(identity)))
    assert (items, error.sample) == (list(expected), 14)
    assert "sample 4" in error.where


@pytest.mark.parametrize("name", MERGES)
def test_merge_after_process_input_resets_executor(name):
    part = st.source(range(3), executor="process")
    actual = run_epoch(MERGES[name](part, part) | st.map(get_pid_and_thread_id), workers=1)
    assert {pid for pid, _ in actual} == {get_pid_and_thread_id()[0]}


@pytest.mark.parametrize("size", [None, lambda x: 1 + x % 3], ids=["samples", "sizes"])
def test_mix_stop_option_keeps_input_order_and_sets_length(make_source, size):
    parts = [make_source(range(20)), make_source(range(100, 400))]
    stop_all_samples, stop_first_samples = (
        run_epoch(st.mix(parts, [1, 1], stop, size)) for stop in ("all", "first")
    )
    assert sorted(stop_all_samples, key=lambda x: x >= 100) == [*range(20), *range(100, 400)]
    assert stop_first_samples == stop_all_samples[: len(stop_first_samples)]
    assert 19 in stop_first_samples
    assert len(stop_first_samples) < 100


def test_mix_infinite_inputs_never_draws_zero_weight():
    parts = [st.source([name]) | st.repeat() for name in "abc"]
    assert set(run_epoch(st.mix(parts, [1, 0, 1]) | st.take(100))) == {"a", "c"}
    assert run_epoch(st.mix([st.source([1, 2]), st.source([])], [1, 0])) == [1, 2]


@pytest.mark.parametrize(
    "size", [lambda _: -1, lambda _: float("nan"), lambda _: "3", lambda _: raise_value_error()]
)
def test_mix_invalid_size_raises_with_sample_index(size):
    _, error = run_until_error(st.mix([st.source(range(5))] * 2, [1, 1], size=size))
    assert "mix" in error.stage
    assert "sample 0" in error.where


@pytest.mark.slow
def test_nested_merges_in_workers_are_deterministic_and_resume():
    def build_pipeline(**options):
        def build_input(start, count):
            return (
                st.source(range(start, start + count))
                | st.shuffle()
                | st.random_map(draw_random_int, **options)
            )

        pairs = st.zip(
            build_input(0, 9), st.chain(build_input(10, 4), build_input(20, 5)) | st.shuffle()
        ) | st.map(max, **options)
        interleaved = st.interleave(build_input(30, 5) | st.repeat(2) | st.shuffle(4), build_input(40, 3))
        mixed = st.mix([pairs, interleaved, build_input(50, 2) | st.repeat()], [3, 3, 1]) | st.repeat(2)
        return (
            st.chain(mixed, build_input(60, 3))
            | st.shuffle(5)
            | st.random_map(draw_random_int, **options)
            | st.batch(4)
        )

    expected = to_builtin(run_epochs(build_pipeline(), 2))
    with Loader(build_pipeline(executor="process"), workers=2) as loader:
        steps = [(to_builtin(batch), save_state(loader)) for batch in loader]
        assert [[batch for batch, _ in steps], to_builtin(list(loader))] == expected
        for step, (_, state) in list(enumerate(steps, 1))[:: choose_count(20, 5)]:
            loader.load_state_dict(state)
            assert (
                to_builtin(list(loader))
                == to_builtin(resume_epoch(build_pipeline(), state))
                == expected[0][step:]
            )
