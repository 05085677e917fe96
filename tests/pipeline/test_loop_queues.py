"""An `asyncio.Queue` or an anyio receive stream as a source: demand, `join`, and undelivered items."""

import asyncio
import random

import anyio
import pytest
import trio
from anyio.streams.text import TextReceiveStream

import stages as st
from pipeline import Loader, PipelineError, StageError
from tests.pipeline.test_queue_delivery import (
    ALL_ITEMS,
    ORDERED_STAGES,
    STAGES,
    fail_on_multiples_of_13,
    flatten_batches,
)
from tests.support.event_loops import EVENT_LOOP_RUNNERS

TIMEOUT_SECONDS = 10


def make_queue(items=ALL_ITEMS):
    queue = asyncio.Queue()
    for item in items:
        queue.put_nowait(item)
    return queue


def make_closed_queue(items=ALL_ITEMS):
    queue = make_queue(items)
    queue.shutdown()
    return queue


def make_closed_stream(items=ALL_ITEMS):
    sender, receiver = anyio.create_memory_object_stream(len(items))
    with sender:
        for item in items:
            sender.send_nowait(item)
    return receiver


async def read_all(pipeline):
    async with Loader(pipeline) as loader:
        return [item async for item in loader]


@pytest.mark.parametrize("make_source", [make_closed_queue, make_closed_stream])
@pytest.mark.parametrize("name", [name for name in STAGES if name != "processes"])
async def test_source_after_break_and_close_delivers_remaining_items_first(make_source, name):
    queue = make_source()
    batches = []
    for _ in range(2):
        async with Loader(st.source(queue) | STAGES[name]) as loader:
            async for batch in loader:
                batches.append(batch)
                break
    delivered = flatten_batches(batches)
    assert await read_all(st.source(queue)) == [item for item in ALL_ITEMS if item not in delivered]
    if name in ORDERED_STAGES:
        assert delivered == ALL_ITEMS[: len(delivered)]


async def read_with_cancellations(queue, put_item, close_queue):
    rng = random.Random(0)
    batches = []

    async def produce_items():
        for item in ALL_ITEMS:
            await anyio.sleep(rng.random() * 0.002)
            await put_item(item)
        close_queue()

    async with Loader(st.source(queue) | STAGES["max_wait"]) as loader, anyio.create_task_group() as tasks:
        tasks.start_soon(produce_items)
        for _ in range(20):
            with anyio.move_on_after(rng.random() * 0.006):
                async for batch in loader:
                    batches.append(batch)
            loader.set_epoch(0)
        batches += [batch async for batch in loader]
    return flatten_batches(batches)


@pytest.mark.parametrize("loop_name", ["asyncio", "uvloop"])
def test_queue_reads_cancelled_at_random_times_deliver_each_item_once(loop_name):
    async def main():
        queue = asyncio.Queue(2)
        with anyio.fail_after(TIMEOUT_SECONDS):
            assert await read_with_cancellations(queue, queue.put, queue.shutdown) == ALL_ITEMS
            await queue.join()

    EVENT_LOOP_RUNNERS[loop_name](main)


def test_stream_reads_cancelled_at_random_times_deliver_each_item_once(run_async):
    async def main():
        sender, receiver = anyio.create_memory_object_stream()
        with anyio.fail_after(TIMEOUT_SECONDS):
            return await read_with_cancellations(receiver, sender.send, sender.close)

    assert run_async(main) == ALL_ITEMS


def test_stream_item_sent_while_receive_is_being_cancelled_is_not_lost(run_async):
    async def main():
        sender, receiver = anyio.create_memory_object_stream(1)
        with sender, Loader(st.source(receiver)) as loader:
            while not sender.statistics().tasks_waiting_receive:
                with anyio.move_on_after(0.01):
                    await anext(aiter(loader))
            loader.close()  # schedules the cancellation, which this loop runs only after the send
            sender.send_nowait("item")
        await loader.aclose()
        return await read_all(st.source(receiver))

    assert run_async(main) == ["item"]


async def test_queue_after_errors_delivers_or_reports_each_item_once():
    queue = make_closed_queue()
    results = []
    async with Loader(
        st.source(queue) | st.map(fail_on_multiples_of_13) | st.batch(4) | st.prefetch(2)
    ) as loader:
        for _ in range(10):
            try:
                async for batch in loader:
                    results.append(batch)
            except StageError as error:
                results.append(error.sample)
    assert sorted(flatten_batches(results)) == ALL_ITEMS
    await asyncio.wait_for(queue.join(), TIMEOUT_SECONDS)


