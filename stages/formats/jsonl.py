"""The `jsonl` source. The standard library's `json` defines the result, and pyarrow is a fast path."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from pipeline.extension import IntArray, Pipeline, Samples
from stages.formats.base import Block, Cursor, RecordParser, RecordRanges
from stages.formats.cache_v1 import has_same_line_breaks
from stages.formats.input_file import InputFile
from stages.formats.json_array import find_array_start, iter_element_buffers
from stages.formats.json_floats import FloatFields, convert_integers, find_float_fields
from stages.formats.line_ranges import iter_nonblank_line_ranges
from stages.formats.lines import LineBuffer, LinesFormat, StringColumn
from stages.formats.parallel_map import map_in_threads
from stages.formats.scan import FileKeywords, make_file_source
from stages.formats.text import find_byte_offsets, find_lone_cr_ends
from stages.stage_function import stage_function
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning, PartitionValue
from stages.storage.paths import Pattern

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_NESTING_DEPTH = 100
_NESTING_MESSAGE = f"the JSON nesting depth exceeds the limit of {_MAX_NESTING_DEPTH} levels"
_MIN_ARROW_BUFFER_BYTES = 2**18
_ARROW_BACKOFF_BUFFER_COUNT = 15  # buffers that bypass pyarrow after one that it could not parse
_ERROR_CONTEXT_CHARS = 20
_PREVIEW_BYTES = 2**20  # read from the start of the source, to find the fields that hold floats
_MAX_LOCAL_PREVIEW_FILE_COUNT = 1024
_MAX_REMOTE_PREVIEW_FILE_COUNT = 16  # each takes a request
_raw_decode = json.JSONDecoder().raw_decode


@stage_function
def jsonl(pattern: Pattern, encoding: str = "utf-8", **options: Unpack[FileKeywords]) -> Pipeline[Any]:
    r"""Read JSON Lines files. A sample is one line's value, as `json.loads` returns it.

    Blank lines are skipped. A dict's keys may have the order that they have in an earlier line. A file that
    is one JSON array of objects gives its elements. If a field has a float in the source's first MiB, its
    integers become floats too. Directories such as `year=2024` below `pattern` add keys to each dict.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. Files may be compressed.
        encoding: The files' encoding. It must encode line endings as ASCII does, which excludes UTF-16.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for random access.

    Raises:
        FileNotFoundError: `pattern` matches no file.
        ValueError: `encoding` is unknown or unsupported.
        StageError: During iteration, a line is not exactly one JSON value or is nested more than 100 levels
            deep, or a file cannot be read.

    Example:
        >>> import pathlib, tempfile
        >>> import stages as st
        >>> from pipeline import Loader
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = pathlib.Path(directory, "a.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
        ...     list(Loader(st.jsonl(f"{directory}/*.jsonl")))
        [{'id': 1}, {'id': 2}]
    """
    return make_file_source(JsonLinesFormat(encoding), pattern, **options)


class _PartitionedLine(NamedTuple):
    text: str
    partition_values: Mapping[str, object]


class JsonLinesFormat(LinesFormat):
    """A record is a line's text, a `_PartitionedLine`, or a row that pyarrow has already parsed."""

    kind = "jsonl"
    has_load_step = True
    is_table = True
    _float_fields: FloatFields | None = None

    def inspect_files(self, listing: Listing, partitioning: Partitioning) -> None:
        self._float_fields = find_float_fields(self._read_first_values(listing))

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        """Disk caches written by release 0.1.0 hold the integers of a float field as integers."""
        if not has_same_line_breaks(listing):
            return False
        if self._float_fields is None:
            return True
        values = self._read_first_values(listing)
        unconverted_text = repr(values)
        return repr([convert_integers(value, self._float_fields) for value in values]) == unconverted_text

    def _read_first_values(self, listing: Listing) -> list[object]:
        """Return the values of the lines that start in the first `_PREVIEW_BYTES` of the source."""
        max_file_count = _MAX_LOCAL_PREVIEW_FILE_COUNT
        if listing.is_remote:
            max_file_count = _MAX_REMOTE_PREVIEW_FILE_COUNT
        values: list[object] = []
        remaining_bytes = _PREVIEW_BYTES
        for file_index in range(min(len(listing.paths), max_file_count)):
            for line in self._read_first_lines(listing, file_index, remaining_bytes):
                remaining_bytes -= len(line)
                try:
                    values.append(_parse_line(line.decode(self._encoding)))
                except ValueError:  # iteration reports the line
                    continue
            if remaining_bytes <= 0:
                break
        return values

    def _read_first_lines(self, listing: Listing, file_index: int, nbytes: int) -> list[bytes]:
        lines: list[bytes] = []
        with (
            suppress(Exception),  # iteration reports an unreadable file, with its position and `on_error`
            listing.open_file(file_index, 2 * _PREVIEW_BYTES) as raw,
            closing(InputFile(raw, listing.get_name(file_index), None, {})) as file,
        ):
            for buffer in self._read_unparsed_buffers(file, 0):
                lines += io.BytesIO(buffer.data).readlines(nbytes)
                nbytes -= len(buffer.data)
                if nbytes <= 0:
                    break
        return lines

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        partition_values = {name: value.to_python() for name, value in file.partition_values.items()}
        for block in super().read_blocks(file, cursor):
            if isinstance(block.records, StringColumn):
                yield _select_lines(block, block.records.strings, partition_values)
            else:
                yield block

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges] | None:
        if find_array_start(file) is not None:
            return None
        return iter_nonblank_line_ranges(file, self._encoding)

    def make_record_parser(self, file: InputFile) -> RecordParser:
        if not file.partition_values:
            return self._parse_records
        partition_values = {name: value.to_python() for name, value in file.partition_values.items()}

        def parse_partitioned_records(records: list[list[bytes]], positions: IntArray) -> Samples:
            lines = self._decode_records(records)
            return [self.load_record(_PartitionedLine(line, partition_values)) for line in lines]

        return parse_partitioned_records

    def _parse_records(self, records: list[list[bytes]], positions: IntArray) -> Samples:
        return list(map(self.load_record, self._decode_records(records)))

    def _read_unparsed_buffers(self, file: InputFile, offset: int) -> Iterator[LineBuffer]:
        array_start = find_array_start(file)
        if array_start is None:
            return super()._read_buffers(file, offset)
        return iter_element_buffers(file, offset or array_start, self._encoding)

    def _read_buffers(self, file: InputFile, offset: int) -> Iterator[LineBuffer]:
        buffers = self._read_unparsed_buffers(file, offset)
        if self._encoding == "utf-8" and find_spec("pyarrow"):
            parser = _ArrowParser(self._float_fields, file.partition_values)
            map_buffers = map if file.is_interleaved else map_in_threads
            return map_buffers(parser.parse_buffer, map(parser.copy_buffer, buffers))
        return buffers

    def load_record(self, record: object) -> object:
        if type(record) is str:
            if self._float_fields is None:
                return _parse_line(record)
            return convert_integers(_parse_line(record), self._float_fields)
        if type(record) is not _PartitionedLine:
            return record
        sample = self.load_record(record.text)
        if type(sample) is dict:
            for name, value in record.partition_values.items():
                sample.setdefault(name, value)
        return sample

    def load_records(self, records: Samples) -> Samples | None:
        if isinstance(records, list):
            return None
        return records


