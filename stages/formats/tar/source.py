"""The public `tar` function and its `Format`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Unpack

import numpy as np

from pipeline.extension import IntArray, Pipeline, Samples
from stages.formats.base import (
    Block,
    Cursor,
    Format,
    RecordCount,
    RecordParser,
    RecordRanges,
    make_error_block,
)
from stages.formats.extents import EXTENT_BLOCK_BYTES, MIN_EXTENT_BYTES, Extent, ExtentFactory, read_extent
from stages.formats.forward_reader import ForwardReader
from stages.formats.input_file import InputFile
from stages.formats.scan import FileKeywords, make_file_source
from stages.formats.tar.hash_set import HashSet
from stages.formats.tar.random_access import count_runs, parse_sample, scan_samples
from stages.formats.tar.records import Record, RecordEntry, describe_repeated_key, iter_records
from stages.formats.tar.renaming import Renaming, rename_fields, validate_renaming
from stages.formats.tar.scattering import find_incomplete_offsets
from stages.stage_function import stage_function
from stages.storage.paths import Pattern

# A resumed shard is reread from up to this far back, so that duplicates of recent keys are still detected.
_CURSOR_INTERVAL_BYTES = 64 * 2**20
_TAR_BLOCK_BYTES = 2**20  # header parsing dominates, so larger blocks gain nothing


@stage_function
def tar(
    pattern: Pattern,
    *,
    rename: Mapping[str, str | Sequence[str]] | None = None,
    **options: Unpack[FileKeywords],
) -> Pipeline[dict[str, Any]]:
    """Read WebDataset shards. A sample is `{"__key__": str, extension: bytes, ...}`.

    Adjacent members form one sample if their names are equal up to the first dot of the base name. That
    prefix is the key, and the rest, in lower case, is the extension. Directories, hidden files, names with
    no extension and `__meta__` entries are skipped. In an indexed shard, a sample's members may be apart.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. Files may be compressed.
        rename: The extensions of each field, such as `{"image": ("jpg", "png")}`. The first of them that a
            sample has gets the field's name. Other members keep their extensions.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for random access.

    Raises:
        FileNotFoundError: `pattern` matches no file.
        TypeError: `rename` is not a dict of strings or of sequences of strings.
        ValueError: `rename` lists an extension twice or with a leading dot, or no extension for a field.
        StageError: During iteration, a shard is truncated or corrupt, or has a link, a sparse member, a
            duplicate name or key, or a sample over 1 GiB.

    Example:
        >>> import io, tarfile, tempfile
        >>> import stages as st
        >>> from pipeline import Loader
        >>> member = tarfile.TarInfo("cat.txt")
        >>> member.size = 4
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with tarfile.open(f"{directory}/train-0.tar", "w") as archive:
        ...         archive.addfile(member, io.BytesIO(b"meow"))
        ...     list(Loader(st.tar(f"{directory}/train-*.tar", rename={"caption": ("txt", "text")})))
        [{'__key__': 'cat', 'caption': b'meow'}]
    """
    return make_file_source(TarFormat(validate_renaming(rename)), pattern, **options)


class TarFormat(Format):
    """A record is a sample whose large members may still be extents: byte ranges that are not yet read."""

    kind = "tar"
    has_load_step = True
    index_depends_on_settings = False

    def __init__(self, renaming: Renaming = ()) -> None:
        self._renaming = renaming

    def get_settings(self) -> dict[str, object]:
        if not self._renaming:
            return {}  # stored checkpoints and cache keys have no entry for the default
        return {"rename": {field: list(extensions) for field, extensions in self._renaming}}

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        (cursor_offset,) = cursor or (0,)
        key_hashes = HashSet()
        reader = ForwardReader(file, cursor_offset)
        extent_factory = ExtentFactory(file) if file.is_random_access else None
        incomplete_offsets = None
        for entries in _group_entries(iter_records(reader, extent_factory), file.is_random_access):
            offsets, records, sizes, error_messages = map(list, zip(*entries, strict=True))
            if offsets[0] >= cursor_offset + _CURSOR_INTERVAL_BYTES:
                cursor_offset = offsets[0]
            cursor = (cursor_offset,)
            if incomplete_offsets is None:
                incomplete_offsets = find_incomplete_offsets(file, records)
            if incomplete_offsets:
                for index, offset in enumerate(offsets):
                    if offset in incomplete_offsets:
                        error_messages[index] = describe_repeated_key(records[index]["__key__"], "later")
            for index in key_hashes.add_hashes(np.array([hash(record["__key__"]) for record in records])):
                error_messages[index] = describe_repeated_key(records[index]["__key__"])
            error_indices = [index for index, message in enumerate(error_messages) if message]
            start = 0
            for end in [*error_indices, len(entries)]:
                if start < end:
                    yield Block(
                        cursor, records[start:end], np.array(offsets[start:end]), sum(sizes[start:end])
                    )
                if end < len(entries):
                    yield make_error_block(cursor, offsets[end], ValueError(error_messages[end]))
                start = end + 1

    def load_record(self, record: Record) -> Record:
        sample = {
            name: read_extent(value)[0] if type(value) is Extent else value for name, value in record.items()
        }
        if self._renaming:
            return rename_fields(sample, self._renaming)
        return sample

    def load_records(self, records: Samples) -> Samples | None:
        values = chain.from_iterable(map(dict.values, records))
        if Extent in set(map(type, values)):
            return None  # load one at a time, so that each is still in the CPU cache when it is decoded
        return self._rename_samples(records)

    def count_records(self, file: InputFile) -> RecordCount:
        return count_runs(file)

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges]:
        return scan_samples(file)

    def make_record_parser(self, file: InputFile) -> RecordParser:
        return self._parse_samples

    def _parse_samples(self, records: list[list[bytes]], positions: IntArray) -> Samples:
        return self._rename_samples(list(map(parse_sample, records)))

    def _rename_samples(self, samples: Samples) -> Samples:
        if not self._renaming:
            return samples
        return [rename_fields(sample, self._renaming) for sample in samples]


def _group_entries(entries: Iterator[RecordEntry], uses_extents: bool) -> Iterator[list[RecordEntry]]:
    """Yield lists of about one block's worth of entries. If `entries` raises, yield the earlier ones first."""
    # Extents take no memory, so a block of them may refer to `EXTENT_BLOCK_BYTES`.
    large_record_divisor = EXTENT_BLOCK_BYTES // _TAR_BLOCK_BYTES if uses_extents else 1
    group: list[RecordEntry] = []
    group_bytes = 0
    try:
        for entry in entries:
            group.append(entry)
            _, _, nbytes, _ = entry
            if nbytes >= MIN_EXTENT_BYTES:
                nbytes //= large_record_divisor
            group_bytes += nbytes
            if group_bytes >= _TAR_BLOCK_BYTES:
                yield group
                group = []
                group_bytes = 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
