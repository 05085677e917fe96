"""Random pipelines with partitions give one global sequence through any changes of world size.

Set HEADRACE_ELASTIC_CASES to run more cases.
"""

import os
import random
from dataclasses import replace
from functools import partial

import pytest

import stages as st
from tests.support.case_counts import choose_count
from tests.support.catalog import SOURCES, STAGES, Recipe, combine_packed_fields, make_tokens
from tests.support.elastic import run_elastic, run_ranks, to_global_sequence
from tests.support.samples import get_first_value

_CASE_COUNT = int(os.environ.get("HEADRACE_ELASTIC_CASES", choose_count(3, 5)))
# The stages that make an unpartitioned pipeline depend on the world size.
_PREFERRED_STAGES = ("filter", "map that skips", "shuffle buffer", "pack", "bucket", "flat_map", "random_map")
_EXCLUDED_STAGES = ("shard", "take", "map to large rows")


def generate_recipe(rng):
    recipe = Recipe(rng.choice(sorted(SOURCES)), rng.randint(60, 120))
    for _ in range(rng.randint(1, 3)):
        names = [name for name in recipe.list_next_stages() if name not in _EXCLUDED_STAGES]
        name = rng.choice(_PREFERRED_STAGES if rng.random() < 0.6 else names)
        recipe = recipe.with_stage(name, rng.randint(1, 5))
    return recipe


def build_pipeline(recipes, remainder, is_endless, rank, world_size):
    inputs = []
    for recipe in recipes:
        pipeline = replace(recipe, steps=()).build() | st.shard(rank, world_size, remainder)
        for name, n in recipe.steps:
            pipeline |= STAGES[name].build(n, {})
        if is_endless:
            pipeline |= st.repeat()
        inputs.append(pipeline | st.map(get_first_value))
    pipeline = inputs[0]
    if len(inputs) > 1:
        mixed = st.mix(inputs, [2, 1], stop="all") | st.shuffle(4)
        pipeline = mixed | st.map(make_tokens) | st.pack(4) | st.map(combine_packed_fields)
    return pipeline | st.batch(2) | st.prefetch(2)


def generate_phases(rng, partition_count):
    world_sizes = [size for size in range(1, partition_count + 1) if partition_count % size == 0]
    return [(rng.choice(world_sizes), rng.randint(0, 3)) for _ in range(4)]


def generate_case(seed, is_endless):
    rng = random.Random(f"{seed} {is_endless}")
    recipes = [generate_recipe(rng) for _ in range(rng.randint(1, 2))]
    partition_count = rng.choice([2, 4, 4, 6])
    remainder = rng.choice(["balance", "balance", "uneven", "pad"])
    print(recipes, remainder, partition_count)  # shown if the test fails
    return (
        partial(build_pipeline, recipes, remainder, is_endless),
        partition_count,
        generate_phases(rng, partition_count),
    )


def count_items_before_first_end(items_by_partition):
    partition_count = len(items_by_partition)
    return min(len(items) * partition_count + index for index, items in enumerate(items_by_partition))


@pytest.mark.parametrize("seed", range(_CASE_COUNT))
def test_endless_pipeline_through_world_size_changes_gives_one_global_sequence(seed):
    build, partition_count, phases = generate_case(seed, is_endless=True)
    options = {"partitions": partition_count, "seed": seed}
    actual = run_elastic(build, phases, **options)
    step_count = len(actual) // partition_count + 1
    items_by_partition, _ = run_ranks(build, partition_count, step_count=step_count, **options)
    stop = min(len(actual), count_items_before_first_end(items_by_partition))
    assert actual[:stop] == to_global_sequence(items_by_partition)[:stop]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(_CASE_COUNT))
def test_finite_pipeline_through_world_size_changes_gives_every_item_once(seed):
    build, partition_count, phases = generate_case(seed, is_endless=False)
    options = {"partitions": partition_count, "seed": seed}
    items_by_partition, _ = run_ranks(build, partition_count, **options)
    expected = to_global_sequence(items_by_partition)
    actual = run_elastic(build, [*phases, (2, None)], **options)
    stop = count_items_before_first_end(items_by_partition)
    assert actual[:stop] == expected[:stop]
    assert sorted(actual) == sorted(expected)
