"""The released names, parameters and attributes still exist."""

import dataclasses
from operator import attrgetter

import pytest

import pipeline
import stages as st
from pipeline import Loader, PipelineError, PriorityQueue, StageError
from tests.compatibility.signatures import assert_accepts_released_calls
from tests.compatibility.snapshots import load_snapshot

STAGE_NAMES = load_snapshot("exports", "stages", lambda: st.__all__)
QUEUE_METHODS = ["put", "put_many", "get", "get_many", "get_up_to"]
PIPELINE_CALLABLES = [
    "Loader",
    "Loader.aclose",
    "Loader.close",
    "Loader.explain",
    "Loader.load_state_dict",
    "Loader.set_epoch",
    "Loader.state_dict",
    "Loader.stats",
    "Loader.trace",
    "Pipeline.peek",
    "PriorityQueue",
    "PriorityQueue.abort",
    "PriorityQueue.close",
    *(f"PriorityQueue.{name}" for name in QUEUE_METHODS),
    "StageError",
    "WorkerCrashed",
    "stage",
]


@pytest.mark.parametrize("package", [pipeline, st], ids=attrgetter("__name__"))
def test_package_exports_include_released_names(package):
    expected = load_snapshot("exports", package.__name__, lambda: package.__all__)
    assert set(expected) <= set(package.__all__)
    assert [name for name in expected if not callable(getattr(package, name))] == []


@pytest.mark.parametrize("name", STAGE_NAMES)
def test_stage_signature_accepts_released_calls(name):
    assert_accepts_released_calls(f"stages.{name}", getattr(st, name))


@pytest.mark.parametrize("name", PIPELINE_CALLABLES)
def test_engine_signature_accepts_released_calls(name):
    assert_accepts_released_calls(f"pipeline.{name}", attrgetter(name)(pipeline))


@pytest.mark.parametrize("name", QUEUE_METHODS)
def test_sync_queue_signature_accepts_released_calls(name):
    assert_accepts_released_calls(f"pipeline.PriorityQueue.sync.{name}", getattr(PriorityQueue(1).sync, name))


def test_stage_options_accept_released_keywords():
    stage = st.map(
        abs,
        executor="thread",
        concurrency=2,
        ordered=False,
        timeout=60,
        retries=1,
        rate=1000,
        on_error="skip",
        max_failures=1,
        name="magnitude",
    )
    assert isinstance(stage, pipeline.Stage)
    assert (st.source([-1]) | stage).peek(1, after="magnitude") == [1]


def test_exceptions_keep_released_base_classes():
    assert issubclass(pipeline.WorkerCrashed, StageError)
    assert issubclass(StageError, PipelineError)
    assert issubclass(pipeline.CheckpointMismatch, PipelineError)
    assert not issubclass(pipeline.QueueClosed, PipelineError)


def test_stage_error_has_documented_attributes():
    with pytest.raises(StageError) as caught:
        list(Loader(st.source(["1", "x"]) | st.map(int, name="parse")))
    assert caught.value.stage == "parse"
    assert "sample 1" in caught.value.where
    assert caught.value.sample == "x"
    assert isinstance(caught.value.__cause__, ValueError)


def test_loader_has_documented_attributes():
    with Loader(st.source(range(6)) | st.batch(2)) as loader:
        loader.set_epoch(3)
        batches = iter(loader)
        next(batches)
        assert (len(loader), loader.epoch, loader.position) == (3, 3, 1)


def test_stats_have_released_fields():
    with Loader(st.source(range(6)) | st.map(abs, name="magnitude")) as loader:
        list(loader)
        stats = loader.stats()
    assert stats["magnitude"] == stats[1] == list(stats)[1]
    assert_accepts_released_calls("pipeline.Loader.stats().plot", stats.plot)
    for case, record in [("stats fields", stats), ("stage record fields", stats[1])]:
        actual = [field.name for field in dataclasses.fields(record)]
        assert set(load_snapshot("exports", case, actual.copy)) <= set(actual)


def test_priority_queue_has_released_attributes():
    queue = PriorityQueue(3)
    assert (queue.capacity, queue.closed) == (3, False)
    queue.close()
    with pytest.raises(pipeline.QueueClosed) as caught:
        queue.sync.put_many([1], ["item"])
    assert queue.closed
    assert caught.value.inserted == 0


def test_image_folder_has_documented_attributes(tmp_path):
    for name in ["cat", "dog"]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").write_bytes(b"not decoded")
    images = st.image_folder(tmp_path)
    assert list(images.classes) == ["cat", "dog"]
    assert list(images.labels) == [0, 1]
