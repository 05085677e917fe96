import numpy as np

from benchmarks.tables import make_sentences, make_table_workload

ROWS_PER_FILE = 128_000


def write_file(path):
    with open(path, "w") as file:
        file.writelines(f"{line}\n" for line in make_sentences(np.random.default_rng(0), ROWS_PER_FILE, 36))


def build_source(paths):
    import stages as st

    return st.lines(paths)


def read_table(path):
    from pyarrow import csv

    return csv.read_csv(path, csv.ReadOptions(column_names=["text"]), csv.ParseOptions(quote_char=False))


description = "Lines of 250 bytes."
workload = make_table_workload(
    description, ROWS_PER_FILE, write_file, build_source, read_table, "text", chunksize=2**20
)
