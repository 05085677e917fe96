"""Guarantees of the bounded `PriorityQueue` under concurrent use from tasks and threads."""

import asyncio
import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor, wait

import anyio
import numpy as np
import pytest

from pipeline import PriorityQueue, QueueClosed
from tests.support.execution import yield_to_event_loop


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(100) as pool:
        yield pool


def get_results(queue, futures):
    unfinished = wait(futures, 20).not_done
    if unfinished:
        queue.abort()
    assert not unfinished
    return [future.result() for future in futures]


def drain_queue(queue):
    queue.close()
    with contextlib.suppress(QueueClosed):
        while True:
            yield queue.sync.get()[1]


def make_entries(count):
    priorities = np.random.default_rng(count).integers(-5, 5, count).tolist()
    return priorities, [(b"%d" % priority, b"%d\0" % i) for i, priority in enumerate(priorities)]


@pytest.mark.parametrize("schema", [None, {"priority": "bytes", "number": "bytes"}])
@pytest.mark.parametrize("use_put_many", [False, True])
def test_queue_puts_from_many_threads_are_sorted_and_intact(thread_pool, use_put_many, schema):
    queue = PriorityQueue(100, schema)
    (priorities, items) = make_entries(100)
    if use_put_many:
        puts = [(queue.sync.put_many, priorities[i::20], items[i::20]) for i in range(20)]
    else:
        puts = [(queue.sync.put, *entry) for entry in zip(priorities, items, strict=True)]
    result, *_ = get_results(
        queue, [thread_pool.submit(*call) for call in [(queue.sync.get_many, 100), *puts]]
    )
    assert result[0].tolist() == [int(item[0]) for item in result[1]] == sorted(priorities)
    assert sorted(result[1]) == sorted(items)


@pytest.mark.parametrize("size", [1000, 100, 1])
async def test_queue_thousand_items_are_sorted_with_ties_in_arrival_order(size):
    queue = PriorityQueue(1000)
    (priorities, items) = make_entries(1000)
    await queue.put_many(priorities, items)
    if size == 1:
        received = [await queue.get() for _ in items]
    else:
        received = [
            pair for _ in range(1000 // size) for pair in zip(*await queue.get_many(size), strict=True)
        ]
    assert received == sorted(zip(priorities, items, strict=True), key=lambda pair: pair[0])


def make_random_calls(seed):
    """Return 40 `put_many` and 40 `get_many` calls of matching sizes in random order, and all the items."""
    rng = random.Random(seed)
    numbers = itertools.count()
    lists = [list(itertools.islice(numbers, rng.randrange(10))) for _ in range(40)]
    calls = [("put_many", [item % 7 for item in items], items) for items in lists]
    calls += [("get_many", len(items)) for items in lists]
    return rng.sample(calls, 80), list(range(next(numbers)))


def assert_all_items_received(results, items):
    gets = [result for result in results if result is not None]
    assert len(gets) == 40
    for priorities, received in gets:
        assert priorities.tolist() == [item % 7 for item in received] == sorted(priorities)
    assert sorted(item for _, received in gets for item in received) == items


@pytest.mark.slow
def test_queue_concurrent_threads_lose_no_items(thread_pool):
    for seed in range(200):
        queue = PriorityQueue(10)
        (calls, items) = make_random_calls(seed)
        futures = [thread_pool.submit(getattr(queue.sync, name), *arguments) for name, *arguments in calls]
        assert_all_items_received(get_results(queue, futures), items)


@pytest.mark.parametrize("threaded_call_count", [0, 40], ids=["tasks", "tasks and threads"])
def test_queue_concurrent_tasks_lose_no_items(run_async, thread_pool, threaded_call_count):
    async def run_trial(seed):
        queue = PriorityQueue(10)
        (calls, items) = make_random_calls(seed)
        futures = []
        results = []

        async def call_method(name, arguments):
            results.append(await getattr(queue, name)(*arguments))

        try:
            with anyio.fail_after(20):
                async with anyio.create_task_group() as tasks:
                    for name, *arguments in calls[threaded_call_count:]:
                        tasks.start_soon(call_method, name, arguments)
                    await yield_to_event_loop(seed % 2)
                    for name, *arguments in calls[:threaded_call_count]:
                        futures.append(thread_pool.submit(getattr(queue.sync, name), *arguments))
            assert_all_items_received(results + get_results(queue, futures), items)
        finally:
            queue.abort()

    async def main():
        for seed in range(70):
            await run_trial(seed)

    run_async(main)


VALID_ITEM = (np.zeros((2, 3), "float32"),)
WRONG_SHAPE_ITEM = (np.zeros((2, 4), "float32"),)


@pytest.mark.parametrize(
    ("name", "arguments", "error_type", "message_pattern"),
    [
        ("put", ("1", VALID_ITEM), TypeError, "str|'1'"),
        ("put", (None, VALID_ITEM), TypeError, "None"),
        ("put_many", (["a", "b"], [VALID_ITEM] * 2), TypeError, "priorit"),
        ("put_many", ([1, "2"], [VALID_ITEM] * 2), TypeError, "priorit"),
        ("put", (float("nan"), VALID_ITEM), ValueError, "(?i)nan"),
        ("put_many", (np.array([1, np.nan]), [VALID_ITEM] * 2), ValueError, "(?i)nan"),
        ("put", ([1, 2], VALID_ITEM), ValueError, r"(\(\)|scalar).*\(2,\)"),
        ("put", (np.ones(1), VALID_ITEM), ValueError, r"(\(\)|scalar).*\(1,\)"),
        ("put_many", (np.ones((2, 1)), [VALID_ITEM] * 2), ValueError, r"\(2, 1\)"),
        ("put_many", ([1, 2, 3], [VALID_ITEM] * 2), ValueError, "2.*3|3.*2"),
        ("put", (1, WRONG_SHAPE_ITEM), ValueError, r"\(2, 3\).*\(2, 4\)"),
        ("put_many", ([1, 2], [VALID_ITEM, WRONG_SHAPE_ITEM]), ValueError, r"\(2, 3\).*\(2, 4\)"),
        ("put_many", (range(9), [VALID_ITEM] * 8 + [WRONG_SHAPE_ITEM]), ValueError, r"\(2, 3\).*\(2, 4\)"),
        ("get_many", (5,), ValueError, "capacity"),
        ("get_many", (-1,), ValueError, "-1"),
        ("get_up_to", (1.5,), TypeError, "1.5"),
    ],
)
async def test_queue_invalid_call_raises_and_leaves_queue_unchanged(
    name, arguments, error_type, message_pattern
):
    queue = PriorityQueue(4, {"x": ("float32", (2, 3))})
    await queue.put(7, VALID_ITEM)
    with pytest.raises(error_type, match=message_pattern), anyio.fail_after(5):
        await getattr(queue, name)(*arguments)
    with pytest.raises(error_type, match=message_pattern):
        getattr(queue.sync, name)(*arguments)
    assert (await queue.get_up_to(4))[0].tolist() == [7]


@pytest.mark.parametrize("container", [list, np.array])
def test_queue_int64_priorities_stay_exact(container):
    queue = PriorityQueue(9)
    priorities = [2**63 - 1, 2**63 - 2, 2**53 + 1, 2**53, -(2**63)]
    queue.sync.put_many(container(priorities), priorities)
    received_priorities, items = queue.sync.get_many(5)
    assert received_priorities.dtype == "int64"
    assert received_priorities.tolist() == priorities[::-1]
    assert items == priorities[::-1]
    for priority in [*container(priorities[:4]), 0.5]:
        queue.sync.put(priority, None)
    assert [int(queue.sync.get()[0]) for _ in range(5)] == [0, *priorities[3::-1]]


async def cancel_by_scope(call, yields_before, unblock_call, yields_after):
    scope = anyio.CancelScope()

    async def call_in_scope():
        with scope:
            await call()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call_in_scope)
        await yield_to_event_loop(yields_before)
        unblock_call()
        await yield_to_event_loop(yields_after)
        scope.cancel()


