"""The options of an `async def` in `map`, `filter` and `flat_map`, on each kind of event loop."""

import collections
import itertools
import threading
import time

import anyio
import pytest
from anyio.abc import SocketAttribute

import stages as st
from pipeline import Loader, StageError
from tests.support.execution import run_epoch, run_epoch_async, yield_to_event_loop


@pytest.fixture(params=["map", "filter", "flat_map"])
def build_pipeline(request):
    """Return a builder of pipelines that yield `range(count)` and await `on_sample(sample)` for each sample."""
    make_result = {"map": lambda x: x, "filter": lambda _: True, "flat_map": lambda x: [x]}[request.param]

    def build(count, on_sample, **options):
        async def process_sample(sample):
            await on_sample(sample)
            return make_result(sample)

        return st.source(range(count)) | getattr(st, request.param)(process_sample, **options)

    return build


async def run_until_error_async(pipeline):
    items = []

    async def read_items(loader):
        async for item in loader:
            items.append(item)

    async with Loader(pipeline) as loader:
        with pytest.raises(StageError) as exc_info, anyio.fail_after(10):
            await read_items(loader)
    return items, exc_info.value


async def fail_every_fourth_sample(sample):
    await yield_to_event_loop(sample % 3)
    if sample % 4 == 3:
        raise ValueError(sample)


@pytest.mark.parametrize("concurrency", [None, 6])
def test_async_stage_with_concurrency_reaches_limit_on_consumer_loop_in_order(
    run_async, build_pipeline, concurrency
):
    async def main():
        limit_reached = anyio.Event()
        running = set()
        running_counts = set()
        thread_ids = set()

        async def on_sample(sample):
            running.add(sample)
            running_counts.add(len(running))
            thread_ids.add(threading.get_ident())
            if len(running) == (concurrency or 1):
                limit_reached.set()
            await limit_reached.wait()
            await yield_to_event_loop(-sample % 5)
            running.remove(sample)

        with anyio.fail_after(10):
            return (
                await run_epoch_async(build_pipeline(60, on_sample, concurrency=concurrency)),
                max(running_counts),
                thread_ids,
            )

    assert run_async(main) == (list(range(60)), concurrency or 1, {threading.get_ident()})


def test_async_stage_unordered_does_not_wait_for_slow_call(run_async, build_pipeline):
    async def main():
        release = anyio.Event()
        received = []
        pipeline = build_pipeline(
            300, lambda x: yield_to_event_loop(0) if x else release.wait(), concurrency=2, ordered=False
        )
        with anyio.fail_after(10):
            async with Loader(pipeline) as loader:
                async for item in loader:
                    received.append(item)
                    if len(received) == 299:
                        release.set()
        return received

    assert run_async(main) == [*range(1, 300), 0]


def test_async_stage_error_is_raised_at_its_sample_index(run_async, build_pipeline):
    items, error = run_async(
        lambda: run_until_error_async(
            build_pipeline(20, fail_every_fourth_sample, concurrency=8, name="fetch")
        )
    )
    assert (items, error.stage, error.where, error.sample) == ([0, 1, 2], "fetch", "sample 3", 3)
    assert repr(error.__cause__) == "ValueError(3)"


@pytest.mark.parametrize("exception_type", [StopIteration, StopAsyncIteration, SystemExit])
def test_async_map_raising_special_exception_gives_stage_error(run_async, exception_type):
    async def process_sample(_):
        raise exception_type

    items, error = run_async(lambda: run_until_error_async(st.source([0]) | st.map(process_sample)))
    assert (items, error.where) == ([], "sample 0")


def test_max_failures_over_two_epochs_applies_per_epoch(run_async, build_pipeline):
    def build_skipping_pipeline(max_failures):
        return build_pipeline(
            12, fail_every_fourth_sample, concurrency=8, on_error="skip", max_failures=max_failures
        )

    async def main():
        async with Loader(build_skipping_pipeline(3)) as loader:
            return [[item async for item in loader] for _ in range(2)], await run_until_error_async(
                build_skipping_pipeline(2)
            )

    expected = [x for x in range(12) if x % 4 != 3]
    epoch_items, (items, error) = run_async(main)
    assert (epoch_items, items, error.sample) == ([expected, expected], expected, 11)


