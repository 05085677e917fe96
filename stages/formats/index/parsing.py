"""Converting the raw records of an indexed source to samples."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np

from pipeline.extension import Columns, Samples, take_samples
from stages.formats.base import CorruptRecord, RecordParser
from stages.formats.index.builder import SourceFiles
from stages.formats.index.range_reading import RawRecord, ReadResult
from stages.formats.input_file import InputFile

_HEADER_BUFFER_BYTES = 2**18


class ParserCache:
    """The parser of each file, made on first use in each process."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        self._parsers: dict[int, RecordParser] = {}

    def __reduce__(self) -> tuple[type[ParserCache], tuple[SourceFiles]]:
        return ParserCache, (self._files,)

    def parse_record(self, record: ReadResult) -> object:
        """Return the sample of `record`, or raise its error."""
        if isinstance(record, CorruptRecord):
            raise record.error
        [sample] = _apply_parser(self._get_parser(record.file_index), [record])
        return sample

    def parse_records(self, records: Samples) -> Samples | None:
        """Return the samples of `records`. Return None, or raise, if one of them is corrupt."""
        assert isinstance(records, list)
        if CorruptRecord in map(type, records):
            return None
        parsers = {index: self._get_parser(index) for index in {record.file_index for record in records}}
        if len(set(parsers.values())) == 1:
            return _apply_parser(parsers[records[0].file_index], records)
        rows_by_parser: defaultdict[RecordParser, list[int]] = defaultdict(list)
        for row, record in enumerate(records):
            rows_by_parser[parsers[record.file_index]].append(row)
        groups = [
            _apply_parser(parser, [records[row] for row in rows]) for parser, rows in rows_by_parser.items()
        ]
        grouped_rows = np.fromiter(chain.from_iterable(rows_by_parser.values()), np.int64)
        return take_samples(_concat_samples(groups), grouped_rows.argsort())

    def _get_parser(self, file_index: int) -> RecordParser:
        if file_index not in self._parsers:
            with closing(_LazyInputFile(self._files, file_index)) as file:
                self._parsers[file_index] = self._files.format.make_record_parser(file)
        return self._parsers[file_index]


def _apply_parser(parser: RecordParser, records: Sequence[RawRecord]) -> Samples:
    positions = np.array([record.position for record in records])
    samples = parser([record.parts for record in records], positions)
    if len(samples) != len(records):
        raise ValueError(f"the indexed bytes of {len(records)} records contain {len(samples)} records")
    return samples


def _concat_samples(groups: list[Samples]) -> Samples:
    if isinstance(groups[0], Columns) and (columns := groups[0].concat(groups[1:])):
        return columns
    return list(chain.from_iterable(groups))


class _LazyInputFile(InputFile):
    """An uncompressed file that is opened only if a parser reads it, which takes requests if it is remote."""

    def __init__(self, files: SourceFiles, file_index: int) -> None:
        self.name = files.listing.get_name(file_index)
        self.local_path = files.listing.get_local_path(file_index)
        self.partition_values = files.partitioning.get_values(files.listing.paths[file_index])
        self.compression = None
        self._files = files
        self._file_index = file_index
        self._exit_stack = ExitStack()

    def __getattr__(self, name: str) -> object:
        if name not in ("raw", "first_bytes", "_stream"):
            raise AttributeError(name)
        raw = self._exit_stack.enter_context(
            self._files.listing.open_file(self._file_index, _HEADER_BUFFER_BYTES)
        )
        super().__init__(raw, self.name, self.local_path, self.partition_values)
        return getattr(self, name)

    def close(self) -> None:
        self._exit_stack.close()