class _ArrowBuffer(NamedTuple):
    """A `LineBuffer` in memory that Arrow owns."""

    offset: int
    data: pa.Buffer
    newline_offsets: IntArray


class _ArrowParser:
    """Parses the large buffers of one file with pyarrow, and backs off after one that it cannot parse."""

    def __init__(
        self, float_fields: FloatFields | None, partition_values: Mapping[str, PartitionValue]
    ) -> None:
        self._float_fields = float_fields or FloatFields()
        self._partition_values = partition_values
        # Unsynchronized: a race changes which parser reads a buffer, and both give the same records.
        self._backoff_count = 0

    def copy_buffer(self, buffer: LineBuffer) -> LineBuffer | _ArrowBuffer:
        """Copy `buffer` to Arrow's memory, unless it bypasses pyarrow."""
        self._backoff_count -= 1
        if self._backoff_count >= 0 or len(buffer.data) < _MIN_ARROW_BUFFER_BYTES:
            return buffer
        if len(find_lone_cr_ends(buffer.data)):
            return buffer
        from stages.formats.arrow.arrays import copy_to_arrow_buffer

        newline_offsets = find_byte_offsets(buffer.data, b"\n")
        return _ArrowBuffer(buffer.offset, copy_to_arrow_buffer(buffer.data), newline_offsets)

    def parse_buffer(self, buffer: LineBuffer | _ArrowBuffer) -> LineBuffer:
        if isinstance(buffer, LineBuffer):
            return buffer
        from stages.formats.jsonl_arrow import parse_uniform_lines

        if table := parse_uniform_lines(
            buffer.data, buffer.newline_offsets, _parse_line, self._float_fields, self._partition_values
        ):
            return LineBuffer(buffer.offset, b"", table, len(buffer.data))
        self._backoff_count = _ARROW_BACKOFF_BUFFER_COUNT
        return LineBuffer(buffer.offset, buffer.data.to_pybytes())


def _select_lines(block: Block, lines: list[str], partition_values: Mapping[str, object]) -> Block:
    """Return `block` with its non-blank `lines` as a list, so that `load_record` parses each one."""
    if not all(lines) or any(map(str.isspace, lines)):
        has_content = [bool(line.strip()) for line in lines]
        lines = list(compress(lines, has_content))
        block = block._replace(positions=block.positions[has_content])
    if partition_values:
        return block._replace(records=[_PartitionedLine(line, partition_values) for line in lines])
    return block._replace(records=lines)


def _parse_line(line: str) -> object:
    try:
        text = line.strip(" \t\r\n")
        value, end = _raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(error.pos - _ERROR_CONTEXT_CHARS, 0) : error.pos + _ERROR_CONTEXT_CHARS]
        raise ValueError(
            f"expected exactly one JSON value on the line ({error.msg}: column {error.colno}, near {excerpt!r})"
        ) from None
    except RecursionError:
        raise ValueError(_NESTING_MESSAGE) from None
    # The length and the bracket count bound the depth, so most lines need no traversal.
    if end > 2 * _MAX_NESTING_DEPTH and line.count("[") + line.count("{") > _MAX_NESTING_DEPTH:
        _check_nesting_depth(value)
    return value


def _check_nesting_depth(root: object) -> None:
    level = [root]
    for _ in range(_MAX_NESTING_DEPTH + 1):
        containers = [value for value in level if type(value) is dict or type(value) is list]
        if not containers:
            return
        children = (value.values() if type(value) is dict else value for value in containers)
        level = list(chain.from_iterable(children))
    raise ValueError(_NESTING_MESSAGE)
