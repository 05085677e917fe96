from benchmarks.tables import make_document_table, make_table_workload

ROWS_PER_FILE = 60_000


def write_file(path):
    import pyarrow.csv

    pyarrow.csv.write_csv(make_document_table(ROWS_PER_FILE), path)


def build_source(paths):
    import stages as st

    return st.csv(paths, {"id": "int64", "label": "int64", "time": "int64"})


def read_table(path):
    import pyarrow.csv

    return pyarrow.csv.read_csv(path)


description = "CSV: three numbers and 500 bytes of quoted text in a row."
workload = make_table_workload(
    description, ROWS_PER_FILE, write_file, build_source, read_table, "csv", speedup=2
)
