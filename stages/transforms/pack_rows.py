"""Building many rows of `pack` at once, from the token offsets of their samples."""

from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray
from stages.transforms.pack_fields import ADDED_FIELD_NAMES, FieldArrays, FieldLayout, PackedRow


def build_rows(
    layout: FieldLayout,
    samples: list[FieldArrays],
    sample_starts: IntArray,
    sample_ends: IntArray,
    row_bounds: IntArray,
) -> list[PackedRow]:
    """Return the rows between consecutive `row_bounds`, which are equally spaced.

    All offsets are in tokens, within the concatenation of the rows. `sample_starts` has an extra last entry,
    which is the end of the last row. Tokens after that end are omitted.
    """
    non_empty_samples = list(compress(samples, (sample_ends > sample_starts[:-1]).tolist()))
    fields = _build_fields(layout, non_empty_samples, sample_starts, sample_ends, row_bounds)
    matrices = [field.reshape(-1, row_bounds[1]) for field in fields]
    names = [*layout.names, *ADDED_FIELD_NAMES]
    return [dict(zip(names, row, strict=True)) for row in zip(*matrices, strict=True)]


def _build_fields(
    layout: FieldLayout,
    samples: list[FieldArrays],
    sample_starts: IntArray,
    sample_ends: IntArray,
    row_bounds: IntArray,
) -> list[NDArray[Any]]:
    """Return the fields of the non-empty `samples`, the segment ids and the positions, for all rows."""
    total_length = row_bounds[-1]
    # Each span between consecutive bounds is either one segment or padding.
    bounds = np.sort(np.concatenate([sample_starts, sample_ends, row_bounds]).clip(max=total_length))
    span_bounds = bounds[np.append(True, bounds[1:] != bounds[:-1])]  # faster than np.unique, which hashes
    span_starts = span_bounds[:-1]
    span_lengths = np.diff(span_bounds)
    is_segment = sample_starts[sample_ends.searchsorted(span_starts, "right")] <= span_starts

    token_count = span_lengths[is_segment].sum()
    fields = [
        np.concatenate(list(map(itemgetter(index), samples)))[:token_count]
        for index in range(len(layout.names))
    ]

    segment_counts = is_segment.cumsum()
    counts_before_row = (segment_counts - is_segment)[span_bounds.searchsorted(row_bounds[:-1])]
    span_ids = (segment_counts - counts_before_row[span_starts // row_bounds[1]]) * is_segment
    segment_ids = np.repeat(span_ids.astype(np.int32), span_lengths)

    positions = np.arange(total_length, dtype=np.int32)
    positions -= np.repeat(span_starts.astype(np.int32), span_lengths)
    if token_count < total_length:
        is_token = segment_ids != 0
        positions *= is_token
        for index, values in enumerate(fields):
            fields[index] = np.full(total_length, layout.pad_values[index], values.dtype)
            fields[index][is_token] = values
    return [*fields, segment_ids, positions]
