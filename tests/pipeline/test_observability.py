"""Statistics, `explain`, progress output, traces, plots and the stall log."""

import asyncio
import dataclasses
import json
import os
import pty
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image

import stages as st
from pipeline import Loader, PriorityQueue, stage
from pipeline.runtime import stall_monitor
from tests.faults.test_workers import make_crash_once_fault
from tests.support.catalog import TYPICAL_RECIPES
from tests.support.execution import wait_until
from tests.support.samples import Dataset, inject_fault, raise_value_error
from tests.support.scripts import REPOSITORY_ROOT, build_script, run_python, start_python


def delay(sample):
    time.sleep(0.01)
    return sample


async def delay_async(sample):
    await asyncio.sleep(0.01)
    return sample


def generate_slowly():
    yield from map(delay, range(40))


@stage
async def delay_stage(samples):
    async for sample in samples:
        yield await delay_async(sample)


def collect_stats(pipeline, step=lambda batch: None, **options):
    with Loader(pipeline, **options) as loader:
        for batch in loader:
            step(batch)
        return loader.stats()


NUMBERS = st.source(range(40))
BOTTLENECK_CASES = {
    "source(generate_slowly)": (st.source(generate_slowly) | st.map(abs), "interleave"),
    "source": (st.source(Dataset(40, delay)) | st.map(abs), 'executor="thread"'),
    "map(delay)": (NUMBERS | st.map(abs, executor="process") | st.map(delay) | st.map(int), "workers"),
    "filter(delay)": (NUMBERS | st.map(abs) | st.shuffle(4) | st.filter(delay), 'executor="thread"'),
    "map(delay_async)": (NUMBERS | st.map(delay_async) | st.map(abs), "Raise concurrency"),
    "map_batches(<lambda>)": (
        NUMBERS | st.map_batches(lambda xs: [*map(delay, xs)], 4) | st.map(abs),
        "thread",
    ),
    "delay_stage": (NUMBERS | st.map(abs) | delay_stage(), "in sequence"),
    "map(abs)": (NUMBERS | st.map(abs, rate=50), "rate=50"),
}


@pytest.mark.parametrize("name", BOTTLENECK_CASES)
def test_stats_with_slow_stage_name_it_as_bottleneck(name):
    pipeline, advice = BOTTLENECK_CASES[name]
    stats = collect_stats(pipeline | st.batch(2), workers=2)
    assert stats.bottleneck == name
    assert name in str(stats).splitlines()[-1]
    assert advice in str(stats).splitlines()[-1]


def test_stats_with_slow_consumer_name_it_as_bottleneck():
    stats = collect_stats(
        NUMBERS | st.map(abs, executor="process") | st.batch(2) | st.prefetch(8), lambda _: time.sleep(0.05)
    )
    assert stats.bottleneck == "consumer"
    assert stats["prefetch"].queue_fill > 0.3


def test_stats_with_idle_queue_name_it_as_bottleneck():
    queue = PriorityQueue(4)

    def produce_items():
        for number in range(20):
            queue.sync.put(0, delay(number))
        queue.close()

    producer = threading.Thread(target=produce_items)
    producer.start()
    assert collect_stats(st.source(queue) | st.map(abs)).bottleneck == "source(queue)"
    producer.join()


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_stats_of_fused_stages_are_counted_per_stage(executor):
    failing_stage = st.map(
        inject_fault({6, 12}, raise_value_error), retries=1, on_error="skip", max_failures=2, name="failing"
    )
    pipeline = (
        st.source(range(3000), executor=executor)
        | st.filter(lambda x: x % 2 == 0, name="even")
        | failing_stage
        | st.filter(lambda x: x % 3 == 0, name="third")
        | st.flat_map(lambda x: [x, x], name="twice")
        | st.batch(10)
    )
    stats = collect_stats(pipeline, workers=2)
    counts = [
        (
            stage_stats.name,
            stage_stats.samples_in,
            stage_stats.samples_out,
            stage_stats.failures,
            stage_stats.retries,
        )
        for stage_stats in stats
    ]
    assert counts[:4] == [
        ("source", 3000, 3000, 0, 0),
        ("even", 3000, 1500, 0, 0),
        ("failing", 1500, 1498, 2, 2),
        ("third", 1498, 498, 0, 0),
    ]
    assert [(stage_stats.samples_in, stage_stats.samples_out) for stage_stats in stats][4:] == [
        (498, 996),
        (996, 100),
    ]
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["batches"] == 100


