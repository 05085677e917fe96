"""Every source and stage with its pure-Python reference model. Each entry is covered by all property tests.

A sample is an integer or an integer array. `n` is a small positive integer that parameterizes a stage, and
`options` holds the executor options of the user function. The keys of `SOURCES` and `STAGES` identify the saved
states in tests/pipeline/saved_states.json, and must not change.
"""

import atexit
import functools
import gzip
import heapq
import io
import itertools
import random
import shutil
import tempfile
import threading
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet
from PIL import Image

import stages as st
from pipeline import stage
from tests.support import user_settings
from tests.support.audio import encode_wav
from tests.support.language import group_samples, pack_best_fit, write_megatron_pair
from tests.support.record_files import encode_example, encode_tar, encode_tfrecord
from tests.support.samples import Dataset, encode_idx, get_first_value, identity, make_large_row

_SAMPLE_OFFSET = 11
# After these, a skip would change other items, which a `shard` refuses.
_COMBINING_STAGES = {
    "batch",
    "batch, drop_last",
    "batch, pad",
    "bucket",
    "bucket, collate",
    "group_by",
    "pack",
    "pack, best fit",
    "pack, fields",
    "user's stage",
}
_thread_buffers = threading.local()


@dataclass(frozen=True)
class SourceSpec:
    build: Callable  # (count, options) -> Pipeline
    model: Callable | None = range  # (count) -> samples; None for a random source
    indexed: bool = False
    sized: bool = False  # whether len() is defined although the source is not indexed


@dataclass(frozen=True)
class StageSpec:
    build: Callable  # (n, options) -> Stage
    model: Callable | None  # (items, n) -> items; None for a random stage
    requires: str | None = None  # "index", "samples" or "batches"
    output_kind: str | None = None  # "samples" or "batches"; None if the same as the input
    indexed: bool = False  # whether an indexed pipeline stays indexed
    preserves_sized: bool = True  # whether len() stays defined


def make_async_range(count):
    async def generate_numbers():
        for number in range(count):
            yield number

    return generate_numbers


def interleave_round_robin(*streams):
    return [x for row in itertools.zip_longest(*streams) for x in row if x is not None]


def stack_batches(items, size, drop_last=False):
    groups = itertools.batched(items, size, strict=False)
    return [np.array(group) for group in groups if len(group) == size or not drop_last]


def get_priority(item):
    return get_first_value(item) * 7 % 5


def reorder_by_priority(items, window):
    heap = []
    for arrival_index, item in enumerate(items):
        heapq.heappush(heap, (get_priority(item), arrival_index, item))
        if len(heap) == window:
            yield heapq.heappop(heap)[2]
    yield from (item for *_, item in sorted(heap))


@stage
async def running_sum(samples):
    total = 0
    async for sample in samples:
        total += get_first_value(sample)
        yield total


async def increment_async(sample):
    return sample + 1


async def should_keep_async(sample):
    return get_first_value(sample) % 3 != 1


def expand_sample(sample):
    return [sample + child for child in range(get_first_value(sample) % 4)]


async def expand_sample_async(sample):
    return expand_sample(sample)


def make_tokens(sample):
    return get_first_value(sample) + np.arange(1 + get_first_value(sample) % 5)


def fingerprint_rows(batch):
    """Return one number per row that depends on the row's values and on its padded length."""
    return batch @ np.arange(1, 1 + batch.shape[1]) + batch.shape[1]


def pad_rows(rows, pad):
    max_length = max(map(len, rows))
    return np.array([[*row, *[pad] * (max_length - len(row))] for row in rows])


def bucket_rows(rows, boundaries, size):
    buckets = [[] for _ in range(len(boundaries) + 1)]
    for row in rows:
        bucket = buckets[sum(len(row) > boundary for boundary in boundaries)]
        bucket.append(row)
        if len(bucket) == size:
            yield pad_rows(bucket, 0)
            bucket.clear()
    yield from (pad_rows(bucket, 0) for bucket in buckets if bucket)


