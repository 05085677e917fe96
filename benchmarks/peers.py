"""Builders for the peers' loaders, and the candidate settings for tuning them."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

from benchmarks.consumer import EpochFn

CORE_COUNT = os.process_cpu_count() or 1
TORCH_CANDIDATES = [{"workers": workers} for workers in (0, CORE_COUNT, CORE_COUNT + 1)]
GRAIN_CANDIDATES = [{"threads": threads} for threads in (0, CORE_COUNT, 2 * CORE_COUNT)]


def make_torch_epoch(dataset: Any, workers: int, **options: Any) -> EpochFn:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    if workers:
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, num_workers=workers, **options).__iter__


def make_grain_iterable(dataset: Any, threads: int, prefetch_count: int = 2) -> Any:
    """Convert a `MapDataset` to an iterable that `threads` threads read, each with `prefetch_count` items."""
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=prefetch_count * threads))


def make_spdl_epoch(builder: Any, threads: int) -> EpochFn:
    def iterate_epoch() -> Iterator[object]:
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return iterate_epoch
