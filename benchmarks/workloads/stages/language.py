"""Token files, packing, grouping and mixture schedules."""

import bisect
import random
from collections import defaultdict
from functools import cache

import numpy as np

import stages as st
from benchmarks.workloads.stages.batches import BOUNDARIES, PACK_LENGTH, bucket_tokens, collate_padded
from benchmarks.workloads.stages.common import (
    ANY_ORDER,
    ROW_COUNT,
    ROWS,
    SAME_DISTRIBUTION,
    TOKENS,
    iterate_rows,
    make_batches,
    register_baseline,
    stack_rows,
    wrap_stage,
)
from benchmarks.workloads.stages.sources import MIX_DATASETS, gather_shuffled_batches

PACK_WINDOW = 16


@cache
def write_token_file():
    """Write random tokens, and return a memory map with a row for each window."""
    np.random.default_rng(0).integers(50_000, size=ROW_COUNT * PACK_LENGTH, dtype=np.uint16).tofile(
        "tokens.bin"
    )
    return np.asarray(np.memmap("tokens.bin", np.uint16, "r")).reshape(ROW_COUNT, PACK_LENGTH)


def build_tokens_pipeline():
    write_token_file()
    return st.tokens("tokens.bin", PACK_LENGTH, "uint16") | st.shuffle() | st.batch(64)


@register_baseline("tokens", "windows, shuffled", build_tokens_pipeline, ANY_ORDER)
def read_token_windows():
    return gather_shuffled_batches(write_token_file())


def build_packed_row(samples):
    tokens, segment_ids, positions = np.zeros((3, PACK_LENGTH), np.int32)
    offset = 0
    for segment_id, sample in enumerate(samples, 1):
        span = slice(offset, offset + len(sample))
        tokens[span] = sample
        segment_ids[span] = segment_id
        positions[span] = np.arange(len(sample))
        offset = span.stop
    return tokens, segment_ids, positions


def build_best_fit_pipeline():
    return wrap_stage(st.pack(PACK_LENGTH, split=False, window=PACK_WINDOW), TOKENS)


@register_baseline("pack(window=)", "tokens", build_best_fit_pipeline)
def pack_best_fit():
    def generate_sample_lists():
        open_rows = []  # sorted tuples of the free token count, the first sample's index, and the samples
        for sample_index, tokens in enumerate(TOKENS):
            row_index = bisect.bisect_left(open_rows, (len(tokens),))
            if row_index < len(open_rows):
                free_count, first_index, samples = open_rows.pop(row_index)
            else:
                if len(open_rows) == PACK_WINDOW:
                    yield open_rows.pop(0)[2]
                free_count = PACK_LENGTH
                first_index = sample_index
                samples = []
            samples.append(tokens)
            if free_count == len(tokens):
                yield samples
            else:
                bisect.insort(open_rows, (free_count - len(tokens), first_index, samples))
        yield from (samples for *_, samples in open_rows)

    return make_batches(map(build_packed_row, generate_sample_lists()))


register_baseline(
    "bucket(collate=)",
    "tokens",
    lambda: st.source(TOKENS) | st.bucket(len, BOUNDARIES, size=64, collate=collate_padded),
)(bucket_tokens)


def get_label(row):
    return int(row[1])


@register_baseline("group_by", "rows", lambda: st.source(ROWS) | st.group_by(get_label, 64))
def group_rows():
    groups = defaultdict(list)
    for row in iterate_rows():
        label = get_label(row)
        groups[label].append(row)
        if len(groups[label]) == 64:
            yield stack_rows(groups.pop(label))
    yield from map(stack_rows, groups.values())


def get_weights(count):
    first_weight = 0.8 - 0.2 * count / ROW_COUNT
    return [first_weight, 1 - first_weight]


def build_scheduled_mix_pipeline():
    return st.mix(list(map(st.source, MIX_DATASETS)), get_weights) | st.take(ROW_COUNT) | st.batch(64)


@register_baseline("mix(weights=function)", "rows", build_scheduled_mix_pipeline, SAME_DISTRIBUTION)
def mix_rows_on_schedule():
    inputs = list(map(iterate_rows, MIX_DATASETS))
    return make_batches(next(*random.choices(inputs, get_weights(count))) for count in range(ROW_COUNT))