def pack_tokens(samples, length, pad=0):
    numbered = [(number, token) for number, sample in enumerate(samples) for token in sample]
    for row in itertools.batched(numbered, length, strict=False):
        segments = enumerate(
            (segment_cells for _, segment_cells in itertools.groupby(row, lambda cell: cell[0])), 1
        )
        cells = [
            (token, segment_id, position)
            for segment_id, segment_cells in segments
            for position, (_, token) in enumerate(segment_cells)
        ]
        columns = np.array(cells + [(pad, 0, 0)] * (length - len(cells))).T
        yield dict(zip(("tokens", "segment_ids", "positions"), columns, strict=True))


def combine_packed_fields(row):
    return row["tokens"] + 7 * row["segment_ids"] + 3 * row["positions"]


def make_labelled_tokens(sample):
    tokens = make_tokens(sample)
    return {"tokens": tokens, "labels": tokens + 1}


def combine_labelled_fields(row):
    return combine_packed_fields(row) + 5 * row["labels"]


def pack_labelled_tokens(samples, length):
    for row in pack_tokens(map(make_tokens, samples), length):
        yield row | {"labels": np.where(row["segment_ids"], row["tokens"] + 1, 9)}


@functools.cache
def encode_level_as_video(level):
    from tests.support.video import encode_video  # most workers that import the catalog do not need av

    return encode_video(
        np.full((1, 16, 16, 3), level, np.uint8), "matroska", "ffv1", configure=use_rgb_pixels
    )


def use_rgb_pixels(stream):
    stream.cctx.pix_fmt = "bgr0"


def get_group_key(sample):
    return get_first_value(sample) ** 2 % 5


@functools.cache
def write_token_files(count):
    """Write `range(count)` to three Megatron pairs, as documents of two equal tokens. Return their directory."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    for name, numbers in zip("abc", np.array_split(np.arange(count), 3), strict=True):
        write_megatron_pair(directory / name, [[[number, number]] for number in numbers])
    return directory


def make_refilled_mapping(sample):
    """Return a mapping of an array that the next call on this thread overwrites."""
    buffer = vars(_thread_buffers).setdefault("buffer", np.empty(2, np.int64))
    buffer[:] = get_first_value(sample)
    return UserDict(values=buffer)


def sum_mapping_values(sample):
    assert type(sample) is UserDict
    return int(sample["values"].sum())


def add_global_draws(sample):
    return sample + random.randrange(100) + 100 * int(np.random.randint(10))


def build_global_draw_stage(n, options):
    # Threads share the global generators, so their draws depend on timing.
    if options.get("executor") != "process":
        options = {"executor": "inline"}
    return st.map(add_global_draws, **options)


def build_module_setting_stage(n, options):
    user_settings.SAMPLE_OFFSET = _SAMPLE_OFFSET
    return st.map(user_settings.add_offset, **options)


def add_inline_default(options):
    """Decoders default to the process executor, which would start a fork server for every loader."""
    return {"executor": "inline"} | options


def encode_number_as_wav(sample):
    return encode_wav(np.array([get_first_value(sample) % 2**15], np.int16))


def decode_number_from_audio(audio):
    return int(audio[0] * 2**15)


def mask_even_rows(batch):
    return np.array([get_first_value(row) % 2 == 0 for row in batch])


@functools.cache
def write_idx_files(count):
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    high, low = np.array(np.divmod(np.arange(count), 256), "uint8")
    (directory / "images").write_bytes(encode_idx(low.reshape(-1, 1, 1)))
    (directory / "labels").write_bytes(encode_idx(high))
    return directory / "images", directory / "labels"


def numbers_to_text(numbers):
    return "".join(f"{number}\n" for number in numbers).encode()


def numbers_to_parquet(numbers):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": numbers}), file, row_group_size=3)
    return file.getvalue()


def numbers_to_tar(numbers):
    return encode_tar((f"{number}.n", b"%d" % number) for number in numbers)


def numbers_to_tfrecord(numbers):
    return encode_tfrecord(encode_example({"n": [int(number)]}) for number in numbers)


@functools.cache
def write_number_files(count, encode, compresses=True):
    """Write `range(count)` to three files and return their directory. The second is gzipped, unless columnar."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    for name, numbers in zip("abc", np.array_split(np.arange(count), 3), strict=True):
        content = encode(numbers)
        if compresses and name == "b" and encode not in (numbers_to_parquet, numbers_to_arrow):
            content = gzip.compress(content)
        (directory / name).write_bytes(content)
    return directory


