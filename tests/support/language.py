"""A writer of Megatron-LM datasets, and reference models of best-fit packing and `group_by`."""

import itertools
import struct
from pathlib import Path

import numpy as np

MEGATRON_DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_megatron_pair(prefix, documents, dtype="int32", *, is_multimodal=False):
    """Write `prefix`.bin and `prefix`.idx. Each of `documents` is a list of sequences of tokens."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    offsets = list(itertools.accumulate((sequence.nbytes for sequence in sequences), initial=0))[:-1]
    bounds = list(itertools.accumulate(map(len, documents), initial=0))
    count = len(sequences)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_DTYPE_CODES[dtype], count, len(bounds))
    index += struct.pack(f"<{count}i{count}q{len(bounds)}q", *map(len, sequences), *offsets, *bounds)
    if is_multimodal:
        index += bytes(count)
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))


def pack_best_fit(samples, length, window):
    """Yield the samples of each row."""
    rows = []  # lists of (index, sample), oldest first

    def count_free_tokens(row):
        return length - sum(len(sample) for _, sample in row)

    def close_row(row):
        rows[:] = [other for other in rows if other is not row]
        return [sample for _, sample in row]

    for index, sample in enumerate(samples):
        fitting_rows = [row for row in rows if count_free_tokens(row) >= len(sample)]
        if not fitting_rows:
            if len(rows) == window:
                is_expired = index - rows[0][0][0] > 16 * sum(map(len, rows))
                yield close_row(rows[0] if is_expired else min(rows, key=count_free_tokens))
            rows.append([])
            fitting_rows = rows[-1:]
        best_row = min(fitting_rows, key=count_free_tokens)
        best_row.append((index, sample))
        if not count_free_tokens(best_row):
            yield close_row(best_row)
    yield from (
        close_row(row) for row in sorted(rows, key=count_free_tokens) if count_free_tokens(row) < length
    )


def group_samples(samples, get_key, size):
    groups = {}
    for sample in samples:
        key = get_key(sample)
        groups.setdefault(key, []).append(sample)
        if len(groups[key]) == size:
            yield groups.pop(key)
    yield from groups.values()
