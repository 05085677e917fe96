"""`PriorityQueue` waiters and shutdown, and how far downstream stages may delay an urgent item."""

import asyncio
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, PriorityQueue, QueueClosed, stage
from tests.support.execution import run_epoch, run_epoch_async, to_builtin, yield_to_event_loop
from tests.support.samples import identity


async def start_tasks(*calls):
    """Start a task for each call in order, and let each task block before the next one starts."""
    tasks = []
    for call in calls:
        tasks.append(asyncio.ensure_future(call))
        await yield_to_event_loop()
    return tasks


async def gather_results(tasks):
    return to_builtin(await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5))


def make_filled_queue(items, capacity=None):
    queue = PriorityQueue(capacity or len(items))
    queue.sync.put_many(items, items)
    return queue


async def test_queue_waiting_readers_are_served_in_fifo_order():
    queue = PriorityQueue(9)
    readers = await start_tasks(queue.get_many(3), queue.get(), queue.get_up_to(5))
    await queue.put_many([5, 4], "ed")
    readers += await start_tasks(queue.get())
    assert not any(reader.done() for reader in readers)
    await queue.put_many([6, 1, 2], "fab")
    await yield_to_event_loop()
    await queue.put(9, "z")
    assert await gather_results(readers) == [([1, 2, 4], ["a", "b", "d"]), (5, "e"), ([6], ["f"]), (9, "z")]


async def test_queue_waiting_writers_are_served_in_fifo_order():
    queue = make_filled_queue([9])
    writers = await start_tasks(queue.put_many([8, 7], [8, 7]), queue.put(1, 1), queue.put(0, 0))
    assert not any(writer.done() for writer in writers)
    assert [(await queue.get())[1] for _ in range(5)] == [9, 8, 7, 1, 0]
    assert await gather_results(writers) == [None] * 3


async def test_queue_cancelled_waiter_unblocks_next_waiter():
    queue = make_filled_queue([1], capacity=3)
    get_many_task, get_task = await start_tasks(queue.get_many(3), queue.get())
    get_many_task.cancel()
    assert await gather_results([get_task]) == [(1, 1)]


async def test_queue_zero_length_calls_behind_waiters_return_immediately():
    full_queue = make_filled_queue([1])
    empty_queue = PriorityQueue(1)
    waiters = await start_tasks(full_queue.put(2, 2), empty_queue.get())
    calls = await start_tasks(full_queue.put_many([], []), empty_queue.get_many(0), empty_queue.get_up_to(0))
    assert await gather_results(calls) == [None, ([], []), ([], [])]
    full_queue.abort()
    empty_queue.abort()
    assert [type(result) for result in await gather_results(waiters)] == [QueueClosed] * 2


async def test_queue_after_close_rejects_writers_and_drains_to_readers():
    queue = make_filled_queue([3, 1, 2, 4])
    writers = await start_tasks(queue.put(0, 0), queue.put_many([0], [0]))
    queue.close()
    queue.close()
    writers += await start_tasks(queue.put(0, 0), queue.put_many([0], [0]))
    assert [type(result) for result in await gather_results(writers)] == [QueueClosed] * 4
    assert to_builtin(await queue.get_many(2)) == ([1, 2], [1, 2])
    with pytest.raises(QueueClosed):
        await queue.get_many(3)
    assert to_builtin(await queue.get_up_to(3)) == ([3, 4], [3, 4])
    readers = await start_tasks(queue.get(), queue.get_many(1), queue.get_up_to(1))
    assert [type(result) for result in await gather_results(readers)] == [QueueClosed] * 3


async def test_get_many_interrupted_by_close_leaves_items_queued():
    queue = make_filled_queue([1, 2], capacity=3)
    readers = await start_tasks(queue.get_many(3), queue.get_up_to(3))
    queue.close()
    get_many_result, remaining_items = await gather_results(readers)
    assert (type(get_many_result), remaining_items) == (QueueClosed, ([1, 2], [1, 2]))


async def test_put_many_interrupted_by_close_inserts_prefix():
    queue = PriorityQueue(2)
    writer = await start_tasks(queue.put_many([3, 2, 1], "cba"))
    queue.close()
    (error,) = await gather_results(writer)
    assert (type(error), error.inserted, (await queue.get_up_to(2))[1]) == (QueueClosed, 2, ["b", "c"])


