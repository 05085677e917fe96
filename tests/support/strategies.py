"""Hypothesis strategies. Workers import the catalog, and start twice as fast without hypothesis."""

from dataclasses import replace

from hypothesis import strategies

from tests.support.catalog import SOURCES, Recipe


@strategies.composite
def generate_recipes(draw, max_count=60, excluded_stages=()):
    # Use a seeded generator: with few examples, hypothesis favours short and empty pipelines.
    rng = draw(strategies.randoms(use_true_random=True))
    is_short = rng.random() < 0.1
    count = rng.randint(0, 3) if is_short else rng.randint(max_count // 2, max_count)
    recipe = Recipe(rng.choice(list(SOURCES)), count)
    for _ in range(rng.randint(1, 6)):
        candidates = [name for name in recipe.list_next_stages() if name not in excluded_stages]
        recipe = recipe.with_stage(rng.choice(candidates), rng.randint(1, 5))
    # The cost of resuming at every step is quadratic in the epoch length.
    expanding_stage_count = sum(
        name in ("flat_map", "async flat_map", "repeat", "pack", "pack, fields") for name, _ in recipe.steps
    )
    return replace(recipe, count=count // (1 + expanding_stage_count))
