import random

import numpy as np
import pytest

import stages as st
from pipeline import Loader


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.normal()], ids=["random", "numpy"]
)
def test_first_draw_late_in_epoch_matches_always_seeded_draws(draw):
    def read_draws(first_drawing_index):
        def modify_and_draw(sample):
            sample += 1  # a second run of the task must get the original input
            index = int(sample[0])
            return index, draw() if index >= first_drawing_index else None

        inputs = st.source(lambda: (np.array([index]) for index in range(600)))
        with Loader(inputs | st.map(modify_and_draw, executor="process"), workers=2) as loader:
            return list(loader)

    late_draws = read_draws(501)
    assert late_draws[:500] == [(index, None) for index in range(1, 501)]
    assert late_draws[500:] == read_draws(0)[500:]
