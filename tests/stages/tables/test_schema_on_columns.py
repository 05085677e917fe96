"""`schema` gives the same results on columns and on rows."""

import pyarrow as pa
import pytest

import stages as st
from pipeline import Loader, StageError
from stages.formats.arrow.table import ArrowTable
from tests.support.samples import identity

SOURCE = st.table(pa.table({"id": [1, 2, 300], "point": [[1, 2], [3, 4], [5, 6]], "text": ["a", "b", "c"]}))
FIELDS = {"text": str, "point": ("float32", (None,)), "id": ("int16", ())}


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("last_stage", [st.batch(2), st.batch(2, pad=0), st.shuffle(2), st.map(identity)])
def test_schema_on_columns_matches_rows_and_converts_no_table_row(as_tuple, last_stage, monkeypatch):
    stage = st.schema(FIELDS, as_tuple)
    expected = list(Loader(SOURCE | st.map(identity) | stage | last_stage, seed=0))
    monkeypatch.delattr(ArrowTable, "__iter__")
    # `skip(0)` takes the stage number of `map`, so that the shuffle has the same seed.
    assert repr(list(Loader(SOURCE | st.skip(0) | stage | last_stage, seed=0))) == repr(expected)


def test_schema_on_columns_with_overflow_raises_for_that_sample():
    with pytest.raises(StageError, match=r"sample 2.*the value 300, which int8"):
        list(Loader(SOURCE | st.schema(FIELDS | {"id": "int8"})))
