"""The generated copy of source samples isolates them as the generic copy does."""

import copy

import numpy as np
import pytest

import stages as st
from pipeline import Loader


def mutate_fields(sample):
    for field in sample.values() if isinstance(sample, dict) else sample:
        if isinstance(field, np.ndarray):
            field += 1
        elif isinstance(field, list):
            field.append(0)
    if isinstance(sample, dict):
        sample["is_mutated"] = True
    return sample


def make_variants():
    return [
        (np.zeros(2), 1, [2]),
        (1, np.zeros(2), [2]),
        (np.zeros(2), [1], np.zeros(2)),
        (np.zeros(2),),
        {"x": np.zeros(2), "y": 1, "z": [2]},
        {"z": [2], "y": 1, "x": np.zeros(2)},
        {"x": np.zeros(2), "y": np.zeros(2), "z": 2},
        {"x": np.zeros(2), "y": 1, "other": [2]},
    ]


@pytest.mark.parametrize("first_index", [0, 3, 4])
def test_source_copy_with_changing_structures_isolates_every_sample(first_index):
    samples = [make_variants()[first_index], *(sample for _ in range(10) for sample in make_variants())]
    originals = copy.deepcopy(samples)
    expected = list(map(mutate_fields, copy.deepcopy(samples)))
    with Loader(st.source(samples) | st.map(mutate_fields, executor="inline")) as loader:
        for _ in range(2):
            assert repr(list(loader)) == repr(expected)
    assert repr(samples) == repr(originals)


def test_branch_with_stacked_samples_routes_each_sample():
    samples = [{"x": np.full(3, index), "name": str(index)} for index in range(3000)]
    negate_odd = st.branch(
        lambda sample: sample["x"][0] % 2,
        st.map(np.negative, field="x", executor="inline"),
        st.map(np.positive, field="x", executor="inline"),
        executor="inline",
    )
    with Loader(st.source(samples) | negate_odd | st.batch(64)) as loader:
        batches = list(loader)
    assert [name for batch in batches for name in batch["name"]] == list(map(str, range(3000)))
    actual = np.concatenate([batch["x"][:, 2] for batch in batches]).tolist()
    assert actual == [-index if index % 2 else index for index in range(3000)]
