"""Sources, and the stages that merge pipelines."""

import itertools
import queue
import random
import struct
from functools import cache
from pathlib import Path

import numpy as np

import pipeline
import stages as st
from benchmarks.outputs import Check
from benchmarks.workloads.getitem import RowDataset
from benchmarks.workloads.stages.common import (
    ANY_ORDER,
    FEATURES,
    HALF_DATASETS,
    LABELS,
    ROW_COUNT,
    ROWS,
    SAME_DISTRIBUTION,
    TOKENS,
    iterate_rows,
    make_batches,
    make_batches_async,
    register_baseline,
    stack_rows,
)

BATCH_STAGE = st.batch(64)


@register_baseline("source(dataset)", "rows", lambda: st.source(ROWS) | BATCH_STAGE)
@register_baseline("source(generator)", "rows", lambda: st.source(lambda: iterate_rows()) | BATCH_STAGE)
@register_baseline(
    "per_worker", "rows", lambda: st.source(st.per_worker(RowDataset, FEATURES, LABELS)) | BATCH_STAGE
)
def read_in_order():
    return make_batches(iterate_rows())


async def iterate_rows_async():
    for index in range(ROW_COUNT):
        yield ROWS[index]


@register_baseline("source(async generator)", "rows", lambda: st.source(iterate_rows_async) | BATCH_STAGE)
async def read_async_rows():
    async for batch in make_batches_async(iterate_rows_async()):
        yield batch


def build_queue_pipeline():
    row_queue = pipeline.PriorityQueue(ROW_COUNT)
    for row in iterate_rows():
        row_queue.sync.put(int(row[1]), row)
    row_queue.close()
    return st.source(row_queue) | BATCH_STAGE


@register_baseline("source(queue)", "rows", build_queue_pipeline, one_shot=True)
def read_queue():
    row_queue = queue.PriorityQueue(ROW_COUNT)
    for arrival_index, row in enumerate(iterate_rows()):
        row_queue.put((int(row[1]), arrival_index, row))
    return make_batches(row_queue.get()[2] for _ in range(ROW_COUNT))


def gather_shuffled_batches(*arrays):
    order = np.random.default_rng().permutation(len(arrays[0]))
    for start in range(0, len(order), 64):
        yield tuple(array[order[start : start + 64]] for array in arrays)


@register_baseline(
    "arrays", "rows, shuffled", lambda: st.arrays(FEATURES, LABELS) | st.shuffle() | BATCH_STAGE, ANY_ORDER
)
def read_arrays():
    return gather_shuffled_batches(FEATURES, LABELS)


@cache
def write_idx_files():
    """Write random images and labels as IDX files, and return the arrays."""
    arrays = (
        np.random.default_rng(0).integers(256, size=(ROW_COUNT, 28, 28), dtype=np.uint8),
        LABELS.astype("u1"),
    )
    for name, array in zip(("images.idx", "labels.idx"), arrays, strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
        Path(name).write_bytes(header + array.tobytes())
    return arrays


def build_idx_pipeline():
    write_idx_files()
    return st.idx("images.idx", "labels.idx") | st.shuffle() | BATCH_STAGE


@register_baseline("idx", "28x28, shuffled", build_idx_pipeline, ANY_ORDER)
def read_idx_arrays():
    return gather_shuffled_batches(*write_idx_files())


@cache
def create_empty_files():
    """Create empty files in class subdirectories, and return their paths and labels."""
    labels = [index // 500 for index in range(5000)]
    paths = [Path("classes", str(label), f"{index:05}.jpg").absolute() for index, label in enumerate(labels)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return [str(path) for path in paths], labels


def read_file_size(path):
    with open(path, "rb") as file:
        return len(file.read())


@register_baseline(
    "files",
    "paths, each read",
    lambda: st.files(create_empty_files()[0]) | st.map(read_file_size) | BATCH_STAGE,
)
def read_files():
    return make_batches(map(read_file_size, create_empty_files()[0]), np.array)


def build_image_folder_pipeline():
    return (
        st.image_folder(Path(create_empty_files()[0][0]).parents[1])
        | st.map(read_file_size, field="image")
        | BATCH_STAGE
    )


@register_baseline("image_folder", "paths, each read", build_image_folder_pipeline)
def read_labeled_files():
    return make_batches(
        (read_file_size(path), label) for path, label in zip(*create_empty_files(), strict=True)
    )


TRAIN_INDICES = sorted(random.Random(0).sample(range(ROW_COUNT), ROW_COUNT * 4 // 5))


@register_baseline(
    "split", "rows", lambda: st.split(st.source(ROWS), [0.8, 0.2])[0] | BATCH_STAGE, SAME_DISTRIBUTION
)
def read_train_split():
    return make_batches(iterate_rows(indices=TRAIN_INDICES))


def build_half_sources():
    return [st.source(half) for half in HALF_DATASETS]


@register_baseline("chain", "rows", lambda: st.chain(*build_half_sources()) | BATCH_STAGE)
def chain_rows():
    return make_batches(itertools.chain(*map(iterate_rows, HALF_DATASETS)))


@register_baseline("zip", "rows", lambda: st.zip(*build_half_sources()) | BATCH_STAGE)
def zip_rows():
    pairs = zip(*map(iterate_rows, HALF_DATASETS), strict=True)
    return make_batches(pairs, lambda group: tuple(map(stack_rows, zip(*group, strict=True))))


@register_baseline(
    "interleave(ordered=False)",
    "rows",
    lambda: st.interleave(*build_half_sources(), ordered=False) | BATCH_STAGE,
    ANY_ORDER,
)
@register_baseline("interleave", "rows", lambda: st.interleave(*build_half_sources()) | BATCH_STAGE)
def interleave_rows():
    return make_batches(itertools.chain.from_iterable(zip(*map(iterate_rows, HALF_DATASETS), strict=True)))


# The second input's first feature is larger by 1, so that its quantiles reflect the weights.
MIX_DATASETS = [ROWS, RowDataset(FEATURES + 1, LABELS)]


def build_mix_pipeline():
    return (
        st.mix([st.source(dataset) for dataset in MIX_DATASETS], [0.7, 0.3])
        | st.take(ROW_COUNT)
        | BATCH_STAGE
    )


@register_baseline("mix", "rows", build_mix_pipeline, SAME_DISTRIBUTION)
def mix_rows():
    first, second = map(iterate_rows, MIX_DATASETS)
    return make_batches(next(first if random.random() < 0.7 else second) for _ in range(ROW_COUNT))


CORPORA = [TOKENS, [tokens[: len(tokens) // 2] for tokens in TOKENS]]
SAME_MEAN = Check(
    "the same shapes and mean length",
    lambda lengths: lengths.tolist(),
    lambda actual, expected: np.isclose(np.mean(actual), np.mean(expected), rtol=0.03),
)


def build_mix_by_size_pipeline():
    mixed = st.mix([st.source(corpus) for corpus in CORPORA], [0.7, 0.3], size=len)
    return mixed | st.take(len(TOKENS)) | st.map(len) | BATCH_STAGE


@register_baseline("mix(size=)", "tokens, to lengths", build_mix_by_size_pipeline, SAME_MEAN)
def mix_tokens_by_size():
    def generate_documents():
        inputs = [iter(corpus) for corpus in CORPORA]
        weights = [0.7, 0.3]
        weighted_sizes = [0.0, 0.0]
        for _ in TOKENS:
            input_index = weighted_sizes.index(min(weighted_sizes))
            tokens = next(inputs[input_index])
            weighted_sizes[input_index] += len(tokens) / weights[input_index]
            yield tokens

    return make_batches(map(len, generate_documents()), np.array)
