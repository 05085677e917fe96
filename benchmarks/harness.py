"""Runs one workload: tunes the peers, interleaves timed rounds, and compares outputs."""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, chdir

from benchmarks.outputs import Output
from benchmarks.process import ContenderProcess
from benchmarks.runner import load_workload
from benchmarks.targets import Result, Results


class WorkloadRun:
    def __init__(self, workload_name: str, min_seconds: float, name_filter: str = "") -> None:
        self.workload_name = workload_name
        self.min_seconds = min_seconds
        self.workload = load_workload(workload_name)
        self.results = {
            name: Result(contender.role)
            for name, contender in self.workload.contenders.items()
            if name_filter in name
        }
        self.outputs: dict[str, list[Output]] = {}
        self.processes: dict[str, ContenderProcess] = {}
        # The monotonic time and the CPU seconds at the end of each contender's latest round.
        self.idle_since: dict[str, tuple[float, float]] = {}
        self.exit_stack = ExitStack()

    def run_contenders(self, round_count: int) -> Results:
        if not self.results:
            return {}
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            self.workload.prepare_inputs()
            with self.exit_stack:
                if self.workload.single_run:
                    self.run_step(self.run_once)
                else:
                    self.run_step(self.warm_up)
                    for _ in range(round_count):
                        self.run_step(self.run_round)
            self.run_step(self.record_outputs)
            self.run_step(self.compare_outputs)
        return self.results

    def run_step(self, step: Callable[[str, Result], None]) -> None:
        """Call `step` for each contender that has not failed. Record an exception as that contender's failure."""
        for name, result in self.results.items():
            if result.failure is None:
                try:
                    step(name, result)
                except Exception as error:
                    print(f"{self.workload_name}: {name} failed in {step.__name__}", file=sys.stderr)
                    traceback.print_exception(error.__cause__ or error)
                    result.failure = f"{type(error).__name__}: {error}".splitlines()[0]

    def record_outputs(self, name: str, result: Result) -> None:
        if not self.workload.checks:
            return
        # Use a new process while no other contender runs: PSS divides shared library pages among processes.
        with ContenderProcess(self.workload_name, name) as process:
            first_output, result.peak_bytes = process.call_with_peak_pss("record_output", 0, result.settings)
            outputs = [first_output]
            for check_index in range(1, len(self.workload.checks)):
                outputs.append(process.call_method("record_output", check_index, result.settings))
            self.outputs[name] = outputs

    def compare_outputs(self, name: str, result: Result) -> None:
        for check_index, check in enumerate(self.workload.checks):
            # The baseline is the first contender that is not Headrace, if there is one.
            baseline_name = min(self.outputs, key=lambda key: self.results[key].role == "ours")
            expected = self.outputs[baseline_name][check_index]
            if not self.outputs[name][check_index].matches_output(check, expected):
                raise ValueError(
                    f"expected {check.description} as from {baseline_name}, but the outputs differ"
                )

    def run_once(self, name: str, result: Result) -> None:
        with ContenderProcess(self.workload_name, name) as process:
            result.add_measurement(process.call_method("run_once"), self.workload.unit)

    def warm_up(self, name: str, result: Result) -> None:
        process = self.exit_stack.enter_context(ContenderProcess(self.workload_name, name))
        self.processes[name] = process
        candidates = self.workload.contenders[name].candidates
        if len(candidates) > 1:
            result.settings = process.call_method("tune_settings")
        else:
            result.settings = candidates[0]
        process.call_method("warm_up", result.settings)

    def run_round(self, name: str, result: Result) -> None:
        process = self.processes[name]
        total_cpu_before, consumer_cpu_before = process.get_cpu_seconds()
        self.check_was_idle(name, total_cpu_before)
        measurement, sample_count = process.call_method("run_round", self.min_seconds)
        total_cpu_after, consumer_cpu_after = process.get_cpu_seconds()
        self.idle_since[name] = (time.monotonic(), total_cpu_after)
        result.add_measurement(measurement, self.workload.unit)
        result.sample_count += sample_count
        result.total_cpu_seconds += total_cpu_after - total_cpu_before
        result.consumer_cpu_seconds += consumer_cpu_after - consumer_cpu_before

    def check_was_idle(self, name: str, cpu_seconds: float) -> None:
        """Raise if the contender, whose total is now `cpu_seconds`, used the CPU since its previous round."""
        if name not in self.idle_since:
            return
        start_time, start_cpu_seconds = self.idle_since[name]
        idle_seconds = time.monotonic() - start_time
        used_seconds = cpu_seconds - start_cpu_seconds
        if used_seconds > 0.1 + 0.02 * idle_seconds:
            raise RuntimeError(
                f"used {used_seconds:.2f} CPU seconds during other contenders' rounds, which skews their timings"
            )
