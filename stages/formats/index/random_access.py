"""Checking that the files of a source have random access."""

from collections.abc import Callable

from pipeline.extension import NoRandomAccessError, Op
from stages.formats.base import Format, start_record_scan
from stages.formats.index.source_index import SourceIndex
from stages.formats.input_file import InputFile
from stages.formats.preview import read_first_file
from stages.storage.listing import Listing
from stages.storage.partitions import Partitioning


def require_offsets(
    format: Format,
    listing: Listing,
    partitioning: Partitioning,
    get_index: Callable[[], SourceIndex],
    consumer: Op,
) -> None:
    """Raise NoRandomAccessError unless all files have the random access that `consumer` needs.

    The first file is checked before `get_index` is called, so that the usual mistake starts no scan.
    """

    def get_name_if_sequential(file: InputFile) -> str | None:
        if start_record_scan(format, file) is None:
            return file.name
        return None

    file_name = read_first_file(listing, partitioning, get_name_if_sequential)
    if file_name is None and not get_index().has_offsets:
        file_name = listing.get_name(get_index().find_file_without_offsets())
    if file_name is None:
        return
    requirement = consumer.kind
    advice = "Convert the files to an uncompressed tar, tfrecord, csv or jsonl"
    if consumer.kind == "shuffle":
        requirement = "shuffle()"
        advice = "Use shuffle(buffer), as in shuffle(10_000)"
    elif consumer.options.replaces_failures:
        requirement = f'on_error="replace" on {consumer.name}'
        advice = 'Pass on_error="skip"'
    raise NoRandomAccessError(
        f"{requirement} requires an indexed pipeline, but {format.kind} has no random access to {file_name}: "
        "Parquet files, compressed files and JSON arrays are read in sequence. "
        f"{advice}, or load the rows into memory and pass them to table()"
    )