@pytest.mark.parametrize("method_name", ["close", "abort"])
def test_queue_shutdown_wakes_threads_and_only_abort_discards_items(method_name):
    full_queue = make_filled_queue([1])
    empty_queue = PriorityQueue(1)
    with ThreadPoolExecutor(2) as threads:
        waiters = [threads.submit(full_queue.sync.put, 0, 0), threads.submit(empty_queue.sync.get)]
        with pytest.raises(TimeoutError):
            waiters[1].result(0.02)
        getattr(full_queue, method_name)()
        getattr(empty_queue, method_name)()
        assert [type(waiter.exception(5)) for waiter in waiters] == [QueueClosed] * 2
    assert run_epoch(st.source(full_queue)) == ([1] if method_name == "close" else [])


@pytest.mark.parametrize(
    "wrap_value", [identity, lambda x: (x,), lambda x: {"x": x}], ids=["bare", "tuple", "dict"]
)
def test_queue_with_schema_casts_values_and_preserves_structure(wrap_value):
    queue = PriorityQueue(1, schema={"x": ("float32", (2,))})
    queue.sync.put(0, wrap_value(np.array([1, 2])))
    assert repr(queue.sync.get()[1]) == repr(wrap_value(np.array([1, 2], "float32")))


def test_queue_with_equal_priorities_never_compares_items():
    queue = PriorityQueue(3)
    items = [{}, np.zeros(2), None]
    queue.sync.put_many([0.5] * 3, items)
    assert to_builtin(queue.sync.get_many(3)) == ([0.5] * 3, to_builtin(items))


def test_queue_source_when_closed_ends_epoch(run_async):
    async def main():
        queue = make_filled_queue([3, 1, 2])
        received = []
        with anyio.fail_after(10):
            async with Loader(st.source(queue) | st.map(abs, executor="thread")) as loader:
                async for item in loader:
                    received.append(item)
                    if item == 100:
                        queue.close()
                    elif item >= 3:
                        await queue.put(item + 1, item + 1)
        return received

    assert run_async(main) == list(range(1, 101))


def test_loader_closed_while_waiting_on_queue_consumes_no_more_items(run_async):
    async def main():
        queue = make_filled_queue([1])
        async with Loader(st.source(queue)) as loader:
            async for _ in loader:
                await anyio.sleep(0.01)
                break
        with anyio.fail_after(5):
            await queue.put(2, 2)
            queue.close()
            return await run_epoch_async(st.source(queue))

    assert run_async(main) == [2]


def test_state_dict_with_queue_source_raises():
    with Loader(st.source(make_filled_queue([1, 2]), name="requests")) as loader:
        next(iter(loader))
        with pytest.raises(PipelineError, match="requests"):
            loader.state_dict()


async def identity_async(sample):
    return sample


@stage
async def pass_through(samples):
    async for sample in samples:
        yield sample


# Name -> (stages, maximum buffered items). Each stage may buffer one item, batch or `concurrency`, plus one result.
DOWNSTREAM_STAGES = {
    "nothing": (st.take(10**9), 1),
    "map and filter": (st.map(identity) | st.filter(lambda _: True), 3),
    "flat_map": (st.flat_map(lambda x: [x]), 2),
    "threads": (st.map(identity, executor="thread", concurrency=4), 5),
    "processes": (st.map(identity, executor="process", concurrency=2), 3),
    "coroutines": (st.map(identity_async, concurrency=8), 9),
    "user's stage": (pass_through(), 2),
    "branch": (st.branch(lambda x: x % 2, st.map(identity), st.map(identity_async)), 4),
    "map_batches": (st.map_batches(identity, 4), 5),
    "batch": (st.batch(8), 16),
    "service": (st.batch(8, max_wait=0.005) | st.map(identity, executor="thread", concurrency=1), 24),
    "prefetch": (st.map(identity) | st.prefetch(20), 22),
}
BACKLOG_SIZE = 10_000
URGENT_ITEM = -1


def assert_urgent_item_overtakes_backlog(pipeline, max_buffered_count, send_urgent):
    with Loader(pipeline, workers=2) as loader:
        items = (item for result in loader for item in np.ravel(result))
        # Read enough items for chunks to grow, then sleep to allow read-ahead. Neither may happen.
        assert len(list(itertools.islice(items, 400))) == 400
        time.sleep(0.03)
        send_urgent()
        assert next(index for index, item in enumerate(items) if item == URGENT_ITEM) <= max_buffered_count


@pytest.mark.parametrize("name", DOWNSTREAM_STAGES)
def test_urgent_item_in_queue_overtakes_backlog(name):
    queue = make_filled_queue(range(BACKLOG_SIZE))
    downstream, max_buffered_count = DOWNSTREAM_STAGES[name]
    assert_urgent_item_overtakes_backlog(
        st.source(queue) | downstream, max_buffered_count, lambda: queue.sync.put(URGENT_ITEM, URGENT_ITEM)
    )