def test_stats_after_worker_crash_count_restart(tmp_path):
    crashing_stage = st.map(inject_fault({21}, make_crash_once_fault(tmp_path / "died")), name="crashing")
    stats = collect_stats(NUMBERS | st.map(abs, executor="process") | crashing_stage, workers=2)
    assert [stage_stats.restarts for stage_stats in stats] == [0, 0, 1]


@pytest.mark.parametrize("name", TYPICAL_RECIPES)
def test_stats_and_explain_cover_every_stage(name):
    with Loader(TYPICAL_RECIPES[name].build()) as loader:
        assert loader.stats().bottleneck is None
        batch_count = len(list(loader))
        stats = loader.stats()
        assert stats.batches == stats[-1].samples_out == batch_count
        assert all(stage_stats.name in loader.explain() for stage_stats in stats)


def test_explain_shows_fusion_executors_and_bounds():
    pipeline = (
        NUMBERS
        | st.shuffle()
        | st.map(abs, executor="process")
        | st.batch(4)
        | st.map(delay_async)
        | st.prefetch(3)
    )
    lines = [
        " ".join(line.split())
        for line in Loader(pipeline, workers=3, memory=5 * 2**20).explain().splitlines()
    ]
    assert lines[1:] == [
        "positions of source | shuffle the loader's thread, before anything is read",
        "source | map(abs) | batch fused: process x3 12 tasks, 1 MiB",
        "map(delay_async) async x1, on your loop 1 MiB",
        "prefetch the consumer's queue 3 items",
        "(consumer) your loop 3 items, 1 MiB",
    ]


@pytest.mark.slow
def test_trace_contains_worker_tasks_calls_and_waits(tmp_path):
    special_name = 'a "name" </script>'
    pipeline = (
        NUMBERS
        | st.map(delay, executor="process", name=special_name)
        | st.map(delay_async, concurrency=4)
        | st.batch(4)
    )
    with Loader(pipeline, workers=2) as loader:
        with loader.trace(tmp_path / "trace.json"):
            list(loader)
        list(loader)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tasks = [event for event in events if event["name"] == f"source | {special_name}"]
    assert sum(task["args"]["samples"] for task in tasks) == 40
    assert os.getpid() not in {task["pid"] for task in tasks}
    assert all(task["dur"] >= 1e4 * task["args"]["samples"] for task in tasks)
    assert sum(event["name"] == "map(delay_async)" for event in events) == 80
    assert "waiting for a batch" in {event["name"] for event in events}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["inline", "process", "async", "iterable"])
def test_stall_is_logged_once_with_stage_and_sample(kind, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stall_monitor, "STALL_SECONDS", 0.5)
    release_path = tmp_path / "release"
    block_sample = inject_fault({27}, lambda: wait_until(release_path.exists, 30))

    async def block_sample_async(sample):
        return await asyncio.to_thread(block_sample, sample)

    if kind == "async":
        pipeline = NUMBERS | st.map(block_sample_async, name="blocked")
    elif kind == "iterable":
        pipeline = st.source(lambda: map(block_sample, range(40)), name="blocked")
    else:
        pipeline = NUMBERS | st.map(abs, executor=kind) | st.map(block_sample, name="blocked")
    with Loader(pipeline | st.map(int) | st.batch(4), workers=1) as loader:
        release_path.touch()
        list(loader)  # starting workers may take as long as a stall
        release_path.unlink()
        caplog.clear()
        reader = threading.Thread(target=list, args=[loader])
        reader.start()
        try:
            wait_until(lambda: caplog.messages)
            time.sleep(1.1)
            assert caplog.messages == [
                "no batch has come for 0.5 s: the loader is waiting for blocked on sample 27"
            ]
        finally:
            release_path.touch()
            reader.join()


