"""A generator that buffers, or a function that reorders a batch, loses no item of a queue."""

import heapq
import itertools
import random
import sqlite3
import sys
import weakref
from collections import deque
from contextlib import closing

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError, stage
from tests.pipeline.test_queue_delivery import ALL_ITEMS, drain_queue, flatten_batches, make_closed_queue

OFFSET = 1000
GLOBAL_BUFFER = []


async def delay(samples):
    window = deque()
    async for sample in samples:
        window.append(sample)
        if len(window) > 3:
            yield window.popleft()


async def delay_computed_values(samples):
    window = deque()
    async for sample in samples:
        window.append(sample + OFFSET)
        if len(window) > 3:
            yield window.popleft()


async def delay_in_array(samples):
    ring = np.zeros(4, int)
    count = 0
    async for sample in samples:
        oldest = ring[count % 4]
        ring[count % 4] = sample
        count += 1
        if count > 4:
            yield oldest


async def delay_in_nested_generator(samples):
    async for sample in delay(samples):
        yield sample


async def look_ahead(samples):
    previous = await anext(samples)
    async for sample in samples:
        yield previous
        previous = sample
    yield previous


async def delay_with_initial_output(samples):
    previous = 0
    async for sample in samples:
        yield previous
        previous = sample
    yield previous


async def defer_odd_samples(samples):
    backlog = []
    async for sample in samples:
        if sample % 2:
            backlog.append(sample + OFFSET)
        else:
            yield sample
    for value in backlog:
        yield value


async def shuffle_computed_values(samples):
    rng = random.Random(0)
    values = []
    async for sample in samples:
        values.append(sample + OFFSET)
        if len(values) > 5:
            yield values.pop(rng.randrange(6))


async def yield_largest(samples):
    heap = []
    async for sample in samples:
        heapq.heappush(heap, (-sample, sample))
        if len(heap) > 3:
            yield heapq.heappop(heap)[1]


def make_group_generator(order_group):
    async def yield_groups(samples):
        group = []
        async for sample in samples:
            group.append(sample)
            if len(group) == 4:
                for member in order_group(group):
                    yield member
                group = []

    return yield_groups


reverse_groups = make_group_generator(reversed)
yield_groups = make_group_generator(lambda group: group)


async def make_batches(samples):
    batch = []
    async for sample in samples:
        batch.append(sample)
        if len(batch) == 4:
            yield batch
            batch = []


async def count_samples(samples):
    count = 0
    async for sample in samples:
        count += 1
        yield sample + count * OFFSET


async def keep_multiples(samples, divisor=3):
    async for sample in samples:
        result = sample + OFFSET
        if sample % divisor == 0:
            yield result


