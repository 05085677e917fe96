"""The public `tfrecord` function and its `Format`."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal, Unpack, overload

from pipeline.extension import IntArray, Pipeline, Samples, import_optional, require_optional, validate_bool
from stages.formats.base import Block, Cursor, Format, RecordParser, RecordRanges
from stages.formats.extents import Extent
from stages.formats.input_file import InputFile
from stages.formats.scan import FileKeywords, make_file_source
from stages.formats.tfrecord.example import parse_example
from stages.formats.tfrecord.example_columns import concat_examples, parse_examples
from stages.formats.tfrecord.framing import (
    correct_compression,
    extract_payload,
    read_record_blocks,
    read_record_extent,
    scan_record_ranges,
)
from stages.formats.tfrecord.payloads import Payloads
from stages.formats.tfrecord.spans import ByteSpans
from stages.stage_function import stage_function
from stages.storage.paths import Pattern

_MAX_MEAN_JOINED_RECORD_BYTES = 16 * 2**10  # for larger records, the copy costs more than bulk parsing saves
_MIN_BULK_RECORD_COUNT = 64  # for fewer records, protobuf is faster than the fixed cost of bulk parsing


@overload
def tfrecord(
    pattern: Pattern,
    raw: Literal[False] = False,
    *,
    lists: Collection[str] = (),
    **options: Unpack[FileKeywords],
) -> Pipeline[dict[str, Any]]: ...
@overload
def tfrecord(pattern: Pattern, raw: Literal[True], **options: Unpack[FileKeywords]) -> Pipeline[bytes]: ...
@overload
def tfrecord(pattern: Pattern, raw: bool, **options: Unpack[FileKeywords]) -> Pipeline[Any]: ...
@stage_function
def tfrecord(
    pattern: Pattern, raw: bool = False, *, lists: Collection[str] = (), **options: Unpack[FileKeywords]
) -> Pipeline[Any]:
    """Read each `tf.train.Example` of TFRecord files as a dict, and verify its checksums.

    A numeric feature is a 1-D int64 or float32 array, even if it has one value. A bytes feature is one
    `bytes` value, unless `lists` names it. TensorFlow is not needed.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. Files may be compressed.
        raw: Whether to yield each record's `bytes` without parsing them.
        lists: The bytes features to return as lists, of any length.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for random access.

    Raises:
        ModuleNotFoundError: The `tfrecord` extra is not installed.
        FileNotFoundError: `pattern` matches no file.
        TypeError: `raw` is not a bool, or `lists` is not a collection of strings.
        ValueError: Both `raw` and `lists` are set.
        StageError: During iteration, a record is truncated, corrupt, over 1 GiB or not an Example, or a bytes
            feature that is not in `lists` does not have exactly one value.

    Example:
        >>> import stages as st
        >>> batches = st.tfrecord("train-*.tfrecord", lists=["tags"]) | st.batch(256)  # doctest: +SKIP
    """
    is_collection = isinstance(lists, Collection) and not isinstance(lists, str)
    if not is_collection or not all(isinstance(name, str) for name in lists):
        raise TypeError(f"lists must be a list of feature names, not {lists!r}")
    if validate_bool("raw", raw) and lists:
        raise ValueError("lists has no effect with raw=True, which does not parse features: pass only one")
    require_optional("google_crc32c", "tfrecord")
    if not raw:
        import_optional("google.protobuf", "tfrecord")
    return make_file_source(TFRecordFormat(raw, frozenset(lists)), pattern, **options)


class TFRecordFormat(Format):
    """A record is a payload with a verified checksum, or a large payload's unread byte range (`Extent`)."""

    kind = "tfrecord"
    has_load_step = True
    index_depends_on_settings = False

    def __init__(self, raw: bool, list_features: frozenset[str]) -> None:
        self._raw = raw
        self._list_features = list_features

    def get_settings(self) -> dict[str, object]:
        return {"raw": self._raw, "lists": sorted(self._list_features)}

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        (offset,) = cursor or (0,)
        return read_record_blocks(file, offset)

    def load_record(self, record: bytes | Extent) -> object:
        if isinstance(record, Extent):
            record = read_record_extent(record)
        if self._raw:
            return record
        return parse_example(record, self._list_features)

    def load_records(self, records: Samples) -> Samples | None:
        if isinstance(records, Payloads):
            if not self._raw and (examples := records.parse_blocks(self._list_features)):
                return examples
            records = list(records)
        if Extent in set(map(type, records)):
            return None
        if self._raw:
            return records
        if sum(map(len, records)) > len(records) * _MAX_MEAN_JOINED_RECORD_BYTES:
            return None
        examples = parse_examples(ByteSpans.from_strings(list(records)), self._list_features)
        if examples is None:
            return None
        return concat_examples([examples])  # the copy is writable and contiguous

    def correct_compression(self, file: InputFile) -> None:
        correct_compression(file)

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges]:
        return scan_record_ranges(file)

    def make_record_parser(self, file: InputFile) -> RecordParser:
        return self._parse_records

    def _parse_records(self, records: list[list[bytes]], positions: IntArray) -> Samples:
        payloads = [extract_payload(record) for (record,) in records]
        if len(payloads) >= _MIN_BULK_RECORD_COUNT:
            with suppress(Exception):  # `load_record` reports the record
                if samples := self.load_records(payloads):
                    return samples
        return list(map(self.load_record, payloads))
