"""Chooses the size of the batches in which a row group is decoded, and the threads that decode them."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from math import ceil
from typing import TYPE_CHECKING, Literal

from stages.formats.arrow import pa
from stages.formats.arrow.arrays import has_numpy_dtype
from stages.formats.base import BLOCK_BYTES, Block
from stages.formats.input_file import InputFile
from stages.formats.parquet_file import get_max_group_bytes

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_MAX_FIRST_BATCH_ROWS = 256
_MAX_BATCH_ROWS = 2**16
# Each column of a block has a fixed cost, so the blocks of a wide table of numbers are larger.
_NUMBER_COLUMN_BLOCK_BYTES = 64 * 2**10
_MAX_NUMBER_BLOCK_BYTES = 3 * BLOCK_BYTES
_BUSY_CORE_COUNT = 2  # one decodes a narrow table, and one makes its batches
_MIN_PARALLEL_COLUMN_COUNT = 8
_MIN_PARALLEL_GROUP_BYTES = 2**20
MAX_PARALLEL_GROUP_BYTES = 3 * BLOCK_BYTES
_MAX_DECODED_AHEAD_BLOCKS = 2  # a short first block, and the rest of the row group
_FAST_CODECS = ("UNCOMPRESSED", "SNAPPY", "LZ4", "LZ4_RAW")


def choose_parallelism(
    file: InputFile, metadata: pq.FileMetaData, column_count: int, is_fixed_width: bool
) -> Literal["groups", "columns"] | None:
    """Return what several threads decode at once, or None if they would only add CPU time."""
    if not file.is_random_access:  # pyarrow reads it through a Python file
        return None
    if file.is_interleaved:  # several files are decoded at once
        return None
    core_count = os.process_cpu_count() or 1
    if core_count > _BUSY_CORE_COUNT:
        return "groups" if _has_medium_row_groups(metadata) else "columns"
    if is_fixed_width and _has_fast_codec(metadata):  # one thread keeps up with the later stages
        return None
    if column_count >= _MIN_PARALLEL_COLUMN_COUNT:
        return "columns"
    # While text becomes `str` objects, a single reading thread would wait for the GIL between blocks.
    if core_count > 1 and _has_medium_row_groups(metadata):
        return "groups"
    return None


def _has_fast_codec(metadata: pq.FileMetaData) -> bool:
    return metadata.num_row_groups == 0 or metadata.row_group(0).column(0).compression in _FAST_CODECS


def _has_medium_row_groups(metadata: pq.FileMetaData) -> bool:
    """Return whether row groups are worth a thread switch, and small enough to hold several in memory."""
    if metadata.num_row_groups < 2:
        return False
    return _MIN_PARALLEL_GROUP_BYTES <= get_max_group_bytes(metadata) <= MAX_PARALLEL_GROUP_BYTES


def decode_first_blocks(blocks: Iterator[Block]) -> Iterator[Block]:
    """Return `blocks` with the first few decoded. The count bounds memory if dictionary pages expand."""
    first_blocks = list(islice(blocks, _MAX_DECODED_AHEAD_BLOCKS))
    return chain(first_blocks, blocks)


def choose_fixed_block_rows(schema: pa.Schema, min_block_bytes: int) -> int | None:
    """Return how many rows fill a block, or None if their size depends on their values."""
    if not len(schema) or not all(map(has_numpy_dtype, schema.types)):
        return None
    row_bits = sum(arrow_type.bit_width for arrow_type in schema.types)
    block_bytes = min(max(len(schema) * _NUMBER_COLUMN_BLOCK_BYTES, BLOCK_BYTES), _MAX_NUMBER_BLOCK_BYTES)
    block_bytes = block_bytes * min_block_bytes // BLOCK_BYTES
    return int(min(1 + 8 * block_bytes // row_bits, _MAX_BATCH_ROWS))


def iter_record_batches(
    reader: pq.ParquetFile,
    group_index: int,
    columns: list[str] | None,
    fixed_block_rows: int | None,
    block_bytes: int,
    use_threads: bool,
) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches of about `fixed_block_rows`, or else of about `block_bytes`.

    In the second case the row count adapts after each batch, because the footer understates the size of
    dictionary-encoded data.
    """
    group = reader.metadata.row_group(group_index)
    if not group.num_rows:
        return
    if fixed_block_rows:
        batch_count = max(round(group.num_rows / fixed_block_rows), 1)
        batch_rows = ceil(group.num_rows / batch_count)
        yield from reader.iter_batches(batch_rows, [group_index], columns, use_threads=use_threads)
        return
    first_batch_rows = min(
        _estimate_block_rows(group.num_rows, group.total_byte_size, BLOCK_BYTES), _MAX_FIRST_BATCH_ROWS
    )
    for batch in reader.iter_batches(first_batch_rows, [group_index], columns, use_threads=use_threads):
        yield batch
        batch_rows = _estimate_block_rows(len(batch), batch.nbytes, block_bytes)
        reader.reader.set_batch_size(min(batch_rows, _MAX_BATCH_ROWS))


def _estimate_block_rows(row_count: int, nbytes: int, block_bytes: int) -> int:
    """Return how many rows fill `block_bytes`, if `row_count` rows take `nbytes`."""
    return 1 + block_bytes * row_count // max(nbytes, 1)
