"""Random draws are a function of the seed, the epoch, the stage id and the sample key."""

import pickle
import random

import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_epochs
from tests.support.samples import draw_random_int

NUMBERS = st.source(range(40))


def test_random_map_draws_differ_by_seed_epoch_stage_and_sample():
    pipeline = NUMBERS | st.random_map(draw_random_int) | st.random_map(draw_random_int)
    samples = [
        sample for seed in (0, 1, 2**40) for items in run_epochs(pipeline, 3, seed=seed) for sample in items
    ]
    assert (
        len({value for (_, first_draw), second_draw in samples for value in (first_draw, second_draw)})
        == 2 * 3 * 3 * 40
    )


@pytest.mark.parametrize("upstream", [st.shuffle(), st.shuffle(8), st.skip(9), st.filter(lambda x: x % 3)])
def test_random_map_after_reordering_or_filtering_draws_by_sample_key(upstream):
    all_draws = set(run_epoch(NUMBERS | st.skip(0) | st.random_map(draw_random_int)))
    selected_draws = run_epoch(NUMBERS | upstream | st.random_map(draw_random_int))
    assert len(all_draws & set(selected_draws)) == len(selected_draws) > 20


def test_prefetch_inserted_between_stages_leaves_draws_unchanged():
    stages = [st.shuffle(8), st.random_map(draw_random_int)]
    with_prefetch = NUMBERS | st.prefetch(2) | stages[0] | st.prefetch(0) | stages[1]
    assert run_epoch(with_prefetch) == run_epoch(NUMBERS | stages[0] | stages[1])


@pytest.mark.parametrize(
    "pipeline",
    [
        st.interleave(NUMBERS, NUMBERS) | st.random_map(draw_random_int),
        st.interleave(NUMBERS | st.random_map(draw_random_int), NUMBERS | st.random_map(draw_random_int)),
        st.source(range(160)) | st.batch(2) | st.random_map(draw_random_int),
        st.source([np.zeros(2)] * 40) | st.unbatch() | st.random_map(draw_random_int),
    ],
    ids=["after a merge", "before a merge", "batches", "rows"],
)
def test_random_map_around_merges_and_batches_repeats_no_draw(pipeline):
    assert len({value for _, value in run_epoch(pipeline)}) == 80


def test_rng_retained_after_call_is_not_shared():
    deferred_pipeline = (
        NUMBERS
        | st.random_map(lambda x, rng: (x, rng))
        | st.prefetch(50)
        | st.map(lambda pair: draw_random_int(*pair))
    )
    assert run_epoch(deferred_pipeline) == run_epoch(NUMBERS | st.random_map(draw_random_int))


def test_global_rngs_in_workers_are_reseeded_per_call():
    def append_global_draws(sample):
        return [*sample, random.getrandbits(62), int(np.random.randint(2**62))]

    source = st.source([[]] * 30, executor="process")
    epoch_items = run_epochs(source | st.map(append_global_draws) | st.map(append_global_draws), 2, workers=1)
    assert (
        run_epochs(
            source | st.map(append_global_draws, concurrency=2) | st.map(append_global_draws), 2, workers=3
        )
        == epoch_items
    )
    assert len(np.unique(epoch_items)) == 2 * 30 * 4


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_global_rngs_in_consumer_are_unchanged(executor):
    initial_state = pickle.dumps((random.getstate(), np.random.get_state()))
    run_epoch(
        NUMBERS | st.shuffle() | st.random_map(draw_random_int, executor=executor) | st.shuffle(4), workers=1
    )
    assert pickle.dumps((random.getstate(), np.random.get_state())) == initial_state


def draw_from_global_rngs(_):
    # Normal values are generated in pairs: the cached second value must not leak into the next call.
    normal = [random.gauss(), np.random.standard_normal()]
    return np.array([*normal, random.random(), random.random(), *np.random.random(700)[[0, 1, -1]]])


@pytest.mark.slow
def test_global_rng_draws_in_workers_are_independent_and_depend_only_on_key():
    draw_stage = st.map(draw_from_global_rngs, executor="process")
    draws = np.array(run_epoch(st.source(range(8000)) | st.skip(0) | draw_stage, workers=2))
    assert np.array_equal(
        run_epoch(st.source(range(8000)) | st.skip(7901) | draw_stage, workers=1), draws[7901:]
    )
    assert np.allclose(draws.mean(0), [0, 0, *[0.5] * 5], atol=0.04)
    assert np.allclose(draws.std(0), [1, 1, *[12**-0.5] * 5], rtol=0.04)
    with_neighbours = np.hstack([draws[1:], draws[:-1]])
    assert np.abs(np.corrcoef(with_neighbours.T) - np.eye(14)).max() < 0.05


def test_numpy_global_rng_with_replaced_bit_generator_is_reseeded():
    def replace_bit_generator(_):
        if type(np.random.get_bit_generator()) is not np.random.PCG64:
            np.random.set_bit_generator(np.random.PCG64())
        return 0

    pipeline = (
        NUMBERS | st.map(replace_bit_generator, executor="process") | st.map(lambda _: np.random.random())
    )
    draws = run_epoch(pipeline, workers=1)
    assert run_epoch(pipeline, workers=2) == draws
    assert len(set(draws)) == 40
