import gc
import random

import pytest

from pipeline.workers.captured_rngs import find_captured_rngs


class Dataset:
    def __init__(self, attribute_count):
        for index in range(attribute_count):
            setattr(self, f"field{index}", [index])


def test_find_captured_rngs_without_generator_creates_no_instance_dict():
    dataset = Dataset(3)
    assert find_captured_rngs(dataset) == []
    assert dict not in map(type, gc.get_referents(dataset))


@pytest.mark.parametrize("attribute_count", [0, 3, 300])
def test_find_captured_rngs_with_or_without_instance_dict_gives_same_salt(attribute_count):
    dataset = Dataset(attribute_count)
    dataset.rng = random.Random(0)
    captured_rngs = find_captured_rngs(dataset)
    assert [captured.rng for captured in captured_rngs] == [vars(dataset)["rng"]]
    assert find_captured_rngs(dataset) == captured_rngs
