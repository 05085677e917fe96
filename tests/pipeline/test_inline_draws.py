"""User code that draws from global or captured generators gives the same results on every executor."""

import asyncio
import functools
import itertools
import operator
import pickle
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest

import stages as st
from pipeline import Loader, PipelineError, StageError
from tests.support.execution import run_epoch, run_epochs, save_state, to_builtin, wait_until_stable

SAMPLE_COUNT = 48


def draw_values(_=None):
    return [random.random(), random.gauss(), np.random.normal(), float(np.random.randint(0, 1000))]


def seed_consumer():
    random.seed(5)
    np.random.seed(5)


def get_consumer_draws(count):
    seed_consumer()
    return [draw_values() for _ in range(count)]


class RandomDataset:
    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return draw_values()


class RandomListDataset(RandomDataset):
    def __getitems__(self, indices):
        return [draw_values() for _ in indices]


class Jitter:
    def __init__(self):
        self.rngs = {"numpy": np.random.default_rng(), "legacy": np.random.RandomState()}
        self.python_rng = random.Random()

    def __call__(self, _):
        return [self.rngs["numpy"].random(), self.rngs["legacy"].normal(), self.python_rng.gauss()]


class JitterListDataset(Jitter):
    def __len__(self):
        return SAMPLE_COUNT

    def __getitems__(self, indices):
        return [self(index) for index in indices]


def generate_draws():
    offsets = list(range(SAMPLE_COUNT))
    random.shuffle(offsets)
    for offset in offsets:
        yield [offset + value for value in draw_values()]


def make_closure_source():
    rng = np.random.default_rng()
    return lambda: ([rng.random()] for _ in range(SAMPLE_COUNT))


def draw_in_native_code(_):
    return list(itertools.islice(iter(random.random, None), 2))


def make_mapped(function, **options):
    return lambda executor: st.source(range(SAMPLE_COUNT)) | st.map(function, executor=executor, **options)


def make_source(data, **options):
    return lambda executor: st.source(data, executor=executor, **options)


