"""Hive partitioning: columns whose values are stored in directory names, as in `year=2024/part-0.parquet`."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from stages.storage.job_output import split_path

_NULL_TEXT = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")
_INT32_RANGE = range(-(2**31), 2**31)


class PartitionValue(NamedTuple):
    """The value of one partition column in one file."""

    text: str | None
    is_integer: bool  # whether all of the column's values are int32, which is pyarrow's rule

    def to_python(self) -> int | str | None:
        if self.is_integer and self.text is not None:
            return int(self.text)
        return self.text


class Partitioning:
    """The partition columns of `paths`. The leading directories that all `patterns` name are not columns."""

    def __init__(self, paths: Iterable[str], patterns: list[str]) -> None:
        directories = dict.fromkeys(_find_path_partitions(path) for path in paths)
        self._common_partition_count = 0
        if any(directories):
            pattern_directories = [_select_partitions(split_path(pattern)) for pattern in patterns]
            self._common_partition_count = _count_common_segments([*directories, *pattern_directories])
        self.is_integer_by_name: dict[str, bool] = {}
        for segments in directories:
            for name, text in self._parse_segments(segments).items():
                is_integer = text is None or _is_int32(text)
                self.is_integer_by_name[name] = is_integer and self.is_integer_by_name.get(name, True)

    def get_values(self, path: str) -> dict[str, PartitionValue]:
        """Return the value of every partition column for the file `path`. A missing directory is a null."""
        if not self.is_integer_by_name:
            return {}
        texts = self._parse_segments(_find_path_partitions(path))
        return {
            name: PartitionValue(texts.get(name), is_integer)
            for name, is_integer in self.is_integer_by_name.items()
        }

    def _parse_segments(self, segments: tuple[str, ...]) -> dict[str, str | None]:
        texts: dict[str, str | None] = {}
        for segment in segments[self._common_partition_count :]:
            name, _, text = segment.partition("=")
            texts[unquote(name)] = None if text == _NULL_TEXT else unquote(text)
        return texts


def _find_path_partitions(path: str) -> tuple[str, ...]:
    return _select_partitions(split_path(path)[:-1])


def _select_partitions(segments: list[str]) -> tuple[str, ...]:
    return tuple(segment for segment in segments if segment.find("=") > 0)


def _count_common_segments(segment_lists: list[tuple[str, ...]]) -> int:
    count = 0
    for segments in zip(*segment_lists, strict=False):
        if len(set(segments)) > 1:
            break
        count += 1
    return count


def _is_int32(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and int(text) in _INT32_RANGE
