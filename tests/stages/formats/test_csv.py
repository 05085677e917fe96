import csv
import gzip
import io
import random
import re
from functools import partial

import numpy as np
import pytest

import stages as st
from stages.formats.base import BLOCK_BYTES
from stages.formats.csv import header
from tests.support.case_counts import choose_count
from tests.support.execution import run_epoch, run_until_error, to_builtin
from tests.support.tabular import (
    COMPRESSORS,
    assert_resumes_at_every_step,
    read_skipping_errors,
    to_strict_comparable,
    write_file,
)

EXPECTED_ROWS = [{"id": "007", "name": "NA"}, {"id": "null", "name": "Zoë"}]
DIALECT_CASES = {
    "plain": ("id,name\n007,NA\nnull,Zoë\n", {}),
    "Excel": ("\ufeffid;name\r\n007;NA\r\n;\r\nnull;Zoë\r\n;\r\n", {}),
    "tabs": ("id\tname\r007\tNA\rnull\tZoë", {}),
    "quoted": ('\ufeff"id"|"name"\n"007"|"NA"\n"null"|"Zoë"', {}),
    "blank rows": ("\n \nid,name\n\n007,NA\n \t\nnull,Zoë\n\n", {}),
    "spaces": ('"id", "name"\n007, NA\nnull,  "Zoë"\n', {}),
    "title": ('A 5" title\n\nid;name\n007;NA\nnull;Zoë\n', {"skip_rows": 1}),
    "no header": ("\ufeff007,NA\nnull,Zoë\n", {"names": ["id", "name"]}),
    "renamed": ("a,a\n007,NA\nnull,Zoë\n", {"names": ["id", "name"], "skip_rows": 1}),
    "selected columns": ("name,a,a,id,\nNA,,,007,\nZoë,,,null,\n", {"columns": ["id", "name"]}),
    "trailing delimiters": ("id,name,\n007,NA,\nnull,Zoë,\n", {}),
    "trailing delimiters in rows": ("id;name\r\n007;NA;;\r\nnull;Zoë;;\r\n", {}),
    "trailing delimiter in header": ("id,name,\n007,NA\nnull,Zoë\n", {}),
    "trailing delimiters, no header": ("007|NA|\nnull|Zoë|\n", {"names": ["id", "name"]}),
    "Excel delimiter row": ("sep=:\r\nid:name\r\n007:NA\r\nnull:Zoë\r\n", {}),
    "letter case": ("ID,Name\n007,NA\nnull,Zoë\n", {"columns": ["id", "name"]}),
    "doubled CR": ("id,name\r\r\n007,NA\r\r\nnull,Zoë\r\r\n", {}),
    "colons": ("id:name\n007:NA\nnull:Zoë\n", {"delimiter": ":"}),
    "Windows": ("id,name\n007,NA\nnull,Zoë\n".encode("cp1252"), {"encoding": "cp1252"}),
}
INVALID_HEADERS = {
    "Report\n2020\nid;name\n1;a\n": "skip_rows=",
    "Report,,\nid,name,x\n1,a,b\n": "skip_rows=",
    "id,id\n1,2\n": "2 columns named 'id'",
    "id,,name\n1,2,3\n": "no name",
    "id,name;x\n1,2;3\n": "delimiter=",
    'id,"name\n1,2\n': "never closed",
    "," * 100_000 + "a": "limit of 100,000",
}


@pytest.mark.parametrize(("content", "options"), DIALECT_CASES.values(), ids=DIALECT_CASES)
def test_csv_common_dialect_yields_expected_rows(tmp_path, content, options):
    assert run_epoch(st.csv(write_file(tmp_path, content), **options)) == EXPECTED_ROWS


