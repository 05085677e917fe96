"""A pipeline delivers each item of a queue once, or leaves it in the queue."""

import asyncio
import itertools
import random
import threading

import anyio
import numpy as np
import pytest

import stages as st
from pipeline import Loader, PriorityQueue, StageError, stage
from tests.support.execution import wait_until
from tests.support.samples import identity

ITEM_COUNT = 60
ALL_ITEMS = list(range(ITEM_COUNT))


def make_closed_queue(items=ALL_ITEMS):
    queue = PriorityQueue(len(items))
    queue.sync.put_many(range(len(items)), items)
    queue.close()
    return queue


def drain_queue(queue):
    return [queue.sync.get()[1] for _ in range(len(queue))]


def flatten_batches(batches):
    return [item for batch in batches for item in np.ravel(batch).tolist()]


async def delay_by_value(sample):
    await anyio.sleep(0.001 * (sample * 7 % 3))
    return sample


@stage
async def pass_through(samples):
    async for sample in samples:
        yield sample


ORDERED_STAGES = {
    "prefetch": st.prefetch(9),
    "processes": st.map(abs, executor="process") | st.batch(4),
    "max_wait": st.batch(7, max_wait=0.002) | st.map(identity, executor="thread", concurrency=3),
    "coroutines": st.map(delay_by_value, concurrency=8) | st.batch(3) | st.prefetch(2),
    "generator": st.prefetch(4) | pass_through() | st.batch(2) | st.prefetch(2),
    "unbatch": st.batch(8) | st.prefetch(1) | st.unbatch() | st.prefetch(3),
    "branch": st.branch(lambda x: x % 2, st.map(abs), st.map(delay_by_value)) | st.prefetch(5),
    "map_batches": st.map_batches(identity, 4) | st.prefetch(5),
}
STAGES = ORDERED_STAGES | {
    "unordered": st.map(delay_by_value, concurrency=8, ordered=False) | st.batch(4),
    "unordered threads": st.map(abs, executor="thread", concurrency=3, ordered=False) | st.prefetch(4),
    "repeat": st.take(7) | st.repeat(9) | st.batch(3),
    "two buffers": st.shuffle(10) | st.batch(2, max_wait=0.002) | st.shuffle(3),
    "reorder": st.reorder(lambda x: -x, 10, ordered=False),
}


@pytest.mark.parametrize("name", STAGES)
async def test_queue_loop_reentered_after_break_delivers_each_item_once(name):
    batches = []
    async with Loader(st.source(make_closed_queue()) | STAGES[name], workers=2) as loader:
        for _ in ALL_ITEMS:
            async for batch in loader:
                batches.append(batch)
                break
    items = flatten_batches(batches)
    assert (items if name in ORDERED_STAGES else sorted(items)) == ALL_ITEMS


@pytest.mark.parametrize("name", STAGES)
def test_queue_loader_closed_puts_undelivered_items_back_in_order(name):
    queue = make_closed_queue()
    with Loader(st.source(queue) | STAGES[name], workers=2) as loader:
        items = flatten_batches(itertools.islice(loader, 5))
    assert drain_queue(queue) == [item for item in ALL_ITEMS if item not in items]


@pytest.mark.parametrize("name", ["max_wait", "generator", "unordered threads"])
def test_queue_reads_cancelled_at_random_times_deliver_each_item_once(run_async, name):
    async def main():
        rng = random.Random(0)
        queue = PriorityQueue(ITEM_COUNT)
        batches = []
        async with Loader(st.source(queue) | STAGES[name]) as loader:
            for item in ALL_ITEMS:
                await queue.put(item, item)
                with anyio.move_on_after(rng.random() * 0.002):
                    async for batch in loader:
                        batches.append(batch)
                if item % 7 == 0:
                    await loader.aclose()
            queue.close()
            return batches + [batch async for batch in loader]

    assert sorted(flatten_batches(run_async(main))) == ALL_ITEMS


def fail_on_multiples_of_13(value):
    if np.any(np.asarray(value) % 13 == 0):
        raise ValueError("a multiple of 13")
    return value


FAILING_STAGES = {
    "before batch": st.map(fail_on_multiples_of_13) | st.batch(4) | st.prefetch(2),
    "in process": st.map(fail_on_multiples_of_13, executor="process") | st.batch(4),
    "after batch": st.batch(4) | st.map(fail_on_multiples_of_13, executor="thread", concurrency=3),
    "after unbatch": st.batch(4) | st.unbatch() | st.map(fail_on_multiples_of_13) | st.shuffle(5),
    "in branch": st.prefetch(6) | st.branch(lambda x: x % 2, st.map(fail_on_multiples_of_13), st.map(abs)),
}


@pytest.mark.parametrize("name", FAILING_STAGES)
def test_queue_loop_reentered_after_error_delivers_or_reports_each_item_once(name):
    results = []
    with Loader(st.source(make_closed_queue()) | FAILING_STAGES[name], workers=2) as loader:
        for _ in range(10):
            try:
                results.extend(loader)
            except StageError as error:
                results.append(error.sample)
    assert sorted(flatten_batches(results)) == ALL_ITEMS


