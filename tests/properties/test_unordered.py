"""After `ordered=False`, a restored state gives the same remaining samples, in any order."""

import itertools
import time

import anyio
import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError
from tests.support.execution import run_epoch, save_state

NUMBERS = st.source(range(24)) | st.shuffle()


def delay_some_samples(sample):
    time.sleep(0.003 * (sample % 11 == 0))
    return sample


async def delay_some_samples_async(sample):
    await anyio.sleep(0.003 * (sample % 11 == 0))
    return sample


UNORDERED_THREAD_OPTIONS = {"executor": "thread", "concurrency": 3, "ordered": False}
UNORDERED_MAP = st.map(delay_some_samples, name="unordered_map", **UNORDERED_THREAD_OPTIONS)
UNORDERED_PIPELINES = {
    "threads": NUMBERS | UNORDERED_MAP,
    "processes": NUMBERS | st.map(delay_some_samples, executor="process", ordered=False),
    "coroutines": NUMBERS | st.map(delay_some_samples_async, concurrency=4, ordered=False),
    "twice": NUMBERS | st.map(delay_some_samples_async, concurrency=4, ordered=False) | UNORDERED_MAP,
    "stream": st.source(lambda: iter(range(24))) | st.shuffle(5) | UNORDERED_MAP,
    "filter": NUMBERS | st.filter(lambda x: delay_some_samples(x) % 3, **UNORDERED_THREAD_OPTIONS),
    "flat_map": NUMBERS
    | st.flat_map(
        lambda x: [delay_some_samples(x) + 100 * i for i in range(x % 4)], **UNORDERED_THREAD_OPTIONS
    ),
    "map_batches": NUMBERS
    | st.map_batches(lambda xs: [delay_some_samples(x) for x in xs], 5, **UNORDERED_THREAD_OPTIONS),
    "draws": NUMBERS | UNORDERED_MAP | st.random_map(lambda _, rng: rng.integers(2**62)),
    "repeat": NUMBERS | st.take(12) | UNORDERED_MAP | st.repeat(2),
    "chain": st.chain(NUMBERS | st.take(12) | UNORDERED_MAP, st.source(range(50, 55))),
    "interleave": st.interleave(
        NUMBERS | st.map(delay_some_samples), st.source(range(50, 55)), ordered=False
    ),
    "reorder": NUMBERS | st.reorder(lambda x: -x, 6, ordered=False),
}


@pytest.mark.parametrize(
    ("name", "downstream"),
    [
        *((name, st.batch(5) | st.prefetch(2)) for name in UNORDERED_PIPELINES),
        *((name, st.prefetch(0)) for name in ("coroutines", "flat_map", "reorder")),
    ],
)
def test_unordered_pipeline_restored_at_every_step_gives_remaining_samples(name, downstream):
    def flatten_items(items):
        return [x for item in items for x in np.ravel(item).tolist()]

    with Loader(UNORDERED_PIPELINES[name] | downstream, workers=2) as loader:
        steps = [(item, save_state(loader)) for item in loader]
        items = [item for item, _ in steps]
        for step, (_, state) in enumerate(steps, 1):
            loader.load_state_dict(state)
            prefix = flatten_items(itertools.islice(loader, min(step % 3, len(steps) - step)))
            loader.load_state_dict(save_state(loader))
            assert sorted(prefix + flatten_items(loader)) == sorted(flatten_items(items[step:])), (
                f"restored at step {step}"
            )
    assert len(set(flatten_items(items))) > 11


@pytest.mark.parametrize(
    ("buffering_stage", "message_pattern"),
    [
        (st.shuffle(4), "shuffle"),
        (st.reorder(abs, 4), "reorder"),
        (st.bucket(abs, [9], size=2), "bucket"),
        (st.map(lambda x: [x] * 3) | st.pack(4), "pack"),
    ],
)
def test_state_dict_with_buffering_stage_after_unordered_stage_raises(buffering_stage, message_pattern):
    assert run_epoch(NUMBERS | UNORDERED_MAP | buffering_stage)
    with Loader(NUMBERS | UNORDERED_MAP | buffering_stage) as loader:
        next(iter(loader))
        with pytest.raises(PipelineError, match=message_pattern):
            loader.state_dict()


def test_batch_truncated_by_max_wait_resumes_at_next_sample():
    slow_source = st.source(lambda: map(delay_some_samples, range(24)))
    with Loader(slow_source | st.batch(5, max_wait=0.001)) as loader:
        for last_sample, state in [(batch[-1], save_state(loader)) for batch in loader]:
            loader.load_state_dict(state)
            assert [x for batch in loader for x in batch] == list(range(last_sample + 1, 24))
