"""Run the CUDA tests and the GPU workloads. Without a CUDA device, only the CPU contenders run."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import decoding, scaling, training, transfer
from benchmarks.gpu.report import describe_machine, format_results
from benchmarks.gpu.workload import Settings, measure_workload

PROJECT_ROOT = Path(__file__).parents[2]
DEFAULT_PHOTO_DIRECTORY = PROJECT_ROOT.parent / "shared/data/photos"
WORKLOAD_BUILDERS = {
    "scaling": scaling.build_workload,
    "transfer": transfer.build_workload,
    "training": training.build_workload,
    "decoding": decoding.build_workload,
}
STEP_NAMES = ["tests", *WORKLOAD_BUILDERS]
TEST_PATHS = ["tests/heavy/test_copying.py", "tests/heavy/test_devices.py"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", choices=STEP_NAMES, help="default: all of them")
    parser.add_argument("--photos", type=Path, help="directory of JPEG files")
    parser.add_argument("--workers", type=int, default=min(16, os.process_cpu_count()), help="worker count")
    parser.add_argument("--rounds", type=int, default=3, help="measured epochs per contender")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of every epoch's length")
    arguments = parser.parse_args()
    if min(arguments.workers, arguments.rounds, arguments.scale) <= 0:
        parser.error("--workers, --rounds and --scale must be positive")
    return arguments


def find_photos(photo_directory: Path | None, scratch_directory: Path) -> list[Path]:
    """List the JPEG files in `photo_directory`. If it is None, use the default photos or generate some."""
    if photo_directory is None and DEFAULT_PHOTO_DIRECTORY.is_dir():
        photo_directory = DEFAULT_PHOTO_DIRECTORY
    if photo_directory is None:
        from examples.synthetic_images import write_synthetic_images

        print("Using generated images. Set PHOTOS to measure with your own.")
        photo_directory = scratch_directory / "generated"
        write_synthetic_images(photo_directory)
    paths = sorted(photo_directory.expanduser().resolve().glob("**/[!.]*.jp*g", case_sensitive=False))
    if not paths:
        sys.exit(f"No JPEG files found under {photo_directory}. Set PHOTOS to a directory that has some.")
    return paths


def run_tests() -> int:
    """Run the device tests in a subprocess, and return pytest's exit status."""
    return subprocess.call([sys.executable, "-m", "pytest", "-q", *TEST_PATHS], cwd=PROJECT_ROOT)


def main() -> int:
    arguments = parse_arguments()
    exit_status = 0
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory(prefix="headrace-bench-gpu-") as directory_name:
        scratch_directory = Path(directory_name)
        photo_paths = find_photos(arguments.photos, scratch_directory)
        settings = Settings(photo_paths, scratch_directory, arguments.workers, arguments.scale)
        for name in arguments.steps or STEP_NAMES:
            print(f"\n{name}", flush=True)
            if name == "tests":
                exit_status = run_tests()
                continue
            workload = WORKLOAD_BUILDERS[name](settings)
            print(format_results(workload, measure_workload(workload, arguments.rounds)), flush=True)
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
