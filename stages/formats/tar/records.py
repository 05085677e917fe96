"""Groups adjacent tar members into WebDataset records."""

from collections.abc import Iterator

from stages.formats.base import MAX_RECORD_BYTES
from stages.formats.extents import MIN_EXTENT_BYTES, Extent, ExtentFactory
from stages.formats.tar.members import HEADER_BYTES, ArchiveReader, iter_members

type Record = dict[str, str | bytes | Extent]
# (offset, record, nbytes, error message or ""). A plain tuple is faster to create than a NamedTuple.
type RecordEntry = tuple[int, Record, int, str]


def iter_records(
    reader: ArchiveReader, extent_factory: ExtentFactory | None, stop_offset: int | None = None
) -> Iterator[RecordEntry]:
    """Yield each record once a member with another `__key__`, or the end of the archive, completes it.

    With `extent_factory`, large members are not read. The members end at `stop_offset`, if it is given.
    """
    record: Record = {}
    record_key = None
    record_offset = 0
    record_bytes = 0
    error_message = ""
    for offset, content_offset, name, dot_index, size, is_link in iter_members(reader, stop_offset):
        key = name[:dot_index]
        if key != record_key:
            if record:
                yield record_offset, record, record_bytes, error_message
            record = {"__key__": key}
            record_key = key
            record_offset = offset
            record_bytes = 0
            error_message = ""
        record_bytes += HEADER_BYTES + size
        if record_bytes > MAX_RECORD_BYTES:
            raise make_size_error(name, offset, size)
        extension = name[dot_index + 1 :].lower()
        if extension in record:
            error_message = f"the name {name!r} occurs twice in this shard (extensions are case-insensitive)"
        elif is_link:
            error_message = f"{name!r} is a link and has no content: use tar --dereference --hard-dereference"
        elif size >= MIN_EXTENT_BYTES and extent_factory:
            record[extension] = extent_factory.create_extent(content_offset, size)
        else:
            record[extension] = reader.read(size)
    if record:
        yield record_offset, record, record_bytes, error_message


def make_size_error(name: str, offset: int, size: int) -> ValueError:
    """Return the error for the member with which a sample exceeds `MAX_RECORD_BYTES`."""
    return ValueError(
        f"{name!r} at byte {offset} declares {size:,} bytes, and a sample's limit is "
        f"{MAX_RECORD_BYTES // 2**30} GiB"
    )


def describe_repeated_key(key: object, direction: str = "earlier") -> str:
    return (
        f"the key {key!r} occurs {direction} in this shard: a sample's members must have unique names, and be "
        "adjacent unless the shard is uncompressed and has index=True (create it with tar --sort=name)"
    )