async def drop_duplicate_keys(samples):
    seen_keys = set()
    async for sample in samples:
        if sample // 2 not in seen_keys:
            seen_keys.add(sample // 2)
            yield sample


def read_and_close(stages, output_count):
    queue = make_closed_queue()
    with Loader(st.source(queue) | stages, seed=0) as loader:
        outputs = flatten_batches(itertools.islice(loader, output_count))
    return [output % OFFSET for output in outputs], drain_queue(queue)


@pytest.mark.parametrize(
    ("output_count", "later_stage"), [(1, st.prefetch(0)), (2, st.prefetch(5)), (9, st.shuffle(4))]
)
@pytest.mark.parametrize(
    "generator",
    [
        delay,
        delay_computed_values,
        delay_in_array,
        delay_in_nested_generator,
        look_ahead,
        delay_with_initial_output,
        defer_odd_samples,
        shuffle_computed_values,
        yield_largest,
        reverse_groups,
        yield_groups,
    ],
)
def test_generator_that_buffers_loses_no_item(generator, output_count, later_stage):
    delivered, remaining = read_and_close(stage(generator)() | later_stage, output_count)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


@pytest.mark.parametrize("generator", [delay, look_ahead, make_batches, count_samples])
def test_generator_with_known_inputs_delivers_each_item_once(generator):
    delivered, remaining = read_and_close(stage(generator)(), 9)
    assert sorted(delivered + remaining) == ALL_ITEMS


@pytest.mark.parametrize("generator", [keep_multiples, drop_duplicate_keys])
def test_generator_that_filters_puts_only_later_items_back(generator):
    delivered, remaining = read_and_close(stage(generator)() | st.prefetch(3), 9)
    assert remaining == ALL_ITEMS[delivered[-1] + 1 :]


@pytest.mark.parametrize("generator", [delay_computed_values, shuffle_computed_values, reverse_groups])
def test_generator_read_to_end_leaves_queue_empty(generator):
    assert read_and_close(stage(generator)(), None)[1] == []


@pytest.mark.parametrize(("output_count", "expected"), [(1, ["ab", "cd"]), (3, ["cd"])])
def test_generator_with_undelivered_parts_puts_item_back(output_count, expected):
    @stage
    async def split_words(words):
        async for word in words:
            for letter in word:
                yield letter

    queue = make_closed_queue(["ab", "cd"])
    with Loader(st.source(queue) | split_words()) as loader:
        list(itertools.islice(loader, output_count))
    assert drain_queue(queue) == expected


def test_generator_with_values_equal_to_earlier_inputs_loses_no_item():
    @stage
    async def delay_decremented(samples):
        window = deque()
        async for sample in samples:
            window.append(sample - 1)
            if len(window) > 3:
                yield window.popleft() + 1

    delivered, remaining = read_and_close(delay_decremented(), 1)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


def exchange_value(buffer, sample):
    """Store a value computed from `sample`. Once `buffer` is full, return a value other than the oldest."""
    buffer.append(sample + OFFSET)
    return buffer.pop(1) if len(buffer) > 3 else None


class Model:
    class_buffer = []  # noqa: RUF012

    def __init__(self):
        self.table = dict.fromkeys(range(5000), OFFSET)
        self.layers = [[float(index)] for index in range(3000)]
        self.buffer = []

    def exchange_value(self, sample):
        return exchange_value(self.buffer, sample)

    def select_multiple(self, sample):
        return None if sample % 3 else sample + self.table[sample]


async def yield_results(samples, function):
    async for sample in samples:
        result = function(sample)
        if result is not None:
            yield result


@pytest.mark.parametrize("output_count", [1, 9])
@pytest.mark.parametrize(
    "make_function",
    [
        lambda: lambda sample: exchange_value(GLOBAL_BUFFER, sample),
        lambda: lambda sample: exchange_value(Model.class_buffer, sample),
        lambda: (
            lambda sample, module=sys.modules[__name__]: exchange_value(vars(module)["GLOBAL_BUFFER"], sample)
        ),
        lambda: Model().exchange_value,
    ],
    ids=["global", "class_attribute", "module_attribute", "large_object"],
)
def test_generator_with_external_buffer_loses_no_item(make_function, output_count):
    GLOBAL_BUFFER.clear()
    Model.class_buffer.clear()
    delivered, remaining = read_and_close(stage(yield_results)(make_function()), output_count)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


@pytest.mark.parametrize("output_count", [1, 9])
def test_generator_with_prefilled_buffer_loses_no_item(output_count):
    window = deque([OFFSET, OFFSET])

    def exchange_sample(sample):
        window.append(sample)
        return window.popleft()

    delivered, remaining = read_and_close(stage(yield_results)(exchange_sample), output_count)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


@pytest.mark.parametrize("output_count", [1, 2, 9])
def test_generator_with_buffer_in_database_loses_no_item(output_count):
    @stage
    async def delay_in_database(samples):
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute("CREATE TABLE buffer (value)")
            async for sample in samples:
                database.execute("INSERT INTO buffer VALUES (?)", [sample])
                if database.execute("SELECT count(*) FROM buffer").fetchone()[0] > 3:
                    query = "DELETE FROM buffer WHERE rowid = (SELECT min(rowid) FROM buffer) RETURNING value"
                    yield database.execute(query).fetchone()[0] + OFFSET
            for (value,) in database.execute("SELECT value FROM buffer"):
                yield value + OFFSET

    delivered, remaining = read_and_close(delay_in_database(), output_count)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


@pytest.mark.parametrize("output_count", [1, 9])
@pytest.mark.parametrize("make_slots", [lambda: [None] * 5000, lambda: np.zeros(600_000, int)])
def test_generator_with_large_preallocated_buffer_loses_no_item(make_slots, output_count):
    slots = make_slots()
    counts = itertools.count()

    def exchange_sample(sample):
        """Keep the first samples in `slots` indefinitely, and delay each later one by one call."""
        count = next(counts)
        previous = slots[min(count, 3)]
        slots[min(count, 3)] = sample + OFFSET
        return previous if count > 3 else None

    delivered, remaining = read_and_close(stage(yield_results)(exchange_sample), output_count)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


def test_generator_with_buffered_value_equal_to_constant_loses_no_item():
    buffer = []
    increment = 7

    def exchange_incremented(sample):
        buffer.append(sample + increment)
        return buffer.pop(1) - increment if len(buffer) > 3 else None

    delivered, remaining = read_and_close(stage(yield_results)(exchange_incremented), 20)
    assert sorted({*delivered, *remaining}) == ALL_ITEMS


def test_generator_that_filters_with_large_model_repeats_no_item():
    delivered, remaining = read_and_close(stage(yield_results)(Model().select_multiple), 9)
    assert delivered + [item for item in remaining if item % 3 == 0] == ALL_ITEMS[::3]


def test_generator_with_sliding_window_releases_delivered_items():
    class Item:
        def __radd__(self, other):
            return other + 0.5

        __add__ = __radd__

    items = [Item() for _ in range(100)]
    live_items = weakref.WeakSet(items)
    queue = make_closed_queue(items)
    del items
    with Loader(st.source(queue) | stage(delay_computed_values)()) as loader:
        list(itertools.islice(loader, 90))
        assert len(live_items) < 30


@pytest.mark.parametrize("function", [np.flip, lambda batch: np.roll(batch, 1)])
def test_unbatch_after_reordering_function_puts_partly_delivered_batch_back(function):
    delivered, remaining = read_and_close(st.batch(4) | st.map(function) | st.unbatch(), 6)
    assert sorted(delivered[:4]) + remaining == ALL_ITEMS


def test_unbatch_with_failing_row_loses_no_other_row():
    queue = make_closed_queue()
    stages = st.batch(4) | st.map(np.flip) | st.unbatch() | st.map(lambda row: 1 // (int(row) - 3))
    with Loader(st.source(queue) | stages) as loader, pytest.raises(StageError):
        list(loader)
    assert drain_queue(queue) == ALL_ITEMS
