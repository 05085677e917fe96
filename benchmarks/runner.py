"""The part of the harness that runs inside a contender's process."""

import gc
import importlib

from benchmarks.consumer import Consumer
from benchmarks.outputs import Output
from benchmarks.targets import Measurement
from benchmarks.workload import Settings, Workload


def load_workload(name: str) -> Workload:
    return importlib.import_module(f"benchmarks.workloads.{name}").workload


class ContenderRunner:
    def __init__(self, workload_name: str, contender_name: str) -> None:
        self.workload = load_workload(workload_name)
        self.contender = self.workload.contenders[contender_name]
        self.consumer = Consumer()

    def tune_settings(self) -> Settings:
        """Return the fastest candidate settings. Each of up to three short trials eliminates slow candidates."""
        candidates = self.contender.candidates
        epoch_fns = {
            index: self.contender.build(self.contender.sample_count // 4, **settings)
            for index, settings in enumerate(candidates)
        }
        # The first epoch includes worker startup, so it eliminates no candidate.
        best_rates = {
            index: self.consumer.time_epochs(epoch_fn, 0)[0] for index, epoch_fn in epoch_fns.items()
        }
        for min_fraction in (0.5, 0.7, 1):
            for index, epoch_fn in epoch_fns.items():
                rate, _ = self.consumer.time_epochs(epoch_fn, 0.15)
                best_rates[index] = max(best_rates[index], rate)
            min_rate = min_fraction * max(best_rates.values())
            epoch_fns = {
                index: epoch_fn for index, epoch_fn in epoch_fns.items() if best_rates[index] >= min_rate
            }
            if len(epoch_fns) == 1:
                break
        return candidates[max(best_rates, key=best_rates.__getitem__)]

    def record_output(self, check_index: int, settings: Settings) -> Output:
        check = self.workload.checks[check_index]
        sample_count = check.sample_count or self.workload.sample_count
        epoch_fn = self.contender.build(sample_count, **settings, **check.arguments)
        return self.consumer.record_output(epoch_fn, check)

    def run_once(self) -> Measurement:
        measure_fn = self.contender.build()
        return measure_fn()

    def warm_up(self, settings: Settings) -> None:
        gc.collect()  # stops the workers of the loaders that tune_settings built
        if self.contender.sample_count:
            self.benchmark_fn = self.contender.build(self.contender.sample_count, **settings)
        else:
            self.benchmark_fn = self.contender.build(**settings)
        self.run_round(0)

    def run_round(self, min_seconds: float) -> tuple[Measurement, int]:
        """Return the measurement and the sample count, which is 0 if the contender does its own measuring."""
        if self.contender.sample_count:
            return self.consumer.time_epochs(self.benchmark_fn, min_seconds)
        return self.benchmark_fn(), 0


_runners: list[ContenderRunner] = []


def start_runner(workload_name: str, contender_name: str) -> None:
    _runners.append(ContenderRunner(workload_name, contender_name))


def call_runner(method_name: str, *arguments: object) -> object:
    return getattr(_runners[0], method_name)(*arguments)


def stop_runner() -> None:
    """Release the runner and collect its loader, which stops the loader's workers."""
    _runners.pop().consumer.async_runner.close()
    gc.collect()
