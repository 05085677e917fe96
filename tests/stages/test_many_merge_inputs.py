"""A mix of many inputs reads them in large chunks, which changes neither its output nor its checkpoints."""

import json
from itertools import islice

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from pipeline.data.keys import draw_uniform
from stages.transforms.weights import draw_weighted_indices
from tests.support.execution import run_epoch

INPUT_COUNT = 24
INPUT_LENGTH = 3000


def build_mix(make_source):
    starts = range(0, INPUT_COUNT * INPUT_LENGTH, INPUT_LENGTH)
    sources = [make_source(range(start, start + INPUT_LENGTH)) for start in starts]
    return st.mix(sources, np.arange(INPUT_COUNT) % 5 + 1, stop="all") | st.batch(500)


def test_mix_of_indexed_inputs_yields_same_batches_as_mix_of_iterators():
    expected = run_epoch(build_mix(lambda numbers: st.source(lambda: iter(numbers))))
    actual = run_epoch(build_mix(st.source))
    assert np.array_equal(np.concatenate(actual), np.concatenate(expected))


def test_mix_of_many_inputs_resumed_yields_remaining_batches():
    pipeline = build_mix(lambda numbers: st.source(numbers) | st.shuffle())
    with Loader(pipeline, seed=0) as loader:
        checkpoints = [(batch, json.dumps(loader.state_dict())) for batch in loader]
        for index in range(0, len(checkpoints) - 3, 17):
            loader.load_state_dict(json.loads(checkpoints[index][1]))
            expected = [batch for batch, _ in checkpoints[index + 1 : index + 4]]
            assert np.array_equal(list(islice(loader, 3)), expected)


def test_mix_input_list_shrinks_raises_after_earlier_samples():
    numbers = list(range(200_000))
    received = []
    with Loader(st.mix([st.source(numbers)], [1])) as loader:
        samples = iter(loader)
        received.append(next(samples))
        del numbers[150_000:]
        with pytest.raises(StageError, match="sample 150000"):
            received.extend(samples)
    assert received == numbers


@pytest.mark.parametrize("weights", [[1], [1, 1], [0, 3, 0, 1e-9, 2, 0], np.arange(1, 900) ** -1.0])
def test_draw_weighted_indices_many_draws_equals_binary_search(weights):
    cumulative_weights = np.cumsum(weights, dtype=float)
    draw_numbers = np.arange(50_000)
    expected = cumulative_weights.searchsorted(
        draw_uniform(draw_numbers, 7) * cumulative_weights[-1], "right"
    )
    assert np.array_equal(draw_weighted_indices(cumulative_weights, draw_numbers, 7), expected)
