"""Text output of the GPU benchmarks."""

import os
import platform
import statistics
from importlib.metadata import version

import psutil
import torch

from benchmarks.gpu.workload import Ratio, Workload, compute_ratio


def describe_machine() -> str:
    gpu_name = "no CUDA device"
    if torch.cuda.is_available():
        gpu_name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "numpy", "pillow"))
    return (
        f"{gpu_name}; {os.cpu_count()} logical CPUs on {psutil.cpu_count(logical=False)} cores\n"
        f"Python {platform.python_version()}, {libraries}"
    )


def format_results(workload: Workload, rates: dict[str, list[float]]) -> str:
    lines = [workload.description]
    for contender in workload.contenders:
        if contender.name not in rates:
            lines.append(f"  {contender.name:<44} skipped: requires a CUDA device")
            continue
        values = rates[contender.name]
        lines.append(
            f"  {contender.name:<44} {statistics.median(values):>9,.1f} {workload.unit}"
            f"  ({min(values):,.1f} to {max(values):,.1f})"
        )
    for ratio in workload.ratios:
        value = compute_ratio(ratio, rates)
        if value is not None:
            lines.append(format_ratio(ratio, value))
    return "\n".join(lines)


def format_ratio(ratio: Ratio, value: float) -> str:
    text = f"  {value:6.3f}x  [{ratio.contender.name}] / [{ratio.baseline.name}]"
    if ratio.minimum is None:
        return text
    status = "met" if value >= ratio.minimum else "MISSED"
    return f"{text}: target {ratio.minimum:g}x {status}"
