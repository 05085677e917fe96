"""Detection and replacement of the field of a sample that holds an image, audio or video."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.extension import (
    ContainerKind,
    FieldName,
    get_container_kind,
    get_field,
    get_field_names,
    replace_field,
)


@dataclass(frozen=True)
class MediaKind:
    """The names and values by which a field of one kind of media is detected."""

    name: str  # such as "image": used in error messages, and the mapping key that takes precedence
    field_names: frozenset[str]  # lowercase; each of `extensions` is a field name too
    extensions: tuple[str, ...]  # lowercase, without the dot
    magic_pattern: re.Pattern[bytes]  # matches at the start of a file
    is_decoded: Callable[[object], bool] | None = None  # tests a value that is neither a path nor bytes
    excluded_fields: tuple[FieldName, ...] = ()  # never detected, such as the masks of an image

    def make_mapper(
        self, convert: Callable[[Any], object], field: FieldName | None
    ) -> Callable[[object], object]:
        """Return a function that applies `convert` to `field` of a sample and keeps its other fields.

        With `field=None`, the field is detected in each sample.
        """

        def map_sample(sample: object) -> object:
            name = field
            if name is None:
                name = self.detect_field(sample)
            if name is None:
                return convert(sample)
            return replace_field(sample, name, convert(get_field(sample, name)))

        return map_sample

    def detect_field(self, sample: Any) -> FieldName | None:
        """Return the name of the field that holds the media, or None if `sample` is the media itself."""
        kind = get_container_kind(type(sample))
        if kind is None:
            return None
        if kind is ContainerKind.MAPPING and self.name in sample and self.name not in self.excluded_fields:
            return self.name
        if isinstance(unwrap_file_record(sample), bytes | str):
            return None
        if kind is ContainerKind.TUPLE or kind is ContainerKind.LIST:
            return self._find_first_index(sample)
        all_names: tuple[FieldName, ...] = get_field_names(sample) or ()
        names = [name for name in all_names if name not in self.excluded_fields]
        candidates = [name for name in names if self._matches_name(name)]
        if not candidates:
            candidates = [name for name in names if self._matches_value(get_field(sample, name))]
        if len(candidates) != 1:
            raise ValueError(
                f"cannot detect the {self.name} among the fields {candidates or names}: pass field="
            )
        return candidates[0]

    def _find_first_index(self, sample: Sequence[object]) -> int:
        """Return the first index that is not excluded as an index, a negative index or a namedtuple's name."""
        if not self.excluded_fields:
            return 0
        for index, name in enumerate(get_field_names(sample, include_lists=True) or ()):
            if {index, index - len(sample), name}.isdisjoint(self.excluded_fields):
                return index
        raise ValueError(f"the sample has no {self.name} besides the fields {list(self.excluded_fields)}")

    def _matches_name(self, name: FieldName) -> bool:
        """Test the last component of `name`, so that "image/encoded" and "left.jpg" match."""
        last_component = str(name).lower().replace("/", ".").rpartition(".")[2]
        return last_component in self.field_names or last_component in self.extensions

    def _matches_value(self, value: object) -> bool:
        value = unwrap_file_record(value)
        if isinstance(value, str | os.PathLike):
            _, dot, extension = str(value).lower().rpartition(".")
            return bool(dot) and extension in self.extensions
        if isinstance(value, bytes | bytearray):
            return self.magic_pattern.match(value) is not None
        return self.is_decoded is not None and self.is_decoded(value)


def unwrap_file_record(value: object) -> object:
    """Return the bytes of a Hugging Face `{"bytes", "path"}` record, or else its path. Other values pass."""
    if not (isinstance(value, Mapping) and value.keys() == {"bytes", "path"}):
        return value
    if value["bytes"] is None:
        return value["path"]
    return value["bytes"]
