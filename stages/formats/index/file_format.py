"""The stored form of an index. All integers are little-endian, and a word is an int64.

An index file has a header, one section for each data file, the file table, and the messages as JSON.
The header's CRC-32 covers everything after the header.

A section has a row of (start, stop, position) for each record, followed by the (start, stop) pairs of the
records that have several ranges. The row of such a record is (-range count, index of its first pair,
position). A data file without random access has an empty section.
"""

import json
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Buffer, Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray

FORMAT_VERSION = 1  # also changes when a format's records or ranges are defined differently
WORD = np.dtype("<i8")
ROW_WORD_COUNT = 3
DIGEST_BYTES = 16
# The bits of a file's flags.
HAS_OFFSETS = 1
HAS_SCATTERED_RECORDS = 2  # see `RecordRanges`
FILE_ENTRY = np.dtype(
    [
        ("digest", f"V{DIGEST_BYTES}"),  # of the data file's name and version, and the format's settings
        ("record_count", WORD),
        ("flags", WORD),
        ("first_word", WORD),  # of its section, counted from the first section
        ("word_count", WORD),
    ]
)

_MAGIC = b"HRINDEX\n"
# The magic number, the version, the CRC-32, the sections' word count, the file count, the messages' size.
_HEADER = struct.Struct("<8sIIQQQ")
_CHECKSUM_BUFFER_BYTES = 2**19
_MAX_RESIDENT_BYTES = 64 * 2**20  # the pages of a larger index do not stay mapped
_COPY_WORD_COUNT = 2**17
_MAX_RECORD_COUNT = 2**40  # in one data file


class InvalidIndexError(ValueError):
    """An index file is corrupt, incomplete, or has another format version."""


class FileEntry(NamedTuple):
    """What an index stores about one data file, besides its section."""

    digest: bytes
    record_count: int
    flags: int
    message: str | None = None  # the error of the last record, if the rest of the file is unreadable


class IndexFile(NamedTuple):
    """The content of a valid index file."""

    mapping: mmap.mmap
    words: IntArray  # all sections, a view of `mapping`
    entries: NDArray[np.void]  # a `FILE_ENTRY` for each data file
    messages: dict[int, str]  # `FileEntry.message` by file index
    descriptor: int | None  # of a file that is too large to stay resident; it is closed with `mapping`

    def read_rows(self, first_words: IntArray, word_count: int) -> IntArray:
        """Return a row with the `word_count` words from each of `first_words` on."""
        row_bytes = word_count * WORD.itemsize
        if self.descriptor is not None and _is_scattered(first_words):
            offsets = (_HEADER.size + first_words * WORD.itemsize).tolist()
            data = bytearray().join([os.pread(self.descriptor, row_bytes, offset) for offset in offsets])
            return np.frombuffer(data, WORD).reshape(-1, word_count)
        rows = self.words[first_words[:, None] + np.arange(word_count)]
        if self.descriptor is not None:
            self.mapping.madvise(mmap.MADV_DONTNEED)
        return rows


def _is_scattered(word_indices: IntArray) -> bool:
    """Return whether `pread` should read these words, because a page fault for each would be slower."""
    if len(word_indices) == 0:
        return False
    span_bytes = int(np.ptp(word_indices)) * WORD.itemsize
    return len(word_indices) == 1 or span_bytes > min(len(word_indices) * mmap.PAGESIZE, _MAX_RESIDENT_BYTES)


