"""The state of an indexed pipeline can be restored on any rank of any world size."""

import functools
import itertools
import random

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.case_counts import choose_count
from tests.support.execution import resume_epoch, run_epoch, save_state, to_builtin
from tests.support.samples import draw_random_int, identity

NUMBERS = st.source(range(61))
AUGMENT_AND_BATCH = st.random_map(draw_random_int) | st.batch(3, collate=list)
PIPELINE_BUILDERS = {
    "shuffle, shard": lambda shard: NUMBERS | st.shuffle() | shard | AUGMENT_AND_BATCH | st.prefetch(2),
    "shard, shuffle": lambda shard: NUMBERS | shard | st.shuffle() | AUGMENT_AND_BATCH,
    "repeat, shard": lambda shard: (
        NUMBERS | st.take(29) | st.shuffle() | st.repeat(2) | shard | AUGMENT_AND_BATCH
    ),
    "shard, repeat": lambda shard: (
        NUMBERS | st.take(29) | st.shuffle() | shard | st.repeat(2) | AUGMENT_AND_BATCH
    ),
    "shard, take": lambda shard: NUMBERS | shard | st.take(14) | AUGMENT_AND_BATCH | st.map(identity),
    "sample": lambda shard: NUMBERS | st.sample([1.0] * 61) | shard | AUGMENT_AND_BATCH,
    "chain": lambda shard: st.chain(NUMBERS | st.shuffle(), st.source([-1, -2])) | shard | AUGMENT_AND_BATCH,
    "no batch": lambda shard: NUMBERS | shard | st.random_map(lambda x, rng: [draw_random_int(x, rng)]),
}


def run_ranks(build_pipeline, world_size, state=None, steps=None, remainder="balance"):
    """Run every rank for `steps` steps. Return each rank's batches and each rank's final state."""
    batches = []
    states = []
    for rank in range(world_size):
        with Loader(build_pipeline(st.shard(rank, world_size, remainder)), workers=1) as loader:
            if state:
                loader.load_state_dict(state)
            batches.append(to_builtin([*itertools.islice(loader, steps)]))
            states.append(save_state(loader))
    return batches, states


def list_sorted_samples(rank_batches):
    return sorted(sample for batches in rank_batches for batch in batches for sample in batch)


@pytest.mark.parametrize("name", PIPELINE_BUILDERS)
def test_reshard_from_4_to_3_ranks_gives_each_sample_once_with_same_augmentation(name):
    full_epoch, _ = run_ranks(PIPELINE_BUILDERS[name], 4)
    for steps in (1, 4):
        batches_before, states = run_ranks(PIPELINE_BUILDERS[name], 4, steps=steps)
        batches_after, _ = run_ranks(PIPELINE_BUILDERS[name], 3, states[steps % 4])
        assert list_sorted_samples(batches_before + batches_after) == list_sorted_samples(full_epoch)
        assert name == "no batch" or len(set(map(len, batches_after))) == 1


@pytest.mark.parametrize("name", PIPELINE_BUILDERS)
@pytest.mark.parametrize("seed", range(choose_count(1, 2)))
def test_reshard_repeatedly_loses_and_repeats_no_sample(name, seed):
    rng = random.Random(seed)
    build_pipeline = PIPELINE_BUILDERS[name]
    delivered, states = run_ranks(build_pipeline, 4, steps=1)
    for _ in range(3):
        batches, states = run_ranks(build_pipeline, rng.randint(1, 4), rng.choice(states), rng.randint(0, 1))
        delivered += batches
    assert list_sorted_samples(
        delivered + run_ranks(build_pipeline, 2, rng.choice(states))[0]
    ) == list_sorted_samples(run_ranks(build_pipeline, 4)[0])