async def cancel_by_task(call, yields_before, unblock_call, yields_after):
    task = asyncio.create_task(call())
    await yield_to_event_loop(yields_before)
    unblock_call()
    await yield_to_event_loop(yields_after)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def assert_cancelled_get_is_lossless(name, cancel, yields_before, yields_after):
    queue = PriorityQueue(3)
    received = []

    async def get_items():
        if name == "get":
            _, item = await queue.get()
            received.append(item)
        else:
            _, items = await getattr(queue, name)(2)
            received.extend(items)

    await cancel(get_items, yields_before, lambda: queue.sync.put_many([0, 0, 0], "abc"), yields_after)
    assert [*received, *drain_queue(queue)] == ["a", "b", "c"]


async def assert_cancelled_put_is_lossless(name, cancel, yields_before, yields_after):
    queue = PriorityQueue(2)
    received = []
    inserted = ""
    await queue.put_many([0, 0], "ab")

    async def put_items():
        nonlocal inserted
        if name == "put":
            await queue.put(0, "c")
            inserted = "c"
            return
        try:
            await queue.put_many([0] * 3, "cde")
        except anyio.get_cancelled_exc_class() as error:
            inserted = "cde"[: error.inserted]
            raise

    await cancel(put_items, yields_before, lambda: received.extend(queue.sync.get_many(2)[1]), yields_after)
    assert [*received, *drain_queue(queue)] == ["a", "b", *inserted]


CANCELLATION_CHECKS = {
    "get": assert_cancelled_get_is_lossless,
    "get_many": assert_cancelled_get_is_lossless,
    "get_up_to": assert_cancelled_get_is_lossless,
    "put": assert_cancelled_put_is_lossless,
    "put_many": assert_cancelled_put_is_lossless,
}


@pytest.mark.parametrize("name", CANCELLATION_CHECKS)
def test_queue_call_cancelled_at_any_point_neither_loses_nor_repeats_items(run_async, name):
    async def main():
        cancel_functions = [cancel_by_scope]
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            cancel_functions.append(cancel_by_task)
        for schedule in itertools.product(cancel_functions, range(4), range(5)):
            await CANCELLATION_CHECKS[name](name, *schedule)

    run_async(main)


def test_queue_tasks_with_short_timeouts_against_threads_lose_no_items(run_async, thread_pool):
    source = PriorityQueue(2)
    sink = PriorityQueue(2)
    rng = random.Random(0)

    async def retry_with_short_timeout(call, *arguments):
        while True:
            with anyio.move_on_after(rng.random() * 1e-4):
                return await call(*arguments)

    async def transfer_items():
        for _ in range(100):
            await retry_with_short_timeout(sink.put, *await retry_with_short_timeout(source.get))

    async def main():
        with anyio.fail_after(20):
            async with anyio.create_task_group() as tasks:
                for _ in range(4):
                    tasks.start_soon(transfer_items)

    thread_pool.submit(source.sync.put_many, range(400), range(400))
    received = thread_pool.submit(lambda: [sink.sync.get()[1] for _ in range(400)])
    try:
        run_async(main)
        assert sorted(received.result(20)) == list(range(400))
    finally:
        source.abort()
        sink.abort()
