"""Runs Python scripts in subprocesses."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
# The threads of OpenBLAS spin while they are idle, on cores that other tests need.
_DEFAULT_ENVIRONMENT = {"PYTHONPATH": str(REPOSITORY_ROOT), "OPENBLAS_NUM_THREADS": "1"}


def build_script(body):
    return "import stages as st\nfrom pipeline import Loader\n" + textwrap.dedent(body)


@contextlib.contextmanager
def start_python(*arguments, cwd=None, **environment):
    """Start Python with `arguments` as a process group leader, as a shell would. Kill it on exit."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | _DEFAULT_ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_python(*arguments, quiet=True, **options):
    """Run Python and return its stdout. Assert exit status 0 and, if `quiet`, an empty stderr."""
    with start_python(*arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=90)
    assert process.returncode == 0, stdout + stderr
    assert not (quiet and stderr), stderr
    return stdout
