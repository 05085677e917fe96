import json

import pytest

import stages as st
from stages.formats.base import BLOCK_BYTES
from tests.support.execution import run_epoch, run_until_error
from tests.support.tabular import (
    COMPRESSORS,
    assert_resumes_at_every_step,
    read_skipping_errors,
    to_strict_comparable,
    write_file,
)


def make_line(**overrides):
    fields = {"n": "7", "x": "0.1", "ok": "true", "ids": "[1, 2]", "in": '{"a": "b"}', "s": f'"{"s" * 4000}"'}
    return "{" + ", ".join(f'"{name}": {text}' for name, text in (fields | overrides).items() if text) + "}"


def surround_with_valid_lines(line):
    """Surround `line` with enough uniform lines that the reader tries the pyarrow fast path."""
    return [*[make_line()] * 40, line, *[make_line()] * 40]


VALID_OVERRIDES = [
    *(
        {"n": n}
        for n in ["9007199254740993", "9" * 30, str(2**63), "-0", "1.0", "1e2", "null", "", '"7"', "true"]
    ),
    *({"x": x} for x in ["3", "3.0", "-0.0", "NaN", "-Infinity", "1e999", "5e-324", "0.30000000000000004"]),
    *({"s": s} for s in [r'"\ud800"', r'"\udc00"', r'"\ud83d\ude00\u0000"', '"2020-01-01"', '"\u2028"', "5"]),
    *({"ids": ids} for ids in ["[]", "[1, null]", "[1.5]", "[[1]]", "3"]),
    *({"in": inner} for inner in ["{}", '{"a": "b", "c": 1}', '{"a": "b", "a": "c"}', "null"]),
    {"ok": "1"},
    {"more": "null"},
    {},
]
INVALID_LINES = [
    *(make_line(n=n) for n in ["01", "+1", "1,", "9" * 5000]),
    *(make_line(x=x) for x in ["Inf", ".5", "-NaN"]),
    make_line(s='"a\tb"'),
    make_line() + make_line(),
    make_line() + "\0" + make_line(),
    make_line()[:-9],
    make_line(ids="[" * 100 + "]" * 100),
    make_line(ids="[" * 200_000),
]


@pytest.mark.parametrize("overrides", VALID_OVERRIDES, ids=str)
def test_jsonl_valid_line_matches_stdlib(tmp_path, overrides):
    lines = surround_with_valid_lines(make_line(**overrides))
    # This line has no float and fills the sampled MiB, so no integer is converted.
    paths = [write_file(tmp_path, f'"{"s" * 2**20}"', "first"), write_file(tmp_path, "\n".join(lines) + "\n")]
    rows = run_epoch(st.jsonl(paths))[1:]
    assert to_strict_comparable(rows) == to_strict_comparable(list(map(json.loads, lines)))


@pytest.mark.parametrize("padding_length", [0, 2**17], ids=["stdlib", "pyarrow"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("3", 3.0), ("-0", 0.0), ("-0.0", -0.0), (str(2**53 + 1), 2**53 + 1), ("true", True)],
)
def test_jsonl_integer_in_float_field_becomes_exact_float(tmp_path, padding_length, text, expected):
    padding = "s" * padding_length
    template = '{"x": @, "in": {"list": [@]}, "n": 1, "s": "' + padding + '"}\n'
    write_file(tmp_path, "".join(template.replace("@", value) for value in ["2", "4.5", text]), "0")
    write_file(tmp_path, template.replace("@", "7") * 3, "1")
    expected_rows = [
        {"x": x, "in": {"list": [x]}, "n": 1, "s": padding} for x in [2.0, 4.5, expected, *[7.0] * 3]
    ]
    assert to_strict_comparable(run_epoch(st.jsonl(tmp_path))) == to_strict_comparable(expected_rows)


def test_jsonl_float_field_has_one_dtype_on_every_rank(tmp_path):
    write_file(tmp_path, '{"x": 1}\n{"x": 3}\n', "0")
    write_file(tmp_path, '{"x": 0.5}\n{"x": 2}\n', "1")
    for rank in range(2):
        pipeline = st.jsonl(tmp_path, executor="process") | st.shard(rank, 2) | st.batch(1)
        assert {batch["x"].dtype.name for batch in run_epoch(pipeline)} == {"float64"}


def test_jsonl_lone_cr_in_lf_file_is_whitespace(tmp_path):
    assert run_epoch(st.jsonl(write_file(tmp_path, '{"a":\r1}\r\r\n2\n'))) == [{"a": 1}, 2]


