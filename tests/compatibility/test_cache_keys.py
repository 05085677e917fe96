"""A disk cache keeps its released directory name, so an upgrade does not rebuild it.

The function and class names in this file are hashed into the keys: do not rename them.
"""

import collections
import gzip
import io
import math
import operator
import os
import shutil
import struct
import tarfile
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import PIL.Image
import pyarrow
import pytest

import stages as st
from pipeline import PriorityQueue, stage
from tests.compatibility.cache_keys import MTIME_NS, get_cache_directory_names, library_function
from tests.compatibility.snapshots import DATA_DIRECTORY, assert_matches_snapshot

SKIP = {"on_error": "skip", "max_failures": 1}
REMOTE_ROOT = "memory://headrace-cache-keys"


@library_function
def is_even(value):
    return value % 2 == 0


@library_function
async def is_even_async(value):
    return value % 2 == 0


@library_function
async def repeat_async(value):
    return [value, value]


@library_function
def add_noise(value, rng):
    return value + rng.random()


@library_function
async def add_noise_async(value, rng):
    return value + rng.random()


@library_function
def ignore_argument(argument, sample):
    return sample


@library_function
def select_indices(epoch):
    return [epoch, epoch + 2]


@library_function
def generate_numbers():
    yield from range(4)


@library_function
async def generate_numbers_async():
    for number in range(4):
        yield number


@library_function
async def add_offset(samples, offset=0, *, scale=1):
    async for sample in samples:
        yield sample * scale + offset


class Settings:
    """A user class with no methods, and so no bytecode."""

    threshold = 3


def create_queue():
    queue = PriorityQueue(4)
    queue.sync.put_many([2, 1], [20, 10])
    queue.close()
    return queue


def capture_argument(argument):
    return NUMBERS | st.map(partial(ignore_argument, argument))


NUMBERS = st.source(range(8))
OTHER_NUMBERS = st.source(range(10, 18))
STREAM = st.source(generate_numbers)
RECORDS = st.source([{"x": 1, "y": 2.5}, {"x": 2, "y": 3.5}])
TOKENS = st.source([[1], [2, 3], [4, 5, 6], [7, 8]])
PIXELS = st.arrays(np.arange(2 * 8 * 8 * 3).astype("uint8").reshape(2, 8, 8, 3))
COLUMN = np.arange(4, dtype="int64")

