"""Shared fixtures, and the resource leak check that runs after every test."""

import gc
import io
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyarrow.csv
import pytest
import uvloop
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.event_loops import EVENT_LOOP_RUNNERS  # noqa: E402
from tests.support.resources import list_open_resources  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TEST_FAILED_KEY = pytest.StashKey[bool]()
# The resources that the previous test left open, which saves listing them again before the next one.
OPEN_RESOURCES_KEY = pytest.StashKey[set | None]()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a timeout or a child process, so one more worker keeps every core busy."""
    return os.process_cpu_count() + 1


def pytest_collection_finish():
    """Exclude the imported modules from later collections, each of which would take half a second."""
    gc.collect()
    gc.freeze()


class _ResourceCacheInvalidator:
    """A plugin, because pytest does not call this file's hooks for session fixtures."""

    def pytest_fixture_setup(self, fixturedef, request):
        if fixturedef.scope != "function":  # it may keep resources open
            request.config.stash[OPEN_RESOURCES_KEY] = None


def pytest_configure(config):
    config.pluginmanager.register(_ResourceCacheInvalidator())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[TEST_FAILED_KEY] = report.failed
    return report


@pytest.fixture(autouse=True, scope="session")
def _initialize_libraries():
    """libuv opens a pipe with its first loop, and Arrow with its first read. Neither closes it."""
    uvloop.new_event_loop().close()
    pyarrow.csv.read_csv(io.BytesIO(b"a\n1\n"))


@pytest.fixture(autouse=True, scope="session")
def _restore_sigint_handler():
    """A shell starts its background jobs with SIGINT ignored, and Python keeps that disposition."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache_directory(tmp_path_factory):
    """Indexes are written to the user's cache directory by default."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
        yield


@pytest.fixture(autouse=True)
def _assert_no_resource_leaks(request):
    stash = request.config.stash
    initial_resources = stash.get(OPEN_RESOURCES_KEY, None) or list_open_resources()
    stash[OPEN_RESOURCES_KEY] = None
    yield
    if request.node.stash.get(TEST_FAILED_KEY, False):
        return  # its traceback keeps its loaders alive
    stash[OPEN_RESOURCES_KEY] = _wait_for_release(initial_resources)


def _wait_for_release(allowed_resources):
    """Return the open resources once they are a subset of `allowed_resources`. Fail after 5 s."""
    start_time = time.monotonic()
    # A dropped loader shuts down on its own thread, and a caught exception can keep one in a reference cycle.
    while True:
        resources = list_open_resources()
        if resources <= allowed_resources:
            return resources
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < 5, f"leaked resources: {resources - allowed_resources}"
        if elapsed_seconds > 0.02:
            gc.collect()
        time.sleep(0.01)


@pytest.fixture(scope="session")
def executors():
    """Return every kind of `executor=` by name. The pools are fully started before any test counts threads."""
    with ThreadPoolExecutor(3) as thread_pool, ProcessPoolExecutor(1) as process_pool:
        process_pool.submit(int).result()
        list(thread_pool.map(threading.Barrier(3).wait, [10] * 3))
        builtin_executors = {name: name for name in ("inline", "thread", "process")}
        yield builtin_executors | {"ThreadPoolExecutor": thread_pool, "ProcessPoolExecutor": process_pool}


@pytest.fixture(params=["inline", "thread", "process", "ThreadPoolExecutor", "ProcessPoolExecutor"])
def executor(request, executors):
    return executors[request.param]


@pytest.fixture(params=EVENT_LOOP_RUNNERS)
def run_async(request):
    """Return a function that runs an `async def` without arguments, once for each event loop type."""
    return EVENT_LOOP_RUNNERS[request.param]
