"""Pipelines that draw from the global generators at each point where a worker process runs user code."""

import stages as st
from pipeline import Loader

WORKER_CASES = [
    "map",
    "fused maps",
    "flat_map",
    "map_batches",
    "dataset",
    "collate",
    "iterable",
    "per_worker",
]


class RandomDataset:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index, self.draw()


def create_worker_pipeline(case, draw):
    """Build the pipeline `case`, whose samples include the results of `draw()`."""

    def append_draw(sample):
        return sample, draw()

    def append_draws(samples):
        return [append_draw(sample) for sample in samples]

    def create_function():
        factory_draw = draw()
        return lambda sample: (factory_draw, append_draw(sample))

    numbers = st.source(range(3))
    match case:
        case "map":
            return numbers | st.map(append_draw, executor="process")
        case "fused maps":
            return numbers | st.shuffle() | st.map(append_draw, executor="process") | st.map(append_draw)
        case "flat_map":
            return numbers | st.flat_map(lambda count: map(append_draw, range(count)), executor="process")
        case "map_batches":
            return numbers | st.map_batches(append_draws, size=2, executor="process")
        case "dataset":
            return st.source(RandomDataset(draw), executor="process")
        case "collate":
            return numbers | st.batch(2, collate=append_draw, executor="process")
        case "iterable":
            return st.source(lambda: map(append_draw, range(3)), executor="process")
        case "per_worker":
            return numbers | st.map(st.per_worker(create_function), executor="process")
    raise ValueError(f"case must be one of {WORKER_CASES}, not {case!r}")


def read_epochs(pipeline):
    """Return the samples of epochs 0 and 1."""
    with Loader(pipeline, seed=7, workers=1) as loader:
        return [list(loader) for _ in range(2)]
