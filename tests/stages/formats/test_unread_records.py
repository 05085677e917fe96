"""`shard` after `repeat`, `take` or `skip`: a rank reads only its own records, in the order of a sequential read."""

import gzip
import json
import random
import sys
from pathlib import Path

import pytest

import stages as st
from stages.formats.file_sharding import FileSharder
from stages.formats.index import unread_records
from tests.support.execution import run_epoch, run_part, run_until_error
from tests.support.record_files import encode_tar, encode_tfrecord, flip_bits, write_shards

RECORD_BYTES = 8000
FILE_NUMBERS = [range(23), range(23, 26), range(26, 61)]
ENCODERS = {
    "tar": lambda texts: encode_tar([(f"{text.strip()}.txt", text.encode()) for text in texts]),
    "tfrecord": lambda texts: encode_tfrecord([text.encode() for text in texts]),
    "jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n" for text in texts).encode(),
}
STAGES = {
    "repeat": st.repeat(),
    "take": st.take(58),
    "skip": st.skip(5) | st.repeat(2),
    "shuffle": st.shuffle(8) | st.repeat(),
}


def encode_files(kind):
    return [ENCODERS[kind]([str(n).ljust(RECORD_BYTES) for n in numbers]) for numbers in FILE_NUMBERS]


def make_source(kind, directory, contents=None):
    paths = write_shards(directory, *(contents or encode_files(kind)))
    if kind == "tfrecord":
        return st.tfrecord(paths, raw=True)
    return getattr(st, kind)(paths)


def read_sequentially(pipeline, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileSharder, "may_defer_reads", lambda self, context: False)
        return run_part(pipeline, *arguments)


def count_read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize("stage", [st.repeat(3), st.take(61)], ids=["repeat", "take"])
def test_shard_after_order_stage_reads_only_own_records(kind, stage, tmp_path):
    pipeline = make_source(kind, tmp_path) | stage | st.shard(1, 4)
    run_epoch(pipeline, workers=0)  # builds the index
    start_bytes = count_read_bytes()
    samples = run_epoch(pipeline, workers=0)
    assert count_read_bytes() - start_bytes < 1.5 * len(samples) * RECORD_BYTES


@pytest.mark.parametrize(
    ("kind", "stage_name"),
    [*((kind, "repeat") for kind in ENCODERS), ("tar", "take"), ("tfrecord", "skip"), ("jsonl", "shuffle")],
)
def test_shard_after_order_stage_matches_sequential_read(kind, stage_name, tmp_path, monkeypatch):
    monkeypatch.setattr(unread_records, "EXTENT_BLOCK_BYTES", 5 * RECORD_BYTES)
    sharded = make_source(kind, tmp_path) | STAGES[stage_name] | st.shard(2, 3)
    pipeline = sharded | st.map(lambda sample: (sample, random.random()))
    expected, _ = read_sequentially(pipeline, None, 45)
    head, state = run_part(pipeline, None, 13)
    _, sequential_state = read_sequentially(pipeline, None, 13)
    assert head == expected[:13]
    assert run_part(pipeline, state, 32)[0] == expected[13:]
    assert run_part(pipeline, sequential_state, 32)[0] == expected[13:]
    assert read_sequentially(pipeline, state, 32)[0] == expected[13:]


def test_shard_after_repeat_with_worker_process_loads_records(tmp_path):
    source = make_source("tfrecord", tmp_path)
    pipeline = source | st.repeat(2) | st.shard(1, 4) | st.map(int, executor="process")
    assert run_epoch(pipeline, workers=1) == [*range(61), *range(61)][1::4]


def test_shard_after_repeat_with_compressed_file_reads_sequentially(tmp_path):
    *contents, last_content = encode_files("tfrecord")
    source = make_source("tfrecord", tmp_path, [*contents, gzip.compress(last_content)])
    samples = run_epoch(source | st.repeat(2) | st.shard(1, 4), workers=0)
    assert list(map(int, samples)) == [*range(61), *range(61)][1::4]


def test_shard_after_repeat_with_corrupt_record_names_its_offset(tmp_path):
    first_content, *contents = encode_files("tfrecord")
    source = make_source("tfrecord", tmp_path, [flip_bits(first_content, RECORD_BYTES + 100), *contents])
    _, error = run_until_error(source | st.repeat() | st.shard(1, 4), workers=0)
    assert f"byte {RECORD_BYTES + 16} of" in str(error)
