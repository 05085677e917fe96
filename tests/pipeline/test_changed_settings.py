"""`load_state_dict(strict=False)` with another batch size or other `mix` weights."""

import itertools

import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.execution import run_part

NUMBERS = st.source(range(61))
SHARDED_BUILDERS = {
    "indexed": lambda shard: NUMBERS | st.shuffle() | shard,
    "buffer": lambda shard: NUMBERS | shard | st.shuffle(4),
    "repeated chain": lambda shard: (
        st.chain(st.source(range(30)), st.source(range(30, 61))) | st.repeat(1) | shard
    ),
}


def flatten(batches):
    return list(itertools.chain.from_iterable(batches))


def test_other_batch_size_continues_with_next_sample_and_logs(caplog):
    samples = NUMBERS | st.filter(bool) | st.shuffle(5)
    before, state = run_part(samples | st.batch(4), step_count=3)
    with pytest.raises(CheckpointMismatch, match=r"size was 4 and is 7.*pass strict=False"):
        run_part(samples | st.batch(7), state)
    after, _ = run_part(samples | st.batch(7), state, strict=False)
    assert flatten(before + after) == run_part(samples)[0]
    assert len(after[0]) == 7
    assert "size was 4 and is 7" in caplog.text


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("build_samples", SHARDED_BUILDERS.values(), ids=SHARDED_BUILDERS)
def test_other_batch_sizes_keep_step_counts_equal(build_samples, drop_last):
    delivered = []
    states = [None] * 3
    for size, step_count, strict in [(3, 1, True), (5, 1, False), (2, 2, False), (2, None, True)]:
        batch = st.batch(size, drop_last=drop_last)
        parts = [
            run_part(build_samples(st.shard(rank, 3)) | batch, states[rank], step_count, strict=strict)
            for rank in range(3)
        ]
        states = [state for _, state in parts]
        assert len({len(batches) for batches, _ in parts}) == 1
        batches = flatten(batches for batches, _ in parts)
        assert not drop_last or set(map(len, batches)) == {size}
        delivered += flatten(batches)
    assert len(delivered) == len(set(delivered)) == 61 - drop_last


def test_other_batch_size_and_world_size_deliver_each_sample_once():
    def build_pipeline(rank, world_size, size):
        return NUMBERS | st.shuffle() | st.shard(rank, world_size) | st.batch(size)

    parts = [run_part(build_pipeline(rank, 2, 6), step_count=2) for rank in range(2)]
    parts += [run_part(build_pipeline(rank, 4, 3), parts[0][1], 1, strict=False) for rank in range(4)]
    parts += [run_part(build_pipeline(rank, 3, 3), parts[2][1]) for rank in range(3)]
    assert sorted(flatten(flatten(batches for batches, _ in parts))) == list(range(61))


def test_other_batch_size_with_partitions_delivers_each_sample_once_and_logs_once(caplog):
    samples = NUMBERS | st.shuffle() | st.shard()
    before, state = run_part(samples | st.batch(3), step_count=6, partitions=4)
    after, _ = run_part(samples | st.batch(5), state, strict=False, partitions=4)
    assert sorted(flatten(before + after)) == list(range(61))
    assert caplog.text.count("size was 3 and is 5") == 1


@pytest.mark.parametrize("stage", [st.shuffle(3), st.unbatch()], ids=["shuffle", "unbatch"])
def test_other_batch_size_before_replaying_stage_raises(stage):
    _, state = run_part(NUMBERS | st.batch(4) | stage, step_count=2)
    with pytest.raises(CheckpointMismatch, match="needs the same input as before"):
        run_part(NUMBERS | st.batch(5) | stage, state, strict=False)


@pytest.mark.parametrize(
    "pipeline",
    [st.source(range(62)) | st.batch(4), NUMBERS | st.batch(5, drop_last=True), NUMBERS],
    ids=["length", "drop_last", "stages"],
)
def test_other_differences_raise_without_strict(pipeline):
    _, state = run_part(NUMBERS | st.batch(4), step_count=2)
    with pytest.raises(CheckpointMismatch):
        run_part(pipeline, state, strict=False)


MIX_STAGES = {
    "none": st.prefetch(2),
    "buffer": st.shuffle(20),
    "two buffers": st.shuffle(20) | st.filter(lambda n: n % 5) | st.shuffle(7),
    "filter": st.filter(lambda n: n % 5) | st.map(abs) | st.shuffle(20),
    "flat_map": st.flat_map(lambda n: [n, n + 0.5]),
    "repeat": st.repeat(2) | st.shuffle(200),
}


@pytest.mark.parametrize("size", [None, lambda n: 1 + n % 3], ids=["by count", "by size"])
@pytest.mark.parametrize("stage", MIX_STAGES.values(), ids=MIX_STAGES)
def test_other_mix_weights_deliver_each_sample_once(stage, size):
    def build_pipeline(weights):
        return st.mix([st.source(range(60)), st.source(range(100, 160))], weights, "all", size) | stage

    first, state = run_part(build_pipeline([4, 1]), step_count=15)
    _, state = run_part(build_pipeline([1, 5]), state, 0, strict=False)
    second, state = run_part(build_pipeline([1, 5]), state, 3)
    third, state = run_part(build_pipeline([1, 1]), state, 20, strict=False)
    fourth, _ = run_part(build_pipeline([1, 1]), state)
    assert sorted(first + second + third + fourth) == sorted(run_part(build_pipeline([1, 1]))[0])


@pytest.mark.parametrize("size", [None, lambda n: 2], ids=["by count", "by size"])
def test_other_mix_weights_apply_without_catching_up(size, caplog):
    def build_pipeline(weights):
        return st.mix([st.source([0] * 2000), st.source([1] * 2000)], weights, size=size) | st.shuffle(10)

    _, state = run_part(build_pipeline([90, 10]), step_count=500)
    with pytest.raises(CheckpointMismatch, match=r"weights was \[90, 10\] and is \[0.3, 0.7\]"):
        run_part(build_pipeline([0.3, 0.7]), state)
    samples, _ = run_part(build_pipeline([0.3, 0.7]), state, 500, strict=False)
    assert 310 < sum(samples) < 380
    assert "weights was [90, 10]" in caplog.text


def test_other_mix_weights_before_shard_and_filter_raises():
    def build_pipeline(weights):
        return st.mix([NUMBERS, NUMBERS], weights) | st.shard(0, 2) | st.filter(bool)

    _, state = run_part(build_pipeline([1, 1]), step_count=3)
    with pytest.raises(CheckpointMismatch, match="ranks are at different positions"):
        run_part(build_pipeline([1, 2]), state, strict=False)


def test_mismatch_of_selected_indices_shows_them():
    _, state = run_part(NUMBERS | st.select([3, 4, 5]), step_count=1)
    with pytest.raises(CheckpointMismatch, match=r"indices was \[3, 4, 5\] and is \[3, 4, 6\]"):
        run_part(NUMBERS | st.select([3, 4, 6]), state)


def test_load_state_with_non_bool_strict_raises():
    loader = Loader(NUMBERS)
    with pytest.raises(TypeError, match="strict"):
        loader.load_state_dict(loader.state_dict(), strict="no")
