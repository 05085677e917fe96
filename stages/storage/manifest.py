"""The record of a source's files in a checkpoint, which names the differences to a later listing.

Its size is bounded. A short list is stored in full. A long one is stored as an invertible Bloom lookup table
(IBLT): each file is XORed into three cells, so XORing two tables leaves only the files that differ, and about
150 of those can be recovered.
"""

import json
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from hashlib import blake2b
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.extension import IntArray

MANIFEST_VERSION = 1
_MAX_LISTED_FILE_COUNT = 4096
_MAX_LIST_BYTES = 12_000  # after compression
_SUBTABLE_COUNT = 3
_SUBTABLE_CELLS = 64
# A cell has the hash of an entry, a checksum of that hash, and the end of the entry.
_HASH_BYTES = 8
_TEXT_BYTES = 48
_CELL_WORDS = (2 * _HASH_BYTES + _TEXT_BYTES) // 8
_BLOCK_ENTRIES = 65536

type Manifest = dict[str, Any]
type _Words = NDArray[np.uint64]


class FileEntry(NamedTuple):
    name: str
    size: int | None  # None if the source's samples don't depend on it


class ManifestDifference(NamedTuple):
    """How the current files differ from a manifest's. A file whose size has changed is in both lists."""

    added_indices: list[int]
    missing_entries: list[FileEntry]
    is_complete: bool  # False if there are too many differences to recover them all


def make_manifest(names: Sequence[str], sizes: Sequence[int | None]) -> Manifest:
    """Return the manifest of the files `names`, which must have no credentials."""
    directory = _find_directory(names)
    entries = _make_entries(names, sizes, directory)
    manifest = {"version": MANIFEST_VERSION, "directory": directory, "count": len(names)}
    if len(entries) <= _MAX_LISTED_FILE_COUNT:
        compressed = zlib.compress(json.dumps(entries).encode())
        if len(compressed) <= _MAX_LIST_BYTES:
            return manifest | {"list": b64encode(compressed).decode()}
    table, _ = _build_table(entries)
    return manifest | {"table": b64encode(zlib.compress(table.astype("<u8").tobytes())).decode()}


def compare_manifest(
    manifest: Manifest, names: Sequence[str], sizes: Sequence[int | None]
) -> ManifestDifference:
    """Return how the files `names` differ from those of `manifest`, whose directory may have been moved."""
    compare_entries = _compare_list if "list" in manifest else _compare_table
    differences = []
    for directory in dict.fromkeys([manifest["directory"], _find_directory(names)]):
        entries = _make_entries(names, sizes, directory)
        added_indices, missing_entries, is_complete = compare_entries(manifest, entries)
        missing = [_parse_entry(entry, directory) for entry in missing_entries]
        differences.append(ManifestDifference(added_indices, missing, is_complete))
    return min(differences, key=lambda result: (not result.is_complete, len(result.missing_entries)))


def _find_directory(names: Sequence[str]) -> str:
    """Return the common directory of `names`, with its trailing separator."""
    prefix = min(names)
    last_name = max(names)
    while not last_name.startswith(prefix):
        prefix = prefix[:-1]
    return prefix[: max(prefix.rfind("/"), prefix.rfind(os.sep)) + 1]


def _make_entries(names: Sequence[str], sizes: Sequence[int | None], directory: str) -> list[str]:
    return [f"{name.removeprefix(directory)}\t{size}" for name, size in zip(names, sizes, strict=True)]


def _parse_entry(entry: str, directory: str) -> FileEntry:
    name, _, size = entry.rpartition("\t")
    return FileEntry(directory + name, int(size) if size.isdecimal() else None)


def _compare_list(manifest: Manifest, entries: list[str]) -> tuple[list[int], list[str], bool]:
    saved_entries = dict.fromkeys(json.loads(zlib.decompress(b64decode(manifest["list"]))))
    current_entries = set(entries)
    added_indices = [index for index, entry in enumerate(entries) if entry not in saved_entries]
    return added_indices, [entry for entry in saved_entries if entry not in current_entries], True


