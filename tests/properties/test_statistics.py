"""Statistical tests of the random stages. All are seeded, and each bound is about five standard deviations."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch

LARGE_COUNT = 2**18 + 4321


def assert_counts_match_weights(counts, weights=1, degrees_of_freedom=None):
    """Apply Pearson's chi-squared test, with the Wilson-Hilferty normal approximation."""
    counts = np.asarray(counts)
    weights = np.broadcast_to(weights, counts.shape)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * counts.sum()
    counts = counts[weights > 0]
    degrees_of_freedom = degrees_of_freedom or counts.size - 1
    variance = 2 / (9 * degrees_of_freedom)
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert ((statistic / degrees_of_freedom) ** (1 / 3) - 1 + variance) / variance**0.5 < 5, (
        counts,
        expected,
    )


def assert_independent(first, second):
    """Apply a chi-squared independence test to two sequences of small non-negative integers."""
    contingency_table = np.zeros((np.max(first) + 1, np.max(second) + 1))
    np.add.at(contingency_table, (first, second), 1)
    assert_counts_match_weights(
        contingency_table,
        np.outer(contingency_table.sum(1), contingency_table.sum(0)),
        (contingency_table.shape[0] - 1) * (contingency_table.shape[1] - 1),
    )


def make_range_source(count):
    return st.arrays(np.arange(count))


def read_epoch_array(pipeline, seed=0, epoch=0):
    with Loader(pipeline | st.batch(2**16), seed=seed) as loader:
        loader.set_epoch(epoch)
        return np.concatenate(list(loader))


def read_epochs_array(pipeline, epoch_count):
    with Loader(pipeline) as loader:
        return np.array([list(loader) for _ in range(epoch_count)])


@pytest.mark.parametrize("buffer", [None, 7, 50])
def test_shuffle_over_epochs_gives_uniform_positions(buffer):
    orders = read_epochs_array(make_range_source(7) | st.shuffle(buffer), 300)
    assert_counts_match_weights(
        [np.bincount(column, minlength=7) for column in orders.T], degrees_of_freedom=36
    )
    assert_independent(orders[:-1, 0], orders[1:, 0])