SOURCES = {
    "range": lambda: NUMBERS,
    "list": lambda: st.source([1, "a", 2.5, b"b", None]),
    "tuple": lambda: st.source((1, 2)),
    "set": lambda: st.source({3, 1, 2}),
    "list of paths": lambda: st.source(["a.txt", "b.txt"]),
    "dataset": lambda: st.source(collections.deque([1, 2])),
    "dataset with options": lambda: st.source(collections.deque([1, 2]), executor="thread", retries=1),
    "dataset with skip": lambda: st.source(collections.deque([1, 2]), **SKIP),
    "iterable": lambda: st.source(collections.OrderedDict(a=1).keys()),
    "function": lambda: STREAM,
    "function with options": lambda: st.source(generate_numbers, executor="thread", name="numbers"),
    "function in a process": lambda: st.source(generate_numbers, executor="process"),
    "async function": lambda: st.source(generate_numbers_async),
    "async function with options": lambda: st.source(generate_numbers_async, executor="thread"),
    "per_worker dataset": lambda: st.source(st.per_worker(range, 4)),
    "arrays single": lambda: st.arrays(COLUMN),
    "arrays tuple": lambda: st.arrays(COLUMN, COLUMN.astype("float32")),
    "arrays named": lambda: st.arrays(x=COLUMN, y=np.array(list("abcd"))),
    "idx": lambda: st.idx("images.idx", "labels.idx"),
    "files": lambda: st.files("*.txt"),
    "image_folder": lambda: st.image_folder("images"),
    "image_folder classes": lambda: st.image_folder("images", classes=["dog", "cat"]),
    "remote files": lambda: st.files(f"{REMOTE_ROOT}/cat/*.bmp"),
    "remote image_folder": lambda: st.image_folder(REMOTE_ROOT),
    "remote lines": lambda: st.lines(f"{REMOTE_ROOT}/a.txt", timeout=10, retries=2),
    "lines": lambda: st.lines("*.txt"),
    "lines options": lambda: st.lines("*.txt", "latin-1", concurrency=1, **SKIP),
    "lines gzip": lambda: st.lines("a.txt.gz"),
    "jsonl": lambda: st.jsonl("rows.jsonl"),
    "jsonl encoding": lambda: st.jsonl("rows.jsonl", encoding="latin-1"),
    "tar": lambda: st.tar("shard.tar"),
    "tar skip": lambda: st.tar("shard.tar", **SKIP),
    "tfrecord": lambda: st.tfrecord("examples.tfrecord"),
    "tfrecord raw": lambda: st.tfrecord("examples.tfrecord", raw=True),
    "tfrecord lists": lambda: st.tfrecord("examples.tfrecord", lists=["text"]),
    "parquet": lambda: st.parquet("rows.parquet"),
    "parquet columns": lambda: st.parquet("rows.parquet", columns=["id"]),
    "parquet batch": lambda: st.parquet("rows.parquet") | st.batch(2),
    "csv": lambda: st.csv("rows.csv"),
    "csv types": lambda: st.csv("rows.csv", {"id": "int32"}),
    "csv columns": lambda: st.csv("rows.csv", columns=["id"]),
    "csv names": lambda: st.csv("rows.csv", names=["a", "b"], skip_rows=1),
    "csv dialect": lambda: st.csv("rows.csv", delimiter=";", quote=None, decimal=",", encoding="latin-1"),
    "csv whitespace": lambda: st.csv("rows.csv", skip_spaces=True, keep_empty=True),
}
STAGES = {
    "map": lambda: NUMBERS | st.map(operator.neg),
    "map field": lambda: RECORDS | st.map(operator.neg, field="x"),
    "map tuple field": lambda: st.source([(1, 2)]) | st.map(operator.neg, field=1),
    "map async": lambda: NUMBERS | st.map(is_even_async, concurrency=2),
    "map async field": lambda: RECORDS | st.map(is_even_async, field="x"),
    "map options": lambda: NUMBERS | st.map(operator.neg, executor="thread", name="negate", retries=1),
    "map skip": lambda: NUMBERS | st.map(operator.neg, **SKIP),
    "map stream": lambda: STREAM | st.map(operator.neg),
    "map per_worker": lambda: RECORDS | st.map(st.per_worker(operator.itemgetter, "x")),
    "filter": lambda: NUMBERS | st.filter(is_even),
    "filter async": lambda: NUMBERS | st.filter(is_even_async),
    "flat_map": lambda: TOKENS | st.flat_map(reversed),
    "flat_map async": lambda: NUMBERS | st.flat_map(repeat_async),
    "map_batches": lambda: NUMBERS | st.map_batches(list),
    "map_batches size": lambda: NUMBERS | st.map_batches(list, size=3),
    "schema": lambda: RECORDS | st.schema({"x": "int32", "y": ("float32", (1,))}),
    "schema as_tuple": lambda: RECORDS | st.schema({"x": "int32", "y": "float32"}, as_tuple=True),
    "batch": lambda: NUMBERS | st.batch(3),
    "batch drop_last": lambda: NUMBERS | st.batch(3, drop_last=True),
    "batch pad": lambda: TOKENS | st.batch(2, pad=-1, lengths=True),
    "batch pad by field": lambda: st.source([{"x": [1]}, {"x": [1, 2]}]) | st.batch(2, pad={"x": 0}),
    "batch collate": lambda: NUMBERS | st.batch(3, collate=tuple),
    "batch built-in collate": lambda: TOKENS | st.batch(2, collate=partial(st.collate, pad=0)),
    "batch options": lambda: NUMBERS | st.batch(3, collate=tuple, executor="thread", **SKIP),
    "batch stream": lambda: STREAM | st.batch(3),
    "unbatch": lambda: NUMBERS | st.batch(3) | st.unbatch(),
    "bucket size": lambda: TOKENS | st.bucket(len, [2], size=2),
    "bucket max_tokens": lambda: TOKENS | st.bucket(len, [1, 2], max_tokens=4, pad=-1, lengths=True),
    "pack": lambda: TOKENS | st.pack(4),
    "pack options": lambda: TOKENS | st.pack(4, split=False, pad=-1),
    "reorder": lambda: NUMBERS | st.reorder(operator.neg, 3),
    "shuffle": lambda: NUMBERS | st.shuffle(),
    "sample": lambda: NUMBERS | st.sample([1.0] * 8),
    "select": lambda: NUMBERS | st.select([3, 1]),
    "select batch": lambda: NUMBERS | st.select([3, 1]) | st.batch(2),
    "split": lambda: st.split(NUMBERS, [0.5, 0.5])[1],
    "split batch": lambda: st.split(NUMBERS, [0.5, 0.5], seed=3)[0] | st.batch(2),
    "split stratify batch": lambda: st.split(NUMBERS, [0.5, 0.5], stratify=[0, 1] * 4)[1] | st.batch(2),
    "take": lambda: NUMBERS | st.take(3),
    "take batch": lambda: NUMBERS | st.take(3) | st.batch(2),
    "take stream": lambda: STREAM | st.take(3),
    "skip batch": lambda: NUMBERS | st.skip(3) | st.batch(2),
    "skip stream": lambda: STREAM | st.skip(1),
    "repeat": lambda: NUMBERS | st.repeat(2),
    "repeat batch": lambda: NUMBERS | st.repeat(2) | st.batch(2),
    "repeat stream": lambda: STREAM | st.repeat(2),
    "repeat forever": lambda: STREAM | st.repeat() | st.take(6),
    "shard": lambda: NUMBERS | st.shard(1, 2),
    "shard batch": lambda: NUMBERS | st.shard(1, 2) | st.batch(2),
    "shard drop": lambda: NUMBERS | st.shard(0, 3, remainder="drop") | st.batch(2),
    "shard stream": lambda: STREAM | st.shard(1, 2),
    "shard files": lambda: st.lines("*.txt") | st.shard(1, 2),
    "branch": lambda: NUMBERS | st.branch(is_even, st.map(operator.neg), st.map(abs)),
    "branch stream": lambda: STREAM | st.branch(is_even, st.map(operator.neg), st.map(abs)),
    "branch_rows": lambda: NUMBERS | st.batch(4) | st.branch_rows(is_even, operator.neg, abs),
    "chain": lambda: st.chain(NUMBERS, OTHER_NUMBERS),
    "chain stream": lambda: st.chain(NUMBERS, STREAM),
    "zip": lambda: st.zip(NUMBERS, OTHER_NUMBERS | st.map(abs)),
    "zip stream": lambda: st.zip(STREAM, NUMBERS | st.take(4)),
    "interleave": lambda: st.interleave(NUMBERS, STREAM),
    "generator stage": lambda: NUMBERS | stage(add_offset)(),
    "generator stage arguments": lambda: NUMBERS | stage(add_offset)(1, scale=2, executor="thread"),
    "decode_image": lambda: st.image_folder("images") | st.decode_image(),
    "decode_image size": lambda: st.files("images/*/*") | st.decode_image(size=(4, 6)),
    "decode_image center": lambda: PIXELS | st.decode_image(size=4, crop="center"),
    "decode_image resize": lambda: PIXELS | st.decode_image(size=4, crop="center", resize=6),
    "decode_image mode": lambda: PIXELS | st.decode_image(mode="L"),
    "decode_image field": lambda: st.image_folder("images") | st.decode_image(field="image"),
    "decode_image output": lambda: PIXELS | st.decode_image(output="pil"),
    "decode_image options": lambda: PIXELS | st.decode_image(executor="thread", **SKIP),
    "decode_image batch": lambda: st.image_folder("images") | st.decode_image(size=4) | st.batch(2),
    "decode_image tar": lambda: st.tar("shard.tar") | st.decode_image(size=4),
    "decode_image remote": lambda: st.image_folder(REMOTE_ROOT) | st.decode_image(size=4),
    "normalize": lambda: PIXELS | st.normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
    "normalize options": lambda: PIXELS | st.batch(2) | st.normalize(0.5, 0.25, "HWC", "float16"),
    "normalize field": lambda: st.zip(NUMBERS | st.take(2), PIXELS) | st.normalize(0.5, 0.25, field=1),
    "memory cache": lambda: NUMBERS | st.map(abs) | st.cache() | st.map(operator.neg),
    "memory cache stream": lambda: STREAM | st.cache(version=2),
    "disk cache": lambda: NUMBERS | st.cache("inner") | st.map(operator.neg),
    "prefetch": lambda: NUMBERS | st.prefetch(2) | st.map(operator.neg),
    "prefetch stream": lambda: STREAM | st.prefetch(2) | st.map(operator.neg),
    "captured containers": lambda: capture_argument([COLUMN, COLUMN, {"a": {1, 2}}, bytearray(b"x")]),
    "captured module": lambda: capture_argument(math),
    "captured object": lambda: capture_argument(Decimal("1.5")),
    "captured class": lambda: capture_argument(Settings),
    "captured data path": lambda: capture_argument("rows.csv"),
    "captured library": lambda: capture_argument(np),
}
RANDOM_STAGES = {
    "random_map": lambda: NUMBERS | st.random_map(add_noise),
    "random_map field": lambda: RECORDS | st.random_map(add_noise, field="x"),
    "random_map async": lambda: NUMBERS | st.random_map(add_noise_async),
    "shuffle batch": lambda: NUMBERS | st.shuffle() | st.batch(2),
    "shuffle buffer": lambda: STREAM | st.shuffle(3),
    "shuffle files": lambda: st.lines("*.txt") | st.shuffle(3),
    "sample batch": lambda: NUMBERS | st.sample([1.0, 2.0] * 4, n=4, replace=False) | st.batch(2),
    "select function batch": lambda: NUMBERS | st.select(select_indices) | st.batch(2),
    "mix": lambda: st.mix([NUMBERS, STREAM], [2, 1]),
    "mix all": lambda: st.mix([NUMBERS, OTHER_NUMBERS], [1, 1], stop="all"),
    "mix size": lambda: st.mix([TOKENS, TOKENS], [1, 3], size=len),
    "decode_image random crop": lambda: PIXELS | st.decode_image(size=4, crop="random"),
    "decode_image flip": lambda: PIXELS | st.decode_image(flip=True),
    "frozen memory cache": lambda: NUMBERS | st.random_map(add_noise) | st.cache(freeze=True),
}
VERSIONED_PIPELINES = {
    "version": lambda: NUMBERS,
    "queue": lambda: st.source(create_queue()),
    "iterator": lambda: st.source(generate_numbers()),
    "map unordered": lambda: NUMBERS | st.map(abs, executor="thread", ordered=False),
    "batch max_wait": lambda: STREAM | st.batch(2, max_wait=60),
    "reorder unordered": lambda: NUMBERS | st.reorder(operator.neg, 3, ordered=False),
    "interleave unordered": lambda: st.interleave(NUMBERS, STREAM, ordered=False),
}


