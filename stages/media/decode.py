"""The base op of `decode_image`, `decode_audio` and `decode_video`."""

import os
from collections.abc import Buffer, Callable, Sequence
from typing import Any

from pipeline.extension import (
    FieldName,
    Op,
    OptionKeywords,
    Options,
    RowKernel,
    SampleContext,
    SampleOp,
    Trait,
)
from stages.media.fetch import FetchedUrl, FetchOp
from stages.media.field import MediaKind, unwrap_file_record
from stages.sources.files import FilesOp
from stages.storage.remote.retry import make_retry_policy
from stages.storage.remote.urls import is_url, redact_url
from stages.transforms.map import check_field


class DecodeOp(SampleOp):
    """Decodes one field of each sample, in worker processes by default.

    A subclass sets `kind` and `media`, implements `decode`, `import_libraries`, `get_signature` and
    `get_identity`, and adds `Trait.RANDOM` if its result depends on the seed.
    """

    media: MediaKind
    traits = SampleOp.traits | Trait.OFFLOADABLE | Trait.PREFERS_PROCESSES

    def __init__(self, field: FieldName | None, options: OptionKeywords) -> None:
        self.options = Options(**options)
        self.field = check_field(field)
        self._retry_policy = make_retry_policy(options)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        # The fork server unpickles the op, so its workers share the imported libraries.
        self.import_libraries()

    def import_libraries(self) -> None:
        """Import the optional libraries that `decode` uses."""
        raise NotImplementedError

    def decode(self, source: Any, seed: int) -> object:
        """Decode `source`: a local path, the bytes of a file, or any other value that the field holds.

        `seed` has 64 bits. Raise ValueError for an invalid file: the caller adds the path or URL to it.
        """
        raise NotImplementedError

    def lower(self, earlier_ops: Sequence[Op]) -> tuple[Op, ...]:
        listings = [op.listing for op in earlier_ops if isinstance(op, FilesOp) and op.listing.is_remote]
        if not listings:
            return (self,)
        return FetchOp(self.name, listings, self.media, self.field, self._retry_policy), self

    def make_kernel(self, context: SampleContext) -> RowKernel:
        def decode_value(value: object) -> object:
            return apply_decoder(self.decode, value, context.get_seed())

        return RowKernel(self.media.make_mapper(decode_value, self.field))


def apply_decoder[Result, *Arguments](
    decode: Callable[[Any, *Arguments], Result], value: object, *arguments: *Arguments
) -> Result:
    """Call `decode` with the path or content of the field value `value`, and add its path to a ValueError."""
    value = unwrap_file_record(value)
    if not isinstance(value, (str, os.PathLike)):
        return decode(value, *arguments)
    source: object = value
    if isinstance(value, str) and is_url(value):
        source = _get_fetched_content(value)
    try:
        return decode(source, *arguments)
    except ValueError as error:
        raise ValueError(f"{os.fsdecode(value)}: {error}") from error.__cause__


def to_path_or_bytes(source: object) -> str | bytes:
    """Return `source` as a local path, which a decoder can open and seek in, or as the bytes of a file."""
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if isinstance(source, Buffer) and memoryview(source).format == "B":
        return bytes(source)
    raise TypeError(f"expected a path or bytes, got {type(source).__name__}")


def _get_fetched_content(url: str) -> bytes:
    if not isinstance(url, FetchedUrl):
        raise ValueError(
            f"{redact_url(url)} is a URL that no files() or image_folder() of this pipeline listed: "
            "fetch its bytes in a map() before this stage"
        )
    if isinstance(url.content, Exception):
        raise url.content
    return url.content