PROGRESS_SCRIPT = build_script("""
    import time
    from pipeline.diagnostics import progress

    progress.LOG_INTERVAL_SECONDS = 0.2
    for batch in Loader(st.source(range(40)) | st.batch(4), progress=True):
        time.sleep(0.06)
""")


@pytest.mark.slow
def test_progress_without_terminal_prints_plain_lines():
    with start_python("-c", PROGRESS_SCRIPT) as process:
        stdout, stderr = process.communicate()
    first, *_, last = stderr.splitlines()
    assert (stdout, first.startswith("epoch 0: "), first.endswith(" left")) == ("", True, True)
    assert last.startswith("epoch 0: 10/10 batches, ")
    assert "\x1b" not in stderr


@pytest.mark.slow
def test_progress_in_terminal_draws_bar():
    controller_fd, terminal_fd = pty.openpty()
    environment = {"PYTHONPATH": str(REPOSITORY_ROOT), "TERM": "xterm", "PYTHONUTF8": "1"}
    with open(controller_fd, "rb", buffering=0) as terminal:
        subprocess.run(
            [sys.executable, "-c", PROGRESS_SCRIPT], stderr=terminal_fd, env=environment, check=True
        )
        output = terminal.read(2**16).decode()
        os.close(terminal_fd)
    assert "━" in output
    assert " left" in output
    assert "10/10 batches" in output


@pytest.mark.slow
def test_stats_plot_highlights_bottleneck(tmp_path):
    collect_stats(NUMBERS | st.map(delay, name=r"$\bad$") | st.batch(4)).plot(tmp_path / "time.png")
    with Image.open(tmp_path / "time.png") as image:
        assert (np.asarray(image)[..., :3] == (0xC8, 0x45, 0x2D)).all(axis=2).mean() > 0.02


@pytest.mark.parametrize("layout", ["dict", "normalised tuple", "grey"])
def test_show_with_image_batch_draws_images_and_labels(tmp_path, layout):
    images = np.arange(5 * 8 * 6 * 3).reshape(5, 8, 6, 3).astype(np.uint8)
    labels = np.array([1, 0, 1, 1, 0])
    batch = {
        "dict": {"label": labels, "image": images},
        "normalised tuple": (images.transpose(0, 3, 1, 2) / 50 - 2, labels),
        "grey": (images[..., 0], labels[:, None]),
    }[layout]
    figure = st.show(batch, tmp_path / "grid.png", classes=["cat", r"$\dog$"], limit=4)
    assert [axes.get_title() for axes in figure.axes] == [r"$\dog$", "cat", r"$\dog$", r"$\dog$"]
    assert {axes.images[0].get_array().shape[:2] for axes in figure.axes} == {(8, 6)}
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="with images"):
        st.show({"label": labels})


def test_show_with_label_outside_classes_shows_number():
    batch = {"image": np.zeros((3, 8, 8, 3), np.uint8), "label": np.array([-1, 1, 2])}
    figure = st.show(batch, classes=["cat", "dog"])
    assert [axes.get_title() for axes in figure.axes] == ["-1", "dog", "2"]


@pytest.mark.slow
def test_progress_in_notebook_updates_one_display(tmp_path):
    client_script = """if True:
        import sys
        from jupyter_client.manager import run_kernel

        def print_message(message):
            if "display_data" in message["msg_type"]:
                print(message["msg_type"], "10/10 batches" in message["content"]["data"]["text/html"])

        with run_kernel() as kernel:
            kernel.execute_interactive(sys.argv[1], timeout=60, output_hook=print_message)
    """
    environment = {"IPYTHONDIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    first, *updates = run_python(
        "-c", client_script, PROGRESS_SCRIPT, quiet=False, cwd=tmp_path, **environment
    ).splitlines()
    assert (first, updates[-1]) == ("display_data False", "update_display_data True")
    assert "display_data False" not in updates
