import numpy as np
import pytest

import stages as st
from tests.support.execution import run_epoch, run_until_error

FIELDS = {"x": ("float32", (None, 2)), "y": ("int16", (1,))}
X = np.array([[0.1, 2]], "float32")
Y = np.array([3], "int16")


@pytest.mark.parametrize("sample", [([[0.1, 2]], 3), {"y": [3.0], "x": np.array([[0.1, 2]])}, (X, Y)])
@pytest.mark.parametrize(("as_tuple", "expected"), [(False, {"x": X, "y": Y}), (True, (X, Y))])
def test_schema_tuple_or_dict_sample_is_named_cast_and_ordered(sample, as_tuple, expected):
    assert repr(run_epoch(st.source([sample]) | st.schema(FIELDS, as_tuple=as_tuple))) == repr([expected])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", 2**63 - 1), ("uint64", 2**64 - 1), ("uint8", 255.0), ("float32", float("inf")), ("bool", 1)],
)
def test_schema_boundary_value_is_preserved(dtype, value):
    ((actual,),) = run_epoch(st.source([(value,)]) | st.schema({"v": (dtype, ())}, as_tuple=True))
    assert (actual.dtype, actual.shape, actual.item()) == (dtype, (), value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", np.int8(-1)),
        ("uint64", np.int64(-1)),
        ("int64", np.uint64(2**63)),
        ("int64", 2**70),
        ("int64", 2.0**63),
        ("int32", 1.5),
        ("int32", float("nan")),
        ("float32", 1e39),
        ("float16", 70_000),
        ("float32", 1j),
        ("float32", "1"),
        ("float32", None),
        ("bool", 2),
    ],
)
def test_schema_lossy_cast_raises(dtype, value):
    items, error = run_until_error(st.source([(0,), (value,)]) | st.schema({"amount": (dtype, ())}))
    assert (len(items), error.stage, error.where) == (1, "schema", "sample 1")
    assert "amount" in str(error)


@pytest.mark.parametrize(
    ("sample", "message_parts"),
    [
        ((np.zeros((4, 3)), 1), ["x", "(4, 3)", "2)"]),
        ((np.zeros(2), 1), ["x", "(2,)"]),
        ((X, [1, 2]), ["y", "(2,)", "(1,)"]),
        (([[1, 2], [3]], 1), ["x"]),
        ({"x": X}, ["y"]),
        ({"x": X, "y": Y, "extra": 1}, ["extra"]),
        ((X, Y, 1), ["2", "3"]),
    ],
)
def test_schema_wrong_shape_or_field_raises_with_details(sample, message_parts):
    _, error = run_until_error(st.source([sample]) | st.schema(FIELDS))
    assert all(part in str(error.__cause__) for part in message_parts), error


def test_schema_after_batch_includes_batch_axis():
    batches = st.arrays(x=np.zeros((3, 2))) | st.batch(2)
    assert [batch["x"].shape for batch in run_epoch(batches | st.schema({"x": ("int8", (None, 2))}))] == [
        (2, 2),
        (1, 2),
    ]
    assert run_until_error(batches | st.schema({"x": ("int8", (2,))}))[0] == []
