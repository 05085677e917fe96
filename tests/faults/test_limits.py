"""Memory and file descriptor limits, and read-ahead under `memory=`."""

import itertools
import threading

import numpy as np
import pytest

import stages as st
from pipeline import Loader
from tests.support.execution import wait_until, wait_until_stable
from tests.support.scripts import build_script, run_python

MIB = 2**20


class AllocationRecorder:
    """Allocates arrays and appends their sizes to a file, so that worker processes are counted too."""

    def __init__(self, path, get_size):
        self.path = path
        self.get_size = get_size
        path.touch()

    def __call__(self, index):
        with self.path.open("a") as file:
            print(self.get_size(index), file=file)
        return np.zeros(self.get_size(index), np.uint8)

    def get_total_bytes(self):
        return sum(map(int, self.path.read_text().split()))


SIZE_FUNCTIONS = {
    "small, then large": lambda index: 1000 if index < 3000 else MIB,
    "mixed": lambda index: MIB if index % 7 == 3 else 1000,
    "in runs": lambda index: MIB if index // 500 % 2 else 1000,
}


DOWNSTREAM_STAGES = {
    "prefetch": st.prefetch(1000),
    "lists": st.batch(2, collate=list) | st.unbatch(),
    "batches of bytes": st.map(bytes) | st.batch(2) | st.unbatch(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "size_pattern", "downstream"),
    [
        *itertools.product(["inline"], SIZE_FUNCTIONS, DOWNSTREAM_STAGES),
        *(("process", *case) for case in zip(SIZE_FUNCTIONS, DOWNSTREAM_STAGES, strict=True)),
    ],
)
def test_read_ahead_with_varying_sample_sizes_stays_under_memory_limit(
    tmp_path, size_pattern, executor, downstream
):
    recorder = AllocationRecorder(tmp_path / "allocations", SIZE_FUNCTIONS[size_pattern])
    pipeline = st.source(range(6000)) | st.map(recorder, executor=executor) | DOWNSTREAM_STAGES[downstream]
    sample_count = {"small, then large": 3002, "mixed": 200, "in runs": 502}[size_pattern]
    with Loader(pipeline, workers=2, memory=32 * MIB) as loader:
        samples = iter(loader)
        received_bytes = sum(len(next(samples)) for _ in range(sample_count))
        assert wait_until_stable(recorder.get_total_bytes) - received_bytes <= 32 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_read_ahead_behind_slow_sample_stays_under_memory_limit(tmp_path, executor):
    recorder = AllocationRecorder(tmp_path / "allocations", lambda _: MIB)
    release_path = tmp_path / "release"

    def make_sample(index):
        while index == 20 and not release_path.exists():
            threading.Event().wait(0.01)
        return recorder(index)

    with Loader(
        st.source(range(100)) | st.map(make_sample, executor=executor), workers=2, memory=16 * MIB
    ) as loader:
        sizes = []
        reader = threading.Thread(target=lambda: sizes.extend(sample.nbytes for sample in loader))
        reader.start()
        try:
            wait_until(lambda: sizes)
            assert wait_until_stable(recorder.get_total_bytes) - sum(sizes) <= 16 * MIB
        finally:
            release_path.touch()
            reader.join()
    assert len(sizes) == 100


@pytest.mark.slow
@pytest.mark.parametrize("free_fd_count", [9, 10, 11, 12, 16])
def test_loader_with_few_file_descriptors_yields_same_batches(free_fd_count):
    script = build_script(f"""
        import os, resource
        import numpy as np

        rows = st.source(range(200)) | st.map(lambda x: np.full(20_000, x), executor="process") | st.batch(4)
        limit = len(os.listdir("/dev/fd")) - 1 + {free_fd_count}
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with Loader(rows, workers=6) as loader:
            batches = [batch for _ in range(2) for batch in loader]
        print(np.concatenate(batches)[:, -1].tolist() == 2 * list(range(200)))
    """)
    assert run_python("-c", script) == "True\n"
