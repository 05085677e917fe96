"""Detecting changes to the many records of a long container.

A record is an element such as one dict in a list of annotations. A `Patch` repeats a change on a worker's copy.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

from pipeline.workers.snapshot.user_code import SCALAR_TYPES
from pipeline.workers.snapshot.watches import (
    Patch,
    are_items_identical,
    diff_attributes,
    make_items_patch,
    read_attributes,
    write_attributes,
)


def group_by_type(values: Collection[object]) -> Iterator[tuple[type, Collection[Any]]]:
    """Yield each type in `values` other than `SCALAR_TYPES`, with its instances."""
    value_types = set(map(type, values))
    if value_types <= SCALAR_TYPES:
        return
    if len(value_types) == 1:
        yield value_types.pop(), values
        return
    groups: dict[type, list[object]] = {}
    for value in values:
        if type(value) not in SCALAR_TYPES:
            groups.setdefault(type(value), []).append(value)
    yield from groups.items()


def iter_contents(record_type: type, records: Iterable[Any]) -> Iterator[object]:
    """Return the items of all `records`. A dict gives its keys and values alternately."""
    if record_type is dict:
        records = chain.from_iterable(map(dict.items, records))
    return chain.from_iterable(records)


class RecordWatch:
    """Compares the contents of `records` by identity, and patches only the records that differ.

    `record_type` is dict, list, set or a class whose instances consist of their attributes.
    """

    def __init__(self, record_type: type, records: list[Any]) -> None:
        self._record_type = record_type
        self._records = records
        self._has_attributes = record_type not in (dict, list, set)
        self._has_slots = any(vars(base).get("__slots__") for base in record_type.__mro__)
        self._lengths, self.contents = self._read_records()

    def poll_changes(self) -> list[Patch]:
        """Return a patch for each record that has changed since the previous call."""
        lengths, contents = self._read_records()
        if lengths == self._lengths and are_items_identical(contents, self.contents):
            return []
        patches = []
        previous_parts = self._split_contents(self._lengths, self.contents)
        current_parts = self._split_contents(lengths, contents)
        for record, previous, current in zip(self._records, previous_parts, current_parts, strict=True):
            if not are_items_identical(previous, current):
                patches.append(self._make_patch(record, previous, current))
        self._lengths = lengths
        self.contents = contents
        return patches

    def _read_records(self) -> tuple[list[int], list[Any]]:
        """Return the number of entries of each record, and the contents of all."""
        if not self._has_attributes:
            return list(map(len, self._records)), list(iter_contents(self._record_type, self._records))
        read = vars if self._record_type.__dictoffset__ and not self._has_slots else read_attributes
        attributes = list(map(read, self._records))
        return list(map(len, attributes)), list(iter_contents(dict, attributes))

    def _split_contents(self, lengths: list[int], contents: list[Any]) -> Iterator[list[Any]]:
        values_per_entry = 1 if self._record_type in (list, set) else 2
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            yield contents[start * values_per_entry : stop * values_per_entry]

    def _make_patch(self, record: Any, previous: list[Any], current: list[Any]) -> Patch:
        if not self._has_attributes:
            return make_items_patch(record)
        changes = diff_attributes(_make_dict(previous), _make_dict(current))
        return Patch(write_attributes, record, changes)


def _make_dict(keys_and_values: list[Any]) -> dict[str, object]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))
