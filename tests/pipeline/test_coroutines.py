"""The consumer's event loop: which code runs on it, and that the loader never blocks it."""

import asyncio
import itertools
import threading
import time

import anyio
import pytest

import stages as st
from pipeline import Loader, StageError, stage
from tests.support.execution import run_epoch, run_epoch_async, to_builtin, wait_until
from tests.support.samples import CallRecorder, Dataset, inject_fault


@stage
async def running_mean(samples, *, decay):
    mean = 0
    async for sample in samples:
        await anyio.lowlevel.checkpoint()
        mean = decay * mean + (1 - decay) * sample
        yield mean


def test_user_stage_in_new_epoch_restarts(run_async):
    async def main():
        async with Loader(st.source([8, 4, 2]) | running_mean(decay=0.5) | st.batch(2)) as loader:
            return [[batch async for batch in loader] for _ in range(2)]

    assert to_builtin(run_async(main)) == [[[4, 4], [3]]] * 2


def test_user_stage_may_stop_early_and_yield_extra_items():
    @stage
    async def duplicate_until(samples, stop):
        async for sample in samples:
            if sample == stop:
                break
            yield sample
            yield sample
        yield "end"

    assert run_epoch(st.source(itertools.count) | duplicate_until(2)) == [0, 0, 1, 1, "end"]


def build_thread_id_pipeline(**options):
    """Build a pipeline whose only sample lists the thread ids of its async source, map and user stage."""

    async def generate_samples():
        await anyio.sleep(0)
        yield [threading.get_ident()]

    async def append_thread_id(thread_ids):
        await anyio.sleep(0)
        return [*thread_ids, threading.get_ident()]

    @stage
    async def user_stage(samples):
        async for thread_ids in samples:
            yield await append_thread_id(thread_ids)

    pipeline = st.source(generate_samples, **options) | st.map(append_thread_id, **options)
    return pipeline if options else pipeline | user_stage()


def test_coroutines_under_async_for_run_on_consumer_loop(run_async):
    assert run_async(lambda: run_epoch_async(build_thread_id_pipeline())) == [[threading.get_ident()] * 3]


def test_coroutines_under_for_or_thread_executor_run_on_private_loop(run_async):
    for (thread_ids,) in (
        run_epoch(build_thread_id_pipeline()),
        run_async(lambda: run_epoch_async(build_thread_id_pipeline(executor="thread"))),
    ):
        assert threading.get_ident() not in thread_ids


def test_live_source_samples_are_delivered_immediately(run_async):
    async def main():
        send, receive = anyio.create_memory_object_stream(1)
        with send, receive, anyio.fail_after(10):
            pipeline = st.source(receive) | st.map(abs, executor="thread") | running_mean(decay=0)
            async with Loader(pipeline) as loader:
                send.send_nowait(1)
                async for number in loader:
                    if number == 300:
                        send.close()
                    else:
                        send.send_nowait(number + 1)
        return number

    assert run_async(main) == 300


def test_slow_generator_samples_are_delivered_immediately():
    consumed = threading.Semaphore(0)

    def generate_in_lockstep():
        for number in range(100):
            yield number
            assert consumed.acquire(timeout=5), f"sample {number} was not delivered"

    received = []
    with Loader(st.source(generate_in_lockstep) | st.map(abs)) as loader:
        for number in loader:
            received.append(number)
            consumed.release()
    assert received == list(range(100))


def test_async_map_with_concurrency_reaches_limit(run_async):
    async def main():
        limit_reached = anyio.Event()
        running = set()
        max_running_count = 0

        async def wait_for_limit(sample):
            nonlocal max_running_count
            running.add(sample)
            max_running_count = max(max_running_count, len(running))
            if max_running_count == 5:
                limit_reached.set()
            await limit_reached.wait()
            running.remove(sample)
            return sample

        with anyio.fail_after(10):
            return await run_epoch_async(
                st.source(range(30)) | st.map(wait_for_limit, concurrency=5)
            ), max_running_count

    assert run_async(main) == (list(range(30)), 5)


