"""Stages that select or reorder samples."""

import heapq
import random

import numpy as np

import stages as st
from benchmarks.workloads.stages.common import (
    ANY_ORDER,
    FEATURES,
    ROW_COUNT,
    SAME_DISTRIBUTION,
    iterate_rows,
    make_batches,
    register_baseline,
    wrap_stage,
)

BUFFER_SIZE = 1024
WEIGHTS = FEATURES[:, 0].astype(float)
SELECTED_INDICES = random.Random(0).choices(range(ROW_COUNT), k=ROW_COUNT)


@register_baseline("shuffle()", "rows", lambda: wrap_stage(st.shuffle()), ANY_ORDER)
def permute_rows():
    return make_batches(iterate_rows(indices=np.random.default_rng().permutation(ROW_COUNT).tolist()))


@register_baseline("shuffle(buffer)", "rows", lambda: wrap_stage(st.shuffle(BUFFER_SIZE)), ANY_ORDER)
def shuffle_with_buffer():
    def generate_shuffled_rows():
        buffer = []
        for row in iterate_rows():
            if len(buffer) < BUFFER_SIZE:
                buffer.append(row)
            else:
                index = random.randrange(BUFFER_SIZE)
                yield buffer[index]
                buffer[index] = row
        random.shuffle(buffer)
        yield from buffer

    return make_batches(generate_shuffled_rows())


@register_baseline("sample", "rows", lambda: wrap_stage(st.sample(WEIGHTS)), SAME_DISTRIBUTION)
def sample_rows():
    indices = np.random.default_rng().choice(ROW_COUNT, ROW_COUNT, p=WEIGHTS / WEIGHTS.sum())
    return make_batches(iterate_rows(indices=indices.tolist()))


@register_baseline("select", "rows", lambda: wrap_stage(st.select(SELECTED_INDICES)))
def select_rows():
    return make_batches(iterate_rows(indices=SELECTED_INDICES))


@register_baseline("take", "rows", lambda: wrap_stage(st.take(ROW_COUNT - 100)))
def take_rows():
    return make_batches(iterate_rows(indices=range(ROW_COUNT - 100)))


@register_baseline("skip", "rows", lambda: wrap_stage(st.skip(100)))
def skip_rows():
    return make_batches(iterate_rows(indices=range(100, ROW_COUNT)))


@register_baseline("repeat", "rows", lambda: wrap_stage(st.repeat(2)))
def repeat_rows():
    return make_batches(row for _ in range(2) for row in iterate_rows())


def get_priority(row):
    return int(row[1])


@register_baseline(
    "reorder(ordered=False)",
    "rows",
    lambda: wrap_stage(st.reorder(get_priority, BUFFER_SIZE, ordered=False)),
    ANY_ORDER,
)
@register_baseline("reorder", "rows", lambda: wrap_stage(st.reorder(get_priority, BUFFER_SIZE)))
def reorder_rows():
    def generate_reordered_rows():
        buffer = []
        for arrival_index, row in enumerate(iterate_rows()):
            entry = get_priority(row), arrival_index, row
            if len(buffer) < BUFFER_SIZE - 1:
                heapq.heappush(buffer, entry)
            else:
                yield heapq.heappushpop(buffer, entry)[2]
        yield from (entry[2] for entry in sorted(buffer))

    return make_batches(generate_reordered_rows())