def test_queue_items_filtered_or_skipped_are_not_put_back():
    queue = make_closed_queue(range(14))
    errors = []
    skipping_map = st.map(fail_on_multiples_of_13, on_error=errors.append)
    with Loader(st.source(queue) | skipping_map | st.filter(lambda x: x < 5)) as loader:
        assert list(loader) == [1, 2, 3, 4]
    assert ([error.sample for error in errors], len(queue)) == ([0, 13], 0)


def test_queue_item_whose_on_error_overlaps_close_is_not_put_back():
    queue = make_closed_queue([1, 13, 2])
    callback_started = threading.Event()

    def wait_for_close(error):
        wait_until(lambda: len(queue) == 0)
        callback_started.set()
        wait_until(lambda: len(queue) > 0)

    skipping_map = st.map(fail_on_multiples_of_13, on_error=wait_for_close)
    with Loader(st.source(queue) | st.prefetch(3) | skipping_map | st.prefetch(3)) as loader:
        assert next(iter(loader)) == 1
        assert callback_started.wait(10)
    assert drain_queue(queue) == [2]


def test_queue_item_with_undelivered_parts_is_continued_or_put_back():
    queue = make_closed_queue(["ab", "cd", "ef"])
    with Loader(st.source(queue) | st.flat_map(list) | st.prefetch(4)) as loader:
        assert [next(iter(loader)) for _ in range(3)] == ["a", "b", "c"]
    assert drain_queue(queue) == ["cd", "ef"]


def test_queue_items_read_ahead_of_take_start_next_epoch():
    with Loader(st.source(make_closed_queue()) | st.prefetch(8) | st.take(20)) as loader:
        assert [item for _ in range(3) for item in loader] == ALL_ITEMS


def test_queue_items_after_cache_and_merge_are_put_back_in_their_own_queue():
    queues = [make_closed_queue(), make_closed_queue()]
    with Loader(st.zip(st.source(queues[0]) | st.cache(), st.source(queues[1])) | st.prefetch(5)) as loader:
        assert list(itertools.islice(loader, 2)) == [(0, 0), (1, 1)]
    assert list(map(drain_queue, queues)) == [ALL_ITEMS[2:]] * 2


def test_queue_items_in_batch_that_spans_chained_inputs_are_not_put_back():
    queue = make_closed_queue([0, 1, 2])
    with Loader(st.chain(st.source(queue), st.source([3, 4])) | st.batch(2)) as loader:
        assert flatten_batches(loader) == [0, 1, 2, 3, 4]
    assert len(queue) == 0


def test_queue_item_mutated_by_stage_is_put_back_unchanged():
    queue = make_closed_queue([{"count": 0} for _ in range(4)])
    calls = threading.Semaphore(0)

    def increment_count(item):
        item["count"] += 1
        calls.release()
        return item

    with Loader(st.source(queue) | st.map(increment_count) | st.prefetch(4)) as loader:
        next(iter(loader))
        assert all(calls.acquire(timeout=5) for _ in range(4))
    assert drain_queue(queue) == [{"count": 0}] * 3


async def test_queue_refilled_before_close_keeps_priorities_ties_and_capacity():
    queue = PriorityQueue(3)
    await queue.put_many([0, 1.5, 2], "abc")
    async with Loader(st.source(queue) | st.prefetch(2)) as loader:
        await anext(aiter(loader))
        with anyio.fail_after(5):
            await queue.put_many([2, 1, 3], "def")
    blocked_put = asyncio.create_task(queue.put(9, "z"))
    assert [await queue.get() for _ in range(2)] == [(1, "e"), (1.5, "b")]
    await asyncio.sleep(0.01)
    assert not blocked_put.done()
    assert [await queue.get() for _ in range(4)] == [(2, "c"), (2, "d"), (3, "f"), (9, "z")]


def test_queue_aborted_before_close_stays_empty():
    queue = make_closed_queue()
    with Loader(st.source(queue) | st.prefetch(8)) as loader:
        next(iter(loader))
        queue.abort()
    assert len(queue) == 0


def test_queue_loader_dropped_or_peeked_puts_undelivered_items_back():
    queue = make_closed_queue()
    pipeline = st.source(queue) | st.shuffle(5) | st.prefetch(8)
    items = [next(iter(Loader(pipeline))), *pipeline.peek(2)]
    assert sorted(items + drain_queue(queue)) == ALL_ITEMS


def test_queue_loop_reentered_on_another_event_loop_delivers_each_item_once():
    async def read_batch():
        return await anext(aiter(loader))

    with Loader(st.source(make_closed_queue()) | STAGES["coroutines"]) as loader:
        batches = [asyncio.run(read_batch()), asyncio.run(read_batch()), *loader]
    assert flatten_batches(batches) == ALL_ITEMS
