"""Runs the programs in examples/ as a user would."""

import asyncio
import re
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from examples import fetch_images, inference_service, language_model, recommender
from pipeline import Loader, StageError
from tests.support.scripted_server import Reply, ScriptedServer
from tests.support.scripts import REPOSITORY_ROOT, run_python

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def run_example(name, *arguments):
    return run_python(str(REPOSITORY_ROOT / "examples" / f"{name}.py"), *map(str, arguments))


@pytest.mark.slow
def test_photos_example_reads_all_images_in_each_epoch():
    image_counts = re.findall(r"epoch (\d): (\d+) images", run_example("photos"))
    assert image_counts == [(str(epoch), "256") for epoch in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use_real_data", "batch_size"), [(True, 10), (False, 200)], ids=["real", "synthetic"]
)
def test_fashion_mnist_example_reduces_loss(tmp_path, use_real_data, batch_size):
    if use_real_data and not FASHION_MNIST_DIRECTORY.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    stdout = run_example("fashion_mnist", *([] if use_real_data else [tmp_path]), "--batch", batch_size)
    assert ("synthetic" in stdout) != use_real_data
    steps, losses = np.array(re.findall(r"step (\d+): loss (\S+)", stdout), float).T
    assert steps[-1] == min(400, (60_000 if use_real_data else 30_000) // batch_size)
    assert losses[0] > 1.2
    assert losses[-1] < 1.0


@pytest.mark.slow
def test_video_clips_example_yields_one_clip_for_each_video():
    train, validation = run_example("video_clips").splitlines()
    assert train.startswith("train: clips (4, 8, 224, 224, 3)")
    assert validation == "validation: clips (4, 8, 224, 224, 3), labels [0, 0, 1, 1]"


@pytest.mark.slow
def test_recommender_example_yields_each_matching_row_once_in_dense_batches(tmp_path):
    recommender.write_click_log(tmp_path)
    expected = pq.read_table(tmp_path).to_pandas().query("day != 3 and dwell_seconds >= 1")
    with Loader(recommender.build_pipeline(tmp_path)) as loader:
        batches = list(loader)
    assert {len(batch["event_id"]) for batch in batches[:-1]} == {8192}
    event_ids = np.concatenate([batch["event_id"] for batch in batches])
    assert sorted(event_ids) == sorted(expected["event_id"])
    assert batches[0]["price"].dtype == np.float32
    assert batches[0]["history"].shape == (8192, recommender.MAX_HISTORY_LENGTH)
    assert set(batches[0]["device"].tolist()) == set(range(len(recommender.DEVICES)))
    assert f"{len(expected)} events in {len(batches)} batches" in run_example("recommender")


@pytest.mark.slow
def test_fetch_images_example_fetches_or_reports_each_image():
    stdout = run_example("fetch_images")
    causes = {11: "ClientResponseError", 15: "ValueError", 19: "TimeoutError"}
    skipped = sorted((int(number), cause) for number, cause in re.findall(r"skipped (\d+): (\w+)", stdout))
    assert skipped == [(number, causes[number % 25]) for number in range(100) if number % 25 in causes]
    images = np.array(re.findall(r"image (\d+): shape \(64, 64, 3\), brightness (\d+)", stdout), int)
    numbers, brightness = images.T.tolist()
    assert sorted(numbers) == [number for number in range(100) if number % 25 not in causes]
    assert brightness == numbers
    assert numbers.index(4) < numbers.index(3)  # image 3 is slow, so image 4 arrives first


def test_fetch_images_example_honours_retry_after_and_does_not_retry_404():
    replies = {
        "/missing": Reply(status=404),
        "/throttled": Reply(status=429, headers={"Retry-After": "1"}),
        "/past-date": Reply(status=503, headers={"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
    }
    request_times = {path: [] for path in replies}

    def make_reply(request):
        request_times[request.path].append(time.monotonic())
        return replies[request.path]

    with ScriptedServer(make_reply) as server:
        asyncio.run(fetch_images.fetch_images([server.url + path for path in replies]))
    assert [len(times) for times in request_times.values()] == [1, 2, 2]
    first_time, second_time = request_times["/throttled"]
    assert second_time - first_time >= 0.99


def test_inference_service_example_answers_each_request_and_prioritizes_urgent_one():
    lines = run_example("inference_service").splitlines()
    responses = dict(line.split(": ", 1) for line in lines)
    assert len(lines) == 503
    assert list(responses).index("urgent") < 250  # it was submitted last
    assert re.match(r"rejected: .*\(4,\).*\(2,\)|rejected: .*\(2,\).*\(4,\)", responses.pop("malformed"))
    routine = {f"routine {number}": str(number + 3) for number in range(500)}
    assert responses == routine | {"single": "10", "urgent": "20"}


async def test_inference_service_with_model_error_and_cancelled_caller_keeps_batching():
    batch_sizes = []

    def model(features):
        batch_sizes.append(len(features))
        if (features < 0).any():
            raise ArithmeticError("negative")
        return features.sum(axis=1)

    service = inference_service.Service(model)
    cancelled_call, *calls = [
        asyncio.create_task(service.submit_request([number, 0, 0, 0])) for number in range(64)
    ]
    await asyncio.sleep(0)  # each call is now in the queue
    cancelled_call.cancel()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(service.serve_requests())
        assert await asyncio.gather(*calls) == list(range(1, 64))
        assert sum(batch_sizes) == 64
        assert 1 < max(batch_sizes) <= 16
        with pytest.raises(StageError, match="negative"):
            await service.submit_request([-1, 0, 0, 0])
        assert await service.submit_request([1, 1, 1, 1]) == 4
        service.queue.close()
    assert not service.pending_futures


@pytest.mark.slow
def test_language_model_example_pads_only_last_row():
    token_count, row_count = map(
        int, re.match(r"(\d+) tokens in (\d+) rows", run_example("language_model")).groups()
    )
    assert token_count > 50_000
    assert row_count == -(-token_count // 512)


def test_language_model_corpora_are_mixed_by_tokens_and_packed_without_loss(tmp_path):
    path = str(tmp_path / "tokenizer.json")
    prose = [f"story {number} is short" for number in range(6000)]
    code = [f"def {number} " + "pass " * 40 for number in range(1000)]
    language_model.train_tokenizer(prose + code, path)
    with Loader(language_model.build_pipeline(prose, code, path), workers=2) as loader:
        stream = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in loader])

    encode = language_model.load_tokenizer(path)
    (end_token,) = encode([""])[0]
    documents = [
        tuple(token_ids) for token_ids in np.split(stream, np.flatnonzero(stream == end_token)[:-1] + 1)
    ]
    stories, functions = ({tuple(token_ids) for token_ids in encode(texts)} for texts in (prose, code))
    assert len(set(documents)) == len(documents)
    assert stories <= set(documents) <= stories | functions
    assert sum(map(len, stories)) / len(stream) == pytest.approx(0.7, abs=0.03)