JOIN_STAGES = {
    "batch": (st.batch(7, max_wait=0.002), ALL_ITEMS),
    "filter": (st.filter(lambda item: item < 5), ALL_ITEMS[:5]),
    "flat_map": (st.flat_map(lambda item: [item] * (item < 5)), ALL_ITEMS[:5]),
    **{name: (STAGES[name], ALL_ITEMS) for name in ["prefetch", "generator", "unordered", "map_batches"]},
}


@pytest.mark.parametrize("name", JOIN_STAGES)
async def test_queue_join_before_shutdown_returns_after_last_loop_body(name):
    stages, expected = JOIN_STAGES[name]
    queue = make_queue()
    batches = []

    async def consume_batches():
        async for batch in loader:
            await asyncio.sleep(0.001)
            batches.append(batch)

    async with Loader(st.source(queue) | stages) as loader, asyncio.timeout(TIMEOUT_SECONDS):
        consumer = asyncio.create_task(consume_batches())
        await queue.join()
        assert sorted(flatten_batches(batches)) == expected
        queue.shutdown()
        await consumer


async def test_queue_join_after_break_waits_only_for_undelivered_items():
    queue = make_queue([0, 1])
    async with Loader(st.source(queue) | st.prefetch(4)) as loader:
        await anext(aiter(loader))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queue.join(), 0.02)
        await anext(aiter(loader))
        await asyncio.wait_for(queue.join(), TIMEOUT_SECONDS)


async def test_queue_without_demand_is_not_read():
    queue = asyncio.PriorityQueue()
    for item in [5, 6, 7]:
        queue.put_nowait(item)
    async with Loader(st.source(queue)) as loader:
        items = aiter(loader)
        assert await anext(items) == 5
        await asyncio.sleep(0.02)
        queue.put_nowait(1)
        assert await anext(items) == 1
    assert queue.qsize() == 2


async def test_queue_items_returned_by_closed_loader_wake_waiting_loader():
    queue = make_queue([0, 1, 2])
    async with Loader(st.source(queue)) as waiting_loader, asyncio.timeout(TIMEOUT_SECONDS):
        async with Loader(st.source(queue) | st.batch(3) | st.unbatch()) as first_loader:
            await anext(aiter(first_loader))
            next_item = asyncio.ensure_future(anext(aiter(waiting_loader)))
            await asyncio.sleep(0.02)
        assert await next_item == 1


@pytest.mark.parametrize("read_items", [lambda source: list(Loader(source)), lambda source: source.peek()])
def test_source_that_needs_loop_without_loop_raises(read_items):
    sender, receiver = anyio.create_memory_object_stream(1)
    with sender, receiver:
        for queue in [make_queue(), receiver]:
            with pytest.raises(PipelineError, match="use `async for`"):
                read_items(st.source(queue))


def test_queue_on_trio_raises():
    with pytest.raises(PipelineError, match="needs asyncio"):
        trio.run(read_all, st.source(make_closed_queue()))


def test_source_state_dict_raises():
    with make_closed_stream() as receiver:
        for queue in [make_queue(), receiver]:
            with pytest.raises(PipelineError, match="items that can't be read again"):
                Loader(st.source(queue)).state_dict()


@pytest.mark.parametrize("options", [{}, {"timeout": 5}, {"executor": "thread"}])
def test_stream_with_closed_senders_under_for_delivers_all_items(options):
    with make_closed_stream() as receiver:
        assert list(Loader(st.source(receiver, **options))) == ALL_ITEMS


async def test_stream_before_shard_delivers_items_of_rank():
    assert await read_all(st.source(make_closed_stream()) | st.shard(1, 2)) == ALL_ITEMS[1::2]


async def test_stream_of_other_type_is_read_and_closed():
    receiver = make_closed_stream([b"a", b"b", b"c"])
    batches = await read_all(st.source(TextReceiveStream(receiver)) | st.batch(2))
    assert flatten_batches(batches) == ["a", "b", "c"]
    assert receiver.statistics().open_receive_streams == 0


async def test_stream_closed_by_user_raises_stage_error():
    receiver = make_closed_stream()
    receiver.close()
    with pytest.raises(StageError, match="ClosedResourceError"):
        await read_all(st.source(receiver))