def test_reshard_small_epoch_at_any_step_gives_each_sample_once():
    for sample_count, batch_size, (old_world_size, new_world_size) in itertools.product(
        (9, 14), (2, 4), ((2, 3), (3, 2), (3, 1))
    ):

        def build_pipeline(shard, sample_count=sample_count, batch_size=batch_size):
            return st.source(range(sample_count)) | shard | st.batch(batch_size)

        for steps in range(1, len(Loader(build_pipeline(st.shard(0, old_world_size)))) + 1):
            batches_before, states = run_ranks(build_pipeline, old_world_size, steps=steps)
            if 0 < sample_count - len(list_sorted_samples(batches_before)) < new_world_size:
                with pytest.raises(ValueError, match="set_epoch"):
                    run_ranks(build_pipeline, new_world_size, states[-1])
                continue
            batches_after, _ = run_ranks(build_pipeline, new_world_size, states[-1])
            assert list_sorted_samples(batches_before + batches_after) == [*range(sample_count)]
            assert len(set(map(len, batches_after))) == 1


@pytest.mark.parametrize("is_resharded", [False, True])
def test_state_of_any_rank_restores_every_rank(is_resharded):
    build_pipeline = PIPELINE_BUILDERS["shuffle, shard"]
    initial_state = run_ranks(build_pipeline, 5, steps=2)[1][0] if is_resharded else None
    full_epoch, _ = run_ranks(build_pipeline, 3, initial_state)
    for steps in (1, len(full_epoch[0]) - 1, len(full_epoch[0])):
        for state in run_ranks(build_pipeline, 3, initial_state, steps)[1]:
            assert run_ranks(build_pipeline, 3, state)[0] == [batches[steps:] for batches in full_epoch]


@pytest.mark.parametrize("remainder", ["drop", "pad", "uneven"])
def test_reshard_with_each_remainder_policy_gives_expected_counts(remainder):
    def build_pipeline(shard):
        return NUMBERS | st.shuffle() | shard | st.batch(3)

    batches_before, states = run_ranks(build_pipeline, 4, steps=1, remainder=remainder)
    batches_after, _ = run_ranks(build_pipeline, 5, states[3], remainder=remainder)
    delivered = list_sorted_samples(batches_before + batches_after)
    assert (len(delivered), len(set(delivered))) == {"drop": (57, 57), "pad": (67, 61), "uneven": (61, 61)}[
        remainder
    ]


def test_epoch_after_reshard_matches_fresh_loader():
    build_pipeline = PIPELINE_BUILDERS["shuffle, shard"]
    with (
        Loader(build_pipeline(st.shard(1, 3))) as resharded_loader,
        Loader(build_pipeline(st.shard(1, 3))) as fresh_loader,
    ):
        resharded_loader.load_state_dict(run_ranks(build_pipeline, 4, steps=2)[1][0])
        assert (resharded_loader.epoch, resharded_loader.position) == (0, 2)
        assert len([*resharded_loader]) < len([*fresh_loader])
        assert save_state(resharded_loader) == save_state(fresh_loader)
        assert [*resharded_loader] == [*fresh_loader]


def test_reshard_on_process_executor_gives_each_sample_once():
    def build_pipeline(shard):
        return st.source(range(40), executor="process") | st.shuffle() | shard | AUGMENT_AND_BATCH

    batches_before, states = run_ranks(build_pipeline, 1, steps=5)
    assert list_sorted_samples(
        batches_before + run_ranks(build_pipeline, 2, states[0])[0]
    ) == list_sorted_samples([run_epoch(build_pipeline(st.shard(0, 1)), workers=0)])


def test_take_after_batch_counts_steps_across_reshards():
    def build_pipeline(shard):
        return NUMBERS | st.repeat() | shard | st.batch(2) | st.take(5)

    batches_after, _ = run_ranks(build_pipeline, 3, run_ranks(build_pipeline, 4, steps=2)[1][1])
    assert list_sorted_samples(batches_after) == [*range(16, 34)]


def test_reshard_endless_epoch_with_empty_rank_resumes():
    def build_pipeline(shard):
        return st.source(range(2)) | shard | st.repeat()

    state = run_ranks(build_pipeline, 3, steps=2)[1][0]
    assert run_ranks(build_pipeline, 1, state, steps=4)[0] == [[0, 1, 0, 1]]


def test_resume_with_longer_take_balances_ranks():
    def make_builder(take_count):
        return lambda shard: st.source(range(13)) | shard | st.take(take_count) | st.batch(2)

    _, states = run_ranks(make_builder(5), 2, steps=2)
    remaining = [
        to_builtin(resume_epoch(make_builder(99)(st.shard(rank, 2)), states[rank])) for rank in range(2)
    ]
    assert remaining == [[[8, 10], [12]], [[9], [11]]]


