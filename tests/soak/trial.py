"""A random pipeline with its loader options, and its expected output."""

import random
import zlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import stages as st
from pipeline import Loader
from tests.soak.slow_stage import log_call_and_sleep
from tests.soak.world import PARTITION_COUNT, GlobalBatch, World
from tests.support.catalog import SOURCES, Recipe
from tests.support.transient_failures import find_min_flaky_index, make_flaky_stage

EPOCH_COUNT = 3
_EXECUTOR_CHOICES = ("process", "process", "process", "thread", "inline", None)
_MIN_ITEMS_PER_EPOCH = 40
_PARTITIONED_SEED_INTERVAL = 5  # one trial in this many has partitions


def compute_fingerprint(item):
    if isinstance(item, GlobalBatch):
        return ", ".join(map(compute_fingerprint, item))
    array = np.asarray(item)
    return f"{type(item).__name__} {array.dtype}{list(array.shape)} {zlib.crc32(array.tobytes()):08x}"


@dataclass(frozen=True)
class Trial:
    seed: int
    recipe: Recipe
    executors: tuple[str | None, ...]  # the executor of the source and of each step
    slow_stage_index: int  # the number of stages before `log_call_and_sleep`
    flaky_stage_index: int | None  # the same for the stage with transient failures, if there is one
    workers: int
    memory: int | None
    loop: str
    save_every: int
    partition_length: int | None = None  # the items in each partition's epoch, if there are partitions

    @staticmethod
    def generate(seed):
        """Return the trial for `seed` and the expected (epoch, position, fingerprint) of each item."""
        rng = random.Random(seed)
        while True:
            recipe = _generate_recipe(rng)
            flaky_stage_index = None
            if rng.random() < 0.5:
                flaky_stage_index = rng.randint(find_min_flaky_index(recipe), len(recipe.steps))
                # Without a stage that replays, a sample that failed during read-ahead would be delivered.
                recipe = recipe.with_stage("shuffle buffer", 5)
            trial = Trial(
                seed,
                recipe,
                executors=tuple(rng.choices(_EXECUTOR_CHOICES, k=1 + len(recipe.steps))),
                slow_stage_index=rng.randint(0, len(recipe.steps)),
                flaky_stage_index=flaky_stage_index,
                workers=rng.randint(1, 3),
                memory=rng.choice([None, None, 2**20, 2**24]),
                loop=rng.choice(["asyncio", "uvloop", "trio"]),
                save_every=rng.choice([1, 3, 10]),
            )
            if (seed + 1) % _PARTITIONED_SEED_INTERVAL:
                expected = trial._compute_expected_items()
                if len(expected) >= EPOCH_COUNT * _MIN_ITEMS_PER_EPOCH:
                    return trial, expected
            elif "shard" not in dict(recipe.steps):
                trial, expected = trial._add_partitions()
                if trial.partition_length * PARTITION_COUNT >= _MIN_ITEMS_PER_EPOCH:
                    return trial, expected

    def _compute_expected_items(self):
        return [
            (epoch, position, fingerprint)
            for epoch, fingerprints in enumerate(self._read_reference_epochs())
            for position, fingerprint in enumerate(fingerprints, 1)
        ]

    def _add_partitions(self):
        """Return this trial with equally long partitions, and its expected global batches."""
        partitions = [self._read_reference_epochs((rank, PARTITION_COUNT)) for rank in range(PARTITION_COUNT)]
        length = min(len(fingerprints) for epochs in partitions for fingerprints in epochs)
        expected = [
            (epoch, index + 1, ", ".join(epochs[epoch][index] for epochs in partitions))
            for epoch in range(EPOCH_COUNT)
            for index in range(length)
        ]
        return replace(self, partition_length=length), expected

    def _read_reference_epochs(self, ranks=None):
        """Return the fingerprints of each epoch's items, without faults or workers."""
        pipeline = self._build_pipeline(st.map(lambda x: x), make_flaky_stage((), lambda _: None), ranks)
        with Loader(pipeline, seed=self.seed, workers=0, partitions=ranks and PARTITION_COUNT) as loader:
            return [list(map(compute_fingerprint, loader)) for _ in range(EPOCH_COUNT)]

    def create_loader(self, call_log_path, recovered_ids, record_failure, world_size):
        """Return a loader, or with partitions a `World` of `world_size` loaders."""
        build_pipeline = partial(
            self._build_pipeline,
            st.map(partial(log_call_and_sleep, str(call_log_path)), executor="process"),
            make_flaky_stage(recovered_ids, record_failure),
        )
        make_loader = partial(Loader, seed=self.seed, workers=self.workers, memory=self.memory)
        if self.partition_length is None:
            return make_loader(build_pipeline(None))
        pipelines = [
            build_pipeline((rank, world_size)) | st.take(self.partition_length) for rank in range(world_size)
        ]
        return World([make_loader(pipeline, partitions=PARTITION_COUNT) for pipeline in pipelines])

    def _build_pipeline(self, slow_stage, flaky_stage, ranks):
        inserted_stages = {self.slow_stage_index: slow_stage}
        if self.flaky_stage_index == self.slow_stage_index:
            inserted_stages[self.slow_stage_index] |= flaky_stage
        elif self.flaky_stage_index is not None:
            inserted_stages[self.flaky_stage_index] = flaky_stage
        if ranks:
            shard = st.shard(*ranks, "uneven")
            inserted_stages[0] = shard | inserted_stages[0] if 0 in inserted_stages else shard
        executor_options = [{"executor": executor} if executor else {} for executor in self.executors]
        return self.recipe.build(*executor_options, inserted_stages=inserted_stages)


def _generate_recipe(rng):
    recipe = Recipe(rng.choice(list(SOURCES)), rng.randint(300, 600))
    for _ in range(rng.randint(1, 4)):
        name = rng.choice(recipe.list_next_stages())
        recipe = recipe.with_stage(name, rng.randint(40, 100) if name == "take" else rng.randint(1, 5))
    if rng.random() < 0.4:
        recipe = recipe.with_stage("map to large rows", 1)
    if rng.random() < 0.5 and "samples" in recipe.get_capabilities():
        recipe = recipe.with_stage("batch", rng.randint(2, 5))
    return recipe