def encode_bitmap():
    """Unlike a compressed image, a BMP file has the same size with every library version."""
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(buffer, "BMP")
    return buffer.getvalue()


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    bitmap = encode_bitmap()
    contents = {
        "a.txt": b"a\nb\n",
        "b.txt": b"c\nd\n",
        "a.txt.gz": gzip.compress(b"a\nb\n", compresslevel=0, mtime=0),
        "rows.jsonl": b'{"id": 1}\n{"id": 2}\n',
        "rows.csv": b"id;text\n1;a\n2;b\n",
        "images.idx": struct.pack(">4i", 0x803, 2, 2, 2) + bytes(8),
        "labels.idx": struct.pack(">2i", 0x801, 2) + bytes(2),
        "images/cat/0.bmp": bitmap,
        "images/dog/0.bmp": bitmap,
    }
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    with tarfile.open(directory / "shard.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(directory / "images/cat/0.bmp", "0.bmp")
    for name in ["examples.tfrecord", "rows.parquet"]:
        shutil.copy(DATA_DIRECTORY / name, directory)
    for path in directory.rglob("*"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS))
    return directory


@pytest.fixture(scope="module", autouse=True)
def _remote_files():
    filesystem, root = fsspec.url_to_fs(REMOTE_ROOT)
    for name, content in {"cat/0.bmp": encode_bitmap(), "a.txt": b"a\nb\n"}.items():
        filesystem.pipe(f"{root}/{name}", content)
        file = filesystem.store[f"{root}/{name}"]
        file.created = file.modified = datetime(2024, 1, 1, tzinfo=UTC)
    yield
    filesystem.rm(root, recursive=True)


