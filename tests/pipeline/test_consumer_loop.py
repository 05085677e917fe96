"""The stages of a queue's pipeline run on the consumer's asyncio loop, without blocking it or depending on it."""

import asyncio
import gc
import threading
from contextlib import suppress

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, PriorityQueue
from pipeline.util import thread_pool
from tests.support.samples import identity

SERVICE_STAGES = st.batch(2, max_wait=0.002) | st.map(identity)


def make_queue(items):
    queue = PriorityQueue(16)
    queue.sync.put_many(range(len(items)), items)
    return queue


async def cancel_read(iterator):
    with suppress(TimeoutError):
        await asyncio.wait_for(anext(iterator), 0.02)


class CopyRecordingArray(np.ndarray):
    def copy(self):
        self.copying_threads.append(threading.current_thread())
        return np.asarray(self).copy()


@pytest.mark.parametrize(("nbytes", "is_copied_on_loop"), [(8, True), (4_000_000, False)])
async def test_queue_item_is_copied_on_consumer_loop_only_if_small(nbytes, is_copied_on_loop):
    item = np.zeros(nbytes, np.uint8).view(CopyRecordingArray)
    item.copying_threads = []
    async with Loader(st.source(make_queue([item]))) as loader:
        await anext(aiter(loader))
    assert [thread is threading.current_thread() for thread in item.copying_threads] == [is_copied_on_loop]


async def test_blocking_stage_after_queue_leaves_consumer_loop_running():
    released = threading.Event()
    stages = st.batch(2, max_wait=0.002) | st.map(lambda batch: released.wait(5))
    async with Loader(st.source(make_queue([1])) | stages) as loader:
        asyncio.get_running_loop().call_later(0.05, released.set)
        assert await anext(aiter(loader)) is True


def test_iterator_read_on_successive_loops_delivers_each_item_once():
    queue = make_queue(range(6))
    queue.close()

    async def read_batch():
        return await anext(iterator, None)

    with Loader(st.source(queue) | SERVICE_STAGES) as loader:
        iterator = aiter(loader)
        batches = [asyncio.run(read_batch()).tolist() for _ in range(3)]
        assert asyncio.run(read_batch()) is None
    assert batches == [[0, 1], [2, 3], [4, 5]]


def test_loader_closed_while_consumer_loop_is_stopped_leaves_items_in_queue():
    queue = make_queue([])
    with asyncio.Runner() as runner:
        with Loader(st.source(queue) | SERVICE_STAGES) as loader:
            runner.run(cancel_read(aiter(loader)))
            queue.sync.put(0, 10)
        queue.sync.put(1, 11)
        assert len(queue) == 2
        runner.run(asyncio.sleep(0.01))
    assert queue.sync.get_up_to(16)[1] == [10, 11]


def test_idle_loader_closed_in_last_loop_iteration_leaves_no_task():
    async def read_batch():
        with Loader(st.source(make_queue(range(6))) | SERVICE_STAGES) as loader:
            await anext(aiter(loader))

    with asyncio.Runner() as runner:
        runner.run(read_batch())
        assert not asyncio.all_tasks(runner.get_loop())


async def test_loader_closed_with_incomplete_batch_does_not_process_it():
    processed_batches = []
    queue = make_queue([1])
    stages = st.batch(2, max_wait=0.5) | st.map(processed_batches.append)
    with Loader(st.source(queue) | stages) as loader:
        await cancel_read(aiter(loader))
    assert len(queue) == 1
    await asyncio.sleep(0.02)
    assert not processed_batches


async def test_read_after_user_cancels_all_tasks_raises():
    async with Loader(st.source(make_queue([])) | SERVICE_STAGES) as loader:
        earlier_tasks = asyncio.all_tasks()
        iterator = aiter(loader)
        await cancel_read(iterator)
        for task in asyncio.all_tasks() - earlier_tasks:
            task.cancel()
        with pytest.raises(PipelineError, match="has stopped them"):
            await asyncio.wait_for(anext(iterator), 5)


async def test_stage_thread_that_cannot_start_raises_and_keeps_items(monkeypatch):
    def refuse_thread(thread):
        raise thread_pool.ThreadStartError("no thread")

    queue = make_queue([1, 2])
    async with Loader(st.source(queue) | SERVICE_STAGES) as loader:
        monkeypatch.setattr(thread_pool, "start_thread", refuse_thread)
        with pytest.raises(PipelineError, match="no thread"):
            await asyncio.wait_for(anext(aiter(loader)), 5)
    assert len(queue) == 2


async def test_loader_closed_after_incomplete_batch_logs_no_error(caplog):
    async with Loader(st.source(make_queue([1])) | SERVICE_STAGES) as loader:
        assert (await anext(aiter(loader))).tolist() == [1]
    await asyncio.sleep(0.01)
    gc.collect()
    assert not caplog.records
