"""`filter(expression)` and `fill_null` give the same results on columns and on rows."""

import json
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import stages as st
from pipeline import Loader, StageError
from stages.formats.arrow.table import ArrowTable
from tests.support.samples import identity

ROW_COUNT = 24
IDS = range(ROW_COUNT)
TABLE = pa.table(
    {
        "id": pa.array(IDS, pa.int64()),
        "score": pa.array([None if index % 3 == 0 else index / 2 for index in IDS], pa.float32()),
        "count": pa.array([None if index < 9 else index for index in IDS], pa.uint8()),
        "city": [None if index % 4 == 0 else f"city {index % 3}" for index in IDS],
        "tags": pa.array([None if index % 5 == 0 else [index, 1] for index in IDS], pa.list_(pa.int16())),
    }
)


@pytest.fixture
def path(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=10)
    return tmp_path / "a.parquet"


@pytest.fixture(params=["columns", "rows"])
def source(request, path):
    if request.param == "rows":
        return st.parquet(path) | st.map(identity)
    return st.parquet(path)


def read_ids(pipeline):
    return [int(row["id"]) for row in Loader(pipeline)]


@pytest.mark.parametrize(
    "expression",
    [
        pc.field("score") > 4,
        pc.field("score").is_null() | (pc.field("count") == 10),
        ~pc.field("city").isin(["city 1"]),
        pc.starts_with(pc.field("city"), "city 2"),
        pc.list_value_length(pc.field("tags")) == 2,
        pc.field("id") < 0,
        pc.scalar(True),
    ],
    ids=str,
)
def test_filter_with_expression_matches_pyarrow(source, expression):
    assert read_ids(source | st.filter(expression)) == TABLE.filter(expression)["id"].to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inline", "process"])
def test_filter_twice_before_row_function_keeps_seeds_and_counts(path, executor):
    def read_draws(first_predicate, second_predicate):
        draw = st.random_map(lambda row, rng: (int(row["id"]), rng.random()), executor=executor)
        source = st.parquet(path, executor=executor)
        with Loader(source | st.filter(first_predicate) | st.filter(second_predicate) | draw) as loader:
            return list(loader)

    expected = read_draws(lambda row: row["id"] > 4, lambda row: row["score"] is not None)
    assert read_draws(pc.field("id") > 4, pc.field("score").is_valid()) == expected


def test_filter_twice_resumed_at_every_step_yields_remaining_rows(source):
    pipeline = source | st.filter(pc.field("id") > 4) | st.filter(pc.field("score").is_valid())
    expected = [index for index in IDS if index > 4 and index % 3]
    loader = Loader(pipeline)
    states = [loader.state_dict() for _ in loader]
    for step, state in enumerate(states[:-1], 1):
        resumed = Loader(pipeline)
        resumed.load_state_dict(state)
        assert [row["id"] for row in resumed] == expected[step:]


def test_filter_on_rows_with_many_null_fields_uses_source_types():
    values = {"day": date(2024, 1, 1), "is_new": True, "user": {"name": "a"}, "tags": ["x"], "id": 1}
    table = pa.table({name: [None, value] for name, value in values.items()})
    expression = (
        (pc.year(pc.field("day")) == 2024)
        & pc.field("is_new")
        & (pc.field("user", "name") == "a")
        & (pc.list_value_length(pc.field("tags")) == 1)
    )
    assert read_ids(st.table(table) | st.map(identity) | st.filter(expression)) == [1]


def test_filter_on_arrays_yields_copies():
    values = np.arange(12).reshape(6, 2)
    rows = list(Loader(st.arrays(id=np.arange(6), x=values) | st.filter(pc.field("id") > 3)))
    assert [row["x"].tolist() for row in rows] == [[8, 9], [10, 11]]
    assert not np.shares_memory(rows[0]["x"], values)


def test_fill_null_and_filter_on_columns_make_no_rows(path, monkeypatch):
    monkeypatch.delattr(ArrowTable, "__iter__")
    source = st.parquet(path, columns=["id", "score"])
    batches = list(Loader(source | st.fill_null(-1) | st.filter(pc.field("score") < 0) | st.batch(8)))
    assert [batch["id"].tolist() for batch in batches] == [list(IDS[::3])]


def test_fill_null_with_number_fills_numeric_fields_and_keeps_dtypes(source):
    rows = list(Loader(source | st.fill_null(7)))
    for name, dtype in [("score", np.float32), ("count", np.uint8)]:
        assert [row[name] for row in rows] == TABLE[name].fill_null(7).to_pylist()
        assert {type(row[name]) for row in rows} == {dtype}
    assert rows[0]["city"] is None
    assert rows[0]["tags"] is None


def test_fill_null_with_dict_fills_named_fields(source):
    [row] = (source | st.fill_null({"city": "unknown", "tags": [0, 0], "score": 0.1})).peek()
    assert row["city"] == "unknown"
    assert row["tags"].tolist() == [0, 0]
    assert row["tags"].dtype == np.int16
    assert row["score"] == np.float32(0.1)
    assert row["count"] is None


