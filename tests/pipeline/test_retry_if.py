"""The `retry_if` option, on each kind of executor and on remote files."""

import math
import random
import threading
import time
from itertools import pairwise

import anyio
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import run_epoch, run_until_error, wait_until
from tests.support.scripted_server import Reply, ScriptedServer, make_range_reply


def read_call_times(path):
    return list(map(float, path.read_text().split()))


def record_call(path):
    """Append the time to the file at `path`, and return the number of calls so far."""
    with path.open("a") as file:
        print(time.monotonic(), file=file)
    return len(read_call_times(path))


def fail_twice(path):
    if record_call(path) <= 2:
        raise OSError(path.name)
    return path.name


async def fail_twice_async(path):
    return fail_twice(path)


def block_once(path):
    if record_call(path) == 1:
        time.sleep(1)
    return path.name


async def block_once_async(path):
    if record_call(path) == 1:
        await anyio.sleep_forever()
    return path.name


def make_stage(executor, function, async_function, **options):
    if executor == "async":
        return st.map(async_function, **options)
    return st.map(function, executor=executor, **options)


@pytest.mark.parametrize("executor", ["inline", "thread", "process", "async"])
def test_retry_if_result_selects_failure_backoff_or_delay(executor, tmp_path):
    decisions = {"false": False, "true": True, "zero": 0, "seconds": 0.15, "excessive": 3601}
    errors = []
    stage = make_stage(
        executor,
        fail_twice,
        fail_twice_async,
        retries=3,
        retry_if=lambda error: decisions[str(error)],
        on_error=errors.append,
    )
    with Loader(st.source([tmp_path / name for name in decisions]) | stage, workers=1) as loader:
        assert list(loader) == ["true", "zero", "seconds"]
        assert loader.stats()[-1].retries == 6
    assert [str(error.__cause__) for error in errors] == ["false", "excessive"]
    assert any("maximum is 3600" in note for note in errors[1].__cause__.__notes__)
    assert [len(read_call_times(tmp_path / name)) for name in decisions] == [1, 3, 3, 3, 1]
    assert all(end - start >= 0.14 for start, end in pairwise(read_call_times(tmp_path / "seconds")))


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inline", "process", "async"])
def test_retry_if_after_timeout_waits_longer_than_timeout(executor, tmp_path):
    def choose_retry(error):
        return isinstance(error, TimeoutError) and 0.3

    stage = make_stage(executor, block_once, block_once_async, timeout=0.2, retries=1, retry_if=choose_retry)
    assert run_epoch(st.source([tmp_path / "a"]) | stage, workers=1) == ["a"]
    first_time, second_time = read_call_times(tmp_path / "a")
    assert second_time - first_time >= 0.4


@pytest.mark.parametrize("executor", ["inline", "async"])
def test_retry_if_always_true_stops_after_retries(executor, tmp_path):
    errors = []
    stage = make_stage(
        executor, fail_twice, fail_twice_async, retries=1, retry_if=lambda error: errors.append(error) or 0
    )
    _, error = run_until_error(st.source([tmp_path / "a"]) | stage)
    assert isinstance(error.__cause__, OSError)
    assert len(errors) == 1
    assert len(read_call_times(tmp_path / "a")) == 2


@pytest.mark.parametrize("executor", ["inline", "async"])
@pytest.mark.parametrize(
    "retry_if",
    [
        *(lambda _, value=value: value for value in (None, "1", -1, math.nan, math.inf)),
        lambda error: error.status,
    ],
)
def test_retry_if_faulty_function_raises_despite_on_error(executor, retry_if, tmp_path):
    stage = make_stage(
        executor, fail_twice, fail_twice_async, retries=1, retry_if=retry_if, on_error="skip", max_failures=9
    )
    _, error = run_until_error(st.source([tmp_path / "a"]) | stage)
    assert "retry_if" in str(error)
    assert "OSError: a" in str(error)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"retry_if": bool}, ValueError, "retry_if needs retries"),
        ({"retry_if": True, "retries": 1}, TypeError, "retry_if must be callable"),
        ({"retry_if": fail_twice_async, "retries": 1}, TypeError, "synchronous"),
    ],
)
def test_retry_if_invalid_argument_raises_at_construction(options, error_type, message):
    with pytest.raises(error_type, match=message):
        st.map(str, **options)


def draw_and_fail_twice(path):
    random.random()  # an inline stage then holds the global generators
    return fail_twice(path)


@pytest.mark.parametrize("executor", ["inline", "process", "async"])
async def test_retry_if_wait_when_cancelled_does_not_block_next_epoch(executor, tmp_path):
    path = tmp_path / "a"

    def choose_retry(_):
        return 20 if len(read_call_times(path)) == 1 else 0

    async def cancel_after_first_call(scope):
        while not path.exists():
            await anyio.sleep(0.01)
        await anyio.sleep(0.05)
        scope.cancel()

    stage = make_stage(executor, draw_and_fail_twice, fail_twice_async, retries=1, retry_if=choose_retry)
    start_time = time.monotonic()
    async with Loader(st.source([path]) | stage, workers=1) as loader:
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_after_first_call, group.cancel_scope)
            async for _ in loader:
                pytest.fail("the retry started before its delay")
        assert [name async for name in loader] == ["a"]
    assert time.monotonic() - start_time < 15


@pytest.mark.parametrize("name", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_retry_if_wait_after_break_frees_user_executor(name, executors, tmp_path):
    (tmp_path / "a").write_text("0 0 ")
    stage = st.map(fail_twice, executor=executors[name], retries=1, retry_if=lambda _: 20)
    with Loader(st.source([tmp_path / "a", tmp_path / "b"]) | stage) as loader:
        for _ in loader:
            wait_until((tmp_path / "b").exists)
            break
    # The barrier needs all three threads.
    probe = threading.Barrier(3).wait if name == "ThreadPoolExecutor" else int
    list(executors[name].map(probe, [10] * 3, timeout=10))
    assert len(read_call_times(tmp_path / "b")) == 1


def make_throttling_server():
    def make_reply(request):
        if len(server.requests) == 1:
            return Reply(status=503, headers={"Retry-After": "20"})
        return make_range_reply(request, b"a\nb\n")

    server = ScriptedServer(make_reply)
    return server


def test_retry_if_seconds_for_remote_file_replace_retry_after():
    start_time = time.monotonic()
    with make_throttling_server() as server:
        assert run_epoch(st.lines(f"{server.url}/a.txt", retries=1, retry_if=lambda _: 0)) == ["a", "b"]
    assert time.monotonic() - start_time < 15


@pytest.mark.parametrize(
    ("decision", "message"), [(False, "503.*because of retry_if"), (None, "retry_if must return")]
)
def test_retry_if_false_or_invalid_for_remote_file_fails_after_one_request(decision, message):
    with make_throttling_server() as server, pytest.raises(Exception, match=message):
        run_epoch(st.lines(f"{server.url}/a.txt", retries=3, retry_if=lambda _: decision))
    assert len(server.requests) == 1


def test_retry_if_added_to_stage_keeps_disk_cache_and_checkpoint(tmp_path):
    def make_pipeline(**options):
        return st.source(range(4)) | st.map(str, **options) | st.cache(tmp_path)

    with Loader(make_pipeline()) as loader:
        state = loader.state_dict()
        expected = list(loader)
    cache_directories = set(tmp_path.iterdir())
    with Loader(make_pipeline(retries=1, retry_if=lambda _: False)) as loader:
        loader.load_state_dict(state)
        assert list(loader) == expected
    assert set(tmp_path.iterdir()) == cache_directories
