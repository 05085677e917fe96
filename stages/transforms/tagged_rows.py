"""Samples that are paired with a tag, such as their length."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Self

from pipeline.extension import Allocator, Columns, Samples, estimate_nbytes, protect_samples
from stages.collation.stacked_rows import StackedRows


@dataclass(slots=True)
class TaggedRows(Columns):
    """Rows of the form `(tag, sample)`, stored without a tuple for each."""

    tags: list[Any]
    samples: Samples

    @property
    def nbytes(self) -> int:
        return estimate_nbytes(self.samples)

    def __len__(self) -> int:
        return len(self.tags)

    def __iter__(self) -> Iterator[Any]:
        return zip(self.tags, self.samples, strict=True)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.tags[rows], self.samples[rows])

    def to_batches(self, ends: list[int], allocate: Allocator) -> None:
        return None

    def protect_rows(self, max_bytes: int) -> Self | None:
        samples = protect_samples(self.samples, max_bytes)
        if samples is None:
            return None
        return type(self)(self.tags, samples)


def split_tags(tagged_samples: Samples) -> tuple[list[Any], Samples]:
    """Return the tags and the samples of rows that are `(tag, sample)`."""
    if isinstance(tagged_samples, StackedRows):
        return tagged_samples.split_tags()
    return get_tags(tagged_samples), remove_tags(tagged_samples)


def get_tags(tagged_samples: Samples) -> list[Any]:
    if isinstance(tagged_samples, TaggedRows):
        return tagged_samples.tags
    return list(map(itemgetter(0), tagged_samples))


def remove_tags(tagged_samples: Samples) -> Samples:
    if isinstance(tagged_samples, TaggedRows):
        return tagged_samples.samples
    return list(map(itemgetter(1), tagged_samples))