@pytest.mark.parametrize(("content", "message"), INVALID_HEADERS.items(), ids=range(len(INVALID_HEADERS)))
def test_csv_ambiguous_header_raises_with_path(tmp_path, content, message):
    path = write_file(tmp_path, content)
    rows, error = run_until_error(st.csv(path))
    assert not rows
    assert message in str(error)
    assert str(path) in str(error)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("", {}, []),
        ("a,b", {}, []),
        ('a,b\nx\ry,"z\r"\n\x1b\r,1\r2\n', {}, [{"a": "x\ry", "b": "z\r"}, {"a": "\x1b\r", "b": "1\r2"}]),
        ("a\r\nx\ry\r\n", {}, [{"a": "x\ry"}]),
        ('a,b\r1,"x\ny"\r', {}, [{"a": "1", "b": "x\ny"}]),
        ('a,b\nC:\\x\\,"say \\"hi\\", \\\\"\n', {}, [{"a": "C:\\x\\", "b": 'say "hi", \\'}]),
        ('a,b\n"C:\\x\\","\\\\"\n', {}, [{"a": "C:\\x\\", "b": "\\\\"}]),
        ("a,b\nx\\,y,\\N\n", {}, [{"a": "x,y", "b": "\\N"}]),
        ('a,b\n"x\\\\,y",1\n', {"escape": "backslash"}, [{"a": "x\\,y", "b": "1"}]),
        ('a\tb\n1\t"x\ny"\n', {}, [{"a": "1", "b": "x\ny"}]),
        ('a\tb\n1\t"x\n\ty"\n', {"escape": "double"}, [{"a": "1", "b": "x\n\ty"}]),
        ("a,A\n1,2\n", {"types": {"A": int}}, [{"a": "1", "A": 2}]),
        (",a\n0, x \n", {}, [{"": "0", "a": " x "}]),
        ("a,b\n,\n\n", {"keep_empty": True}, [{"a": "", "b": ""}]),
        ('a\n""\n\na\n', {}, [{"a": ""}, {"a": "a"}]),
        ('a\tb\n"x\ty"\n', {"quote": None}, [{"a": '"x', "b": 'y"'}]),
        ('a,b\n5" disk,"x\r\n\ny"\n', {}, [{"a": '5" disk', "b": "x\r\n\ny"}]),
        ("a, b\n1, 2\n", {"skip_spaces": False}, [{"a": "1", "b": " 2"}]),
        ('a, b\n1, "x,  y"\n', {}, [{"a": "1", "b": "x,  y"}]),
        ("a;b\n1,5;1,5\n", {"types": {"a": float}, "decimal": ","}, [{"a": 1.5, "b": "1,5"}]),
    ],
)
def test_csv_edge_case_yields_expected_rows(tmp_path, content, options, expected):
    assert run_epoch(st.csv(write_file(tmp_path, content), **options)) == expected


@pytest.mark.parametrize(
    ("malformed_row", "message"),
    [
        (b"1", "found 1"),
        (b"1,a,", "found 3"),
        (b'1,"a,b",c', "found 3"),
        (b'1,"open', "never closed"),
        (b'1,"a"b', "text follows"),
        (b"1,\xeb", "encoding="),
        (b"n,s", "duplicates the header"),
        (b"x,a", "column 'n' has 'x'"),
    ],
)
@pytest.mark.parametrize("next_row", [b"2,b", b'2,"b"'])
def test_csv_malformed_row_skips_only_that_row(tmp_path, malformed_row, message, next_row):
    path = write_file(tmp_path, b'n,s\n0,"a\nb"\n\n%b\n%b\n3,c\n' % (malformed_row, next_row))
    rows, [error] = read_skipping_errors(st.csv, path, types={"n": int})
    assert [row["n"] for row in rows] == [0, 2, 3]
    assert f"row 4 of {path}" in error
    assert message in error


def test_csv_unclosed_quote_raises_at_row_size_limit(tmp_path):
    path = write_file(
        tmp_path, gzip.compress(b'a,b\n1,2\n3,"') + gzip.compress((b"x" * 1023 + b"\n") * 1024) * 500
    )
    rows, error = run_until_error(st.csv(path))
    assert len(rows) == 1
    assert "row 3 exceeds the limit of 64 MiB" in str(error)


