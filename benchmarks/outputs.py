"""Reading batches, and checking that contenders produce equal output."""

import operator
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


def get_fields(batch: object) -> Iterable[Any]:
    if isinstance(batch, dict):
        return batch.values()
    if not isinstance(batch, tuple | list):
        return (batch,)
    # torch collates a string field into a tuple, which is not a nested batch.
    if isinstance(batch[0], tuple) and not isinstance(batch[0][0], str):
        return [values for part in batch for values in part]
    return batch


def read_batch(batch: object) -> int:
    """Access the last value of each field of `batch`, and return the sample count."""
    for values in get_fields(batch):
        _ = values[-1] if isinstance(values, list | tuple) else np.asarray(values).item(-1)
    return len(values)


def compute_checksums(*arrays: np.ndarray) -> list[tuple[int, ...]]:
    """Return one CRC-32 for each field of each sample."""
    columns = (np.ascontiguousarray(array).reshape(len(array), -1) for array in arrays)
    return list(zip(*(map(zlib.crc32, column) for column in columns), strict=True))


@dataclass(frozen=True)
class Check:
    """An output comparison between two contenders.

    `extract_rows(*fields)` is called for each batch of an epoch, and `compare_rows(actual, expected)` for the
    two resulting lists. Batch shapes and dtypes must always be equal. `sample_count` and `arguments` are
    passed to the contender's `build` function.
    """

    description: str
    extract_rows: Callable[..., Iterable[object]] = compute_checksums
    compare_rows: Callable[[list[Any], list[Any]], bool] = operator.eq
    sample_count: int | None = None
    arguments: dict[str, object] = field(default_factory=dict)


@dataclass
class Output:
    layouts: list[list[tuple[tuple[int, ...], str]]] = field(default_factory=list)
    rows: list[object] = field(default_factory=list)

    def add_batch(self, check: Check, batch: object) -> None:
        arrays = [np.asarray(values) for values in get_fields(batch)]
        self.layouts.append([(array.shape, array.dtype.name) for array in arrays])
        self.rows.extend(check.extract_rows(*arrays))

    def matches_output(self, check: Check, expected: Output) -> bool:
        return (
            bool(self.rows)
            and self.layouts == expected.layouts
            and check.compare_rows(self.rows, expected.rows)
        )


def is_equal_unordered(actual: list[Any], expected: list[Any]) -> bool:
    return sorted(actual) == sorted(expected)


SAME_BATCHES = Check("the same batches")
SAME_SAMPLES = Check("the same samples in any order", compare_rows=is_equal_unordered)
