import os
import shutil
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

from benchmarks.shards import SHARD_COUNT, list_shard_names
from benchmarks.targets import Target, expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads import jsonl, tar

JSONL_FILE_COUNT = 16
OPENED_FILE_COUNT = 100
OPENED_RECORD_COUNT = 10**7
SHORT_RECORD = '{"id": 1234567, "label": 1}\n'
OPEN_TIME_HEADING = "Milliseconds to open 10 million records"
JSONL_CONTENDER = "Headrace, JSON Lines"
TAR_CONTENDER = "Headrace, tar"
STREAM_CONTENDER = "One streaming pass, tar"


def prepare_inputs():
    tar.workload.prepare_inputs()
    os.mkdir("documents")
    jsonl.write_file("documents/0.jsonl")
    for index in range(1, JSONL_FILE_COUNT):
        shutil.copyfile("documents/0.jsonl", f"documents/{index}.jsonl")
    os.mkdir("numbers")
    for index in range(OPENED_FILE_COUNT):
        Path(f"numbers/{index}.jsonl").write_text(SHORT_RECORD * (OPENED_RECORD_COUNT // OPENED_FILE_COUNT))


workload = Workload(
    "Building the index of 0.5 GB of JSON Lines and of the shards of `tar`, from the page cache. "
    "Opening includes listing the files and verifying the index's checksum.",
    unit="MB/s",
    prepare_inputs=prepare_inputs,
    targets=[
        Target(
            "1 GB/s",
            lambda ours, _: ours.median,
            "{:,.0f} MB/s",
            min_value=1000,
            contender_name=JSONL_CONTENDER,
        ),
        Target(
            "opened in under 0.5 s",
            lambda ours, _: ours.get_detail_median(OPEN_TIME_HEADING) / 1000,
            "{:.2f} s",
            max_value=0.5,
            contender_name=JSONL_CONTENDER,
        ),
        expect_speedup(1, STREAM_CONTENDER, contender_name=TAR_CONTENDER),
    ],
)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_rate(paths, function):
    return sum(map(os.path.getsize, paths)) / 1e6 / measure_seconds(function)


def measure_build_rate(read_files, paths):
    with tempfile.TemporaryDirectory(dir=".") as directory:
        return measure_rate(paths, partial(read_files, paths, index=True, index_directory=directory))


@workload.register_contender(JSONL_CONTENDER, "ours")
def build_jsonl_contender():
    import stages as st

    open_index = partial(st.jsonl, "numbers", index=True, index_directory="numbers_index")
    open_index()
    paths = sorted(map(str, Path("documents").iterdir()))
    return lambda: {
        workload.unit: measure_build_rate(st.jsonl, paths),
        OPEN_TIME_HEADING: 1000 * measure_seconds(open_index),
    }


@workload.register_contender(TAR_CONTENDER, "ours")
def build_tar_contender():
    import stages as st

    return partial(measure_build_rate, st.tar, list_shard_names(SHARD_COUNT))


@workload.register_contender(STREAM_CONTENDER, "reference")
def build_stream_contender():
    import stages as st
    from pipeline import Loader

    paths = list_shard_names(SHARD_COUNT)
    loader = Loader(st.tar(paths) | st.batch(tar.BATCH_SIZE))
    return partial(measure_rate, paths, lambda: deque(loader, maxlen=0))