@pytest.mark.parametrize("invalid_line", INVALID_LINES, ids=range(len(INVALID_LINES)))
def test_jsonl_invalid_line_skips_only_that_line(tmp_path, invalid_line):
    path = write_file(tmp_path, "\n".join(surround_with_valid_lines(invalid_line)) + "\n")
    rows, [error] = read_skipping_errors(st.jsonl, path)
    assert rows == [json.loads(make_line())] * 80
    assert f"line 41 of {path}" in error
    assert len(run_until_error(st.jsonl(path))[0]) == 40


def test_jsonl_split_and_joined_lines_are_all_errors(tmp_path):
    path = write_file(
        tmp_path,
        "\n".join(surround_with_valid_lines(make_line().replace(" {", "\n{") + "\n" + make_line() * 2))
        + "\n",
    )
    rows, errors = read_skipping_errors(st.jsonl, path)
    assert (len(rows), len(errors)) == (80, 3)


def test_jsonl_blank_lines_are_skipped_but_numbered(tmp_path):
    rows, error = run_until_error(
        st.jsonl(write_file(tmp_path, '\ufeff {"a": 1} \r\n\r\n \t\n"text"\nnull\n[1]\n{'))
    )
    assert rows == [{"a": 1}, "text", None, [1]]
    assert "line 7 of" in str(error)


def test_jsonl_nesting_over_limit_raises(tmp_path):
    nested_line = "[" * 100 + "1" + "]" * 100
    rows, error = run_until_error(
        st.jsonl(write_file(tmp_path, f"{nested_line}\n[{nested_line}]\n")) | st.map(str, executor="process")
    )
    assert rows == [nested_line]
    assert "limit of 100 levels" in str(error)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("record_count", [0, 1, 3])
def test_jsonl_array_file_yields_elements(tmp_path, indent, record_count):
    records = [{"n": n, "s": 'é],"\n', "in": [{}]} for n in range(record_count)]
    text = json.dumps(records, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    assert run_epoch(st.jsonl(write_file(tmp_path, f"\ufeff{text}\n"))) == records


@pytest.mark.slow
def test_jsonl_array_file_resumes_across_blocks(tmp_path):
    records = [{"n": n, "s": "é" * (BLOCK_BYTES // 6)} for n in range(7)]
    path = write_file(
        tmp_path, COMPRESSORS["zstd"](json.dumps(records, indent=1, ensure_ascii=False).encode())
    )
    assert run_epoch(st.jsonl(path)) == records
    assert_resumes_at_every_step(st.jsonl(path) | st.map(lambda row: row["n"]))


@pytest.mark.parametrize(
    ("ending", "message"),
    [(', {"a"', "truncated"), (",", "truncated"), (', {"a": 1} {}]', "malformed"), ("] 5", "more data")],
)
def test_jsonl_malformed_array_file_raises_after_valid_elements(tmp_path, ending, message):
    rows, error = run_until_error(st.jsonl(write_file(tmp_path, '[{"a": 1}' + ending)))
    assert rows == [{"a": 1}]
    assert message in str(error)


def test_jsonl_array_on_each_line_yields_arrays(tmp_path):
    assert run_epoch(st.jsonl(write_file(tmp_path, '[{"a": 1}]\n[{"a": 2}]'))) == [[{"a": 1}], [{"a": 2}]]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inline", "process"])
def test_jsonl_batched_equals_collated_rows_and_resumes(tmp_path, executor):
    lines = [make_line(n=str(n), x=f"{n}.5") for n in range(900)]
    lines[400] = make_line(n="400", x="3.0")
    for file_index, compress in enumerate(COMPRESSORS.values()):
        write_file(tmp_path, compress("\n".join(lines[300 * file_index :][:300]).encode()), str(file_index))
    pipeline = st.jsonl(tmp_path, executor=executor) | st.batch(70)
    expected = [st.collate(map(json.loads, lines[start : start + 70])) for start in range(0, 900, 70)]
    assert to_strict_comparable(run_epoch(pipeline)) == to_strict_comparable(expected)
    if executor == "inline":
        assert_resumes_at_every_step(pipeline)


@pytest.mark.slow
def test_jsonl_multiple_blocks_keep_line_numbers_and_resume(tmp_path):
    text = f'"{"s" * (BLOCK_BYTES // 4)}"'
    lines = [make_line(n=str(n), s=text) for n in range(16)]
    lines[9] = make_line(n="01", s=text)
    path = write_file(tmp_path, "\ufeff" + "\n".join(lines) + "\n")
    rows, [error] = read_skipping_errors(st.jsonl, path)
    assert [row["n"] for row in rows] == [n for n in range(16) if n != 9]
    assert f"line 10 of {path}" in error
    assert_resumes_at_every_step(
        st.jsonl(path, on_error="skip", max_failures=1) | st.map(lambda row: row["n"])
    )
