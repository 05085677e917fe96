"""`table`: the rows of a data frame or an Arrow table."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pipeline.extension import (
    ChunkKernel,
    Pipeline,
    ResultOwnership,
    SampleContext,
    Samples,
    Trait,
    require_optional,
)
from stages.sources.indexed import IndexedSampleOp
from stages.stage_function import stage_function

if TYPE_CHECKING:
    from stages.tables.record_batches import RecordBatches

_UNNAMED_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ArrowStreamExportable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


@stage_function
def table(data: ArrowStreamExportable) -> Pipeline[dict[str, Any]]:
    """Read each row of an in-memory table as a dict, with random access.

    Values are converted as by `parquet`: each column keeps its dtype, and a null is None. pandas exports
    NaN as a null. A named pandas index becomes a column, and an unnamed one is omitted.

    Args:
        data: An object with `__arrow_c_stream__`, such as a pyarrow table, a pandas or Polars data
            frame, or a DuckDB relation. It is read once, by this call. Numeric columns may share its
            memory, so do not modify it in place afterwards.

    Raises:
        ModuleNotFoundError: pyarrow, from the `tables` extra, is not installed.
        TypeError: `data` is not a table.
        ValueError: `data` has no columns, or several with the same name.

    Example:
        >>> import pyarrow as pa
        >>> import stages as st
        >>> from pipeline import Loader
        >>> list(Loader(st.table(pa.table({"id": [1, 2], "text": ["a", "b"]})) | st.batch(2)))
        [{'id': array([1, 2]), 'text': ['a', 'b']}]
    """
    require_optional("pyarrow", "tables")
    # These modules import pyarrow.
    from stages.formats.arrow import pa
    from stages.tables.record_batches import RecordBatches

    type_message = (
        f"data must be a table with __arrow_c_stream__, such as a data frame, not {type(data).__name__}"
    )
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(type_message)
    stream = pa.chunked_array(data)
    if not pa.types.is_struct(stream.type):
        raise TypeError(type_message)
    rows = pa.Table.from_arrays(stream.flatten(), stream.type.names)
    rows = rows.drop_columns(list(filter(_UNNAMED_PANDAS_INDEX.fullmatch, rows.column_names)))
    if max(Counter(rows.column_names).values(), default=0) != 1:
        raise ValueError(
            f"data must have at least one column and no duplicate names, not {rows.column_names}"
        )
    # With one record batch, reading any rows takes one `take`, and pickling repeats no shared buffers.
    return Pipeline(TableOp(RecordBatches(rows.schema, rows.combine_chunks().to_batches())))


class TableOp(IndexedSampleOp):
    kind = "table"
    traits = IndexedSampleOp.traits | Trait.RUNS_WITH_NEXT_STAGE
    result_ownership = ResultOwnership.AS_INPUT  # rows and batches never refer to Arrow's memory

    def __init__(self, batches: RecordBatches) -> None:
        self._batches = batches

    def count_samples(self) -> int:
        return len(self._batches)

    def get_identity(self) -> object:
        return self._batches.compute_digest()

    def preview_samples(self) -> Samples:
        return self._batches.read_rows(np.empty(0, np.int64))

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._batches.read_rows)