def test_fill_null_with_null_type_column_uses_type_of_first_file(path):
    pq.write_table(pa.table({"score": [None], "city": [None]}), path.with_name("b.parquet"))
    *_, row = Loader(st.parquet(path.parent, columns=["score", "city"]) | st.fill_null(2))
    assert row == {"score": 2, "city": None}
    assert type(row["score"]) is np.float32


@pytest.mark.parametrize("stage", [st.prefetch(1), st.map(identity)], ids=["columns", "rows"])
def test_fill_null_on_jsonl_keeps_python_types(tmp_path, stage):
    rows = [{"x": None, "text": None}, {"x": 1.5, "text": "a"}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    first_row, _ = Loader(st.jsonl(tmp_path / "a.jsonl") | stage | st.fill_null(0))
    assert first_row == {"x": 0.0, "text": None}
    assert type(first_row["x"]) is float


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (st.filter(pc.field("scor") > 1), r"reads the column 'scor', but the columns are \['id', 'score'"),
        (st.filter(pc.field("id") + 1), "must be boolean, not int64"),
        (st.fill_null({"scor": 0}), r"a value for 'scor', but the fields are \['id', 'score'"),
        (st.fill_null(-1), "'count' has the dtype uint8, which can't represent the fill value -1"),
        (st.fill_null(0.5), "'count' has the dtype uint8, which can't represent the fill value 0.5"),
        (st.fill_null({"score": 1e300}), "'score' has the dtype float32"),
        (st.fill_null({"score": "a"}), "'score' has the dtype float32"),
        (st.fill_null({"city": 0}), "'city' has the dtype string"),
    ],
)
def test_stage_with_invalid_column_or_value_raises(source, stage, message):
    with pytest.raises(StageError, match=message):
        list(Loader(source | stage))


@pytest.mark.parametrize("stage", [st.filter(pc.field("id") > 1), st.fill_null(0)])
def test_stage_with_non_dict_samples_raises(stage):
    with pytest.raises(StageError, match="needs dict samples, not int"):
        list(Loader(st.source(range(3)) | stage))


@pytest.mark.parametrize(
    ("value", "error_type"),
    [("a", TypeError), (None, TypeError), ({0: 1}, TypeError), ({}, ValueError), ({"a": None}, ValueError)],
)
def test_fill_null_with_invalid_value_raises_at_build_time(value, error_type):
    with pytest.raises(error_type, match="value must"):
        st.fill_null(value)


def test_filter_with_column_index_raises_at_build_time():
    with pytest.raises(ValueError, match="by name, not by index"):
        st.filter(pc.field(0) > 1)


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize(
    ("ages", "batch_count"), [([None, None, 1], 0), ([1, 2, None, None], 1), ([1, 2, 3, None, None, None], 1)]
)
def test_batch_with_numeric_nulls_raises_after_earlier_batches(ages, batch_count, pad):
    batches = iter(Loader(st.table(pa.table({"age": ages})) | st.batch(2, pad=pad)))
    for _ in range(batch_count):
        assert next(batches)["age"].tolist() == [1, 2]
    with pytest.raises(StageError, match=r"'age' is None.*fill_null"):
        next(batches)


def convert_field(name, convert):
    return st.map(lambda value: None if value is None else convert(value), field=name)


@pytest.mark.parametrize(
    ("name", "convert", "value", "message"),
    [
        ("score", str, 0, "'score' is non-numeric after a function"),
        ("count", float, 0, "'count' is float64 after a function, but its nulls are treated as uint8"),
        ("score", float, {"score": 0.1}, "'score' is float64 after a function"),
        ("score", float, {"score": np.int8(0)}, "'score' is float64 after a function"),
        ("city", len, 0, "'city' is int64 after a function"),
        ("tags", np.float32, {"tags": [0, 0]}, "'tags' is an array of float32 after a function"),
    ],
)
def test_fill_null_after_type_change_raises(path, name, convert, value, message):
    with pytest.raises(StageError, match=message):
        list(Loader(st.parquet(path) | convert_field(name, convert) | st.fill_null(value)))


def test_fill_null_after_type_change_with_numpy_value_keeps_new_type(path):
    stages = convert_field("count", np.float64) | st.fill_null({"count": np.float64(0.5)})
    rows = list(Loader(st.parquet(path) | stages))
    assert rows[0]["count"] == 0.5
    assert {type(row["count"]) for row in rows} == {np.float64}


def test_fill_null_with_number_for_field_of_unknown_type_raises(path):
    renamed = st.parquet(path) | st.map(lambda row: {"town": row["city"]})
    with pytest.raises(StageError, match="'town' is None, and the source's first records"):
        (renamed | st.fill_null(0)).peek()
    assert (renamed | st.fill_null({"town": "unknown"})).peek() == [{"town": "unknown"}]