def test_resume_with_longer_take_after_short_batch_continues():
    def make_builder(take_count):
        return lambda shard: st.source(range(16)) | shard | st.take(take_count) | st.batch(2)

    batches_before, states = run_ranks(make_builder(5), 2, steps=3)
    batches_after = [
        to_builtin(resume_epoch(make_builder(99)(st.shard(rank, 2)), states[rank])) for rank in range(2)
    ]
    assert list_sorted_samples(batches_before + batches_after) == [*range(16)]
    assert len(batches_after[0]) == len(batches_after[1])
    with pytest.raises(CheckpointMismatch, match="take, has changed, and so has the rank"):
        run_ranks(make_builder(99), 2, states[0])


@pytest.mark.parametrize(
    "build_pipeline",
    [
        lambda shard: st.source(lambda: iter(range(30))) | shard | st.batch(2),
        lambda shard: NUMBERS | shard | st.shuffle(4) | st.batch(2),
        lambda shard: NUMBERS | shard | st.filter(bool) | st.batch(2),
        lambda shard: NUMBERS | shard | st.batch(2) | st.filter(len),
        lambda shard: NUMBERS | shard | st.batch(2) | st.unbatch(),
        lambda shard: NUMBERS | shard | st.map(identity, executor="thread", ordered=False) | st.batch(2),
        lambda shard: st.lines(__file__) | shard,
    ],
    ids=["stream", "buffer", "filter", "filtered batches", "unbatch", "unordered", "lines"],
)
def test_reshard_of_non_indexed_pipeline_raises(build_pipeline):
    state = run_ranks(build_pipeline, 2, steps=2)[1][0]
    with Loader(build_pipeline(st.shard(0, 3))) as loader:
        with pytest.raises(CheckpointMismatch, match="only an indexed pipeline"):
            loader.load_state_dict(state)
        assert loader.position == 0


def test_reshard_with_changed_batch_size_raises():
    state = run_ranks(lambda shard: NUMBERS | shard | st.batch(2), 2, steps=2)[1][0]
    with pytest.raises(CheckpointMismatch, match="size was 2 and is 3"):
        Loader(NUMBERS | st.shard(0, 3) | st.batch(3)).load_state_dict(state)


def build_repeated_chain(shard, pass_count):
    chained = st.chain(st.arrays(np.arange(13)), st.arrays(np.arange(13, 31)))
    return chained | st.shuffle() | st.repeat(pass_count) | shard | st.map(int) | AUGMENT_AND_BATCH


def test_reshard_of_repeated_chain_twice_gives_each_sample_once_with_equal_step_counts():
    build_pipeline = functools.partial(build_repeated_chain, pass_count=3)
    full_epoch, _ = run_ranks(build_pipeline, 1)
    first_batches, states = run_ranks(build_pipeline, 4, steps=2)
    second_batches, states = run_ranks(build_pipeline, 3, states[1], steps=2)
    for world_size in (2, 3, 5):
        last_batches, _ = run_ranks(build_pipeline, world_size, states[0])
        assert len(set(map(len, last_batches))) == 1
        delivered = list_sorted_samples(first_batches + second_batches + last_batches)
        assert delivered == list_sorted_samples(full_epoch)


def test_reshard_of_infinitely_repeated_chain_continues_same_sequence():
    build_pipeline = functools.partial(build_repeated_chain, pass_count=None)
    expected, _ = run_ranks(build_pipeline, 1, steps=4 * 3 + 3 * 4)
    batches_before, states = run_ranks(build_pipeline, 4, steps=3)
    batches_after, _ = run_ranks(build_pipeline, 3, states[2], steps=4)
    assert list_sorted_samples(batches_before + batches_after) == list_sorted_samples(expected)


def test_reshard_of_repeated_chain_after_unequal_batches_raises():
    build_pipeline = functools.partial(build_repeated_chain, pass_count=1)
    step_count = len(Loader(build_pipeline(st.shard(0, 4))))
    _, states = run_ranks(build_pipeline, 4, steps=step_count)
    with pytest.raises(CheckpointMismatch, match="last steps of the epoch"):
        run_ranks(build_pipeline, 3, states[0])
