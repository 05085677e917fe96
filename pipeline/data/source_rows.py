"""Samples that a source still owns. Their defensive copy is deferred, and skipped if collation copies them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

from numpy import ndarray

from pipeline.data.columns import Columns, Samples
from pipeline.data.copying import SCALAR_TYPES, TEXT_TYPES, SampleCopier, estimate_nbytes
from pipeline.data.keys import IntArray
from pipeline.data.slab_pool import MIN_SLAB_ARRAY_BYTES, Allocator


@dataclass(slots=True)
class SourceRows(Columns):
    """Iteration yields copies. Code that neither mutates a sample nor passes it on may read `originals`."""

    originals: list[Any]

    @property
    def nbytes(self) -> int:
        return estimate_nbytes(self.originals)

    def __len__(self) -> int:
        return len(self.originals)

    def __iter__(self) -> Iterator[Any]:
        return map(SampleCopier().copy_sample, self.originals)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.originals[rows])

    def to_batches(self, ends: list[int], allocate: Allocator) -> None:
        return None

    def take(self, rows: IntArray) -> Self:
        originals = self.originals
        return type(self)([originals[row] for row in rows.tolist()])

    def concat(self, others: Sequence[Samples]) -> Self | None:
        originals = self.originals.copy()
        for other in others:
            if not isinstance(other, SourceRows):
                return None
            originals += other.originals
        return type(self)(originals)


def protect_samples(samples: Samples, max_bytes: int) -> Samples | None:
    """Return a source's own `samples` in a form that later stages can't mutate, or None if they must be copied.

    They must all be numbers, or else all be texts or all small arrays that total at most `max_bytes`. That
    bounds the time and memory of a later stage that copies them all at once.
    """
    if isinstance(samples, Columns):
        return samples.protect_rows(max_bytes)
    sample_types = set(map(type, samples))
    if sample_types <= SCALAR_TYPES:
        return samples
    if sample_types <= TEXT_TYPES and sum(map(len, samples)) <= max_bytes:
        return samples
    if sample_types != {ndarray}:
        return None
    sizes = list(map(attrgetter("nbytes"), samples))
    if max(sizes) >= MIN_SLAB_ARRAY_BYTES or sum(sizes) > max_bytes:
        return None
    return SourceRows(samples)


def get_read_only_samples(samples: Samples) -> list[Any]:
    """Return `samples` as a list, without copies. The caller must neither mutate a sample nor pass it on."""
    if isinstance(samples, SourceRows):
        return samples.originals
    return samples if isinstance(samples, list) else list(samples)