def test_event_loop_while_stage_blocks_keeps_running(run_async):
    entered = threading.Event()
    release = threading.Event()

    def block_until_released(_):
        entered.set()
        return release.wait(5)

    async def release_when_entered():
        while not entered.is_set():
            await anyio.sleep(0.001)
        release.set()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(release_when_entered)
            return await run_epoch_async(st.source([1]) | st.map(block_until_released))

    assert run_async(main) == [True]


async def test_sync_stages_while_consumer_blocks_loop_keep_running():
    step_started = threading.Event()
    recorder = CallRecorder()
    data = Dataset(5, inject_fault({1}, lambda: step_started.wait(5)))
    async with Loader(st.source(data) | st.map(recorder) | st.batch(1) | st.prefetch(4)) as loader:
        batches = aiter(loader)  # dropping it would end the epoch
        await anext(batches)
        step_started.set()
        wait_until(lambda: len(recorder.seen) == 5)


def test_timeout_while_consumer_blocks_loop_does_not_expire(run_async):
    async def sleep_briefly(sample):
        for _ in range(sample):
            await anyio.sleep(0.002)
        return sample

    async def main():
        received = []
        async with Loader(st.source(range(4)) | st.map(sleep_briefly, concurrency=4, timeout=0.1)) as loader:
            async for sample in loader:
                if sample < 2:
                    time.sleep(0.2)
                received.append(sample)
        return received

    assert run_async(main) == [0, 1, 2, 3]


def test_async_map_exceeding_timeout_raises_stage_error(run_async):
    async def sleep_forever(_):
        await anyio.sleep_forever()

    with pytest.raises(StageError, match="sample 0") as exc_info:
        run_async(lambda: run_epoch_async(st.source([0]) | st.map(sleep_forever, timeout=0.02)))
    assert isinstance(exc_info.value.__cause__, TimeoutError)


def test_user_generators_on_break_or_cancellation_are_closed(run_async):
    closed = []

    async def generate_samples():
        try:
            yield 0
            await anyio.sleep_forever()
        finally:
            closed.append("source")

    @stage
    async def user_stage(samples):
        try:
            async for sample in samples:
                yield sample
        finally:
            closed.append("stage")

    async def main():
        async with Loader(st.source(generate_samples) | user_stage()) as loader:
            async for _ in loader:
                break
        with anyio.CancelScope() as scope:
            async with Loader(st.source(generate_samples) | user_stage()) as loader:
                async for _ in loader:
                    scope.cancel()
        with anyio.fail_after(5):
            while len(closed) < 4:
                await anyio.sleep(0.001)
        return scope.cancelled_caught

    assert run_async(main)
    assert sorted(closed) == ["source", "source", "stage", "stage"]


async def test_aclose_mid_epoch_leaks_no_task():
    initial_tasks = asyncio.all_tasks()
    loader = Loader(st.source(range(1, 10**6)) | running_mean(decay=0) | st.map(lambda x: x) | st.prefetch(2))
    assert await anext(aiter(loader)) == 1
    await loader.aclose()
    assert asyncio.all_tasks() == initial_tasks


async def test_anext_when_cancelled_loses_no_item():
    release = threading.Event()
    async with Loader(st.source(Dataset(4, inject_fault({0}, release.wait)))) as loader:
        samples = aiter(loader)
        try:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(samples), 0.01)
        finally:
            release.set()
        assert [sample async for sample in samples] == [0, 1, 2, 3]


def test_loader_reused_across_event_loops_delivers_samples(run_async):
    with Loader(st.source([2, 4]) | running_mean(decay=0.5)) as loader:

        async def read_first_sample():
            async for sample in loader:
                return sample

        assert [run_async(read_first_sample), run_async(read_first_sample), list(loader)] == [1, 1, [1, 2.5]]
