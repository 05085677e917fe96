"""Run random pipelines under random faults, and compare each output with a run without faults."""

import argparse
import importlib
import itertools
import logging
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

from tests.soak.consumer import FAULT_WEIGHTS
from tests.soak.supervisor import FORK_CONTEXT, run_trial
from tests.support import resources

_MAX_FAILURE_COUNT = 5


def _initialize_job():
    # Tag this job's child processes with its own pid, to distinguish them from those of other jobs.
    importlib.reload(resources)
    logging.getLogger("headrace").setLevel(logging.ERROR)  # some pipelines skip samples on purpose


def _run_trials(seeds, job_count, timeout, should_stop):
    """Yield trial results in completion order. No trial starts once `should_stop()` is true."""
    with ProcessPoolExecutor(job_count, FORK_CONTEXT, _initialize_job) as pool:
        running = set()
        while True:
            if not should_stop():
                running |= {
                    pool.submit(run_trial, next(seeds), timeout) for _ in range(job_count - len(running))
                }
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="minimum number of faults to inject")
    parser.add_argument(
        "--seed", type=int, default=0, help="seed of the first trial, incremented for each trial"
    )
    parser.add_argument("--jobs", type=int, default=4, help="number of concurrent trials")
    parser.add_argument(
        "--timeout", type=float, default=60, help="seconds without a report that count as a hang"
    )
    options = parser.parse_args(arguments)
    if min(options.faults, options.jobs, options.timeout) <= 0:
        parser.error("--faults, --jobs and --timeout must be above 0")

    fault_counts = Counter()
    trial_count = 0
    item_count = 0
    failure_count = 0
    start_time = time.monotonic()

    max_failure_count = min(_MAX_FAILURE_COUNT, options.faults)

    def should_stop():
        return fault_counts.total() >= options.faults or failure_count >= max_failure_count

    for result in _run_trials(itertools.count(options.seed), options.jobs, options.timeout, should_stop):
        fault_counts += result.faults
        trial_count += 1
        item_count += result.item_count
        if trial_count % 10 == 0:
            print(f"{fault_counts.total()} faults so far", flush=True)
        if result.failure:
            failure_count += 1
            print(f"FAILED after {dict(result.faults)}: {result.failure}")
            print(f"Replay: {parser.prog} --seed {result.seed} --faults 1 --jobs 1\n", flush=True)
    for kind in FAULT_WEIGHTS:
        print(f"{fault_counts[kind]:6} {kind}")
    elapsed_seconds = time.monotonic() - start_time
    print(
        f"{fault_counts.total():6} faults in {trial_count} trials, {item_count} items, "
        f"{elapsed_seconds:.0f} s: {failure_count} failed"
    )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
