"""The attributes of a torch DataLoader that trainers read, for a pipeline's loader.

Lightning sets the epoch through `sampler`. To resume in mid-epoch, Hugging Face's Trainer has Accelerate
build a torch DataLoader from `dataset`, `batch_sampler` and `collate_fn`, and then sets the epoch through
`batch_sampler`. The indices that this batch sampler yields are the pipeline's finished batches, which
the dataset and `collate_fn` return unchanged.

Without a `len()`, Trainer skips all of the run's earlier batches in epoch 0. The batch sampler isn't told
their number or the accumulation steps, so it can't continue in a later epoch, and raises an error instead.
"""

import sys
from collections.abc import Callable, Iterator
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Protocol

from pipeline.util.errors import PipelineError


class EpochIterable(Protocol):
    def __iter__(self) -> Iterator[object]: ...

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...


class _EndMarker:
    """The index after an epoch's last batch. It is fetched unless Trainer skips more batches than the epoch has."""

    is_fetched = False


class IdentityDataset:
    def __getitem__[T](self, batch: T) -> T:
        if isinstance(batch, _EndMarker):
            batch.is_fetched = True
            raise StopIteration  # ends the iteration of the torch DataLoader
        return batch


class LoaderBatchSampler:
    """Yields each item of `loader` as a list of one index."""

    def __init__(self, loader: EpochIterable) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[list[object]]:
        has_length = self._has_length()
        batch_count = 0
        for batch in self._loader:
            batch_count += 1
            yield [batch]
        if has_length:
            return
        end_marker = _EndMarker()
        yield [end_marker]
        if not end_marker.is_fetched:
            raise PipelineError(
                f"can't resume: Trainer skips more than the {batch_count} batches of the first epoch, because "
                "it can't count the epochs of a pipeline that has no len(). End the pipeline with repeat(), "
                "so that the run is one epoch, or pass ignore_data_skip=True to restart the data at epoch 0"
            )

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def _has_length(self) -> bool:
        try:
            len(self._loader)
        except TypeError:
            return False
        return True


unwrap_batch = itemgetter(0)


def make_sampler(loader: EpochIterable, set_epoch: Callable[[int], None]) -> Any:
    """Return an object with the method `set_epoch`."""
    torch_data = sys.modules.get("torch.utils.data")
    # With `overfit_batches`, Lightning tries to rebuild a loader whose sampler is of any other class.
    sampler = torch_data.SequentialSampler(loader) if torch_data else SimpleNamespace()
    sampler.set_epoch = set_epoch
    return sampler
