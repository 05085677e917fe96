"""Epochs, positions and checkpoints."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader, PipelineError
from pipeline.api.iterators import EpochCursor
from tests.support.execution import resume_epoch, run_epoch, run_epochs, save_state, to_builtin
from tests.support.samples import CallRecorder, Dataset, draw_random_int

SHUFFLED = st.source(range(12)) | st.shuffle() | st.batch(4) | st.prefetch(2)


@pytest.fixture
def expected_epochs():
    return to_builtin(run_epochs(SHUFFLED, 3))


def test_epoch_and_position_during_iteration_advance():
    with Loader(SHUFFLED) as loader:
        for epoch in range(2):
            assert (loader.epoch, loader.position) == (epoch, 0)
            assert [(loader.epoch, loader.position) for _ in loader] == [
                (epoch, 1),
                (epoch, 2),
                (epoch, 3),
            ]


def test_set_epoch_before_iteration_selects_epoch(expected_epochs):
    with Loader(SHUFFLED) as loader:
        for epoch in (2, 2, 0):
            loader.set_epoch(epoch)
            assert to_builtin(list(loader)) == expected_epochs[epoch]
        assert to_builtin(list(loader)) == expected_epochs[1]


def test_iterator_after_new_iteration_starts_raises(expected_epochs):
    with Loader(SHUFFLED) as loader:
        old_iterator = iter(loader)
        next(old_iterator)
        new_iterator = iter(loader)
        with pytest.raises(PipelineError):
            next(old_iterator)
        assert to_builtin(list(new_iterator)) == expected_epochs[1]


def test_close_mid_epoch_ends_iteration_and_keeps_loader_usable(expected_epochs):
    with Loader(SHUFFLED) as loader:
        batches = iter(loader)
        next(batches)
        loader.close()
        loader.close()
        with pytest.raises(PipelineError):
            next(batches)
        assert to_builtin(resume_epoch(SHUFFLED, save_state(loader))) == expected_epochs[0][1:]
        assert to_builtin(list(loader)) == expected_epochs[1]


def test_state_at_last_step_resumes_empty_and_after_loop_resumes_next_epoch(expected_epochs):
    with Loader(SHUFFLED) as loader:
        last_step_state = [save_state(loader) for _ in loader][-1]
        assert resume_epoch(SHUFFLED, last_step_state) == []
        assert to_builtin(resume_epoch(SHUFFLED, save_state(loader))) == expected_epochs[1]


@pytest.mark.parametrize(("epoch", "start_index"), [(0, 1), (1, 0)])
def test_set_epoch_after_load_keeps_position_only_for_same_epoch(expected_epochs, epoch, start_index):
    with Loader(SHUFFLED) as loader, Loader(SHUFFLED) as restored:
        next(iter(loader))
        restored.load_state_dict(save_state(loader))
        restored.set_epoch(epoch)
        assert to_builtin(list(restored)) == expected_epochs[epoch][start_index:]


def test_resume_near_end_reads_only_remaining_samples():
    recorder = CallRecorder()
    pipeline = (
        st.source(Dataset(1000, recorder))
        | st.shuffle()
        | st.random_map(draw_random_int)
        | st.batch(10)
        | st.prefetch(4)
    )
    with Loader(pipeline) as loader:
        state = [save_state(loader) for _ in loader][-2]
    recorder.seen.clear()
    ((samples, _),) = resume_epoch(pipeline, state)
    assert recorder.seen == samples.tolist()
    assert len(recorder.seen) == 10


def test_state_with_shuffle_buffer_contains_no_samples():
    with Loader(st.source(lambda: (f"secret {i}" for i in range(50))) | st.shuffle(20)) as loader:
        next(iter(loader))
        assert "secret" not in str(save_state(loader))


def build_pipeline(count=20, order=None, take=16, batch_size=4, executor=None):
    options = {"executor": executor} if executor else {}
    source = st.source(range(count), **options)
    return source | (order or st.shuffle()) | st.take(take) | st.batch(batch_size)


def save_state_after_first_item(pipeline):
    with Loader(pipeline) as loader:
        next(iter(loader))
        return save_state(loader)


@pytest.mark.parametrize(
    ("other_pipeline", "seed", "message_pattern"),
    [
        (build_pipeline(), 1, "seed"),
        (build_pipeline(count=21), 0, "source"),
        (build_pipeline(order=st.shuffle(8)), 0, "shuffle"),
        (build_pipeline(take=12), 0, "take"),
        (build_pipeline(batch_size=5), 0, "batch"),
        (build_pipeline() | st.map(len), 0, "map"),
    ],
)
def test_load_state_from_different_pipeline_raises_and_changes_nothing(other_pipeline, seed, message_pattern):
    with Loader(other_pipeline, seed=seed) as loader:
        with pytest.raises(CheckpointMismatch, match=message_pattern):
            loader.load_state_dict(save_state_after_first_item(build_pipeline()))
        assert to_builtin(list(loader)) == to_builtin(run_epoch(other_pipeline, seed=seed))


@pytest.mark.parametrize(
    "other_pipeline",
    [
        build_pipeline(executor="thread"),
        build_pipeline(take=20),
        build_pipeline() | st.prefetch(3),
        build_pipeline(order=st.shuffle() | st.prefetch(2)),
    ],
    ids=["executor", "longer take", "prefetch at the end", "prefetch in the middle"],
)
def test_load_state_with_different_executor_prefetch_or_longer_take_resumes(other_pipeline):
    remaining = to_builtin(run_epoch(other_pipeline))[1:]
    assert (
        to_builtin(resume_epoch(other_pipeline, save_state_after_first_item(build_pipeline()), workers=0))
        == remaining
    )
    assert to_builtin(resume_epoch(other_pipeline, save_state_after_first_item(other_pipeline))) == remaining


def test_load_state_when_corrupt_raises():
    state = save_state_after_first_item(build_pipeline())
    incomplete_states = [
        {name: value for name, value in state.items() if name != missing_key} for missing_key in state
    ]
    for corrupt_state in [{}, *incomplete_states, *(state | {name: "junk"} for name in state)]:
        with pytest.raises(CheckpointMismatch):
            Loader(build_pipeline()).load_state_dict(corrupt_state)


async def delay_by_value(sample):
    await asyncio.sleep(0.001 * (sample * 7 % 5))
    return sample


UNORDERED_PIPELINES = {
    "map": st.source(range(24)) | st.map(delay_by_value, concurrency=6, ordered=False),
    "threads": st.source(lambda: range(24)) | st.map(abs, executor="thread", concurrency=3, ordered=False),
    "interleave": st.interleave(
        st.source(range(9)) | st.map(delay_by_value), st.source(lambda: range(9, 24)), ordered=False
    ),
}


@pytest.mark.parametrize("name", UNORDERED_PIPELINES)
def test_resume_after_unordered_stage_gives_remaining_samples(name):
    pipeline = UNORDERED_PIPELINES[name] | st.batch(4) | st.prefetch(2)
    with Loader(pipeline) as loader:
        batches, states = zip(*((batch, save_state(loader)) for batch in loader), strict=True)
    for step, state in enumerate(states, 1):
        assert sorted(np.concatenate([*batches[:step], *resume_epoch(pipeline, state)])) == list(range(24))


@pytest.mark.parametrize(
    ("make_pipeline", "message_pattern"),
    [
        (lambda: st.source(itertools.count()), "source"),
        (lambda: UNORDERED_PIPELINES["map"] | st.shuffle(4), "shuffle"),
    ],
)
def test_state_dict_of_non_resumable_pipeline_raises(make_pipeline, message_pattern):
    with Loader(make_pipeline()) as loader:
        next(iter(loader))
        with pytest.raises(PipelineError, match=message_pattern):
            loader.state_dict()


def test_iterator_that_is_never_read_uses_no_epoch_and_keeps_loaded_position(expected_epochs):
    with Loader(SHUFFLED) as loader:
        loader.load_state_dict(save_state_after_first_item(SHUFFLED))
        iter(loader)
        assert to_builtin(list(loader)) == expected_epochs[0][1:]


def test_set_epoch_after_iter_moves_unread_iterator(expected_epochs):
    with Loader(SHUFFLED) as loader:
        batches = iter(loader)
        loader.sampler.set_epoch(2)
        assert to_builtin(list(batches)) == expected_epochs[2]


def test_interrupt_before_job_is_attached_leaves_loader_usable(expected_epochs, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with Loader(SHUFFLED) as loader, ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(EpochCursor, "attach_job", raise_interrupt)
            with pytest.raises(KeyboardInterrupt):
                next(iter(loader))
        try:
            assert to_builtin(thread.submit(list, loader).result(10)) == expected_epochs[1]
        finally:
            loader.close()
