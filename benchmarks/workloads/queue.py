import asyncio
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.outputs import SAME_SAMPLES
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

CAPACITY = 1024
CHUNK_SIZE = 64
TASKS = "Headrace, tasks"
BULK_TASKS = "Headrace, tasks, 64 at a time"
STDLIB_TASKS = "asyncio.PriorityQueue"
THREADS = "Headrace, threads"
BULK_THREADS = "Headrace, threads, 64 at a time"
STDLIB_THREADS = "queue.PriorityQueue"

workload = Workload(
    "2 producers and 2 consumers pass items with random priorities through a `PriorityQueue` of 1,024. "
    "The standard library's queues have no bulk operations.",
    unit="items/s",
    sample_count=64_000,
    checks=[replace(SAME_SAMPLES, sample_count=6_400)],
    targets=[
        expect_speedup(1, STDLIB_TASKS, contender_name=TASKS),
        expect_speedup(2, STDLIB_TASKS, contender_name=BULK_TASKS),
        expect_speedup(1, STDLIB_THREADS, contender_name=THREADS),
        expect_speedup(2, STDLIB_THREADS, contender_name=BULK_THREADS),
    ],
)


def make_producer_inputs(sample_count):
    """Return the priorities and items of each producer."""
    rng = random.Random(0)
    return [
        ([rng.random() for _ in range(sample_count // 2)], list(range(producer_index, sample_count, 2)))
        for producer_index in range(2)
    ]


def make_task_epoch(sample_count, make_queue, produce_items, consume_items):
    inputs = make_producer_inputs(sample_count)

    async def iterate_epoch():
        shared_queue = make_queue(CAPACITY)
        producers = [produce_items(shared_queue, *producer_input) for producer_input in inputs]
        *_, first_items, second_items = await asyncio.gather(
            *producers, *(consume_items(shared_queue, sample_count // 2) for _ in inputs)
        )
        yield np.array(first_items + second_items)

    return iterate_epoch


def make_thread_epoch(sample_count, make_queue, produce_items, consume_items):
    inputs = make_producer_inputs(sample_count)

    def iterate_epoch():
        shared_queue = make_queue(CAPACITY)
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(produce_items, shared_queue, *producer_input) for producer_input in inputs]
            futures += [pool.submit(consume_items, shared_queue, sample_count // 2) for _ in inputs]
            *_, first_items, second_items = [future.result() for future in futures]
        yield np.array(first_items + second_items)

    return iterate_epoch


def make_headrace_queue(capacity):
    from pipeline import PriorityQueue

    return PriorityQueue(capacity)


def make_headrace_sync_queue(capacity):
    return make_headrace_queue(capacity).sync


async def get_items_async(shared_queue, count):
    return [(await shared_queue.get())[1] for _ in range(count)]


def get_items_sync(shared_queue, count):
    return [shared_queue.get()[1] for _ in range(count)]


@workload.register_contender(TASKS, "ours")
def build_tasks(sample_count):
    async def produce_items(shared_queue, priorities, items):
        for priority, item in zip(priorities, items, strict=True):
            await shared_queue.put(priority, item)

    return make_task_epoch(sample_count, make_headrace_queue, produce_items, get_items_async)


@workload.register_contender(BULK_TASKS, "ours")
def build_bulk_tasks(sample_count):
    async def produce_items(shared_queue, priorities, items):
        for start in range(0, len(items), CHUNK_SIZE):
            await shared_queue.put_many(
                priorities[start : start + CHUNK_SIZE], items[start : start + CHUNK_SIZE]
            )

    async def consume_items(shared_queue, count):
        return [
            item for _ in range(count // CHUNK_SIZE) for item in (await shared_queue.get_many(CHUNK_SIZE))[1]
        ]

    return make_task_epoch(sample_count, make_headrace_queue, produce_items, consume_items)


@workload.register_contender(STDLIB_TASKS)
def build_stdlib_tasks(sample_count):
    async def produce_items(shared_queue, priorities, items):
        for entry in zip(priorities, items, strict=True):
            await shared_queue.put(entry)

    return make_task_epoch(sample_count, asyncio.PriorityQueue, produce_items, get_items_async)


@workload.register_contender(THREADS, "ours")
def build_threads(sample_count):
    def produce_items(shared_queue, priorities, items):
        for priority, item in zip(priorities, items, strict=True):
            shared_queue.put(priority, item)

    return make_thread_epoch(sample_count, make_headrace_sync_queue, produce_items, get_items_sync)


@workload.register_contender(BULK_THREADS, "ours")
def build_bulk_threads(sample_count):
    def produce_items(shared_queue, priorities, items):
        for start in range(0, len(items), CHUNK_SIZE):
            shared_queue.put_many(priorities[start : start + CHUNK_SIZE], items[start : start + CHUNK_SIZE])

    def consume_items(shared_queue, count):
        return [item for _ in range(count // CHUNK_SIZE) for item in shared_queue.get_many(CHUNK_SIZE)[1]]

    return make_thread_epoch(sample_count, make_headrace_sync_queue, produce_items, consume_items)


@workload.register_contender(STDLIB_THREADS)
def build_stdlib_threads(sample_count):
    def produce_items(shared_queue, priorities, items):
        for entry in zip(priorities, items, strict=True):
            shared_queue.put(entry)

    return make_thread_epoch(sample_count, queue.PriorityQueue, produce_items, get_items_sync)
