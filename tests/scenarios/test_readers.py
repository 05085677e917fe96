"""Generator functions as sources: in worker processes, and behind a declared schema."""

import asyncio
import os

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.support.execution import run_epochs


def read_with_for(loader, output):
    for batch in loader:
        output.append(batch)


def read_with_async_for(loader, output):
    async def main():
        async for batch in loader:
            output.append(batch)

    asyncio.run(main())


def read_with_anext(loader, output):
    async def main():
        batches = aiter(loader)
        while True:
            try:
                output.append(await anext(batches))
            except StopAsyncIteration:
                break
        with pytest.raises(StopAsyncIteration):
            await anext(batches)

    asyncio.run(main())


EPOCH_READERS = [read_with_for] * 3 + [read_with_async_for] * 3 + [read_with_anext] * 3


def build_two_reader_pipeline(width, ordered, should_raise=False):
    parent_pid = os.getpid()

    def make_reader(start):
        def generate_rows():
            assert os.getpid() != parent_pid
            if should_raise:
                raise ValueError("no data")
            for number in range(start, 80, 2):
                yield (np.full(width, number / 2).tolist(),)

        return st.source(generate_rows, executor="process")

    return (
        st.interleave(make_reader(0), make_reader(1), ordered=ordered)
        | st.schema({"x": ("float32", (width,))})
        | st.batch(4)
        | st.prefetch(2)
    )


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("workers", [1, 2])
def test_process_readers_interleaved_yield_every_row(workers, ordered):
    with Loader(build_two_reader_pipeline(10, ordered), workers=workers) as loader:
        for read_epoch in EPOCH_READERS:
            batches = []
            read_epoch(loader, batches)
            assert [(batch["x"].shape, batch["x"].dtype) for batch in batches] == [((4, 10), "float32")] * 20
            rows = np.concatenate([batch["x"] for batch in batches]).tolist()
            if not ordered:
                rows = sorted(rows)
            assert rows == [[number / 2] * 10 for number in range(80)]


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [True, False])
def test_process_readers_with_slab_sized_rows_yield_every_row(ordered):
    readers = [
        st.source(lambda i=i: (np.full(20_000, n) for n in range(i, 80, 2)), executor="process")
        for i in (0, 1)
    ]
    with Loader(st.interleave(*readers, ordered=ordered) | st.batch(4) | st.prefetch(2), workers=2) as loader:
        for read_epoch in EPOCH_READERS[::3]:
            batches = []
            read_epoch(loader, batches)
            rows = np.concatenate(batches)
            assert len(batches) == 20
            if not ordered:
                rows = np.sort(rows, axis=0)
            assert (rows == np.arange(80)[:, None]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "ordered"), [(1, True), (2, True), (1, False), (2, False)])
def test_process_readers_failing_immediately_raise_each_epoch(workers, ordered):
    with Loader(build_two_reader_pipeline(10, ordered, should_raise=True), workers=workers) as loader:
        for read_epoch in EPOCH_READERS:
            batches = []
            with pytest.raises(StageError, match="no data") as exc_info:
                read_epoch(loader, batches)
            assert batches == []
            assert isinstance(exc_info.value.__cause__, ValueError)


def generate_images():
    for number in range(10):
        yield (np.full((784, 784), number + 0.1),)


def build_schema_pipeline(reader, drop_last=False, as_tuple=False):
    sample_schema = st.schema({"image": ("float32", (784, 784))}, as_tuple=as_tuple)
    batch_schema = st.schema({"image": ("float32", (None, 784, 784))}, as_tuple=as_tuple)
    batched_sources = {
        "lists": st.source(lambda: iter([list(generate_images())])) | st.map(st.collate),
        "batches": st.source(lambda: iter([(np.stack([image for (image,) in generate_images()]),)])),
    }
    if reader == "samples":
        return st.source(generate_images) | sample_schema | st.batch(32, drop_last=drop_last)
    if drop_last:
        return batched_sources[reader] | st.unbatch() | sample_schema | st.batch(32, drop_last=True)
    return batched_sources[reader] | batch_schema


@pytest.mark.parametrize("reader", ["samples", "lists", "batches"])
@pytest.mark.parametrize(("prefetch_count", "as_tuple"), [(2, False), (4, True)])
def test_schema_any_reader_form_yields_declared_batch(reader, prefetch_count, as_tuple):
    for (batch,) in run_epochs(
        build_schema_pipeline(reader, as_tuple=as_tuple) | st.prefetch(prefetch_count), 2
    ):
        assert (type(batch), len(batch)) == (tuple if as_tuple else dict, 1)
        image = batch[0 if as_tuple else "image"]
        assert (image.shape, image.dtype) == ((10, 784, 784), "float32")
        assert (image == np.float32(np.arange(10) + 0.1)[:, None, None]).all()


@pytest.mark.parametrize("reader", ["samples", "lists", "batches"])
def test_schema_pipeline_with_drop_last_yields_no_partial_batch(reader):
    assert run_epochs(build_schema_pipeline(reader, drop_last=True) | st.prefetch(2), 2) == [[], []]
