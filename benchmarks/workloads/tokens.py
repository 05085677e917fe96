import numpy as np

from benchmarks.outputs import SAME_SAMPLES
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

WINDOW_LENGTH = 2048
BATCH_SIZE = 32
FILE_COUNT = 4
WINDOWS_PER_FILE = 8192


def list_paths(sample_count):
    return [f"{index}.bin" for index in range(sample_count // WINDOWS_PER_FILE)]


def write_files():
    rng = np.random.default_rng(0)
    for path in list_paths(FILE_COUNT * WINDOWS_PER_FILE):
        rng.integers(50_257, size=WINDOWS_PER_FILE * WINDOW_LENGTH, dtype=np.uint16).tofile(path)


workload = Workload(
    f"Shuffled windows of {WINDOW_LENGTH:,} uint16 tokens from {FILE_COUNT} files in the page cache, "
    f"in batches of {BATCH_SIZE}.",
    sample_count=FILE_COUNT * WINDOWS_PER_FILE,
    checks=[SAME_SAMPLES],
    targets=[expect_speedup(5, "torch")],
    prepare_inputs=write_files,
)


class MemoryMapDataset:
    def __init__(self, paths):
        # A plain array is faster to slice than a memmap, and torch accepts only a writable one.
        self.files = [np.asarray(np.memmap(path, np.uint16, "c")) for path in paths]

    def __len__(self):
        return len(self.files) * WINDOWS_PER_FILE

    def __getitem__(self, index):
        file_index, window_index = divmod(index, WINDOWS_PER_FILE)
        start = window_index * WINDOW_LENGTH
        return self.files[file_index][start : start + WINDOW_LENGTH]


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.tokens(list_paths(sample_count), WINDOW_LENGTH, "uint16") | st.shuffle() | st.batch(BATCH_SIZE)


@workload.register_contender("torch", candidates=TORCH_CANDIDATES)
def build_torch(sample_count, workers):
    dataset = MemoryMapDataset(list_paths(sample_count))
    return make_torch_epoch(dataset, workers, batch_size=BATCH_SIZE, shuffle=True)
