from benchmarks.tables import make_document_table, make_table_workload

ROWS_PER_FILE = 64_000


def write_file(path):
    import pyarrow.parquet as pq

    pq.write_table(make_document_table(ROWS_PER_FILE), path, row_group_size=16_000)


def build_source(paths):
    import stages as st

    return st.parquet(paths)


def read_table(path):
    import pyarrow.parquet as pq

    return pq.ParquetFile(path).read()


description = "Parquet with Snappy: three numbers and 500 bytes of text in a row."
workload = make_table_workload(
    description, ROWS_PER_FILE, write_file, build_source, read_table, "parquet", speedup=1.3, batch_size=4096
)
