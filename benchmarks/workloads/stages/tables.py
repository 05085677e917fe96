"""Table sources and stages. Their baselines call pyarrow for each batch or on the whole table."""

from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import stages as st
from benchmarks.workloads.stages.common import FEATURES, LABELS, register_baseline

BATCH_STAGE = st.batch(64)
TABLE = pa.table({"score": FEATURES[:, 0].copy(), "label": LABELS})
NULLABLE_TABLE = TABLE.set_column(0, "score", pa.array(FEATURES[:, 0].copy(), mask=LABELS == 0))
PREDICATE = pc.field("label") > 0


def slice_batches(table):
    for start in range(0, len(table), 64):
        rows = table.slice(start, 64)
        yield {name: rows[name].to_numpy().copy() for name in rows.column_names}


@register_baseline("table", "two columns", lambda: st.table(TABLE) | BATCH_STAGE)
def read_table():
    return slice_batches(TABLE)


@cache
def write_arrow_file():
    path = str(Path("rows.arrow").absolute())
    with pa.ipc.new_file(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=1000)
    return path


@register_baseline("arrow", "two columns", lambda: st.arrow(write_arrow_file()) | BATCH_STAGE)
def read_arrow_file():
    return slice_batches(pa.ipc.open_file(pa.memory_map(write_arrow_file())).read_all())


@register_baseline(
    "fill_null", "two columns", lambda: st.table(NULLABLE_TABLE) | st.fill_null(0) | BATCH_STAGE
)
def fill_table():
    return slice_batches(NULLABLE_TABLE.set_column(0, "score", NULLABLE_TABLE["score"].fill_null(0)))


@register_baseline(
    "filter(expression)", "two columns", lambda: st.table(TABLE) | st.filter(PREDICATE) | BATCH_STAGE
)
def filter_table():
    return slice_batches(TABLE.filter(PREDICATE))
