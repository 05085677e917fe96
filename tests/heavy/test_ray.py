"""The Ray executor on a real cluster of two nodes, with one CPU each."""

import asyncio
import ctypes
import functools
import logging
import os
import random
import signal
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from hypothesis import given, settings
from PIL import Image
from ray.cluster_utils import Cluster

import stages as st
from pipeline import Loader, WorkerCrashed
from pipeline.executors.ray import handles, head
from pipeline.executors.ray._compat import disable_api_server
from tests.support.catalog import TYPICAL_RECIPES
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
    wait_until,
)
from tests.support.strategies import generate_recipes

# Ray relies on garbage collection to close files and reap child processes.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
RAY_OPTIONS = {"executor": "ray"}
FAST_HEALTH_CHECK_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 3,
}


@pytest.fixture(autouse=True, scope="module")
def cluster():
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as directory:
        environment = {
            "RAY_TMPDIR": directory,
            "RAY_AUTH_TOKEN": "tests",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        for name, value in (head.ENVIRONMENT_VARIABLES | environment).items():
            patch.setenv(name, value)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        disable_api_server()
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(**head.NODE_OPTIONS, _system_config=FAST_HEALTH_CHECK_CONFIG)
            cluster.add_node(**head.NODE_OPTIONS)
            ray.init(cluster.address, logging_level="ERROR")
            # Loaders share actors, so this loader keeps them running between tests.
            with Loader(st.source(range(1)) | st.map(abs, **RAY_OPTIONS)):
                yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            signal.signal(signal.SIGTERM, sigterm_handler)


@pytest.fixture(autouse=True)
def _assert_no_resource_leaks(cluster):
    """Override the global leak check to ignore Ray's processes and sockets. test_ray_lifetime.py checks those."""

    def list_engine_resources():
        resources = {thread for thread in threading.enumerate() if thread.name == "headrace-engine"}
        for process in psutil.process_iter(["cmdline"]):
            if "pipeline.workers.fork_server" in " ".join(process.info["cmdline"] or ()):
                try:
                    if process.environ().get("HEADRACE_TESTS_PID") == str(os.getpid()):
                        resources.add(process.pid)
                except psutil.Error:
                    continue
        return resources

    before = list_engine_resources()
    yield
    wait_until(lambda: not list_engine_resources() - before)


def get_actor_process():
    """Return the process of the calling worker's Ray actor."""
    return psutil.Process().parent().parent()


def append_raylet_pid(sample):
    time.sleep(0.01)
    return sample, get_actor_process().ppid()


def wait_until_both_nodes_used(loader):
    wait_until(lambda: len({raylet_pid for _, raylet_pid in loader}) == 2, 60)


def assert_matches_inline(recipe, *stage_options):
    assert to_builtin(run_epochs(recipe.build(*stage_options), 2, seed=7)) == to_builtin(
        run_epochs(recipe.build(), 2, seed=7)
    )


def test_ray_catalog_pipelines_match_inline():
    """The pipelines are chained into one job because job startup dominates the run time."""

    def run_catalog(options):
        return to_builtin(
            run_epoch(st.chain(*(recipe.build(options) for recipe in TYPICAL_RECIPES.values())), seed=7)
        )

    assert run_catalog(RAY_OPTIONS) == run_catalog({})


@settings(max_examples=3)
@given(recipe=generate_recipes())
def test_ray_random_pipelines_match_inline(recipe):
    assert_matches_inline(recipe, {}, RAY_OPTIONS, RAY_OPTIONS)


def test_ray_worker_setup_matches_process_pool():
    class EpochDataset:
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return self.epoch, random.random(), np.random.rand(), os.environ["OPENBLAS_NUM_THREADS"]

    def build_pipeline(executor):
        append_draw = st.per_worker(lambda: functools.partial(lambda draw, x: (*x, draw), random.random()))
        return st.source(EpochDataset(), executor=executor) | st.map(append_draw)

    actual = run_epochs(build_pipeline("ray"), 2)
    assert actual == run_epochs(build_pipeline("process"), 2, workers=1)
    assert [items[0][0] for items in actual] == [0, 1]


def test_ray_batches_are_writable_and_checkpoints_are_portable():
    def build_pipeline(**options):
        return (
            st.source(range(160), **options) | st.shuffle() | st.map(lambda x: np.full(9000, x)) | st.batch(4)
        )

    with Loader(build_pipeline(**RAY_OPTIONS)) as loader:
        retained = []
        for batch in loader:
            batch += 1
            retained.append(batch)
            if len(retained) == 7:
                state = save_state(loader)
    expected = run_epoch(build_pipeline())
    assert np.array_equal(np.array(retained) - 1, expected)
    assert np.array_equal(resume_epoch(build_pipeline(**RAY_OPTIONS), state), expected[7:])
    assert np.array_equal(resume_epoch(build_pipeline(), state), expected[7:])


@pytest.mark.parametrize("error_type", [KeyError, StopIteration])
def test_ray_error_is_raised_in_order_with_traceback(error_type):
    def fail_on_sample_9(sample):
        if sample == 9:
            raise error_type("no")
        return sample

    items, error = run_until_error(
        st.source(range(30)) | st.map(fail_on_sample_9, **RAY_OPTIONS) | st.batch(4)
    )
    assert to_builtin(items) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (error.where, error.sample, type(error.__cause__)) == ("sample 9", 9, error_type)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "fail_on_sample_9"


def test_ray_unpicklable_value_error_names_sample():
    lock = threading.Lock()
    items, error = run_until_error(
        st.source(range(9)) | st.map(lambda x: threading.Lock() if x == 5 else x, **RAY_OPTIONS)
    )
    assert (items, error.where) == ([0, 1, 2, 3, 4], "sample 5")
    assert "can't be pickled" in str(error)
    items, error = run_until_error(st.source(iter([0, 1, lock, 3])) | st.map(str, **RAY_OPTIONS))
    assert (items, error.where) == (["0", "1"], "sample 2")
    assert "per_worker" in str(
        run_until_error(st.source(range(3)) | st.map(lambda x: lock.locked(), **RAY_OPTIONS))[1]
    )


def test_ray_unloadable_job_fails_in_each_epoch():
    class UnloadableFunction:
        def __call__(self, sample):
            return sample

        def __reduce__(self):
            return __import__, ("only_on_the_users_machine",)

    with Loader(st.source(range(3)) | st.map(UnloadableFunction(), **RAY_OPTIONS)) as loader:
        for _ in range(2):
            with pytest.raises(Exception, match=r"UnloadableFunction.*only_on_the_users_machine"):
                list(loader)


def test_ray_timeout_retries_and_on_error_are_applied(tmp_path):
    def hang_or_fail(sample):
        if sample == 3:
            ctypes.PyDLL(None).sleep(60)  # holds the GIL
        if sample == 5 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError
        return sample

    errors = []
    stage = st.map(hang_or_fail, timeout=0.5, retries=1, on_error=errors.append, **RAY_OPTIONS)
    with Loader(st.source(range(8)) | stage) as loader:
        assert list(loader) == [0, 1, 2, 4, 5, 6, 7]
        stats = loader.stats().stages[-1]
    assert [(error.sample, type(error.__cause__)) for error in errors] == [(3, TimeoutError)]
    assert (stats.failures, stats.restarts) == (1, 2)


def test_ray_decode_image_fuses_with_source(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    for index in range(6):
        Image.effect_noise((64, 48), 10 + index).save(tmp_path / "a" / f"{index}.jpg")
    monkeypatch.chdir(tmp_path)
    paths = [f"a/{index}.jpg" for index in range(6)]

    def build_pipeline(executor):
        return st.source(paths, executor=executor) | st.decode_image(32, "random") | st.batch(3)

    with Loader(build_pipeline("ray")) as loader:
        assert np.array_equal(list(loader), run_epoch(build_pipeline("inline"), workers=0))
        assert "source | decode_image | batch  fused: ray" in loader.explain()
        assert {(stage.where, stage.lanes) for stage in loader.stats().stages} == {("ray", 2)}


@pytest.mark.parametrize("on_disk", [False, True])
def test_ray_cache_is_not_memory_mapped_by_workers(tmp_path, on_disk):
    def list_mapped_caches(row):
        return int(row[0]), [
            mapping.path
            for mapping in psutil.Process().memory_maps()
            if "headrace-" in mapping.path and "slab" not in mapping.path
        ]

    rows = st.source(range(20), **RAY_OPTIONS) | st.map(lambda x: np.full(3, x))
    pipeline = rows | st.cache(tmp_path if on_disk else None) | st.map(list_mapped_caches, **RAY_OPTIONS)
    assert run_epochs(pipeline, 2) == [[(x, []) for x in range(20)]] * 2


def test_ray_job_is_loaded_once_per_worker_and_memory_map_is_sent_by_path(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(100))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")[10:]
    log_path = tmp_path / "loads.txt"

    def record_load():
        with open(log_path, "a") as log:
            print(os.getpid(), file=log)
        return 0

    class LoadRecorder:
        def __reduce__(self):
            return record_load, ()

    recorder = LoadRecorder()
    stage = st.map(lambda x: (int(rows[x]) + recorder, os.fspath(rows.base.filename)), **RAY_OPTIONS)
    expected = [(10 + x, str(tmp_path / "rows.npy")) for x in range(50)]
    assert run_epochs(st.source(range(50)) | stage, 2) == [expected] * 2
    loading_pids = log_path.read_text().split()
    assert len(loading_pids) == len(set(loading_pids))


async def test_ray_two_loaders_share_cluster_without_blocking_loop(tmp_path):
    def wait_for_file(sample):
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return sample

    async def read_samples(function):
        async with Loader(st.source(range(4)) | st.map(function, **RAY_OPTIONS)) as loader:
            return [item async for item in loader]

    slow = asyncio.create_task(read_samples(wait_for_file))
    assert await read_samples(abs) == [0, 1, 2, 3]
    (tmp_path / "open").touch()
    assert await slow == [0, 1, 2, 3]


def test_ray_more_sources_than_cpus_complete(monkeypatch):
    monkeypatch.setattr(handles, "SCHEDULING_CHECK_SECONDS", 0.1)
    streams = [st.source(lambda: iter(range(3)), **RAY_OPTIONS) for _ in range(3)]
    assert run_epoch(st.chain(*streams)) == [0, 1, 2] * 3


@pytest.mark.parametrize(
    ("get_target_process", "expected_message"),
    [(psutil.Process, "SIGKILL"), (get_actor_process, "Ray actor was lost")],
)
def test_ray_repeatedly_crashing_sample_raises_worker_crashed(get_target_process, expected_message):
    def kill_on_sample_3(sample):
        if sample == 3:
            get_target_process().kill()
            time.sleep(60)
        return sample

    items, error = run_until_error(st.source(range(5)) | st.map(kill_on_sample_3, **RAY_OPTIONS))
    assert (items, error.where, type(error)) == ([0, 1, 2], "sample 3", WorkerCrashed)
    assert expected_message in str(error)


def test_ray_killed_fork_server_loses_no_sample(tmp_path):
    def kill_fork_server_once(sample):
        if sample == 11 and not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            psutil.Process().parent().kill()
            time.sleep(60)
        return sample

    assert run_epoch(
        st.source(lambda: iter(range(40)), **RAY_OPTIONS) | st.map(kill_fork_server_once)
    ) == list(range(40))
    assert (tmp_path / "done").exists()


def test_ray_removed_node_loses_no_sample(cluster):
    with Loader(st.source(range(150)) | st.map(append_raylet_pid, **RAY_OPTIONS)) as loader:
        wait_until_both_nodes_used(loader)
        (worker_node,) = cluster.worker_nodes
        actual = []
        raylet_pid = worker_node.all_processes["raylet"][0].process.pid
        for item in loader:
            actual.append(item)
            if len(actual) > 20 and item[1] == raylet_pid and cluster.worker_nodes:
                cluster.remove_node(worker_node, allow_graceful=False)
        assert [sample for sample, _ in actual] == list(range(150))
        assert not cluster.worker_nodes
        assert actual[-1][1] != raylet_pid
        assert loader.stats().stages[-1].restarts
        cluster.add_node(**head.NODE_OPTIONS)
        wait_until_both_nodes_used(loader)


def test_changes_between_epochs_reach_ray_workers(caplog, monkeypatch):
    options = {"scale": 1}

    def read(index):
        logging.getLogger("project").warning("sample %d", index)
        return options["scale"], Image.MAX_IMAGE_PIXELS

    with Loader(st.source(range(4)) | st.map(read, **RAY_OPTIONS)) as loader:
        for scale in (2, 3):
            options["scale"] = scale
            monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", scale)
            assert list(loader) == [(scale, scale)] * 4
    assert sum(record.name == "project" for record in caplog.records) == 8
