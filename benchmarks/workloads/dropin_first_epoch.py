import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.targets import expect_at_most
from benchmarks.workload import Workload

# A file with a `__main__` guard, because each of torch's workers imports the main module.
FIRST_EPOCH_PROGRAM = """
import sys
import time

import numpy as np
import torch
from {module_name} import DataLoader


class RowDataset(torch.utils.data.Dataset):
    def __init__(self, row_count):
        self.rows = np.ones((row_count, 1000), np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index


if __name__ == "__main__":
    dataset = RowDataset(int(sys.argv[1]))
    start = time.perf_counter()
    loader = DataLoader(dataset, batch_size=64, num_workers=2)
    row_count = sum(len(rows) for rows, _ in loader)
    print(time.perf_counter() - start)
    assert row_count == len(dataset)
"""
ROW_COUNTS = {"0.5 MB": 128, "100 MB": 25_000}
LOADERS = {"drop-in": ("stages.torch", "ours"), "torch": ("torch.utils.data", "peer")}

workload = Workload(
    "In a new interpreter: the time to construct a `DataLoader` with 2 workers and iterate it once, for two "
    "dataset sizes. torch uses its default start method.",
    unit="ms",
    targets=[
        expect_at_most(0, "ms", above=f"torch, {size}", contender_name=f"drop-in, {size}")
        for size in ROW_COUNTS
    ],
)


def make_first_epoch_benchmark(module_name, row_count):
    script_path = Path(f"first_epoch_{module_name.replace('.', '_')}_{row_count}.py").resolve()
    script_path.write_text(FIRST_EPOCH_PROGRAM.format(module_name=module_name))
    # Enable bytecode caching, to match an installed package such as torch.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(Path(__file__).parents[2])}

    def measure_first_epoch_ms():
        command = [sys.executable, script_path, str(row_count)]
        return 1000 * float(subprocess.check_output(command, text=True, env=environment))

    return measure_first_epoch_ms


for size, row_count in ROW_COUNTS.items():
    for loader_name, (module_name, role) in LOADERS.items():
        workload.register_contender(f"{loader_name}, {size}", role)(
            partial(make_first_epoch_benchmark, module_name, row_count)
        )
