import os

import numpy as np

from benchmarks.outputs import Check, compute_checksums, is_equal_unordered
from benchmarks.targets import expect_less_memory, expect_speedup
from benchmarks.workload import Workload

FILE_COUNT = 8
ROWS_PER_FILE = 262_144
FEATURE_COUNT = 100
LABEL_COUNT = 10
SHUFFLE_BUFFER_ROWS = 65_536
BATCH_SIZE = 8192


def list_paths(sample_count):
    return [os.path.abspath(f"{index}.parquet") for index in range(max(sample_count // ROWS_PER_FILE, 1))]


def write_files():
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    columns = {"id": np.arange(ROWS_PER_FILE), "label": rng.integers(LABEL_COUNT, size=ROWS_PER_FILE)}
    for index in range(FEATURE_COUNT):
        is_null = rng.random(ROWS_PER_FILE) < 0.05
        columns[f"feature_{index}"] = pa.array(rng.random(ROWS_PER_FILE, np.float32), mask=is_null)
    first_path, *other_paths = list_paths(FILE_COUNT * ROWS_PER_FILE)
    pq.write_table(pa.table(columns), first_path, row_group_size=32_768, use_dictionary=False)
    for path in other_paths:
        os.link(first_path, path)


def compute_row_checksums(*fields):
    return compute_checksums(np.column_stack(fields))


workload = Workload(
    f"Parquet with {FEATURE_COUNT} float32 columns with 5% nulls and two int64 columns, in {FILE_COUNT} hard "
    f"links to one file: fill the nulls, drop a tenth of the rows, shuffle, and make batches of {BATCH_SIZE:,}. "
    f"Headrace has a shuffle buffer of {SHUFFLE_BUFFER_ROWS:,} rows. Polars shuffles each file in memory.",
    sample_count=FILE_COUNT * ROWS_PER_FILE,
    checks=[
        Check(
            "the same samples in any order",
            compute_row_checksums,
            is_equal_unordered,
            sample_count=ROWS_PER_FILE,
        )
    ],
    targets=[expect_speedup(1.5, "Polars"), expect_less_memory("Polars")],
    prepare_inputs=write_files,
)


@workload.register_headrace
def build_pipeline(sample_count):
    import pyarrow.compute as pc

    import stages as st

    return (
        st.parquet(list_paths(sample_count))
        | st.fill_null(0)
        | st.filter(pc.field("label") != 0)
        | st.shuffle(SHUFFLE_BUFFER_ROWS)
        | st.batch(BATCH_SIZE)
    )


@workload.register_contender("Polars")
def build_polars(sample_count):
    import polars as pl

    def iterate_epoch():
        for path in list_paths(sample_count):
            frame = pl.scan_parquet(path).fill_null(0).filter(pl.col("label") != 0).collect()
            for batch in frame.sample(fraction=1, shuffle=True).iter_slices(BATCH_SIZE):
                yield {column.name: column.to_numpy() for column in batch.get_columns()}

    return iterate_epoch
