"""Run benchmark workloads. The exit status is non-zero if a contender fails, but not if a target is missed."""

import argparse
import pkgutil
import sys
import time

from benchmarks import publish, report, workloads
from benchmarks.harness import WorkloadRun
from benchmarks.matrix import Matrix
from benchmarks.pairs import Pairs
from benchmarks.runner import load_workload

workload_names = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("workloads", nargs="*", choices=workload_names, help="default: all")
parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each contender (default: 3)")
parser.add_argument("--seconds", type=float, default=0.5, help="minimum duration of a round (default: 0.5)")
parser.add_argument(
    "--only", default="", metavar="TEXT", help="only contenders or cases with TEXT in their name"
)
parser.add_argument("--write", action="store_true", help="write the results to the README and docs/")
options = parser.parse_args()
if options.rounds < 1:
    parser.error(f"--rounds must be 1 or more, got {options.rounds}")
if options.write and (options.workloads or options.only):
    parser.error(
        "--write replaces all results and requires a full run. Remove the workload names and --only."
    )

# Read before the run, so that a later commit is not reported as the measured one.
revision = publish.describe_revision() if options.write else ""
header = f"{report.describe_machine()} Medians of {options.rounds} rounds of at least {options.seconds:g} s."
print(header, end="\n\n", flush=True)
sections = []
failed_names = []
results_by_workload = {}
seconds_by_workload = {}
for name in options.workloads or workload_names:
    start_time = time.monotonic()
    workload = load_workload(name)
    if isinstance(workload, Pairs):
        results = workload.run_cases(options.rounds, options.seconds, options.only)
        format_section = report.format_pairs_section
    elif isinstance(workload, Matrix):
        results = workload.run_cases(options.rounds, options.seconds, options.only)
        format_section = report.format_matrix_section
    else:
        results = WorkloadRun(name, options.seconds, options.only).run_contenders(options.rounds)
        format_section = report.format_workload_section
    if not results:
        continue
    seconds_by_workload[name] = time.monotonic() - start_time
    results_by_workload[name] = results
    failed_names += [f"{name} ({contender})" for contender, result in results.items() if result.failure]
    sections.append(format_section(name, workload, results))
    print(sections[-1], end="\n\n", flush=True)

if not sections:
    parser.error(f"--only {options.only!r} matches no contender or case name")
if options.write:
    print(report.format_durations(seconds_by_workload), file=sys.stderr)
if failed_names:
    sys.exit(f"Failed: {', '.join(failed_names)}")
if options.write:
    publish.write_results(report.PROJECT_ROOT, revision, header, sections, results_by_workload)