@pytest.fixture(autouse=True)
def _fixed_environment(input_directory, tmp_path, monkeypatch):
    """Keys hash paths, modification times and library versions."""
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for library in [np, PIL, pyarrow]:
        monkeypatch.setattr(library, "__version__", "99.0.0")


@pytest.mark.parametrize("case", SOURCES)
def test_cache_after_source_keeps_released_key(case):
    assert_matches_snapshot("cache_keys", f"source: {case}", get_cache_directory_names(SOURCES[case]()))


@pytest.mark.parametrize("case", STAGES)
def test_cache_after_stage_keeps_released_key(case):
    assert_matches_snapshot("cache_keys", f"stage: {case}", get_cache_directory_names(STAGES[case]()))


@pytest.mark.parametrize("case", RANDOM_STAGES)
def test_frozen_cache_after_random_stage_keeps_released_key(case):
    names = get_cache_directory_names(RANDOM_STAGES[case](), seed=7, freeze=True)
    assert_matches_snapshot("cache_keys", f"frozen: {case}", names)


@pytest.mark.parametrize("case", VERSIONED_PIPELINES)
def test_cache_with_version_keeps_released_key(case):
    names = get_cache_directory_names(VERSIONED_PIPELINES[case](), version="v1")
    assert_matches_snapshot("cache_keys", f"versioned: {case}", names)


def test_cache_inside_merge_keeps_released_key():
    get_cache_directory_names(st.chain(NUMBERS, OTHER_NUMBERS | st.map(abs) | st.cache("inner")))
    assert_matches_snapshot("cache_keys", "inside a merge", [path.name for path in Path("inner").iterdir()])
