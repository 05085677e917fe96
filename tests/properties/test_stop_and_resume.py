"""The consumer may save its state or break out of the loop at any step of any pipeline."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings

from pipeline import Loader
from tests.support.case_counts import choose_count
from tests.support.catalog import TYPICAL_RECIPES
from tests.support.execution import run_epochs, save_state, to_builtin
from tests.support.strategies import generate_recipes

PROCESS_OPTIONS = {"executor": "process"}
THREAD_OPTIONS = {"executor": "thread", "concurrency": 3}
# Starting a loader costs as much as several of these short epochs.
STEPS_PER_LOADER = choose_count(4, 1)


def get_typical_recipe(name):
    """The cost of resuming at every step is quadratic in the sample count. `take` needs more than 12."""
    return replace(TYPICAL_RECIPES[name], count=choose_count(13, 17))


def record_epoch(loader):
    """Return one epoch's items, and the states before the first item and after each item."""
    items = []
    states = [save_state(loader)]
    for item in loader:
        items.append(to_builtin(item))
        states.append(save_state(loader))
    return items, states


def assert_resumes_at_step(loader, step, state, expected):
    loader.load_state_dict(state)
    assert (loader.epoch, loader.position, save_state(loader)) == (1, step, state)
    remaining_items, restored_states = record_epoch(loader)
    assert remaining_items == expected, f"restored at step {step}"
    # A state saved by a restored loader must be restorable too.
    extra_steps = min(len(remaining_items), 1 + step % 3)
    loader.load_state_dict(restored_states[extra_steps])
    assert to_builtin(list(loader)) == expected[extra_steps:], (
        f"restored at step {step}, then {extra_steps} later"
    )


def assert_resumes_at_every_step(recipe, save_options, restore_options):
    with Loader(recipe.build(save_options), seed=3) as loader:
        loader.set_epoch(1)
        items, states = record_epoch(loader)
        next_epoch_items = to_builtin(list(loader))
    for steps in itertools.batched(range(len(states)), STEPS_PER_LOADER, strict=False):
        with Loader(recipe.build(restore_options), seed=3) as loader:
            for step in steps:
                assert_resumes_at_step(loader, step, states[step], items[step:])
    with Loader(recipe.build(restore_options), seed=3) as loader:
        loader.load_state_dict(states[len(states) // 2])
        list(loader)
        assert to_builtin(list(loader)) == next_epoch_items


@pytest.mark.parametrize("name", TYPICAL_RECIPES)
def test_typical_pipeline_restored_at_every_step_gives_remaining_items(name):
    assert_resumes_at_every_step(get_typical_recipe(name), {}, {})


@pytest.mark.parametrize(
    ("save_options", "restore_options"), [({}, {}), (THREAD_OPTIONS, {}), ({}, THREAD_OPTIONS)]
)
@settings(max_examples=choose_count(4, 30))
@given(recipe=generate_recipes(max_count=24))
def test_random_pipeline_restored_at_every_step_gives_remaining_items(save_options, restore_options, recipe):
    assert_resumes_at_every_step(recipe, save_options, restore_options)


@pytest.mark.slow
@settings(max_examples=choose_count(2, 8))
@given(recipe=generate_recipes(max_count=24))
def test_state_exchanged_between_process_and_inline_gives_remaining_items(recipe):
    with (
        Loader(recipe.build(PROCESS_OPTIONS), workers=2) as process_loader,
        Loader(recipe.build()) as inline_loader,
    ):
        for (items, states), loader in [
            (record_epoch(process_loader), inline_loader),
            (record_epoch(inline_loader), process_loader),
        ]:
            for step, state in enumerate(states):
                loader.load_state_dict(state)
                assert to_builtin(list(loader)) == items[step:], f"restored at step {step}"


def assert_recovers_from_break_at_every_step(recipe, options):
    items, next_epoch_items = to_builtin(run_epochs(recipe.build(), 2))
    with Loader(recipe.build(options), workers=2) as loader:
        for step in range(1, len(items) + 1):
            loader.set_epoch(0)
            assert to_builtin(list(itertools.islice(loader, step))) == items[:step]
            state = save_state(loader)
            assert to_builtin(list(loader)) == next_epoch_items, f"after a break at step {step}"
            loader.load_state_dict(state)
            assert to_builtin(list(loader)) == items[step:], f"restored after a break at step {step}"


@pytest.mark.parametrize("name", TYPICAL_RECIPES)
def test_typical_pipeline_after_break_at_every_step_recovers(name):
    assert_recovers_from_break_at_every_step(get_typical_recipe(name), THREAD_OPTIONS)


@pytest.mark.slow
@settings(max_examples=choose_count(2, 6))
@given(recipe=generate_recipes(max_count=24))
def test_process_executor_after_break_at_every_step_recovers(recipe):
    assert_recovers_from_break_at_every_step(recipe, PROCESS_OPTIONS)
