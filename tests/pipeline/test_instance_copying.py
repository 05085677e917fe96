"""An instance of a plain class is copied if the stages may modify it, and otherwise keeps its identity."""

import threading
from concurrent.futures import Future

import numpy as np
import pandas as pd
import pytest

import stages as st
from pipeline import Loader, stage
from tests.pipeline.test_queue_delivery import make_closed_queue
from tests.support.execution import run_epoch, run_epochs
from tests.support.samples import Dataset, identity


class Record:
    def __init__(self, value, **attributes):
        self.value = value
        vars(self).update(attributes)

    def double_value(self):
        self.value *= 2
        return self


class SlotRecord:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Singleton(Record):
    def __copy__(self):
        return self


def double_value(record):
    record.value *= 2
    return record


async def double_value_async(record):
    return double_value(record)


@stage
async def double_values(records):
    async for record in records:
        record.value *= 2
        yield record


@pytest.mark.parametrize("make_value", [int, np.array], ids=["number", "array"])
@pytest.mark.parametrize(
    "mutating_stage",
    [
        st.map(double_value),
        st.map(lambda record: record.double_value()),
        st.map(Record.double_value, executor="thread"),
        st.filter(double_value),
        st.shuffle(2) | st.map(double_value_async),
        st.shuffle(2) | st.map(double_value),
        double_values(),
        st.batch(1, collate=lambda records: double_value(records[0])),
        st.batch(1) | st.map(lambda records: double_value(records[0])),
    ],
    ids=["map", "method", "thread", "filter", "async", "buffer", "generator", "collate", "batch"],
)
def test_instance_modified_by_stage_leaves_source_unchanged(mutating_stage, make_value):
    records = [Record(make_value(3)), Record(make_value(3))]
    epochs = run_epochs(st.source(records) | mutating_stage, 2)
    assert [[record.value for record in epoch] for epoch in epochs] == [[6, 6], [6, 6]]
    assert [record.value for record in records] == [3, 3]


def test_instance_modified_in_worker_gives_same_values_in_each_epoch():
    pipeline = st.source(Dataset(1, [SlotRecord(3)].__getitem__), executor="process") | st.map(double_value)
    assert [epoch[0].value for epoch in run_epochs(pipeline, 2, workers=1)] == [6, 6]


def test_instance_with_nested_list_leaves_source_unchanged():
    def append_token(sample):
        sample["record"].value.tokens.append(0)
        return sample["record"].value.tokens

    pipeline = st.source([{"record": Record(Record(None, tokens=[1]))}]) | st.map(append_token)
    assert run_epochs(pipeline, 2) == [[[1, 0]], [[1, 0]]]


def test_data_frame_modified_by_stage_leaves_source_unchanged():
    def double_column(frame):
        frame["x"] *= 2
        return frame["x"].tolist()

    assert run_epochs(st.source([pd.DataFrame({"x": [1]})]) | st.map(double_column), 2) == [[[2]], [[2]]]


def make_record_refiller():
    record = SlotRecord(0)

    def fill_record(number):
        record.value = number
        return record

    return fill_record


def make_array_refiller():
    buffer = np.zeros((), int)

    def fill_array(number):
        buffer[...] = number
        return Record(buffer)

    return fill_array


@pytest.mark.parametrize("make_refiller", [make_record_refiller, make_array_refiller])
@pytest.mark.parametrize(
    "make_pipeline",
    [
        lambda fill: st.source(range(6)) | st.map(fill),
        lambda fill: st.source(Dataset(6, fill)),
        lambda fill: st.source(lambda: map(fill, range(6))),
    ],
    ids=["map", "dataset", "generator"],
)
def test_instance_refilled_by_user_code_gives_distinct_samples(make_pipeline, make_refiller):
    batches = run_epoch(make_pipeline(make_refiller()) | st.batch(3))
    assert [[record.value for record in batch] for batch in batches] == [[0, 1, 2], [3, 4, 5]]


def test_instance_that_stages_only_read_keeps_its_identity():
    records = [Record(1, tokens=[1]), Record(2)]
    labels = {records[0]: "a", records[1]: "b"}
    pipeline = st.source(records) | st.map(lambda record: (record, labels[record] * record.value))
    assert run_epoch(pipeline) == [(records[0], "a"), (records[1], "bb")]


@pytest.mark.parametrize(
    "make_record",
    [lambda: Record(1, result=Future()), lambda: Record(1, done=threading.Event()), lambda: Singleton(1)],
)
def test_instance_that_is_request_or_refuses_copy_keeps_its_identity(make_record):
    record = make_record()
    assert run_epoch(st.source([record]) | st.map(double_value)) == [record]
    assert record.value == 2


def test_dataset_that_its_samples_refer_to_keeps_its_identity():
    dataset = Dataset(1, lambda _: Record(np.ones(1), dataset=dataset))
    dataset.features = np.ones(3)
    assert run_epoch(st.source(dataset))[0].dataset is dataset


def test_instance_from_queue_keeps_its_identity():
    record = Record(np.ones(1))
    with Loader(st.source(make_closed_queue([record])) | st.map(double_value)) as loader:
        assert list(loader) == [record]


def test_instance_copy_shares_large_and_cyclic_attributes():
    record = Record(np.ones(1), vocabulary=dict.fromkeys(range(20_000)))
    record.parent = Record(None, children=[record])
    [copied] = run_epoch(st.source([record]) | st.map(identity))
    assert copied.value is not record.value
    assert copied.vocabulary is record.vocabulary
    assert copied.parent is record.parent