@pytest.mark.parametrize("name", ["nothing", "threads", "coroutines", "batch", "prefetch"])
def test_urgent_item_in_reorder_overtakes_backlog(name):
    downstream, max_buffered_count = DOWNSTREAM_STAGES[name]
    send_requested = threading.Event()
    urgent_item_seen = threading.Event()

    def generate_items():
        yield from range(BACKLOG_SIZE)
        send_requested.wait(10)
        yield URGENT_ITEM

    def get_priority(item):
        if item == URGENT_ITEM:
            urgent_item_seen.set()
        return item

    def send_urgent():
        send_requested.set()
        assert urgent_item_seen.wait(10)
        time.sleep(0.05)  # no public API shows when the item has entered the window

    assert_urgent_item_overtakes_backlog(
        st.source(generate_items) | st.reorder(get_priority, 2 * BACKLOG_SIZE, ordered=False) | downstream,
        max_buffered_count,
        send_urgent,
    )


def test_unordered_reorder_with_partial_window_emits_immediately():
    consumed = threading.Semaphore(0)

    def generate_in_lockstep():
        for number in range(50):
            yield number
            assert consumed.acquire(timeout=5), f"sample {number} was not delivered"

    received = []
    with Loader(st.source(generate_in_lockstep) | st.reorder(lambda x: -x, 100, ordered=False)) as loader:
        for number in loader:
            received.append(number)
            consumed.release()
    assert received == list(range(50))


def test_unordered_reorder_selects_only_within_window():
    with Loader(st.source(range(300)) | st.reorder(lambda x: -x, 10, ordered=False)) as loader:
        received = list(loader)
    assert sorted(received) == list(range(300))
    assert all(item < index + 10 for index, item in enumerate(received))


async def test_queue_get_cancelled_after_grant_keeps_item_and_capacity():
    queue = PriorityQueue(2)
    pending_get = asyncio.create_task(queue.get())
    await asyncio.sleep(0)
    await queue.put(0, "a")
    pending_get.cancel()
    await asyncio.wait([pending_get])
    await asyncio.wait_for(queue.put(1, "b"), 5)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.put(2, "c"), 0.01)
    assert (await queue.get_up_to(3))[1] == ["a", "b"]


@pytest.mark.slow
def test_unordered_reorder_with_full_window_calls_later_function_on_demand():
    calls = []
    reordered = st.source(range(5000)) | st.reorder(lambda x: -x, 10, ordered=False)
    with Loader(reordered | st.batch(4) | st.map(calls.append)) as loader:
        for batch_count, _ in enumerate(loader, 1):
            assert len(calls) <= batch_count + 1


def test_unordered_reorder_before_batch_selects_only_within_window():
    reordered = st.source(range(5000)) | st.reorder(lambda x: -x, 10, ordered=False)
    with Loader(reordered | st.batch(7)) as loader:
        received = [number for batch in loader for number in batch.tolist()]
    assert sorted(received) == list(range(5000))
    assert all(number < index + 10 for index, number in enumerate(received))


async def test_queue_under_random_single_and_bulk_calls_matches_sorted_list():
    rng = random.Random(0)
    queue = PriorityQueue(100)
    expected = []
    for round_index in range(300):
        priorities = [rng.randrange(20) for _ in range(rng.randrange(80))]
        items = [(round_index, index) for index in range(len(priorities))]
        free_count = queue.capacity - len(expected)
        with anyio.move_on_after(0):  # cancels a put that fills the queue
            await queue.put_many(priorities, items)
        expected = sorted(expected + list(zip(priorities, items, strict=True))[:free_count])
        for _ in range(min(rng.randrange(20), len(expected))):
            assert await queue.get() == expected.pop(0)
        if expected:
            max_count = rng.choice([3, 15, 16, 60])
            assert (await queue.get_up_to(max_count))[1] == [item for _, item in expected[:max_count]]
            del expected[:max_count]
        assert len(queue) == len(expected)


@pytest.mark.parametrize(
    "stage",
    [st.group_by(lambda number: number // 100, 100), st.bucket(lambda number: number, [99], size=100)],
    ids=["group_by", "bucket"],
)
def test_queue_before_grouping_stage_reads_missing_samples_at_once(stage):
    queue = PriorityQueue(300)
    queue.sync.put_many(range(300), range(300))
    with Loader(st.source(queue) | stage) as loader:
        assert next(iter(loader)).tolist() == list(range(100))
        assert max(record["task_count"] for record in loader.stats().to_dict()["stages"]) < 20
        assert queue.sync.get() == (100, 100)