@pytest.mark.parametrize(
    ("count", "buffer"), [(20_000, None), (2**18, None), (LARGE_COUNT, None), (LARGE_COUNT, LARGE_COUNT)]
)
def test_shuffle_of_long_source_has_no_correlation(count, buffer):
    order = read_epoch_array(make_range_source(count) | st.shuffle(buffer))
    indices = np.arange(count)
    assert np.array_equal(np.sort(order), indices)
    for to_bin in (lambda x: x * 16 // count, lambda x: x % 16):
        assert_independent(to_bin(indices), to_bin(order))
        for lag in (1, 2, 256, 512, 1024):
            assert_independent(to_bin(order[:-lag]), to_bin(order[lag:]))
    assert_counts_match_weights(np.bincount(np.diff(order) % count * 512 // count))


def test_shuffle_of_long_source_has_uniform_prefix():
    starts = read_epochs_array(st.source(range(LARGE_COUNT)) | st.shuffle() | st.take(4), 200)
    for values in (*starts.T, np.diff(starts).ravel() % LARGE_COUNT):
        assert_counts_match_weights(np.bincount(values * 8 // LARGE_COUNT, minlength=8))


def test_shuffle_with_buffer_emits_buffered_samples_uniformly():
    size = 16
    order = read_epoch_array(make_range_source(20_000) | st.shuffle(16))
    delays = (np.arange(20_000) - order + size - 1)[500:-500]
    probabilities = (1 - 1 / size) ** np.arange(41)
    assert_counts_match_weights(
        np.bincount(np.minimum(delays, 40)), [*-np.diff(probabilities), probabilities[-1]]
    )


SAMPLE_COUNT = 4000
RANDOM_PIPELINES = {
    "shuffle": make_range_source(SAMPLE_COUNT) | st.shuffle(),
    "long shuffle": make_range_source(LARGE_COUNT) | st.shuffle() | st.take(SAMPLE_COUNT),
    "shuffle buffer": make_range_source(SAMPLE_COUNT) | st.shuffle(100),
    "sample": make_range_source(8) | st.sample(np.arange(1, 9), SAMPLE_COUNT),
    "sample once": make_range_source(SAMPLE_COUNT) | st.sample(np.ones(SAMPLE_COUNT), replace=False),
    "mix": st.mix([st.source([i] * SAMPLE_COUNT) for i in range(4)], [1, 2, 3, 4]) | st.take(SAMPLE_COUNT),
    "random_map": make_range_source(SAMPLE_COUNT) | st.random_map(lambda _, rng: rng.integers(8)),
    "children": make_range_source(SAMPLE_COUNT // 4)
    | st.flat_map(lambda _: "abcd")
    | st.random_map(lambda _, rng: rng.integers(8)),
}


@pytest.mark.parametrize("name", RANDOM_PIPELINES)
def test_random_stage_with_adjacent_seeds_epochs_and_passes_is_independent(name):
    runs = [
        read_epoch_array(RANDOM_PIPELINES[name], *seed_and_epoch) % 8
        for seed_and_epoch in [(0, 0), (1, 0), (0, 1)]
    ]
    runs.append(read_epoch_array(RANDOM_PIPELINES[name] | st.repeat(2))[SAMPLE_COUNT:] % 8)
    for i, first in enumerate(runs):
        assert_independent(first[:-1], first[1:])
        for second in runs[:i]:
            for pair in [(first, second), (first[1:], second[:-1]), (first[:-1], second[1:])]:
                assert_independent(*pair)


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_sample_with_replacement_follows_weights(scale):
    weights = np.array([0, 1, 2, 0, 30, 0.1, 7, 0])
    samples = read_epoch_array(make_range_source(8) | st.sample(weights * scale, 30_000))
    assert len(samples) == 30_000
    assert_counts_match_weights(np.bincount(samples, minlength=8), weights)


def test_sample_without_replacement_follows_conditional_weights():
    weights = np.array([1, 0, 3, 6]) / 10
    pairs = read_epochs_array(make_range_source(4) | st.sample(weights, 2, replace=False), 400)
    probabilities = np.outer(weights / (1 - weights), weights) * (1 - np.eye(4))
    assert_counts_match_weights(np.bincount(pairs @ [4, 1], minlength=16), probabilities.ravel())


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.7, 0.29, 0.01], [5, 0, 2]])
def test_mix_by_sample_count_follows_weights(weights):
    samples = read_epoch_array(st.mix([st.source([i] * 10_000) for i in range(3)], weights) | st.take(10_000))
    assert_counts_match_weights(np.bincount(samples, minlength=3), weights)


@pytest.mark.parametrize("weights", [[1, 1], [1, 4], [9, 1]])
def test_mix_by_size_follows_weights_in_tokens(weights):
    rng = np.random.default_rng(0)
    corpora = [
        [letter * n for n in rng.integers(1, max_length, 8000)]
        for letter, max_length in [("a", 10), ("b", 60)]
    ]
    text = "".join(run_epoch(st.mix([st.source(corpus) for corpus in corpora], weights, size=len)))
    assert text.count("a") / len(text) == pytest.approx(weights[0] / sum(weights), abs=0.02)


def test_split_with_adjacent_seeds_is_independent():
    memberships = [
        np.isin(
            np.arange(SAMPLE_COUNT),
            read_epoch_array(st.split(make_range_source(SAMPLE_COUNT), [0.3, 0.7], seed)[0]),
        )
        * 1
        for seed in (0, 1)
    ]
    assert_independent(*memberships)
    assert_independent(memberships[0][1:], memberships[0][:-1])
    assert_independent(memberships[0], np.arange(SAMPLE_COUNT) * 8 // SAMPLE_COUNT)