@pytest.mark.parametrize(
    ("dtype", "valid_cells", "expected", "invalid_cells"),
    [
        (
            "int64",
            ["9007199254740993", " +7 ", "007", "7.0", "\N{MINUS SIGN}7"],
            [2**53 + 1, 7, 7, 7, -7],
            ["1.5", "1.000", "NA", str(2**63), "+-1"],
        ),
        ("int8", ["-128"], [-128], ["128", "0xFF", "1_0"]),
        ("uint64", [str(2**64 - 1)], [2**64 - 1], ["-1"]),
        ("float32", ["0.5", "-inf"], [0.5, -np.inf], ["1e39", '"1,5"', "$1"]),
        ("float16", ["0.5"], [0.5], ["70000"]),
        ("bool", ["TRUE", "0"], [True, False], ["2", "yes"]),
        (
            "datetime64[D]",
            ["2020-02-01", "2020/2/1", "1 Feb 2020", "01-FEB-2020", '"February 1, 2020"'],
            [np.datetime64("2020-02-01")] * 5,
            ["01/02/2020", "30 Feb 2020", "1 Foo 2020", "2020-02-30"],
        ),
    ],
)
def test_csv_typed_column_parses_exactly_or_raises(tmp_path, dtype, valid_cells, expected, invalid_cells):
    path = write_file(
        tmp_path, "v,s\n" + "".join(f"{cell},s\n" for cell in [*valid_cells, "", *invalid_cells])
    )
    rows, errors = read_skipping_errors(st.csv, path, types={"v": dtype})
    assert [row["v"] for row in rows] == [*expected, None]
    assert st.collate(rows[:-1])["v"].dtype == dtype
    for cell, error in zip(invalid_cells, errors, strict=True):
        assert f"column 'v' has {cell.strip('"')!r}" in error


def test_csv_missing_typed_column_raises_with_name(tmp_path):
    assert "no column 'c'" in str(run_until_error(st.csv(write_file(tmp_path, "a,b\n1,2\n"), {"c": int}))[1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"types": ["a"]},
        {"types": {"a": complex}},
        {"types": {"a": int}, "columns": ["b"]},
        {"columns": "a"},
        {"names": ["a", "a"]},
        {"delimiter": ", "},
        {"delimiter": '"'},
        {"skip_rows": -1},
        {"escape": "\\"},
    ],
    ids=str,
)
def test_csv_invalid_arguments_raise_at_construction(tmp_path, arguments):
    with pytest.raises((TypeError, ValueError), match=r"must"):
        st.csv(write_file(tmp_path, ""), **arguments)


def make_random_cell(rng):
    return "".join(
        rng.choices(['"', ",", "\n", "\r", "\r\n", " ", "a", "é", "\ufeff", "\\"], k=rng.randint(0, 5))
    )


def test_csv_written_by_stdlib_round_trips(tmp_path):
    rng = random.Random(0)
    text = io.StringIO()
    rows = [
        [make_random_cell(rng), f"{n:0{BLOCK_BYTES // 10_000}}", make_random_cell(rng)] for n in range(12_000)
    ]
    csv.writer(text).writerows([["a", "b", "c"], *rows])
    assert [list(row.values()) for row in run_epoch(st.csv(write_file(tmp_path, text.getvalue())))] == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("escape", "quoting"), [("backslash", csv.QUOTE_ALL), ("backslash_all", csv.QUOTE_NONE)], ids=str
)
def test_csv_written_with_escapechar_round_trips(tmp_path, escape, quoting):
    rng = random.Random(2)
    rows = [
        [make_random_cell(rng), f"{n:0{BLOCK_BYTES // 1000}}", make_random_cell(rng)] for n in range(1200)
    ]
    text = io.StringIO()
    csv.writer(text, escapechar="\\", doublequote=False, quoting=quoting).writerows([["a", "b", "c"], *rows])
    path = write_file(tmp_path, text.getvalue())
    for options in ({}, {"escape": escape}):
        assert [list(row.values()) for row in run_epoch(st.csv(path, **options))] == rows