@pytest.mark.parametrize("is_async_callback", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("is_sync_function", [False, True], ids=["coroutine", "thread"])
def test_on_error_callback_under_async_for_runs_on_consumer_loop(
    run_async, is_async_callback, is_sync_function
):
    calls = []

    def record_error(error):
        calls.append((error.sample, type(error), threading.get_ident(), anyio.get_current_task() is not None))

    async def record_error_async(error):
        await yield_to_event_loop(2)
        record_error(error)

    async def process_sample(sample):
        return 6 // sample

    on_error = record_error_async if is_async_callback else record_error
    if is_sync_function:
        divide = st.map(lambda x: 6 // x, on_error=on_error, executor="thread")
    else:
        divide = st.map(process_sample, on_error=on_error)
    pipeline = st.source([1, 0, 2, 0]) | divide
    assert run_async(lambda: run_epoch_async(pipeline)) == [6, 3]
    assert calls == [(0, StageError, threading.get_ident(), True)] * 2


def test_timeout_expired_cancels_retries_and_skips_call(run_async, build_pipeline):
    attempts = collections.Counter()
    cancelled = []
    errors = []

    async def on_sample(sample):
        attempts[sample] += 1
        if attempts[sample] <= sample:
            try:
                await anyio.sleep_forever()
            finally:
                cancelled.append(sample)

    pipeline = build_pipeline(3, on_sample, concurrency=3, timeout=0.02, retries=1, on_error=errors.append)
    assert run_async(lambda: run_epoch_async(pipeline)) == [0, 1]
    assert (attempts, sorted(cancelled)) == ({0: 1, 1: 2, 2: 2}, [1, 2, 2])
    assert [(error.sample, type(error.__cause__)) for error in errors] == [(2, TimeoutError)]


def test_retries_exhausted_back_off_and_raise_last_error(run_async):
    call_times = []

    async def process_sample(_):
        call_times.append(time.monotonic())
        raise ValueError(len(call_times))

    _, error = run_async(lambda: run_until_error_async(st.source([0]) | st.map(process_sample, retries=2)))
    assert repr(error.__cause__) == "ValueError(3)"
    assert all(after - before > 0.01 for before, after in itertools.pairwise(call_times))


def test_rate_with_concurrent_calls_is_enforced_and_excluded_from_timeout(run_async):
    async def get_call_time(_):
        await yield_to_event_loop(1)
        return time.monotonic()

    start_time = time.monotonic()
    call_times = run_async(
        lambda: run_epoch_async(
            st.source(range(16)) | st.map(get_call_time, concurrency=16, rate=100, timeout=0.1)
        )
    )
    assert all(
        call_time - start_time >= call_index / 100 - 0.002
        for call_index, call_time in enumerate(sorted(call_times))
    )


def test_timeout_with_blocked_loop_expires_only_for_stuck_call(run_async):
    errors = []

    async def main():
        waiting = anyio.Semaphore(0)
        blocked = anyio.Event()

        async def process_sample(sample):
            if sample == 0:
                for _ in range(3):
                    await waiting.acquire()
            else:
                waiting.release()
                await blocked.wait()
                if sample == 2:
                    await anyio.sleep_forever()
                await anyio.sleep(0.005)
            return sample

        stages = st.map(process_sample, concurrency=4, timeout=0.1, on_error=errors.append)
        received = []
        async with Loader(st.source(range(4)) | stages) as loader:
            async for sample in loader:
                if sample == 0:
                    time.sleep(0.2)
                blocked.set()
                received.append(sample)
        return received

    assert run_async(main) == [0, 1, 3]
    assert [(error.sample, type(error.__cause__)) for error in errors] == [(2, TimeoutError)]


def test_break_with_calls_in_flight_cancels_them(run_async, build_pipeline):
    running = set()

    async def on_sample(sample):
        running.add(sample)
        try:
            if sample:
                await anyio.sleep_forever()
            await yield_to_event_loop()
        finally:
            running.remove(sample)

    async def main():
        async with Loader(build_pipeline(50, on_sample, concurrency=4)) as loader:
            async for item in loader:
                assert item == 0
                break
        return set(running)

    assert run_async(main) == set()


def test_async_map_using_consumer_loop_connection_succeeds(run_async):
    async def echo_uppercase(stream):
        async with stream:
            async for data in stream:
                await stream.send(data.upper())

    async def main():
        async def send_request(letter):
            await client.send(letter)
            return await client.receive()

        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        client = await anyio.connect_tcp(*listener.extra(SocketAttribute.local_address))
        async with listener, client, anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, echo_uppercase)
            received = await run_epoch_async(st.source([b"a", b"b"]) | st.map(send_request))
            tasks.cancel_scope.cancel()
        return received

    assert run_async(main) == [b"A", b"B"]


def test_flat_map_with_async_generator_function_yields_all_items(run_async):
    async def generate_range(stop):
        for number in range(stop):
            await yield_to_event_loop(1)
            yield number

    pipeline = st.source([2, 0, 3]) | st.flat_map(generate_range, concurrency=2)
    assert run_async(lambda: run_epoch_async(pipeline)) == run_epoch(pipeline) == [0, 1, 0, 1, 2]