def _compute_checksums(hashes: _Words) -> _Words:
    """Return a function of `hashes` that is not linear under XOR, so that it identifies a cell with one entry."""
    products = hashes * np.uint64(0x9E3779B97F4A7C15)
    return (products ^ (products >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def _locate_cells(hashes: _Words, subtable: int) -> IntArray:
    offsets = (hashes >> np.uint64(16 * subtable)) % np.uint64(_SUBTABLE_CELLS)
    return offsets.astype(np.int64) + subtable * _SUBTABLE_CELLS


def _toggle_rows(table: _Words, rows: _Words) -> None:
    for subtable in range(_SUBTABLE_COUNT):
        cells = _locate_cells(rows[:, 0], subtable)
        for column in range(_CELL_WORDS):
            np.bitwise_xor.at(table[:, column], cells, rows[:, column])


def _build_table(entries: list[str]) -> tuple[_Words, _Words]:
    """Return the IBLT of `entries`, and the hash of each."""
    table = np.zeros((_SUBTABLE_COUNT * _SUBTABLE_CELLS, _CELL_WORDS), np.uint64)
    hash_blocks = []
    for block in batched(map(os.fsencode, entries), _BLOCK_ENTRIES, strict=False):
        digests = b"".join([blake2b(entry, digest_size=_HASH_BYTES).digest() for entry in block])
        hashes = np.frombuffer(digests, "<u8").astype(np.uint64)
        texts = np.array([entry[-_TEXT_BYTES:] for entry in block], f"S{_TEXT_BYTES}")
        words = texts.view("<u8").reshape(len(block), -1)
        _toggle_rows(table, np.column_stack([hashes, _compute_checksums(hashes), words]))
        hash_blocks.append(hashes)
    return table, np.concatenate(hash_blocks)


def _compare_table(manifest: Manifest, entries: list[str]) -> tuple[list[int], list[str], bool]:
    table, hashes = _build_table(entries)
    table ^= np.frombuffer(zlib.decompress(b64decode(manifest["table"])), "<u8").reshape(table.shape)
    total_hash = np.bitwise_xor.reduce(table[:_SUBTABLE_CELLS, 0], keepdims=True)
    if added_run := _find_run(hashes, len(entries) - manifest["count"], total_hash):
        return added_run, [], True
    rows = _peel_table(table)
    added_indices = np.flatnonzero(np.isin(hashes, rows[:, 0])).tolist()
    missing_entries = [_decode_row(row) for row in rows[~np.isin(rows[:, 0], hashes)]]
    return added_indices, sorted(missing_entries), not table.any()


def _find_run(hashes: _Words, length: int, total_hash: _Words) -> list[int]:
    """Return the indices of `length` consecutive `hashes` whose XOR is `total_hash`, if there are any."""
    if length <= 0:
        return []
    prefixes = np.bitwise_xor.accumulate(np.append(np.uint64(0), hashes))
    starts = np.flatnonzero((prefixes[length:] ^ prefixes[:-length]) == total_hash)
    return [index for start in starts[:1].tolist() for index in range(start, start + length)]


def _peel_table(table: _Words) -> _Words:
    """Remove from `table`, and return, the rows that are alone in a cell, until there is no such row."""
    rows = np.empty((0, _CELL_WORDS), np.uint64)
    for _ in range(len(table)):
        is_alone = (table[:, 0] != 0) & (table[:, 1] == _compute_checksums(table[:, 0]))
        if not is_alone.any():
            break
        new_rows = np.unique(table[is_alone], axis=0)
        _toggle_rows(table, new_rows)
        rows = np.concatenate([rows, new_rows])
    return rows


def _decode_row(row: _Words) -> str:
    text = row[2:].astype("<u8").tobytes().rstrip(b"\0")
    ellipsis = "..." if len(text) == _TEXT_BYTES else ""
    return ellipsis + text.decode(errors="replace")
