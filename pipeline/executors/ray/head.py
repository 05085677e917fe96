"""A local Ray cluster on loopback, owned by a child process.

The child keeps Ray's environment variables, signal handlers and subprocesses out of the user's process.
"""

import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from pipeline.executors.ray._compat import disable_api_server, use_loopback_address
from pipeline.util.system_resources import get_default_worker_count

# Without the first variable, Ray listens on the machine's external address.
ENVIRONMENT_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Unless the TPU count is given, Ray queries a cloud metadata server about any TPU that it detects.
NODE_OPTIONS: dict[str, object] = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}
_POLL_SECONDS = 0.5
_EXIT_TIMEOUT_SECONDS = 5.0
_ADDRESS_PREFIX = "address "
_MAX_LOG_CHARACTERS = 2000


@contextmanager
def start_local_cluster() -> Iterator[str]:
    """Start a cluster and yield its address. Stop it on exit."""
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        use_loopback_address(),
        tempfile.TemporaryFile("w+") as error_log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=error_log,
            env=os.environ | ENVIRONMENT_VARIABLES | {"PYTHONPATH": python_path},
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            address = _read_address(process)
            if address is None:
                error_log.seek(0)
                log_tail = error_log.read()[-_MAX_LOG_CHARACTERS:]
                raise RuntimeError(f"the local Ray cluster did not start:\n{log_tail}")
            yield address
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate("\n", _EXIT_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _read_address(process: subprocess.Popen[str]) -> str | None:
    for line in process.stdout or ():
        if line.startswith(_ADDRESS_PREFIX):
            return line.removeprefix(_ADDRESS_PREFIX).strip()
    return None


def main(parent_pid: int) -> None:
    """Run the cluster until stdin becomes readable or the parent exits."""
    ray = import_module("ray")
    disable_api_server()
    context = ray.init(
        "local",
        num_cpus=get_default_worker_count(),
        logging_level="ERROR",
        log_to_driver=False,
        **NODE_OPTIONS,
    )
    try:
        print(f"\n{_ADDRESS_PREFIX}{context.address_info['gcs_address']}", flush=True)
        # The parent is polled because the pipe may stay open in a child that the user forked.
        while os.getppid() == parent_pid and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            pass
    finally:
        ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