@pytest.mark.parametrize("delimiter", ["\t", "|"])
@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r"])
def test_csv_stray_quotes_across_rows_raise_with_quote_hint(tmp_path, delimiter, terminator):
    rows = [["id", "text"], ["1", '"Go'], ["2", "on"], ["3", 'now"'], ["4", "end"]]
    path = write_file(tmp_path, "".join(delimiter.join(row) + terminator for row in rows))
    assert "quote=None" in str(run_until_error(st.csv(path))[1])
    assert [list(row.values()) for row in run_epoch(st.csv(path, quote=None))] == rows[1:]


def test_csv_value_in_trailing_cell_skips_only_that_row(tmp_path):
    rows, [error] = read_skipping_errors(st.csv, write_file(tmp_path, "a,b,\n1,2,\n3,4,5\n6,7,\n"))
    assert rows == [{"a": "1", "b": "2"}, {"a": "6", "b": "7"}]
    assert "a value after its last column" in error


@pytest.mark.slow
def test_csv_random_input_matches_stdlib_or_raises(tmp_path):
    rng = random.Random(1)
    valid_count = 0
    for _ in range(choose_count(70, 150)):
        text = "a,b\n1,2\n" + "".join(
            f"x{make_random_cell(rng)[:2]},{make_random_cell(rng)}\n" for _ in range(2)
        )
        # The standard library ends a row at a lone CR, so it gets a placeholder.
        lines = io.StringIO(re.sub(r"\r(?!\n)", "\v", text), newline="")
        try:
            expected = [[cell.replace("\v", "\r") for cell in row] for row in csv.reader(lines, strict=True)]
        except csv.Error:
            expected = [[]]
        else:
            expected = [row for row in expected if "".join(row).strip()]
        rows, errors = read_skipping_errors(st.csv, write_file(tmp_path, text), escape="double")
        rows = [list(row.values()) for row in rows]
        if all(len(row) == 2 for row in expected) and not errors:
            valid_count += 1
            assert [row for row in rows if "".join(row).strip()] == expected[1:], text
        else:
            assert errors, text
    assert valid_count > 10


@pytest.mark.slow
def test_csv_resumed_across_blocks_files_and_errors_yields_remaining_rows(tmp_path):
    cell = ("long" * 100 + "\n") * (BLOCK_BYTES // 3000)
    for name, compress in COMPRESSORS.items():
        rows = [f'{n},"{cell}"\r\n' for n in range(11)]
        rows[8] = f'bad,"{cell}"\r\n'
        write_file(tmp_path, compress("".join(["\ufeffn,s\r\n", *rows]).encode()), name)
    make_source = partial(st.csv, tmp_path, {"n": "int16"}, on_error=lambda error: None, max_failures=3)
    actual = to_builtin(run_epoch(make_source() | st.map(lambda row: (row["n"], row["s"] == cell))))
    assert actual == [(n, True) for n in range(11) if n != 8] * 3
    assert_resumes_at_every_step(make_source() | st.map(lambda row: row["n"]))
    actual = to_strict_comparable(run_epoch(make_source() | st.batch(30)))
    assert actual == to_strict_comparable([st.collate(run_epoch(make_source()))])


def test_csv_files_with_equal_headers_parse_the_header_once(tmp_path, monkeypatch):
    for index in range(20):
        (tmp_path / f"{index:02}.csv").write_text(f"shared,header\n{index},text\n")
    parsed_rows = []
    split_cells = header.split_cells

    def record_row(row, *arguments):
        parsed_rows.append(row)
        return split_cells(row, *arguments)

    monkeypatch.setattr(header, "split_cells", record_row)
    assert [row["shared"] for row in run_epoch(st.csv(tmp_path, concurrency=1))] == list(map(str, range(20)))
    assert len(parsed_rows) == 1
