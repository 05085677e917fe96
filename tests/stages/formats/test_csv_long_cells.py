import csv
import io
import random

import numpy as np
import pytest

import stages as st
from stages.formats.csv.dialect import Dialect
from stages.formats.csv.long_cells import split_rows_with_long_cells
from stages.formats.csv.rows import RowBuffer
from tests.support.execution import run_epoch, run_until_error
from tests.support.tabular import write_file

LONG_CELL = b"x" * 500


def encode_row(cells, quoting, line_ending):
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode() + line_ending


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("splits_at_cr", [False, True])
def test_split_long_cells_random_rows_round_trip(line_ending, quoting, splits_at_cr):
    rng = random.Random(0)
    characters = ['"', ",", "\n", "\r", " ", "é", "\ufeff", "\\", "\0"]
    written_cells = []
    rows = []
    for _ in range(300):
        cells = ["".join(rng.choices(characters, k=rng.randint(0, 4))) for _ in range(4)]
        cells[rng.randrange(4)] += LONG_CELL.decode()
        written_cells.append(cells)
        rows.append(encode_row(cells, quoting, line_ending))
    data = b"".join(rows)
    dialect = Dialect(b",", b'"', splits_at_cr=splits_at_cr)
    scan = dialect.scan_rows(data, is_final=True)
    buffer = RowBuffer(0, 1, data, np.append(0, scan.row_ends), [], scan.cell_syntax)
    columns = split_rows_with_long_cells(buffer, np.arange(10, 290), dialect, 4, [3, 0, 1])
    expected = [[cells[index] for cells in written_cells[10:290]] for index in (3, 0, 1)]
    assert [column.to_pylist() for column in columns] == expected


@pytest.mark.parametrize(
    ("bad_rows", "message"),
    [(b"1\n1,2,3\n", "found 1"), (b"1,2,3\n1\n", "found 3"), (b"1,\xff\n", "encoding")],
)
def test_csv_malformed_rows_among_long_rows_are_reported_or_skipped(tmp_path, bad_rows, message):
    valid_rows = b"7,%b\n" % LONG_CELL * 1000
    path = write_file(tmp_path, b"id,text\n" + valid_rows + bad_rows + valid_rows)
    samples, error = run_until_error(st.csv(path))
    assert len(samples) == 1000
    assert "row 1002" in str(error)
    assert message in str(error)
    assert (
        run_epoch(st.csv(path, on_error="skip", max_failures=2))
        == [{"id": "7", "text": LONG_CELL.decode()}] * 2000
    )


def test_csv_long_rows_with_empty_typed_column_give_none(tmp_path):
    path = write_file(tmp_path, b"id,text\n" + b",%b\n" % LONG_CELL * 200)
    assert run_epoch(st.csv(path, {"id": "int64"})) == [{"id": None, "text": LONG_CELL.decode()}] * 200


@pytest.mark.parametrize("blank_row", [b"\n", b",\n", b" \r\n"])
def test_csv_blank_rows_among_long_rows_are_skipped(tmp_path, blank_row):
    rows = b'7,"%b"\n' % LONG_CELL * 200
    path = write_file(tmp_path, b"id,text\n" + blank_row + rows + blank_row + rows + blank_row)
    assert run_epoch(st.csv(path)) == [{"id": "7", "text": LONG_CELL.decode()}] * 400


@pytest.mark.parametrize("has_long_cells_first", [False, True])
def test_csv_cell_length_that_changes_within_buffer_gives_all_rows(tmp_path, has_long_cells_first):
    texts = ["a,\n" + "é" * 300] * 2000 + ["b,"] * 8000
    if not has_long_cells_first:
        texts.reverse()
    rows = b"".join(encode_row([7, text], csv.QUOTE_MINIMAL, b"\n") for text in texts)
    path = write_file(tmp_path, b"id,text\n" + rows)
    assert run_epoch(st.csv(path)) == [{"id": "7", "text": text} for text in texts]
