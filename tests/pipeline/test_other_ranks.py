"""One rank's state loads on the other ranks of the same world size."""

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.execution import resume_epoch, run_epoch, run_part, to_builtin
from tests.support.samples import draw_random_int, identity

NUMBERS = st.source(range(90))
PIPELINE_BUILDERS = {
    "iterable": lambda shard: st.source(lambda: iter(range(90))) | shard | st.batch(2),
    "buffer": lambda shard: NUMBERS | shard | st.shuffle(4) | st.random_map(draw_random_int) | st.batch(2),
    "filter": lambda shard: NUMBERS | shard | st.filter(lambda n: n % 4) | st.batch(2) | st.prefetch(2),
    "no read-ahead": lambda shard: NUMBERS | shard | st.filter(lambda n: n % 4) | st.prefetch(0),
    "mix": lambda shard: st.mix([NUMBERS | shard, NUMBERS | st.shuffle() | shard], [1, 2]) | st.shuffle(5),
    "lines": lambda shard: st.lines(__file__) | shard | st.batch(2, collate=list),
}


def save_after(pipeline, step_count, state=None, strict=True):
    return run_part(pipeline, state, step_count, strict)[1]


@pytest.mark.parametrize("build_pipeline", PIPELINE_BUILDERS.values(), ids=PIPELINE_BUILDERS)
def test_state_of_other_rank_resumes_at_same_step(build_pipeline):
    pipelines = [build_pipeline(st.shard(rank, 3)) for rank in range(3)]
    expected = [to_builtin(run_epoch(pipeline, workers=0)) for pipeline in pipelines]
    state = save_after(pipelines[0], 3)
    assert to_builtin(resume_epoch(pipelines[1], state, workers=0)) == expected[1][3:]
    # Rank 1 saves before and after its replay, and both states load on every rank.
    for step_count in (0, 2):
        later_state = save_after(pipelines[1], step_count, state)
        for rank in (1, 2):
            remaining = to_builtin(resume_epoch(pipelines[rank], later_state, workers=0))
            assert remaining == expected[rank][3 + step_count :]


def test_state_of_rank_with_more_steps_ends_epoch():
    def build_pipeline(rank):
        return NUMBERS | st.shard(rank, 2) | st.filter(lambda n: n % 2 == 0 or n < 4)

    with Loader(build_pipeline(1)) as loader:
        loader.load_state_dict(save_after(build_pipeline(0), 5))
        assert [list(loader), list(loader)] == [[], [1, 3]]


def test_state_of_other_rank_with_longer_final_take_resumes():
    def build_pipeline(rank, step_count):
        return NUMBERS | st.shard(rank, 2) | st.filter(bool) | st.batch(2) | st.take(step_count)

    state = save_after(build_pipeline(0, 2), 2)
    assert to_builtin(resume_epoch(build_pipeline(1, 3), state)) == [[9, 11]]


def test_state_of_other_rank_after_skipping_stage_logs_warning(caplog):
    def build_pipeline(rank):
        return (
            NUMBERS | st.shard(rank, 2) | st.map(lambda n: n + 0 // (n % 7), on_error="skip", max_failures=9)
        )

    state = save_after(build_pipeline(0), 5)
    assert resume_epoch(build_pipeline(1), state) == run_epoch(build_pipeline(1))[5:]
    assert "only if the same samples fail again" in caplog.text


def test_state_of_other_rank_with_timing_dependent_order_raises():
    def build_pipeline(rank):
        return NUMBERS | st.shard(rank, 2) | st.map(identity, executor="thread", ordered=False)

    with pytest.raises(CheckpointMismatch, match="depends on timing: load each rank's own state"):
        Loader(build_pipeline(1)).load_state_dict(save_after(build_pipeline(0), 2))


def test_state_of_other_rank_after_changed_batch_size_raises():
    def build_pipeline(rank, size):
        return NUMBERS | st.shard(rank, 2) | st.filter(bool) | st.batch(size)

    state = save_after(build_pipeline(0, 2), 2)
    changed_state = save_after(build_pipeline(0, 3), 1, state, strict=False)
    unreplayed_state = save_after(build_pipeline(1, 2), 0, state)
    for each in (state, changed_state, unreplayed_state):
        with pytest.raises(CheckpointMismatch, match="batch, has changed during the epoch"):
            Loader(build_pipeline(1, 3)).load_state_dict(each, strict=False)
