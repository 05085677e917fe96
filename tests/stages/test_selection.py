"""`sample`, `select`, `split` and `repeat`."""

import collections

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)
from tests.support.samples import CallRecorder, Dataset, draw_random_int

RANGE_SOURCE = st.source(range(10))


@pytest.mark.parametrize("replace", [True, False])
def test_sample_default_count_draws_source_length_anew_each_epoch(replace):
    first, second = run_epochs(st.source(range(50)) | st.sample(np.arange(1, 51), replace=replace), 2)
    assert (len(first), len(second), len(set(first)) < 50) == (50, 50, replace)
    assert first != second


def test_select_indices_or_epoch_function_yields_selected_samples():
    actual = run_epochs(RANGE_SOURCE | st.skip(2) | st.select(np.array([3, 0, 3], "uint8")), 2)
    assert actual == [[5, 2, 5]] * 2
    assert run_epochs(RANGE_SOURCE | st.select(range), 3) == [[], [0], [0, 1]]


def test_select_and_sample_mutated_argument_leaves_pipeline_unchanged():
    indices = np.array([1, 2])
    weights = np.eye(10)[4]
    pipelines = RANGE_SOURCE | st.select(indices), RANGE_SOURCE | st.sample(weights, 2)
    indices[:] = 0
    weights[:] = 1
    assert [run_epoch(pipeline) for pipeline in pipelines] == [[1, 2], [4, 4]]


@pytest.mark.parametrize("selection_stage", [st.select([7, 2]), st.sample([1] * 10, 2, replace=False)])
def test_select_and_sample_read_only_selected_samples(selection_stage):
    recorder = CallRecorder()
    with Loader(st.source(Dataset(10, recorder)) | st.map(abs) | selection_stage | st.shuffle()) as loader:
        assert (len(loader), list(loader)) == (2, recorder.seen)


@pytest.mark.parametrize(
    ("selection_stage", "message_parts"),
    [
        (st.select([1, 12]), ["select", "12", "10"]),
        (st.select(lambda _: [12]), ["select", "12", "10"]),
        (st.select(lambda _: [0.5]), ["select", "float"]),
        (st.select(lambda _: 1 // 0), ["select", "ZeroDivisionError"]),
        (st.sample([1] * 7), ["sample", "7", "10"]),
        (st.sample([1] * 12), ["sample", "12", "10"]),
    ],
)
def test_select_and_sample_invalid_selection_raises(selection_stage, message_parts):
    _, error = run_until_error(RANGE_SOURCE | selection_stage)
    assert all(message_part in str(error) for message_part in message_parts), error


@pytest.mark.parametrize(
    "pipeline",
    [
        RANGE_SOURCE | st.select([1] * 24),
        RANGE_SOURCE | st.sample([1] * 10, 24),
        st.source(range(8)) | st.repeat(3),
        st.source(lambda: range(4)) | st.repeat(2) | st.repeat(3),
        st.source(range(4)) | st.flat_map(lambda _: "ab") | st.flat_map(lambda _: "abc"),
        st.chain(*[st.source(range(8))] * 3),
        st.mix([st.source(range(8))] * 3, [1, 1, 1], stop="all"),
    ],
    ids=["select", "sample", "repeat", "repeat twice", "flat_map", "chain", "mix"],
)
def test_random_map_repeated_sample_gets_new_draw(pipeline):
    assert len({number for _, number in run_epoch(pipeline | st.random_map(draw_random_int))}) == 24


@pytest.mark.parametrize("count", [0, 1, 7, 100])
@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.2, 0.1], [1 / 3] * 3])
def test_split_any_epoch_or_seed_gives_same_partition(count, fractions):
    parts = st.split(st.source(range(count)), fractions)
    actual = [run_epoch(part) for part in parts]
    assert sorted(x for part in actual for x in part) == list(range(count))
    for part, items, fraction in zip(parts, actual, fractions, strict=True):
        assert abs(len(items) - fraction * count) < 1
        assert run_epochs(part, 2, seed=9) == [items] * 2
        assert sorted(run_epoch(part | st.shuffle())) == sorted(items)


def test_split_stratified_divides_each_class_proportionally():
    labels = np.random.default_rng(0).permutation(["cat"] * 80 + ["dog"] * 16 + ["eel"] * 4).tolist()
    parts = [run_epoch(part) for part in st.split(st.source(range(100)), [0.75, 0.25], stratify=labels)]
    counts = [collections.Counter(labels[i] for i in part) for part in parts]
    assert counts == [{"cat": 60, "dog": 12, "eel": 3}, {"cat": 20, "dog": 4, "eel": 1}]
    assert sorted(parts[0] + parts[1]) == list(range(100))


def test_split_stratify_length_mismatch_raises():
    _, error = run_until_error(st.split(RANGE_SOURCE, [0.5, 0.5], stratify=[0, 1, 0])[0])
    assert all(message_part in str(error) for message_part in ("stratify", "3", "10")), error


@pytest.mark.parametrize(
    "random_stage",
    [st.shuffle(), st.shuffle(9), st.sample([1] * 10), st.random_map(draw_random_int)],
    ids=repr,
)
def test_repeat_each_pass_uses_new_random_stream(random_stage):
    epochs = run_epochs(RANGE_SOURCE | random_stage | st.repeat(3), 2)
    assert len({tuple(items[start : start + 10]) for items in epochs for start in (0, 10, 20)}) == 6


def test_repeat_zero_finite_or_infinite_times_gives_expected_length():
    assert run_epoch(RANGE_SOURCE | st.repeat(0)) == run_epoch(st.source([]) | st.repeat(3)) == []
    actual = to_builtin(run_epoch(st.source(range(3)) | st.repeat() | st.batch(2) | st.take(3)))
    assert actual == [[0, 1], [2, 0], [1, 2]]
    assert len(Loader(RANGE_SOURCE | st.repeat(3) | st.batch(4))) == 8
    with pytest.raises(TypeError):
        len(Loader(RANGE_SOURCE | st.repeat()))


@pytest.mark.parametrize("empty_pipeline", [st.source([]), RANGE_SOURCE | st.filter(lambda _: False)])
def test_repeat_infinite_over_empty_input_terminates(empty_pipeline):
    assert run_epoch(empty_pipeline | st.repeat()) == []


def test_repeat_exhausted_generator_raises():
    items, error = run_until_error(st.source(x for x in range(3)) | st.repeat(2))
    assert items == [0, 1, 2]
    assert "function" in str(error)


@pytest.mark.parametrize(
    "pipelines",
    [
        st.split(RANGE_SOURCE, [0.5, 0.5]),
        [st.split(RANGE_SOURCE, [0.5, 0.5], seed)[0] for seed in (0, 1)],
        [RANGE_SOURCE | st.select(indices) for indices in ([1, 2], [2, 1])],
        [RANGE_SOURCE | st.sample(weights) for weights in (range(10), [1] * 10)],
        [st.mix([RANGE_SOURCE, RANGE_SOURCE], weights) for weights in ([1, 1], [1, 2])],
        [RANGE_SOURCE | st.map(lambda x: np.arange(x + 1)) | st.pack(length) for length in (4, 5)],
        [RANGE_SOURCE | st.bucket(abs, [boundary], size=2) for boundary in (4, 5)],
    ],
    ids=["part", "split's seed", "indices", "weights", "mix", "pack", "bucket"],
)
def test_checkpoint_with_different_stage_arguments_raises_mismatch(pipelines):
    with Loader(pipelines[0]) as loader:
        next(iter(loader))
        state = save_state(loader)
    with pytest.raises(CheckpointMismatch):
        resume_epoch(pipelines[1], state)
