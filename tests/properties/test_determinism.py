"""The output depends only on the pipeline, the seed and the epoch."""

import itertools

import pytest
from hypothesis import given, settings

import stages as st
from pipeline import Loader
from tests.support.case_counts import choose_count
from tests.support.catalog import TYPICAL_RECIPES
from tests.support.execution import run_epoch, run_epochs, to_builtin
from tests.support.strategies import generate_recipes

PROCESS_OPTIONS = {"executor": "process"}
THREAD_OPTIONS = {"executor": "thread", "concurrency": 3}


def compute_expected_epochs(recipe):
    expected_items = recipe.compute_expected_items()
    if expected_items is None:  # there is no model, so compare with a run on the default executor
        return to_builtin(run_epochs(recipe.build(), 2, seed=7))
    return to_builtin([expected_items, expected_items])


def assert_output_matches_reference(recipe, *executor_options, **options):
    actual = to_builtin(run_epochs(recipe.build(*executor_options), 2, seed=7, **options))
    assert actual == compute_expected_epochs(recipe)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inline", "thread", "ThreadPoolExecutor", "ProcessPoolExecutor"])
@settings(max_examples=choose_count(10, 60))
@given(recipe=generate_recipes())
def test_random_pipeline_on_each_executor_matches_reference(executors, name, recipe):
    assert_output_matches_reference(recipe, {"executor": executors[name], "concurrency": 3})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "executor_options"),
    [
        (0, [PROCESS_OPTIONS]),
        (1, [PROCESS_OPTIONS]),
        (2, [PROCESS_OPTIONS, {}]),
        (3, [PROCESS_OPTIONS, {}, THREAD_OPTIONS, {"executor": "inline"}]),
    ],
)
@settings(max_examples=choose_count(2, 8))
@given(recipe=generate_recipes())
def test_random_pipeline_with_any_worker_count_matches_reference(workers, executor_options, recipe):
    assert_output_matches_reference(recipe, *executor_options, workers=workers)


@pytest.mark.parametrize("name", TYPICAL_RECIPES)
def test_typical_pipeline_on_each_executor_matches_reference(executors, name):
    recipe = TYPICAL_RECIPES[name]
    expected = compute_expected_epochs(recipe)
    for executor in executors.values():
        if executor != "process":  # the next test has it
            assert to_builtin(run_epochs(recipe.build({"executor": executor}), 2, seed=7)) == expected, (
                executor
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    list(itertools.batched(TYPICAL_RECIPES, choose_count(36, 1), strict=False)),
    ids=lambda names: names[0],
)
def test_typical_pipelines_on_process_executor_match_default_executor(names):
    """Chaining the pipelines lets them share one fork server, which takes longer to start than they take to run."""

    def run_chain(options):
        pipeline = st.chain(*(TYPICAL_RECIPES[name].build(options) for name in names))
        return to_builtin(run_epochs(pipeline, 2, seed=7, workers=2))

    assert run_chain(PROCESS_OPTIONS) == run_chain({})


@pytest.mark.slow
@settings(max_examples=choose_count(4, 15))
@given(recipe=generate_recipes(max_count=1500, excluded_stages=["map to large rows", "map that skips"]))
def test_long_epoch_with_growing_chunks_matches_reference(recipe):
    assert_output_matches_reference(recipe, THREAD_OPTIONS, {})


@pytest.mark.slow
@settings(max_examples=choose_count(6, 25))
@given(recipe=generate_recipes())
def test_async_iteration_of_random_pipeline_matches_sync_iteration(run_async, recipe):
    async def main():
        async with Loader(recipe.build(THREAD_OPTIONS, {})) as loader:
            return [[item async for item in loader] for _ in range(2)]

    assert to_builtin(run_async(main)) == to_builtin(run_epochs(recipe.build(), 2))


@pytest.mark.slow
@settings(max_examples=choose_count(10, 30))
@given(recipe=generate_recipes())
def test_random_pipeline_with_minimum_memory_matches_reference(recipe):
    assert_output_matches_reference(recipe, THREAD_OPTIONS, memory=1)


def assert_len_matches_epoch(recipe):
    with Loader(recipe.build(THREAD_OPTIONS)) as loader:
        item_count = len(list(loader))
        if recipe.is_sized():
            assert len(loader) == item_count
        else:
            with pytest.raises(TypeError, match="len"):
                len(loader)


@settings(max_examples=choose_count(15, 60))
@given(recipe=generate_recipes())
def test_len_of_random_pipeline_is_item_count_or_type_error(recipe):
    assert_len_matches_epoch(recipe)


@pytest.mark.parametrize("name", TYPICAL_RECIPES)
def test_len_of_typical_pipeline_is_item_count_or_type_error(name):
    assert_len_matches_epoch(TYPICAL_RECIPES[name])


@pytest.mark.slow
@settings(max_examples=choose_count(15, 60))
@given(recipe=generate_recipes())
def test_peek_of_random_pipeline_matches_start_of_epoch(recipe):
    items = to_builtin(run_epoch(recipe.build(THREAD_OPTIONS)))
    assert to_builtin(recipe.build(PROCESS_OPTIONS).peek(3)) == items[:3]
