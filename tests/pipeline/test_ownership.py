"""Sample ownership: a write by a stage or by the consumer never changes data that another part owns."""

import copy
import dataclasses

import numpy as np
import pytest

import stages as st
from pipeline import Loader, stage
from tests.support.execution import run_epoch, run_epochs, to_builtin
from tests.support.samples import LARGE_ROW_LENGTH, Dataset, identity, make_large_row


@dataclasses.dataclass
class Container:
    items: list


def mutate_sample(sample):
    sample["row"][...] = -1
    sample["nested"][0].append("x")
    sample["nested"][1].add("x")
    sample["bytes"][0] = 0
    sample["container"].items.clear()
    sample["new"] = 1
    return 1


def make_records():
    record = {"nested": ([1], {2}), "bytes": bytearray(b"ab"), "container": Container([1])}
    return [copy.deepcopy(record) | {"row": np.full(3, i)} for i in range(4)]


SOURCES = {
    "list": st.source,
    "dataset": lambda data: st.source(Dataset(len(data), data.__getitem__)),
    "generator": lambda data: st.source(lambda: iter(data)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "mutating_stage",
    [
        st.map(mutate_sample),
        st.filter(mutate_sample, executor="thread"),
        st.shuffle(2) | st.reorder(mutate_sample, 2),
        None,
    ],
    ids=["map", "filter", "reorder", "consumer"],
)
def test_sample_mutation_leaves_source_unchanged(source, mutating_stage):
    data = make_records()
    if mutating_stage:
        run_epoch(SOURCES[source](data) | mutating_stage)
    else:
        for sample in run_epoch(SOURCES[source](data)):
            mutate_sample(sample)
    assert to_builtin(data) == to_builtin(make_records())


def test_sample_mutation_in_worker_leaves_source_copy_unchanged():
    def increment_in_place(row):
        row += 1
        return row

    pipeline = st.source([np.zeros(2), np.zeros(2)], executor="process") | st.map(increment_in_place)
    assert to_builtin(run_epochs(pipeline, 2, workers=1)) == [[[1, 1], [1, 1]]] * 2


@pytest.mark.parametrize("downstream", [st.take(9), st.batch(1), st.batch(4), st.batch(2) | st.unbatch()])
@pytest.mark.parametrize("source", [st.arrays, st.source])
@pytest.mark.parametrize("writable", [True, False])
def test_delivered_item_is_writable_and_not_view_of_source(source, downstream, writable):
    data = np.ones((4, 3))
    data.flags.writeable = writable
    for item in run_epoch(source(data) | downstream):
        item[...] = 0
    assert data.all()


@pytest.mark.parametrize("pad", [None, 0])
def test_batch_mutation_leaves_list_source_unchanged(pad):
    def make_samples():
        return [{"row": np.ones(2), "words": ["a", "b"], "bytes": bytearray(b"ab")} for _ in range(2)]

    data = make_samples()
    (batch,) = run_epoch(st.source(data) | st.batch(2, pad=pad))
    batch["row"][...] = batch["bytes"][1][0] = 0
    batch["words"][0].clear()
    assert to_builtin(data) == to_builtin(make_samples())


def test_collate_mutation_leaves_source_unchanged():
    data = make_records()
    run_epoch(
        st.source(data) | st.batch(2, collate=lambda samples: [mutate_sample(sample) for sample in samples])
    )
    assert to_builtin(data) == to_builtin(make_records())


def make_buffer_reuser():
    buffer = np.empty(LARGE_ROW_LENGTH, "int64")

    def fill_buffer(number):
        buffer[:] = number
        return {"row": buffer}

    return fill_buffer


@stage
async def buffer_reusing_stage(samples):
    fill_buffer = make_buffer_reuser()
    async for sample in samples:
        yield fill_buffer(sample)


async def generate_with_reused_buffer():
    fill_buffer = make_buffer_reuser()
    for number in range(12):
        yield fill_buffer(number)


BUFFER_REUSING_PIPELINES = {
    "dataset": lambda executor: st.source(Dataset(12, make_buffer_reuser()), executor=executor),
    "generator": lambda executor: st.source(lambda: map(make_buffer_reuser(), range(12)), executor=executor),
    "map": lambda executor: st.source(range(12)) | st.map(make_buffer_reuser(), executor=executor),
    "async source": lambda executor: st.source(generate_with_reused_buffer),
    "user's stage": lambda executor: st.source(range(12)) | buffer_reusing_stage(),
}


def extract_row_values(items):
    rows = np.vstack([item["row"] for item in items])
    assert (rows == rows[:, :1]).all()
    return sorted(rows[:, 0].tolist())


@pytest.mark.parametrize("name", BUFFER_REUSING_PIPELINES)
@pytest.mark.parametrize(
    "downstream",
    [st.take(12), st.batch(4), st.map(identity) | st.filter(bool) | st.batch(5), st.shuffle(6) | st.batch(4)],
    ids=["samples", "batches", "regrouped", "buffered"],
)
def test_buffer_reused_by_user_code_gives_distinct_samples(name, downstream):
    assert extract_row_values(run_epoch(BUFFER_REUSING_PIPELINES[name]("inline") | downstream)) == list(
        range(12)
    )


@pytest.mark.parametrize("name", ["dataset", "generator", "map"])
def test_buffer_reused_in_worker_gives_distinct_samples(name):
    pipeline = st.interleave(
        BUFFER_REUSING_PIPELINES[name]("process") | st.batch(4), BUFFER_REUSING_PIPELINES[name]("process")
    )
    assert extract_row_values(run_epoch(pipeline, workers=2)) == sorted([*range(12)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("downstream", [st.batch(4), st.filter(len) | st.batch(4), st.take(99)])
def test_batches_retained_across_epochs_and_close_are_unchanged(downstream):
    pipeline = st.source(range(64)) | st.shuffle() | st.map(make_large_row, executor="process") | downstream
    with Loader(pipeline, workers=2) as loader:
        # Retain a view of every second item only, so that the slabs of the other items are reused.
        retained_views = [item[..., 1:] for _ in range(3) for step, item in enumerate(loader) if step % 2]
    expected = [item[..., 1:] for items in run_epochs(pipeline, 3, workers=0) for item in items[1::2]]
    for item, expected_item in zip(retained_views, expected, strict=True):
        assert (item == expected_item).all()
        item[...] = -1


def test_opaque_object_in_sample_is_passed_by_reference():
    handle = object()
    assert run_epoch(st.source([{"handle": handle}]) | st.map(identity))[0]["handle"] is handle
