"""Collation of samples that are already in memory and have only numbers and text, one column for all batches."""

from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.extension import SCALAR_TYPES, TEXT_TYPES, get_children, get_field_names, rebuild_rows
from stages.collation.collate import stack_uniform_numbers
from stages.collation.records import MIN_RECORD_FIELD_COUNT

_FIELD_TYPES = SCALAR_TYPES | TEXT_TYPES


def collate_flat_samples(samples: list[Any], ends: list[int]) -> list[Any] | None:
    """Return the batches that end at the rows `ends`, or None unless `samples` are flat and uniform.

    A flat sample is a number, a `str` or `bytes`, or a plain tuple or dict with fewer than
    `MIN_RECORD_FIELD_COUNT` such fields. Invalid samples also give None, so that `Collator` reports the error.
    """
    first_sample = samples[0]
    sample_type = type(first_sample)
    if sample_type in _FIELD_TYPES:
        return _collate_column(samples, ends)
    if sample_type not in (tuple, dict) or not 0 < len(first_sample) < MIN_RECORD_FIELD_COUNT:
        return None
    if not _FIELD_TYPES.issuperset(map(type, get_children(first_sample))):
        return None
    if set(map(type, samples)) != {sample_type} or set(map(len, samples)) != {len(first_sample)}:
        return None
    fields = []
    for name in get_field_names(first_sample) or ():
        try:
            column = list(map(itemgetter(name), samples))
        except KeyError:
            return None
        field = _collate_column(column, ends)
        if field is None:
            return None
        fields.append(field)
    return rebuild_rows(first_sample, fields, len(ends))


def _collate_column(values: list[Any], ends: list[int]) -> list[Any] | None:
    """Return one field of each batch, or None unless `values` are all text or all numbers of one type."""
    column: list[Any] | np.ndarray | None = values
    if not TEXT_TYPES.issuperset(map(type, values)):
        column = stack_uniform_numbers(values)
    if column is None:
        return None
    return [column[start:end] for start, end in pairwise([0, *ends])]
