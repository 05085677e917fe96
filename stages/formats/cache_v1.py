"""Whether text files split into the same records as in release 0.1.0, which wrote disk cache format version 1."""

import re
from contextlib import closing

from stages.formats.base import BLOCK_BYTES
from stages.formats.input_file import InputFile
from stages.formats.text import has_cr_line_endings, iter_line_buffers
from stages.storage.listing import Listing

_LONE_CR = re.compile(rb"\r[^\n]")


def has_same_line_breaks(listing: Listing, tsv_quote: str | None = None) -> bool:
    """Return whether release 0.1.0 found the same line breaks in the files of `listing`.

    That release split lines at a CR without an LF, and joined the TSV rows between two unpaired `tsv_quote`s.
    """
    try:
        for index in range(len(listing.paths)):
            with (
                listing.open_file(index, BLOCK_BYTES) as raw,
                closing(InputFile(raw, listing.get_name(index), None, {})) as file,
            ):
                if not has_cr_line_endings(file) and _has_ambiguous_line_break(file, tsv_quote):
                    return False
    except Exception:  # rebuilding the cache reports an unreadable file, with its position and `on_error`
        return False
    return True


def _has_ambiguous_line_break(file: InputFile, quote: str | None) -> bool:
    for buffer in iter_line_buffers(file, 0, splits_at_cr=False):
        if _LONE_CR.search(buffer):
            return True
        if quote and any(line.count(quote.encode()) % 2 for line in buffer.split(b"\n")):
            return True
    return False