class IndexWriter:
    """Writes an index to the empty `stream`. The header is written last."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._checksum = 0
        self._word_count = 0
        self._entries: list[tuple[bytes, int, int, int, int]] = []
        self._messages: dict[int, str] = {}
        stream.write(bytes(_HEADER.size))

    def add_file(self, entry: FileEntry, section: Iterable[Buffer]) -> None:
        """Append the next data file, whose section is the concatenation of the buffers in `section`."""
        word_count = sum(map(self._write_buffer, section)) // WORD.itemsize
        if entry.message is not None:
            self._messages[len(self._entries)] = entry.message
        self._entries.append((entry.digest, entry.record_count, entry.flags, self._word_count, word_count))
        self._word_count += word_count

    def copy_file(self, index_file: IndexFile, file_index: int) -> None:
        """Append the data file that `index_file` has at `file_index`."""
        digest, record_count, flags, first_word, word_count = index_file.entries[file_index].tolist()
        section = index_file.words[first_word : first_word + word_count]

        def iter_buffers() -> Iterator[bytes]:
            for start in range(0, word_count, _COPY_WORD_COUNT):
                yield section[start : start + _COPY_WORD_COUNT].tobytes()
                index_file.mapping.madvise(mmap.MADV_DONTNEED)  # keeps resident memory flat

        entry = FileEntry(digest, record_count, flags, index_file.messages.get(file_index))
        self.add_file(entry, iter_buffers())

    def write_trailer(self) -> None:
        """Complete the index, and flush it to the disk."""
        self._write_buffer(np.array(self._entries, FILE_ENTRY).tobytes())
        message_bytes = self._write_buffer(json.dumps(self._messages).encode())
        sizes = (self._word_count, len(self._entries), message_bytes)
        self._stream.seek(0)
        self._stream.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, self._checksum, *sizes))
        self._stream.flush()
        os.fsync(self._stream.fileno())

    def _write_buffer(self, buffer: Buffer) -> int:
        self._checksum = zlib.crc32(buffer, self._checksum)
        return self._stream.write(buffer)


def read_index_file(path: str) -> IndexFile:
    """Verify the index at `path`, and map it into memory.

    Raises:
        InvalidIndexError: The file is not a complete index of this format version.
        OSError: The file cannot be read.
    """
    with open(path, "rb") as stream:
        header = stream.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise InvalidIndexError("it has no valid header")
        _, version, checksum, word_count, file_count, message_bytes = _HEADER.unpack(header)
        if version != FORMAT_VERSION:
            raise InvalidIndexError(f"its format version is {version}, not {FORMAT_VERSION}")
        table_offset = _HEADER.size + word_count * WORD.itemsize
        table_bytes = file_count * FILE_ENTRY.itemsize
        if os.fstat(stream.fileno()).st_size != table_offset + table_bytes + message_bytes:
            raise InvalidIndexError("its size differs from the size in its header")
        if _compute_checksum(stream) != checksum:
            raise InvalidIndexError("its checksum is wrong")
        stream.seek(table_offset)
        entries = np.frombuffer(stream.read(table_bytes), FILE_ENTRY)
        _validate_entries(entries, word_count)
        messages = _parse_messages(stream.read(), file_count)
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        descriptor = None
        if len(mapping) > _MAX_RESIDENT_BYTES:
            descriptor = os.dup(stream.fileno())
            weakref.finalize(mapping, os.close, descriptor).atexit = False
    words = np.frombuffer(mapping, WORD, word_count, _HEADER.size)
    return IndexFile(mapping, words, entries, messages, descriptor)


def _compute_checksum(stream: BinaryIO) -> int:
    """Return the CRC-32 of the rest of `stream`. Reading it through a mapping would make it all resident."""
    checksum = 0
    while buffer := stream.read(_CHECKSUM_BUFFER_BYTES):
        checksum = zlib.crc32(buffer, checksum)
    return checksum


def _validate_entries(entries: NDArray[np.void], total_word_count: int) -> None:
    next_word = 0
    for _, record_count, flags, first_word, word_count in entries.tolist():
        if not 0 <= record_count <= _MAX_RECORD_COUNT or flags & ~(HAS_OFFSETS | HAS_SCATTERED_RECORDS):
            raise InvalidIndexError("its file table has an invalid entry")
        if first_word != next_word or (flags & HAS_OFFSETS and word_count < record_count * ROW_WORD_COUNT):
            raise InvalidIndexError("its file table has an invalid section")
        next_word += word_count
    if next_word != total_word_count:
        raise InvalidIndexError("its file table does not cover its sections")


def _parse_messages(data: bytes, file_count: int) -> dict[int, str]:
    try:
        messages = {int(key): message for key, message in json.loads(data).items()}
    except ValueError, AttributeError, RecursionError:
        raise InvalidIndexError("its messages are not a JSON object with integer keys") from None
    if not all(0 <= key < file_count and isinstance(message, str) for key, message in messages.items()):
        raise InvalidIndexError("it has an invalid message")
    return messages
