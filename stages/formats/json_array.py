"""Reading a file that is one JSON array, by converting each element to a line of JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain

from stages.formats.base import BLOCK_BYTES
from stages.formats.input_file import InputFile
from stages.formats.lines import LineBuffer
from stages.formats.text import MAX_LINE_BYTES

_SNIFF_BYTES = 4 * 2**10
_ARRAY_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_RECORDS_START = re.compile(rb"\s*[{\]]")
_LINE_ENDING = re.compile(rb"[\r\n]")
_SEPARATOR = re.compile(r"[ \t\r\n]*([,\]])")
_NON_WHITESPACE = re.compile(r"[^ \t\r\n]|\Z")
_ERROR_CONTEXT_CHARS = 40
# Undecodable bytes pass through, so that they fail only their own element.
_DECODE_ERRORS = "surrogateescape"
_raw_decode = json.JSONDecoder().raw_decode


def find_array_start(file: InputFile) -> int | None:
    """Return the offset after the opening bracket if `file` is one array, or None if it is JSON Lines."""
    head = file.read_head(_SNIFF_BYTES)
    bracket = _ARRAY_START.match(head)
    if not bracket:
        return None
    start = bracket.end()
    if not _RECORDS_START.match(head, start) and not _LINE_ENDING.match(head, start):
        return None
    head = file.read_head(BLOCK_BYTES)
    if not _LINE_ENDING.search(head, start):
        head = file.read_head(MAX_LINE_BYTES)
    line_ending = _LINE_ENDING.search(head, start)
    if not line_ending or not head[line_ending.end() :].strip():
        return start
    try:
        json.loads(head[start - 1 : line_ending.start()].decode("latin-1"))
    except ValueError, RecursionError:
        return start
    return None  # the first of several lines is a complete array


def iter_element_buffers(file: InputFile, offset: int, encoding: str) -> Iterator[LineBuffer]:
    """Yield the elements from `offset` on, one per line. `offset` follows the opening bracket or a comma."""
    decoder = codecs.getincrementaldecoder(encoding)(_DECODE_ERRORS)
    text = ""
    buffers = chain(file.iter_buffers(offset, file.block_bytes), [b""])
    for buffer in buffers:
        text += decoder.decode(buffer, final=not buffer)
        elements, end, is_closed = _split_elements(text)
        if elements:
            yield LineBuffer(offset, "\n".join([*elements, ""]).encode(encoding, _DECODE_ERRORS))
        offset += len(text[:end].encode(encoding, _DECODE_ERRORS))
        text = text[end:]
        if is_closed:
            if text.strip() or any(map(bytes.strip, buffers)):
                raise ValueError(f"the JSON array ends at byte {offset}, but more data follows it")
            return
        if len(text) > MAX_LINE_BYTES:
            break
    raise ValueError(
        f"the JSON array is truncated or malformed, or an element exceeds {MAX_LINE_BYTES // 2**20} MiB, "
        f"after byte {offset}, near {text.lstrip()[:_ERROR_CONTEXT_CHARS]!r}"
    )


def _split_elements(text: str) -> tuple[list[str], int, bool]:
    """Return the complete elements that start `text`, the index after them, and whether the array ends."""
    elements: list[str] = []
    end = 0
    while first_character := _NON_WHITESPACE.search(text, end):
        if first_character[0] == "]":
            return elements, first_character.end(), True
        try:
            _, element_end = _raw_decode(text, first_character.start())
        except ValueError, RecursionError:
            break
        separator = _SEPARATOR.match(text, element_end)
        if not separator:
            break
        # In valid JSON, a line ending is always whitespace between tokens.
        elements.append(text[first_character.start() : element_end].replace("\n", "").replace("\r", ""))
        end = separator.end()
        if separator[1] == "]":
            return elements, end, True
    return elements, end, False