PIPELINE_FACTORIES = {
    "map": make_mapped(draw_values),
    "map_timeout": make_mapped(draw_values, timeout=30),
    "fused_maps": lambda executor: (
        make_mapped(draw_values)(executor) | st.map(lambda row: row + draw_values())
    ),
    "native": make_mapped(draw_in_native_code),
    "native_after_intercepted": make_mapped(lambda _: draw_values() + draw_in_native_code(_)),
    "captured": make_mapped(Jitter()),
    "per_worker": make_mapped(st.per_worker(Jitter)),
    "dataset": make_source(RandomDataset()),
    "getitems": make_source(RandomListDataset()),
    "getitems_captured": make_source(JitterListDataset()),
    "iterable": make_source(generate_draws),
    "iterable_retries": make_source(generate_draws, retries=1),
    "iterable_captured": make_source(make_closure_source()),
    "collate": lambda executor: (
        st.source(lambda: iter(range(2 * SAMPLE_COUNT))) | st.batch(2, collate=draw_values, executor=executor)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINE_FACTORIES)
def test_inline_draws_match_workers_and_preserve_consumer_draws(name):
    make_pipeline = PIPELINE_FACTORIES[name]
    expected, second_epoch = to_builtin(run_epochs(make_pipeline("process"), 2, workers=2))
    assert len({str(item) for item in expected + second_epoch}) == 2 * SAMPLE_COUNT
    pipeline = make_pipeline(None)
    expected_pairs = list(zip(expected, get_consumer_draws(SAMPLE_COUNT), strict=True))

    async def read_async():
        async with Loader(pipeline) as loader:
            return [(item, draw_values()) async for item in loader]

    seed_consumer()
    assert pipeline.peek(5) == expected[:5]
    with Loader(pipeline) as loader:
        assert [(item, draw_values()) for item in loader] == expected_pairs
        assert list(loader) == second_epoch
    seed_consumer()
    assert asyncio.run(read_async()) == expected_pairs
    assert run_epoch(make_pipeline("process"), workers=0) == expected

    with Loader(pipeline) as loader, Loader(pipeline) as resumed:
        iterator = iter(loader)
        assert list(itertools.islice(iterator, 7)) == expected[:7]
        resumed.load_state_dict(save_state(loader))
        assert list(resumed) == expected[7:]


def test_late_first_draw_is_seeded_without_a_second_call():
    calls = []

    def modify_and_draw(sample):
        sample += 1
        calls.append(int(sample[0]))
        return int(sample[0]), draw_values() if sample[0] % 700 == 0 else None

    def make_pipeline(executor):
        samples = st.source(lambda: (np.array([index]) for index in range(1500)))
        return samples | st.map(modify_and_draw, executor=executor)

    expected = list(
        zip(run_epoch(make_pipeline("process"), workers=1), get_consumer_draws(1500), strict=True)
    )
    seed_consumer()
    with Loader(make_pipeline(None)) as loader:
        assert [(item, draw_values()) for item in loader] == expected
    assert calls == list(range(1, 1501))


def test_stage_without_draws_reads_ahead_while_consumer_draws():
    calls = []
    is_ahead = threading.Event()

    def record_call(index):
        calls.append(index)
        if index == 150:
            is_ahead.set()
        return random.Random(index).random()  # neither global nor captured

    with Loader(st.source(range(200)) | st.map(record_call) | st.prefetch(200)) as loader:
        iterator = iter(loader)
        items = [next(iterator)]
        deadline = time.monotonic() + 20
        while not is_ahead.wait(0.001):
            draw_values()
            assert time.monotonic() < deadline
        items += iterator
    assert items == [random.Random(index).random() for index in range(200)]
    assert calls == list(range(200))


def test_rng_shared_with_consumer_keeps_its_sequence():
    rng = np.random.default_rng(3)
    pipeline = st.source(range(100)) | st.map(lambda _: rng.random())
    expected_items = run_epoch(pipeline)
    with Loader(pipeline) as loader:
        pairs = [(item, rng.random()) for item in loader]
    assert pairs == list(zip(expected_items, np.random.default_rng(3).random(100), strict=True))


def test_other_task_draws_while_consumer_awaits_keep_their_sequence():
    pipeline = st.source(range(200)) | st.map(draw_values)
    expected_items = run_epoch(pipeline)

    async def read_while_drawing():
        async with Loader(pipeline) as loader:

            async def read_items():
                return [item async for item in loader]

            reader = asyncio.create_task(read_items())
            draws = []
            while not reader.done():
                draws.append(draw_values())
                await asyncio.sleep(0)
            return reader.result(), draws

    seed_consumer()
    items, draws = asyncio.run(read_while_drawing())
    assert items == expected_items
    assert draws == get_consumer_draws(len(draws))


def test_zipped_and_nested_loaders_preserve_all_draws():
    inner = st.source(range(30)) | st.map(draw_values)

    def read_inner_loader():
        with Loader(inner) as loader:
            for item in loader:
                yield item, random.random()

    outer = st.source(read_inner_loader)
    inner_items = run_epoch(inner)
    outer_draws = run_epoch(st.source(lambda: (random.random() for _ in range(30))))
    expected_outer = zip(inner_items, outer_draws, strict=True)
    expected = list(zip(inner_items, expected_outer, get_consumer_draws(30), strict=True))
    seed_consumer()
    with Loader(inner) as first, Loader(outer) as second:
        assert [(*items, draw_values()) for items in zip(first, second, strict=True)] == expected


def test_source_that_draws_and_then_waits_for_consumer_does_not_deadlock():
    requests = queue.SimpleQueue()

    def generate_replies():
        for _ in range(5):
            yield random.random(), requests.get(), random.random()

    requests.put(0)
    with Loader(st.source(generate_replies)) as loader:
        for index, (_, request, _) in enumerate(loader):
            assert request == index
            requests.put(index + 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_validation", [False, True], ids=["loop", "validation_loader"])
def test_draw_under_lock_that_consumer_needs_does_not_deadlock(is_validation):
    lock = threading.Lock()
    is_locked = threading.Event()
    may_draw = threading.Event()

    def draw_under_lock(index):
        with lock:
            if index == 19:
                is_locked.set()
                may_draw.wait()
            return draw_values()

    def acquire_lock(_=None):
        assert lock.acquire(timeout=20)
        lock.release()

    expected = run_epoch(st.source(range(20)) | st.map(draw_values))
    expected_draws = get_consumer_draws(1)
    seed_consumer()
    with Loader(st.source(range(20)) | st.map(draw_under_lock) | st.prefetch(20)) as loader:
        iterator = iter(loader)
        items = [next(iterator)]
        assert is_locked.wait(20)
        may_draw.set()
        if is_validation:
            run_epoch(st.source([0]) | st.map(acquire_lock))
        else:
            acquire_lock()
        assert [draw_values()] == expected_draws
        assert [*items, *iterator] == expected


def test_inline_draws_with_both_unreserved_tool_ids_in_use_are_seeded():
    pipeline = st.source(range(20)) | st.map(draw_values)
    expected = run_epoch(pipeline)
    free_ids = [tool_id for tool_id in (3, 4) if sys.monitoring.get_tool(tool_id) is None]
    for tool_id in free_ids:
        sys.monitoring.use_tool_id(tool_id, "another tool")
    try:
        assert run_epoch(pipeline) == expected
    finally:
        for tool_id in free_ids:
            sys.monitoring.free_tool_id(tool_id)


def test_break_preserves_consumer_state_and_removes_hooks():
    seed_consumer()
    expected_state = pickle.dumps((random.getstate(), np.random.get_state()))
    with Loader(st.source(range(10_000)) | st.map(draw_values)) as loader:
        for _ in range(3):
            for _ in loader:
                break
    assert pickle.dumps((random.getstate(), np.random.get_state())) == expected_state
    assert "headrace" not in map(sys.monitoring.get_tool, range(6))


def test_draw_hooks_between_epochs_stay_installed_until_user_draws():
    with Loader(st.source(range(3)) | st.map(draw_values)) as loader:
        list(loader)
        wait_until_stable(lambda: 0)
        assert "headrace" in map(sys.monitoring.get_tool, range(6))
        random.random()
        assert "headrace" not in map(sys.monitoring.get_tool, range(6))


def test_timeout_excludes_the_wait_for_the_consumer():
    with Loader(st.source(range(20)) | st.map(draw_values, timeout=0.3)) as loader:
        iterator = iter(loader)
        next(iterator)
        time.sleep(0.5)
        assert len(list(iterator)) == 19


def draw_after(first_index, draw, index):
    return draw(index) if index >= first_index else [0.0]


def draw_rarely(draw, index):
    return list(map(operator.call, [draw] * (index % 500 == 499)))


@pytest.mark.parametrize("draw", [random.random, np.random.random], ids=["random", "numpy"])
@pytest.mark.parametrize("is_source", [False, True], ids=["map", "source"])
def test_rare_native_draw_while_consumer_waits_raises(draw, is_source):
    function = functools.partial(draw_rarely, draw)
    pipeline = st.source(range(500)) | st.map(function)
    if is_source:
        pipeline = st.source(lambda: map(function, range(500)))
    with pytest.raises(PipelineError, match=r'native code in .*(map|source).*executor="process"'):
        run_epoch(pipeline | st.batch(1000, collate=len, executor="thread"))


def test_rare_native_draw_during_read_ahead_raises():
    pipeline = st.source(range(100_000)) | st.map(functools.partial(draw_rarely, random.random))

    def run_training_loop():
        with Loader(pipeline | st.batch(50, collate=len)) as loader:
            for _ in loader:
                random.random()
                time.sleep(0.002)

    with pytest.raises(PipelineError, match="native code in"):
        run_training_loop()


def test_native_draws_by_consumer_keep_their_sequence():
    def sleep_briefly(index):
        time.sleep(0.0002)
        return index

    seed_consumer()
    expected = [(draw_in_native_code(None), draw_values()) for _ in range(300)]
    seed_consumer()
    with Loader(st.source(range(300)) | st.map(sleep_briefly)) as loader:
        assert [(draw_in_native_code(None), draw_values()) for _ in loader] == expected


@pytest.mark.slow
@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize(
    "make_pipeline",
    [
        make_mapped(functools.partial(draw_after, 40, draw_values)),
        make_mapped(Jitter()),
        make_source(generate_draws),
    ],
    ids=["late_global", "captured", "iterable"],
)
def test_draws_before_cache_raise_unless_frozen(make_pipeline, executor):
    with pytest.raises(StageError, match=r"is random, and a cache after it.*freeze=True"):
        run_epoch(make_pipeline(executor) | st.cache(), workers=1)
    frozen_epochs = run_epochs(make_pipeline(executor) | st.cache(freeze=True), 2, workers=1)
    assert frozen_epochs == [run_epoch(make_pipeline(None))] * 2


def test_consumer_draws_are_not_attributed_to_a_stage_before_cache():
    with Loader(st.source(range(500)) | st.map(abs) | st.cache() | st.map(draw_values)) as loader:
        assert len([draw_values() for _ in loader]) == 500