def make_number_table(count):
    return pyarrow.table({"n": np.arange(count)})


def numbers_to_arrow(numbers):
    file = io.BytesIO()
    table = pyarrow.table({"n": numbers})
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return file.getvalue()


def make_nullable_row(sample):
    value = get_first_value(sample)
    return {"n": value if value % 3 else None}


def get_row_number(row):
    return int(np.ravel(row["n"])[0])


# Format name -> (file encoder, source stage, function that extracts a record's number).
FORMATS = {
    "lines": (numbers_to_text, st.lines, int),
    "jsonl": (numbers_to_text, st.jsonl, int),
    "csv": (numbers_to_text, lambda files: st.csv(files, {"n": int}, names=["n"]), get_row_number),
    "parquet": (numbers_to_parquet, st.parquet, get_row_number),
    "tar": (numbers_to_tar, st.tar, get_row_number),
    "tfrecord": (numbers_to_tfrecord, st.tfrecord, get_row_number),
}


def make_file_source_spec(name):
    encode, read, parse_number = FORMATS[name]
    return SourceSpec(
        lambda count, options: read(write_number_files(count, encode)) | st.map(parse_number, **options)
    )


def make_indexed_range(start, stop, options):
    return st.source(range(start, stop), **options)


def make_stream_range(start, stop, options):
    return st.source(lambda: iter(range(start, stop)), **options)


