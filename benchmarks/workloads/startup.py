import os
import subprocess
import sys
from pathlib import Path

from benchmarks.targets import expect_at_most
from benchmarks.workload import Workload

FIRST_BATCH_PROGRAM = """
import time
import numpy as np
import stages as st
from pipeline import Loader

rows = st.source(range(1024)) | st.map(lambda i: np.full(784, i, np.float32), executor="process")
start = time.perf_counter()
with Loader(rows | st.batch(64)) as loader:
    batch = next(iter(loader))
    print(time.perf_counter() - start)
assert batch[:, -1].tolist() == list(range(64))
"""
IMPORT_PROGRAM = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"

workload = Workload(
    "In a new interpreter: the time from building a `Loader` to its first batch, with process workers and "
    "numpy-only code, and the time of an import.",
    unit="ms",
    targets=[
        expect_at_most(500, "ms", contender_name="Headrace, first batch"),
        expect_at_most(100, "ms", above="import numpy", contender_name="Headrace, import stages"),
    ],
)


def make_program_benchmark(program):
    def measure_program_ms():
        # Enable bytecode caching, to match an installed package such as numpy.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        root = Path(__file__).parents[2]
        stdout = subprocess.check_output(
            [sys.executable, "-"], input=program, text=True, cwd=root, env=environment
        )
        return 1000 * float(stdout)

    return lambda: measure_program_ms


workload.register_contender("Headrace, first batch", "ours")(make_program_benchmark(FIRST_BATCH_PROGRAM))
workload.register_contender("Headrace, import stages", "ours")(
    make_program_benchmark(IMPORT_PROGRAM.format("stages"))
)
workload.register_contender("import numpy", "reference")(
    make_program_benchmark(IMPORT_PROGRAM.format("numpy"))
)
