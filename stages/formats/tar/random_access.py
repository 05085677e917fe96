"""The byte ranges of a tar file's samples, and the parser of those ranges.

A run is a sequence of adjacent members with one key. It is one range, from the first header to the end of the
last content, so a sample whose members are apart has several ranges.
"""

from array import array
from collections.abc import Iterator

import numpy as np

from pipeline.extension import IntArray
from stages.formats.base import MAX_RECORD_BYTES, RecordCount, RecordRanges, is_corruption_error
from stages.formats.forward_reader import ForwardReader
from stages.formats.input_file import InputFile
from stages.formats.tar.members import HEADER_BYTES, BytesReader, iter_members
from stages.formats.tar.records import Record, describe_repeated_key, iter_records, make_size_error

_STALE_INDEX_MESSAGE = (
    "the sample is not where the index says: the file is corrupt, or was replaced by one with the same size "
    "and modification time; delete the index to rebuild it"
)


class _Runs:
    """The runs of one file. Keys and extensions are stored as hashes, so that a member takes 16 to 40 bytes."""

    def __init__(self) -> None:
        self._key_hashes = array("q")
        self._ranges = array("q")
        # For each member:
        self._run_indices = array("q")
        self._extension_hashes = array("q")

    def __len__(self) -> int:
        return len(self._key_hashes)

    def scan_file(self, file: InputFile) -> None:
        """Add the runs of `file`. If that raises, only the runs that a later member completed are kept."""
        run_key = None
        run_index = -1
        run_start = 0
        run_stop = 0
        run_bytes = 0
        for offset, content_offset, name, dot_index, size, _ in iter_members(ForwardReader(file, 0)):
            key = name[:dot_index]
            if key != run_key:
                if run_key is not None:
                    self._add_run(run_key, run_start, run_stop)
                run_key = key
                run_index += 1
                run_start = offset
                run_bytes = 0
            run_stop = content_offset + size
            run_bytes += HEADER_BYTES + size
            if run_bytes > MAX_RECORD_BYTES:
                raise make_size_error(name, offset, size)
            self._run_indices.append(run_index)
            self._extension_hashes.append(hash(name[dot_index:].lower()))
        if run_key is not None:
            self._add_run(run_key, run_start, run_stop)

    def _add_run(self, key: str, start: int, stop: int) -> None:
        self._key_hashes.append(hash(key))
        self._ranges.append(start)
        self._ranges.append(stop)

    def group_into_records(self) -> RecordRanges:
        """Return one record for each key, in the order of their first members.

        A run that repeats a member name of an earlier run is a corrupt record of its own, as in a stream. Its
        range is listed twice, which makes `parse_sample` find the repetition.
        """
        ranges = np.frombuffer(self._ranges, np.int64).reshape(-1, 2)
        run_indices = np.arange(len(ranges))
        first_run_indices = _find_first_occurrences(np.frombuffer(self._key_hashes, np.int64))
        if np.array_equal(first_run_indices, run_indices):
            return RecordRanges(ranges, None, ranges[:, 0])
        repeated_runs = self._find_runs_with_repeated_names(first_run_indices)
        first_run_indices[repeated_runs] = repeated_runs
        run_indices = np.concatenate([run_indices, repeated_runs])
        first_run_indices = first_run_indices[run_indices]
        record_runs, range_counts = np.unique(first_run_indices, return_counts=True)
        order = first_run_indices.argsort(kind="stable")
        has_scattered_records = len(record_runs) < len(ranges)
        return RecordRanges(
            ranges[run_indices[order]], range_counts, ranges[record_runs, 0], has_scattered_records
        )

    def _find_runs_with_repeated_names(self, first_run_indices: IntArray) -> IntArray:
        run_indices = np.frombuffer(self._run_indices, np.int64)
        run_indices = run_indices[run_indices < len(first_run_indices)]
        extension_hashes = np.frombuffer(self._extension_hashes, np.int64)[: len(run_indices)]
        extension_ids = _find_first_occurrences(extension_hashes)
        name_ids = first_run_indices[run_indices] * len(run_indices) + extension_ids
        is_repeated = run_indices[_find_first_occurrences(name_ids)] < run_indices
        return np.unique(run_indices[is_repeated])


def _find_first_occurrences(values: IntArray) -> IntArray:
    """Return for each of `values` the lowest index that has the same value."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def scan_samples(file: InputFile) -> Iterator[RecordRanges]:
    """Yield the samples of `file`. Of a local file, large members are skipped without being read."""
    runs = _Runs()
    try:
        runs.scan_file(file)
    except ValueError:
        records = runs.group_into_records()
        # If members are apart, any sample may have one in the unreadable part.
        if not records.has_scattered_records:
            yield records
        raise
    yield runs.group_into_records()


def count_runs(file: InputFile) -> RecordCount:
    """Count the records of a stream of `file`: its runs, and its unreadable rest if it is corrupt."""
    runs = _Runs()
    failure_count = 0
    try:
        runs.scan_file(file)
        file.verify_checksum()
    except Exception as error:
        if not is_corruption_error(error):
            raise
        failure_count = 1
    return RecordCount(len(runs) + failure_count, runs.group_into_records().has_scattered_records)


def parse_sample(runs: list[bytes]) -> Record:
    """Return the sample whose ranges contain `runs`. Raise ValueError if it is corrupt."""
    entries = []
    for run in runs:
        try:
            (entry,) = iter_records(BytesReader(run), None, len(run))
        except ValueError:
            raise ValueError(_STALE_INDEX_MESSAGE) from None
        entries.append(entry)
    _, sample, _, error_message = entries[0]
    for _, record, _, run_error_message in entries[1:]:
        key = record.pop("__key__")
        if key != sample["__key__"]:
            raise ValueError(_STALE_INDEX_MESSAGE)
        if not record or not record.keys().isdisjoint(sample):
            raise ValueError(describe_repeated_key(key))
        sample |= record
        error_message = error_message or run_error_message
    if error_message:
        raise ValueError(error_message)
    return sample
