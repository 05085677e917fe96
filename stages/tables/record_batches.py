"""Random access to the rows of Arrow record batches."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from pipeline.extension import IntArray
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import make_index_array
from stages.formats.arrow.table import ArrowTable
from stages.formats.arrow.types import normalize_schema, replace_view_columns


class RecordBatches:
    """The rows of `batches`, numbered consecutively. The batches' schemas equal `schema`."""

    def __init__(self, schema: pa.Schema, batches: Sequence[pa.RecordBatch]) -> None:
        self._output_schema = normalize_schema(schema)
        self._needs_cast = self._output_schema.types != schema.types
        self._batches = [replace_view_columns(batch) for batch in batches if batch.num_rows]
        self._start_positions = np.cumsum([0, *map(len, self._batches)])

    def __len__(self) -> int:
        return int(self._start_positions[-1])

    def read_rows(self, positions: IntArray) -> ArrowTable:
        """Return the rows at `positions`, in that order."""
        if not len(positions):
            return ArrowTable(self._output_schema.empty_table())
        # `Table.take` on all batches would first concatenate each text or list column.
        batch_indices = self._start_positions.searchsorted(positions, "right") - 1
        order = batch_indices.argsort(kind="stable")
        batch_indices = batch_indices[order]
        row_indices = positions[order] - self._start_positions[batch_indices]
        run_bounds = [0, *(np.flatnonzero(np.diff(batch_indices)) + 1).tolist(), len(positions)]
        parts = [
            _take_rows(self._batches[batch_indices[start]], row_indices[start:stop])
            for start, stop in pairwise(run_bounds)
        ]
        table = pa.Table.from_batches(parts)
        if self._needs_cast:
            table = table.cast(self._output_schema)
        if np.any(order[1:] < order[:-1]):
            table = table.take(make_index_array(order.argsort()))
        return ArrowTable(table)

    def compute_digest(self) -> str:
        """Return a hash of the column names, types and values."""
        digest = blake2b(self._output_schema.serialize(), digest_size=16)
        for batch in self._batches:
            digest.update(batch.cast(self._output_schema).serialize())
        return digest.hexdigest()


def _take_rows(batch: pa.RecordBatch, row_indices: IntArray) -> pa.RecordBatch:
    if len(row_indices) == 1 or np.all(np.diff(row_indices) == 1):
        return batch.slice(row_indices[0], len(row_indices))
    return batch.take(make_index_array(row_indices))
