import json

from benchmarks.tables import make_document_table, make_table_workload

ROWS_PER_FILE = 56_000


def write_file(path):
    with open(path, "w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in make_document_table(ROWS_PER_FILE).to_pylist())


def build_source(paths):
    import stages as st

    return st.jsonl(paths)


def read_table(path):
    import pyarrow.json

    return pyarrow.json.read_json(path)


description = "JSON Lines: three numbers and 500 bytes of text in a row."
workload = make_table_workload(
    description, ROWS_PER_FILE, write_file, build_source, read_table, "json", speedup=2
)
