"""A failure that happens only before a checkpoint, or only after it, affects no other sample of any pipeline."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import stages as st
from pipeline import Loader, PipelineError
from tests.support.case_counts import choose_count
from tests.support.catalog import STAGES
from tests.support.execution import resume_epoch, run_epoch, save_state, to_builtin
from tests.support.strategies import generate_recipes
from tests.support.transient_failures import find_min_flaky_index, make_flaky_stage

RANDOM_GENERATORS = strategies.randoms(use_true_random=True)
EXECUTOR_OPTIONS = ({}, {"executor": "thread", "concurrency": 3})
# The stages whose output has each input value, whatever the other inputs are.
VALUE_PRESERVING_STAGES = {"prefetch", "cache", "reorder", "repeat", "shuffle buffer", "batch", "unbatch"}
STEPS_PER_EXAMPLE = 3


def read_steps(pipeline, step_count):
    with Loader(pipeline) as loader:
        return to_builtin(list(itertools.islice(loader, step_count))), save_state(loader)


@pytest.mark.slow
@settings(max_examples=choose_count(6, 20))
@given(recipe=generate_recipes(max_count=40), rng=RANDOM_GENERATORS)
def test_random_pipeline_resumed_after_skipped_samples_recover_gives_same_items(recipe, rng):
    flaky_index = rng.randint(find_min_flaky_index(recipe), len(recipe.steps))
    # Without a stage that replays, a sample that failed during read-ahead would be delivered.
    recipe = recipe.with_stage("shuffle buffer", 2)

    def build_pipeline(recovered_ids, failed_ids):
        options = rng.choice(EXECUTOR_OPTIONS)
        flaky_stage = make_flaky_stage(recovered_ids, failed_ids.add, **options)
        return recipe.build(options, inserted_stages={flaky_index: flaky_stage})

    expected = to_builtin(run_epoch(build_pipeline((), set())))
    for step_count in rng.choices(range(len(expected) + 1), k=STEPS_PER_EXAMPLE):
        failed_ids = set()
        with Loader(build_pipeline((), failed_ids)) as loader:
            items = list(itertools.islice(loader, step_count))
            pipeline = build_pipeline(failed_ids.copy(), set())
            state = save_state(loader)
        assert to_builtin(items + resume_epoch(pipeline, state)) == expected, f"restored at step {step_count}"


@pytest.mark.slow
@settings(max_examples=choose_count(8, 20))
@given(
    recipe=generate_recipes(max_count=40, excluded_stages=STAGES.keys() - VALUE_PRESERVING_STAGES),
    rng=RANDOM_GENERATORS,
)
def test_random_pipeline_resumed_with_new_failures_keeps_other_samples_or_raises(recipe, rng):
    def build_pipeline(failing_samples):
        def read_sample(sample):
            if sample in failing_samples:
                raise OSError("unreadable")
            return sample

        options = rng.choice(EXECUTOR_OPTIONS)
        flaky_stage = st.map(read_sample, on_error="skip", max_failures=9999, **options)
        return recipe.build(options, inserted_stages={0: flaky_stage})

    def count_samples(items, excluded_samples):
        return Counter(x for item in items for x in np.ravel(item).tolist() if x not in excluded_samples)

    expected = run_epoch(build_pipeline(()))
    for step_count in rng.choices(range(len(expected) + 1), k=STEPS_PER_EXAMPLE):
        failing_samples = rng.sample(range(40), 3)
        items, state = read_steps(build_pipeline(()), step_count)
        try:
            items += resume_epoch(build_pipeline(failing_samples), state)
        except PipelineError as error:
            may_raise = not {"batch", "reorder"}.isdisjoint(dict(recipe.steps))
            if not (may_raise and "it was loaded before the checkpoint" in str(error)):
                raise
        else:
            assert count_samples(items, failing_samples) == count_samples(expected, failing_samples)
