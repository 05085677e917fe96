"""A short soak run, and deliberately broken loaders that the soak test must detect."""

import re

import pytest

from tests.support.case_counts import choose_count
from tests.support.scripts import build_script, run_python

# Defect name -> (code that breaks the loader, pattern that the report must match).
DEFECTS = {
    "resumes at the epoch's start": (
        "Loader.load_state_dict = lambda self, state: self.set_epoch(state['epoch'])",
        "the output differs at item",
    ),
    "leaks a descriptor": (
        "supervisor._MAX_FAULTS_PER_TRIAL = consumer._CLEANUP_TIMEOUT_SECONDS = 0; run_after_aclose(os.pipe)",
        "leaked resources: .*'descriptor'",
    ),
    "hangs": (
        "Loader.__aiter__ = lambda self: time.sleep(100); arguments += ['--timeout', '2']",
        "the consumer hung after 0 items.*most recent call first",
    ),
}


def test_soak_short_run_passes():
    fault_count = choose_count(5, 25)
    report = run_python("-m", "tests.soak", "--faults", str(fault_count), "--jobs", str(choose_count(1, 2)))
    assert int(re.search(r"(\d+) faults in .*: 0 failed", report)[1]) >= fault_count


@pytest.mark.slow
def test_soak_trial_with_partitions_survives_world_size_change():
    script = build_script("""
        from tests.soak import consumer, supervisor
        from tests.soak.__main__ import main

        supervisor._MAX_FAULTS_PER_TRIAL = 1
        consumer.FAULT_WEIGHTS = {"world size changed": 1}
        consumer.WORLD_SIZES = (1, 2)
        main(["--seed", "4", "--faults", "1", "--jobs", "1"])
    """)
    assert re.search(r" 1 world size changed\n.*: 0 failed", run_python("-c", script))


@pytest.mark.slow
@pytest.mark.parametrize("defect", DEFECTS)
def test_soak_broken_loader_is_reported(defect):
    patch_code, report_pattern = DEFECTS[defect]
    script = build_script(f"""
        import os, time
        from tests.soak import consumer, supervisor
        from tests.soak.__main__ import main

        def run_after_aclose(action, aclose=Loader.aclose):
            async def patched_aclose(self):
                await aclose(self)
                action()

            Loader.aclose = patched_aclose

        arguments = ["--seed", "1", "--faults", "1", "--jobs", "1"]
        {patch_code}
        print("status", main(arguments))
    """)
    report = run_python("-c", script)
    assert re.search(report_pattern, report, re.DOTALL), report
    assert "Replay: python -m tests.soak --seed 1 " in report
    assert report.endswith(": 1 failed\nstatus 1\n")
