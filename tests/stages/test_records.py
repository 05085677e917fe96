"""Batches of flat dicts with many fields, which have their own collation path."""

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from pipeline.extension import Ownership
from stages.collation.streaming import collate_rows

SAMPLE_COUNT = 30
BATCH_SIZE = 8


def make_record(index):
    record = {"name": f"row {index}", "label": index - 5, "is_valid": index % 3 == 0, "raw": b"%d" % index}
    return record | {f"feature{number}": index / (number + 1) for number in range(20)} | {"tag": "last"}


def refill_one_dict(records):
    shared = {}
    for record in records:
        shared.clear()
        shared.update(record)
        yield shared


def assert_matches_collate(records):
    ends = [*range(BATCH_SIZE, SAMPLE_COUNT, BATCH_SIZE), SAMPLE_COUNT]
    batches = list(collate_rows(refill_one_dict(records), ends, np.empty, Ownership.USER))
    for start, batch in zip(range(0, SAMPLE_COUNT, BATCH_SIZE), batches, strict=True):
        expected = st.collate(records[start : start + BATCH_SIZE])
        assert list(batch) == list(expected)
        for name, values in batch.items():
            assert type(values) is type(expected[name])
            np.testing.assert_array_equal(values, expected[name], strict=True)
            if isinstance(values, np.ndarray):
                assert values.flags.c_contiguous
                assert values.flags.writeable


@pytest.mark.parametrize("changes", [{}, {"feature3": 7}, {"label": 0.5}, {"name": None}], ids=str)
@pytest.mark.parametrize("row", [0, 1, 20])
def test_records_with_changed_value_type_match_collate(changes, row):
    records = list(map(make_record, range(SAMPLE_COUNT)))
    records[row] |= changes
    assert_matches_collate(records)


@pytest.mark.parametrize("value", ["text", 1.5])
def test_records_of_one_type_match_collate(value):
    assert_matches_collate([dict.fromkeys(range(20), value * index) for index in range(SAMPLE_COUNT)])


def test_records_with_reordered_keys_are_matched_by_key():
    records = list(map(make_record, range(SAMPLE_COUNT)))
    records[3] = dict(reversed(records[3].items()))
    assert_matches_collate(records)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"label": 2**70}, "int64"), ({"extra": 1}, "fields"), ({"label": True}, "dtype")],
)
def test_records_with_invalid_sample_yield_earlier_batches_and_raise(changes, message):
    records = list(map(make_record, range(2000)))
    records[1500] |= changes
    batches = []
    with Loader(st.source(records) | st.batch(10)) as loader, pytest.raises(StageError, match=message):
        batches.extend(loader)
    assert len(batches) == 150
