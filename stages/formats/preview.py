"""Reading the start of a file source outside an epoch, to infer its column types."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from pipeline.extension import Samples
from stages.formats.base import BLOCK_BYTES, Format, find_corrupt_record
from stages.formats.input_file import InputFile
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning

_MAX_FILE_COUNT = 16
_MAX_ROW_COUNT = 1024


def read_first_file[T](
    listing: Listing, partitioning: Partitioning, read: Callable[[InputFile], T]
) -> T | None:
    """Return `read(file)` for the first file for which it succeeds, or None."""
    for file_index in range(min(len(listing.paths), _MAX_FILE_COUNT)):
        name = listing.get_name(file_index)
        partition_values = partitioning.get_values(listing.paths[file_index])
        with (
            suppress(Exception),  # an epoch reports the error, with its position and subject to `on_error`
            listing.open_file(file_index, BLOCK_BYTES) as raw_file,
            closing(InputFile(raw_file, name, listing.get_local_path(file_index), partition_values)) as file,
        ):
            return read(file)
    return None


def preview_table(format: Format, listing: Listing, partitioning: Partitioning) -> Samples:
    """Return the first samples of `listing`, or none if `format` is not a table or no file is readable."""
    if not format.is_table:
        return []
    return read_first_file(listing, partitioning, partial(_read_first_samples, format)) or []


def _read_first_samples(format: Format, file: InputFile) -> Samples:
    """Return samples from the first block of `file`. Raise if it is corrupt or there is none."""
    records = next(format.read_blocks(file, ())).records
    if corrupt_record := find_corrupt_record(records):
        raise corrupt_record.error
    return format.load_records(records) or list(map(format.load_record, records[:_MAX_ROW_COUNT]))