def build_nested_merges(count, options):
    repeated = make_indexed_range(0, count // 4, options) | st.shuffle() | st.repeat(2)
    chained = st.chain(
        make_stream_range(100, 100 + count // 4, {}) | st.shuffle(3), make_indexed_range(200, 202, {})
    )
    pairs = st.zip(
        make_indexed_range(0, count // 8, {}) | st.shuffle(), make_stream_range(0, count // 8, {})
    ) | st.map(sum, **options)
    return st.mix([st.interleave(repeated, chained), pairs], [3, 1], stop="all")


SOURCES = {
    "list": SourceSpec(lambda count, options: st.source(list(range(count)), **options), indexed=True),
    "dataset": SourceSpec(lambda count, options: st.source(Dataset(count, int), **options), indexed=True),
    "arrays": SourceSpec(
        lambda count, options: st.arrays(np.arange(count)) | st.map(identity, **options), indexed=True
    ),
    "generator": SourceSpec(lambda count, options: st.source(lambda: (i for i in range(count)), **options)),
    "async": SourceSpec(
        lambda count, options: st.source(make_async_range(count)) | st.map(identity, **options)
    ),
    "interleave": SourceSpec(
        lambda count, options: st.interleave(
            st.source(range(count // 3), **options),
            st.source(lambda: iter(range(count // 3, count)), **options),
        ),
        lambda count: interleave_round_robin(range(count // 3), range(count // 3, count)),
    ),
    "idx": SourceSpec(
        lambda count, options: (
            st.idx(*write_idx_files(count))
            | st.map(lambda x: get_first_value(x[0]) + 256 * int(x[1]), **options)
        ),
        indexed=True,
    ),
    **{name: make_file_source_spec(name) for name in FORMATS},
    "indexed_jsonl": SourceSpec(
        lambda count, options: (
            st.jsonl(write_number_files(count, numbers_to_text, compresses=False), index=True)
            | st.map(int, **options)
        ),
        indexed=True,
    ),
    "table": SourceSpec(
        lambda count, options: st.table(make_number_table(count)) | st.map(get_row_number, **options),
        indexed=True,
    ),
    "arrow": SourceSpec(
        lambda count, options: (
            st.arrow(write_number_files(count, numbers_to_arrow)) | st.map(get_row_number, **options)
        ),
        indexed=True,
    ),
    "token windows": SourceSpec(
        lambda count, options: st.tokens(write_token_files(count), 2) | st.map(get_first_value, **options),
        indexed=True,
    ),
    "token documents": SourceSpec(
        lambda count, options: st.tokens(write_token_files(count)) | st.map(get_first_value, **options),
        indexed=True,
    ),
    "filtered table": SourceSpec(
        lambda count, options: (
            st.table(make_number_table(2 * count))
            | st.fill_null(0, **options)
            | st.filter(pc.bit_wise_and(pc.field("n"), 1) == 1, **options)
            | st.map(get_row_number, **options)
        ),
        lambda count: range(1, 2 * count, 2),
    ),
    "chain": SourceSpec(
        lambda count, options: st.chain(
            make_indexed_range(0, count // 3, options), make_indexed_range(count // 3, count, {})
        ),
        indexed=True,
    ),
    "chain of streams": SourceSpec(
        lambda count, options: st.chain(
            make_stream_range(0, count // 3, {}), make_indexed_range(count // 3, count, options)
        )
    ),
    "zip": SourceSpec(
        lambda count, options: (
            st.zip(make_indexed_range(0, count, options), make_indexed_range(5, count + 5, {}))
            | st.map(sum, **options)
        ),
        lambda count: range(5, 2 * count + 5, 2),
        indexed=True,
    ),
    "zip of streams": SourceSpec(
        lambda count, options: (
            st.zip(make_indexed_range(0, count, options), make_stream_range(5, count + 5, {})) | st.map(sum)
        ),
        lambda count: range(5, 2 * count + 5, 2),
        sized=True,
    ),
    "mix": SourceSpec(
        lambda count, options: st.mix(
            [make_indexed_range(0, count, options), make_stream_range(50, 50 + count // 2, {})], [1, 2]
        ),
        None,
    ),
    "mix by size": SourceSpec(
        lambda count, options: st.mix(
            [make_indexed_range(0, count // 2, options), make_stream_range(count // 2, count, {})],
            [1, 2],
            "all",
            lambda x: 1 + x % 3,
        ),
        None,
    ),
    "mix on a schedule": SourceSpec(
        lambda count, options: st.mix(
            [make_indexed_range(0, count // 2, options), make_stream_range(count // 2, count, {})],
            lambda drawn_count: [4, 1 + drawn_count],
            "all",
        ),
        None,
    ),
    "mix by size on a schedule": SourceSpec(
        lambda count, options: st.mix(
            [make_indexed_range(0, count // 2, options), make_stream_range(count // 2, count, {})],
            lambda drawn_size: [8, 1 + drawn_size],
            "all",
            lambda x: 1 + x % 3,
        ),
        None,
    ),
    "nested merges": SourceSpec(build_nested_merges, None),
    "split": SourceSpec(
        lambda count, options: st.split(make_indexed_range(0, count + 4, options), [0.75, 0.25])[0],
        None,
        indexed=True,
    ),
    # These two stages are listed as sources because their arguments depend on the input length.
    "sample": SourceSpec(
        lambda count, options: make_indexed_range(0, count + 1, options) | st.sample(np.arange(1, count + 2)),
        None,
        indexed=True,
    ),
    "select": SourceSpec(
        lambda count, options: (
            make_indexed_range(0, count, options) | st.select([i * i % count for i in range(count)])
        ),
        lambda count: [i * i % count for i in range(count)],
        indexed=True,
    ),
}

STAGES = {
    "map": StageSpec(
        lambda n, options: st.map(lambda x: 3 * x + n, **options),
        lambda xs, n: [3 * x + n for x in xs],
        indexed=True,
    ),
    "decode_video": StageSpec(
        lambda n, options: (
            st.map(lambda x: encode_level_as_video(get_first_value(x) % 256))
            | st.decode_video(1, **add_inline_default(options))
            | st.map(lambda clip: clip.item(0))
        ),
        lambda xs, n: [get_first_value(x) % 256 for x in xs],
        output_kind="samples",
        indexed=True,
    ),
    "map to large rows": StageSpec(
        lambda n, options: st.map(make_large_row, **options),
        lambda xs, n: map(make_large_row, xs),
        output_kind="samples",
        indexed=True,
    ),
    "map that skips": StageSpec(
        lambda n, options: st.map(
            lambda x: x + 0 // (get_first_value(x) % (n + 2)), on_error="skip", max_failures=9999, **options
        ),
        lambda xs, n: [x for x in xs if get_first_value(x) % (n + 2)],
        preserves_sized=False,
    ),
    "async map": StageSpec(
        lambda n, options: st.map(increment_async, concurrency=n), lambda xs, n: [x + 1 for x in xs]
    ),
    "filter": StageSpec(
        lambda n, options: st.filter(lambda x: get_first_value(x) % (n + 1) != 1, **options),
        lambda xs, n: [x for x in xs if get_first_value(x) % (n + 1) != 1],
        preserves_sized=False,
    ),
    "schema": StageSpec(
        lambda n, options: (
            st.map(lambda x: (get_first_value(x),), **options)
            | st.schema({"x": ("int64", (1,))})
            | st.map(lambda d: d["x"])
        ),
        lambda xs, n: [np.array([get_first_value(x)]) for x in xs],
        output_kind="samples",
        indexed=True,
    ),
    "fill_null": StageSpec(
        lambda n, options: (
            st.map(make_nullable_row, **options) | st.fill_null({"n": n}) | st.map(get_row_number)
        ),
        lambda xs, n: [make_nullable_row(x)["n"] or n for x in xs],
        output_kind="samples",
        indexed=True,
    ),
    "encode_image": StageSpec(
        lambda n, options: (
            st.map(lambda x: np.full((1, n), get_first_value(x) % 256, np.uint8), **options)
            | st.encode_image("png", executor=options.get("executor", "inline"))
            | st.map(lambda data: Image.open(io.BytesIO(data)).getpixel((0, 0)))
        ),
        lambda xs, n: [get_first_value(x) % 256 for x in xs],
        output_kind="samples",
        indexed=True,
    ),
    "take": StageSpec(lambda n, options: st.take(4 * n), lambda xs, n: xs[: 4 * n], indexed=True),
    "shard": StageSpec(
        lambda n, options: st.shard(n % 2, 2, "uneven"), lambda xs, n: xs[n % 2 :: 2], indexed=True
    ),
    "skip": StageSpec(lambda n, options: st.skip(n), lambda xs, n: xs[n:], indexed=True),
    "batch": StageSpec(lambda n, options: st.batch(n), stack_batches, "samples", "batches"),
    "batch, drop_last": StageSpec(
        lambda n, options: st.batch(n, drop_last=True),
        lambda xs, n: stack_batches(xs, n, True),
        "samples",
        "batches",
    ),
    "unbatch": StageSpec(
        lambda n, options: st.unbatch(),
        lambda xs, n: itertools.chain(*xs),
        "batches",
        "samples",
        preserves_sized=False,
    ),
    "prefetch": StageSpec(lambda n, options: st.prefetch(n - 1), lambda xs, n: xs),
    "cache": StageSpec(lambda n, options: st.cache(freeze=True), lambda xs, n: xs, indexed=True),
    "reorder": StageSpec(lambda n, options: st.reorder(get_priority, n), reorder_by_priority),
    "user's stage": StageSpec(
        lambda n, options: running_sum(),
        lambda xs, n: itertools.accumulate(map(get_first_value, xs)),
        output_kind="samples",
        preserves_sized=False,
    ),
    "async filter": StageSpec(
        lambda n, options: st.filter(should_keep_async, concurrency=n),
        lambda xs, n: [x for x in xs if get_first_value(x) % 3 != 1],
        preserves_sized=False,
    ),
    "flat_map": StageSpec(
        lambda n, options: st.flat_map(expand_sample, **options),
        lambda xs, n: itertools.chain(*map(expand_sample, xs)),
        preserves_sized=False,
    ),
    "async flat_map": StageSpec(
        lambda n, options: st.flat_map(expand_sample_async, concurrency=n),
        lambda xs, n: itertools.chain(*map(expand_sample, xs)),
        preserves_sized=False,
    ),
    "map_batches": StageSpec(
        lambda n, options: st.map_batches(lambda xs: [x + n for x in xs], n, **options),
        lambda xs, n: [x + n for x in xs],
    ),
    "repeat": StageSpec(lambda n, options: st.repeat(1 + n % 2), lambda xs, n: xs * (1 + n % 2)),
    "branch": StageSpec(
        lambda n, options: st.branch(
            lambda x: get_first_value(x) % n, st.map(lambda x: 2 * x, **options), st.map(increment_async)
        ),
        lambda xs, n: [2 * x if get_first_value(x) % n else x + 1 for x in xs],
    ),
    "branch_rows": StageSpec(
        lambda n, options: st.branch_rows(
            mask_even_rows, lambda rows: rows + n, lambda rows: 2 * rows, **options
        ),
        lambda xs, n: [np.array([2 * row if get_first_value(row) % 2 else row + n for row in x]) for x in xs],
        "batches",
    ),
    "batch, pad": StageSpec(
        lambda n, options: st.map(make_tokens, **options) | st.batch(n, pad=2) | st.map(fingerprint_rows),
        lambda xs, n: [
            fingerprint_rows(pad_rows(x, 2)) for x in itertools.batched(map(make_tokens, xs), n, strict=False)
        ],
        "samples",
        "batches",
    ),
    "bucket": StageSpec(
        lambda n, options: (
            st.map(make_tokens, **options) | st.bucket(len, [2, 4], size=n) | st.map(fingerprint_rows)
        ),
        lambda xs, n: map(fingerprint_rows, bucket_rows(map(make_tokens, xs), [2, 4], n)),
        output_kind="batches",
        preserves_sized=False,
    ),
    "pack": StageSpec(
        lambda n, options: st.map(make_tokens, **options) | st.pack(n + 1) | st.map(combine_packed_fields),
        lambda xs, n: map(combine_packed_fields, pack_tokens(map(make_tokens, xs), n + 1)),
        output_kind="samples",
        preserves_sized=False,
    ),
    "pack, fields": StageSpec(
        lambda n, options: (
            st.map(make_labelled_tokens, **options)
            | st.pack(n + 1, pad={"labels": 9})
            | st.map(combine_labelled_fields)
        ),
        lambda xs, n: map(combine_labelled_fields, pack_labelled_tokens(xs, n + 1)),
        output_kind="samples",
        preserves_sized=False,
    ),
    "pack, best fit": StageSpec(
        lambda n, options: (
            st.map(make_tokens, **options)
            | st.pack(6, split=False, window=n + 1)
            | st.map(combine_packed_fields)
        ),
        lambda xs, n: [
            combine_packed_fields(*pack_tokens(row, 6))
            for row in pack_best_fit(map(make_tokens, xs), 6, n + 1)
        ],
        output_kind="samples",
        preserves_sized=False,
    ),
    "bucket, collate": StageSpec(
        lambda n, options: (
            st.map(make_tokens)
            | st.bucket(
                len, [2, 4], size=n, collate=lambda rows: fingerprint_rows(pad_rows(rows, 0)), **options
            )
        ),
        lambda xs, n: map(fingerprint_rows, bucket_rows(map(make_tokens, xs), [2, 4], n)),
        output_kind="batches",
        preserves_sized=False,
    ),
    "group_by": StageSpec(
        lambda n, options: st.group_by(get_group_key, n, **options),
        lambda xs, n: map(np.array, group_samples(xs, get_group_key, n)),
        "samples",
        "batches",
        preserves_sized=False,
    ),
    "decode_audio": StageSpec(
        lambda n, options: (
            st.map(encode_number_as_wav)
            | st.decode_audio(**add_inline_default(options))
            | st.map(decode_number_from_audio)
        ),
        lambda xs, n: [get_first_value(x) % 2**15 for x in xs],
        output_kind="samples",
        indexed=True,
    ),
    "mapping samples": StageSpec(
        lambda n, options: (
            st.map(make_refilled_mapping, **options) | st.prefetch(n) | st.map(sum_mapping_values, **options)
        ),
        lambda xs, n: [2 * get_first_value(x) for x in xs],
        output_kind="samples",
    ),
    "module setting": StageSpec(
        build_module_setting_stage, lambda xs, n: [x + _SAMPLE_OFFSET for x in xs], indexed=True
    ),
    "global generators": StageSpec(build_global_draw_stage, None, indexed=True),
    "shuffle": StageSpec(lambda n, options: st.shuffle(), None, "index", indexed=True),
    "shuffle buffer": StageSpec(lambda n, options: st.shuffle(2 * n), None),
    "random_map": StageSpec(
        lambda n, options: st.random_map(lambda x, rng: x + int(rng.integers(1000)), **options),
        None,
        indexed=True,
    ),
}


@dataclass(frozen=True)
class Recipe:
    """A pipeline described by keys of `SOURCES` and `STAGES`."""

    source: str
    count: int
    steps: tuple[tuple[str, int], ...] = ()

    def with_stage(self, name, n):
        return Recipe(self.source, self.count, (*self.steps, (name, n)))

    def get_capabilities(self):
        """Return the values of `StageSpec.requires` that the next stage may have."""
        is_indexed = SOURCES[self.source].indexed
        output_kind = "samples"
        for name, _ in self.steps:
            is_indexed = is_indexed and STAGES[name].indexed
            output_kind = STAGES[name].output_kind or output_kind
        capabilities = {None, output_kind}
        if is_indexed:
            capabilities.add("index")
        return capabilities

    def list_next_stages(self):
        """Return the names of the stages that may follow."""
        capabilities = self.get_capabilities()
        names = [name for name, spec in STAGES.items() if spec.requires in capabilities]
        if not _COMBINING_STAGES.isdisjoint(self._list_stages_after_skip()):
            names.remove("shard")
        return names

    def _list_stages_after_skip(self):
        names = [name for name, _ in self.steps]
        return list(itertools.dropwhile(lambda name: name != "map that skips", names))

    def is_sized(self):
        """Return whether `len()` of the pipeline's loader is defined."""
        source = SOURCES[self.source]
        return (source.indexed or source.sized) and all(
            STAGES[name].preserves_sized for name, _ in self.steps
        )

    def build(self, *executor_options, inserted_stages=None):
        """Build the pipeline. The source and the stages use `executor_options` in round-robin order.

        `inserted_stages` maps an index in `steps` to a further stage that precedes that step.
        """
        options_cycle = itertools.cycle(executor_options or [{}])
        pipeline = SOURCES[self.source].build(self.count, next(options_cycle))
        stages = [STAGES[name].build(n, next(options_cycle)) for name, n in self.steps]
        for index, inserted_stage in sorted((inserted_stages or {}).items(), reverse=True):
            stages.insert(index, inserted_stage)
        for next_stage in stages:
            pipeline |= next_stage
        return pipeline

    def compute_expected_items(self):
        """Return the items of every epoch, or None if the pipeline has no reference model."""
        is_sharded_by_file = self.source in FORMATS and "shard" in dict(self.steps)
        # Such a shard counts the skipped samples, which the models have removed.
        is_sharded_after_skip = "shard" in self._list_stages_after_skip()
        if SOURCES[self.source].model is None or is_sharded_by_file or is_sharded_after_skip:
            return None
        items = list(SOURCES[self.source].model(self.count))
        for name, n in self.steps:
            if STAGES[name].model is None:
                return None
            items = list(STAGES[name].model(items, n))
        return items


def make_typical_recipe(name, source):
    """Return a typical recipe with the stage `name`, or None if `source` does not support that stage."""
    recipe = Recipe(source, 17)
    if STAGES[name].requires == "batches":
        recipe = recipe.with_stage("batch", 4)
    if STAGES[name].requires not in recipe.get_capabilities():
        return None
    recipe = recipe.with_stage(name, 3)
    if "samples" in recipe.get_capabilities():
        recipe = recipe.with_stage("batch", 2)
    return recipe.with_stage("prefetch", 3)


def _make_typical_recipes():
    recipes = {}
    for source in SOURCES:
        stage_names = STAGES if source in ("dataset", "generator") else ["map"]
        for name in stage_names:
            recipe = make_typical_recipe(name, source)
            if recipe:
                recipes[f"{source}|{name}"] = recipe
    return recipes


TYPICAL_RECIPES = _make_typical_recipes()
