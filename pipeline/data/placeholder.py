"""Placeholders: samples that keep the position of a skipped sample, for later stages that count positions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.chunk import Chunk
from pipeline.data.columns import Samples
from pipeline.data.keys import IntArray
from pipeline.util.errors import PipelineError, StageError


class StageFailure(NamedTuple):
    """A failure of a stage that has `on_error="replace"`."""

    stage_key: str
    error: StageError
    max_failures: int


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Stands for a skipped sample. It passes through stages unchanged, and never reaches user code or the consumer."""

    last_stage_key: str  # the id of the stage from whose output the placeholder is removed
    was_loaded: bool  # the sample was loaded before the checkpoint, and failed when it was read again
    error_message: str | None = None  # set if removing it would repeat or lose other samples
    # Set if another sample will replace it. A tuple of `zip` may have several.
    failures: tuple[StageFailure, ...] = ()
    # It is not computed again, because a later buffer released it before the checkpoint.
    is_elided: bool = False
    passes_filters: bool = True

    @staticmethod
    def for_failures(*failures: StageFailure) -> Placeholder:
        """Return the placeholder of a sample that is to be replaced. No stage removes it."""
        return Placeholder("", was_loaded=False, failures=failures)

    def __reduce__(self) -> tuple[object, ...]:
        # `failures` stay in the user's process, where `ErrorPolicy` takes them from a task's inputs.
        fields = (
            self.last_stage_key,
            self.was_loaded,
            self.error_message,
            (),
            self.is_elided,
            self.passes_filters,
        )
        return Placeholder, fields

    def __bool__(self) -> bool:
        """A bypassed predicate returns the placeholder itself, so this is the filter's decision."""
        return self.passes_filters

    def validate_removal(self) -> None:
        if self.error_message:
            raise PipelineError(self.error_message)


# See `runtime/elision.py`. `DROPPED_SAMPLE` stands for an input that a filter rejected before the checkpoint.
ELIDED_SAMPLE = Placeholder("", was_loaded=True, is_elided=True)
DROPPED_SAMPLE = Placeholder("", was_loaded=True, is_elided=True, passes_filters=False)


def is_elided(sample: object) -> bool:
    return type(sample) is Placeholder and sample.is_elided


def has_placeholders(samples: Samples | None) -> bool:
    return isinstance(samples, list) and Placeholder in map(type, samples)


def find_placeholders(samples: Iterable[object]) -> IntArray:
    """Return the indices of the placeholders among `samples`."""
    return np.flatnonzero([type(sample) is Placeholder for sample in samples])


def find_failed_samples(samples: Samples | None) -> dict[int, Placeholder]:
    """Return the placeholders among `samples` that are to be replaced, by index."""
    if samples is None or not has_placeholders(samples):
        return {}
    return {
        row: sample for row, sample in enumerate(samples) if type(sample) is Placeholder and sample.failures
    }


def remove_rows(chunk: Chunk, rows: IntArray) -> Chunk:
    """Return `chunk` without the placeholders at `rows`."""
    for row in rows.tolist():
        chunk.samples[row].validate_removal()
    return chunk.take(np.delete(np.arange(len(chunk)), rows))


def bypass_placeholders(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function that returns a placeholder as it is, and calls `function` on any other sample."""

    def call_unless_placeholder(sample: object) -> object:
        if type(sample) is Placeholder:
            return sample
        return function(sample)

    return call_unless_placeholder


def bypass_list_placeholders(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Like `bypass_placeholders`, for a function that maps a list of samples to a list of results."""

    def call_without_placeholders(samples: list[Any]) -> list[Any]:
        loaded = [sample for sample in samples if type(sample) is not Placeholder]
        results = function(loaded) if loaded else []
        for index in find_placeholders(samples).tolist():
            results.insert(index, samples[index])
        return results

    return call_without_placeholders
