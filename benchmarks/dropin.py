"""`stages.torch.DataLoader` against torch's, with the same dataset and the same arguments."""

from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.consumer import EpochFn
from benchmarks.outputs import Check
from benchmarks.peers import CORE_COUNT
from benchmarks.targets import expect_speedup
from benchmarks.workload import Settings, Workload

WORKER_OPTIONS = {"num_workers": CORE_COUNT}
LOADER_MODES = {
    "persistent workers": WORKER_OPTIONS | {"persistent_workers": True},
    "new workers each epoch": WORKER_OPTIONS,
    "no workers": {},
}


type DatasetFactory = Callable[[int], tuple[object, Settings]]


def make_dropin_workload(
    description: str,
    make_dataset: DatasetFactory,
    factor: float,
    *,
    sample_count: int,
    checks: Sequence[Check],
    modes: Sequence[str] = tuple(LOADER_MODES)[:2],
    prepare_inputs: Callable[[], None] = lambda: None,
) -> Workload:
    """Return a workload that compares the two loaders in each of `modes`, with a target of `factor` times torch.

    `make_dataset(sample_count)` returns a dataset and the loader's keyword arguments.
    torch uses `fork`, its fastest start method.
    """
    workload = Workload(description, [], sample_count, checks, prepare_inputs=prepare_inputs)
    for mode in modes:
        add_comparison(workload, mode, make_dataset, LOADER_MODES[mode], factor)
    return workload


def add_comparison(
    workload: Workload, label: str, make_dataset: DatasetFactory, options: Settings, factor: float
) -> None:
    """Add both loaders with the keyword arguments `options`, and a target of `factor` times torch."""
    dropin_name = f"drop-in, {label}"
    torch_name = f"torch, {label}"
    workload.targets = [*workload.targets, expect_speedup(factor, torch_name, contender_name=dropin_name)]
    workload.register_contender(dropin_name, "ours")(partial(_build_loader, make_dataset, True, options))
    workload.register_contender(torch_name)(partial(_build_loader, make_dataset, False, options))


def _build_loader(
    make_dataset: DatasetFactory, use_dropin: bool, options: Settings, sample_count: int
) -> EpochFn:
    import torch

    from stages.torch import DataLoader

    torch.manual_seed(0)
    dataset, arguments = make_dataset(sample_count)
    if options and not use_dropin:
        options = options | {"multiprocessing_context": "fork"}
    loader_class = DataLoader if use_dropin else torch.utils.data.DataLoader
    return loader_class(dataset, **arguments, **options).__iter__
