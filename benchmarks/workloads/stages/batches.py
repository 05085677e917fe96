"""Stages that build or split batches."""

import bisect
import time

import numpy as np

import stages as st
from benchmarks.workloads.stages.common import (
    ROWS,
    TOKENS,
    iterate_rows,
    make_batches,
    register_baseline,
    stack_rows,
    wrap_stage,
)

BOUNDARIES = [32, 64, 128]
PACK_LENGTH = 512


def collate_padded(group):
    batch = np.zeros((len(group), max(map(len, group))), np.int32)
    for row, tokens in zip(batch, group, strict=True):
        row[: len(tokens)] = tokens
    return batch


@register_baseline("batch(pad=)", "tokens", lambda: st.source(TOKENS) | st.batch(64, pad=0))
def pad_tokens():
    return make_batches(TOKENS, collate_padded)


@register_baseline("batch(lengths=)", "tokens", lambda: st.source(TOKENS) | st.batch(64, pad=0, lengths=True))
def pad_with_lengths():
    return make_batches(
        TOKENS, lambda group: (collate_padded(group), np.array([len(tokens) for tokens in group]))
    )


@register_baseline("batch(max_wait=)", "rows", lambda: st.source(ROWS) | st.batch(64, max_wait=1))
def batch_with_deadline():
    group = []
    for row in iterate_rows():
        if not group:
            deadline = time.monotonic() + 1
        group.append(row)
        if len(group) == 64 or time.monotonic() > deadline:
            yield stack_rows(group)
            group = []
    if group:
        yield stack_rows(group)


PREBUILT_BATCHES = list(make_batches(iterate_rows()))


@register_baseline("unbatch", "batches of rows", lambda: wrap_stage(st.unbatch(), PREBUILT_BATCHES))
def unbatch_rows():
    return make_batches(row for batch in PREBUILT_BATCHES for row in zip(*batch, strict=True))


@register_baseline("prefetch", "rows", lambda: st.source(ROWS) | st.batch(64) | st.prefetch(4))
def batch_rows():
    return make_batches(iterate_rows())


@register_baseline("bucket", "tokens", lambda: st.source(TOKENS) | st.bucket(len, BOUNDARIES, size=64))
def bucket_tokens():
    groups = [[] for _ in range(len(BOUNDARIES) + 1)]
    for tokens in TOKENS:
        group = groups[bisect.bisect_left(BOUNDARIES, len(tokens))]
        group.append(tokens)
        if len(group) == 64:
            yield collate_padded(group)
            group.clear()
    yield from map(collate_padded, filter(None, groups))


@register_baseline("pack", "tokens", lambda: wrap_stage(st.pack(PACK_LENGTH), TOKENS))
def pack_tokens():
    def generate_packed_rows():
        position_range = np.arange(PACK_LENGTH, dtype=np.int32)
        offset = 0
        for remaining_tokens in TOKENS:
            while len(remaining_tokens):
                if not offset:
                    tokens, segment_ids, positions = np.zeros((3, PACK_LENGTH), np.int32)
                    segment_id = 0
                size = min(len(remaining_tokens), PACK_LENGTH - offset)
                segment_id += 1
                span = slice(offset, offset + size)
                tokens[span] = remaining_tokens[:size]
                segment_ids[span] = segment_id
                positions[span] = position_range[:size]
                remaining_tokens = remaining_tokens[size:]
                offset = (offset + size) % PACK_LENGTH
                if not offset:
                    yield tokens, segment_ids, positions
        if offset:
            yield tokens, segment_ids, positions

    return make_batches(generate_packed_rows())
