"""Starting and stopping a fork server process."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pipeline.data.large_copy import MIN_NON_TEMPORAL_COPY_BYTES
from pipeline.workers import protocol

EXIT_TIMEOUT_SECONDS = 1.0
_WAIT_POLL_SECONDS = 0.001
# Garbage collection during imports frees nothing. `freeze_heap` enables the collector again.
_BOOTSTRAP_CODE = (
    "import gc, json, sys; gc.disable(); config = json.loads(sys.argv[1]); sys.path[:] = config.pop('path'); "
    "sys.argv[:] = config.pop('argv'); "
    "__import__(config.pop('entry_module'), fromlist=['main']).main(**config)"
)
_SINGLE_THREAD_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Another core reads the large arrays that a worker copies into a batch, so non-temporal stores, which bypass
# this core's cache, halve the memory traffic.
_NON_TEMPORAL_COPY_VARIABLES = {
    "GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={MIN_NON_TEMPORAL_COPY_BYTES:#x}"
}


def spawn_interpreter(entry_module: str, descriptor: int, **arguments: object) -> subprocess.Popen[bytes]:
    """Start an interpreter that calls `main(descriptor, parent_pid, **arguments)` of `entry_module`."""
    config = arguments | {
        "path": [os.fspath(entry) for entry in sys.path],
        "argv": sys.argv[:1],
        "entry_module": entry_module,
        "descriptor": descriptor,
        "parent_pid": os.getpid(),
    }
    # In its own session it does not receive Ctrl-C, and one `killpg` reaches all of its descendants.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, json.dumps(config)],
        stdin=subprocess.DEVNULL,
        env=_NON_TEMPORAL_COPY_VARIABLES | os.environ | _SINGLE_THREAD_VARIABLES,
        pass_fds=[descriptor],
        start_new_session=True,
    )


def flush_std_streams() -> None:
    """Flush stdout and stderr. Workers exit by signal, which would discard buffered output."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def fork_process() -> int:
    """Call `os.fork` without duplicating buffered output, and without its warning about threads."""
    flush_std_streams()
    # A fork server has only the idle threads of its imports. The user's process forks only for
    # multiprocessing_context="fork".
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


class ForkedProcess:
    """A fork of this process that calls `main(descriptor, parent_pid)`, for code that cannot be pickled."""

    def __init__(self, main: Callable[[int, int], object], descriptor: int) -> None:
        self.returncode: int | None = None
        parent_pid = os.getpid()
        self.pid = fork_process()
        if self.pid:
            return
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            main(os.dup(descriptor), parent_pid)
        finally:
            os._exit(1)

    def wait(self, timeout: float | None = None) -> None:
        """Wait at most `timeout` seconds for the process to exit, and set `returncode` if it has."""
        deadline = time.monotonic() + (timeout or 0)
        flags = os.WNOHANG if timeout else 0
        while self.returncode is None:
            try:
                exited_pid, wait_status = os.waitpid(self.pid, flags)
            except ChildProcessError:  # the user's code has reaped it
                self.returncode = 0
                return
            if exited_pid:
                self.returncode = os.waitstatus_to_exitcode(wait_status)
            elif time.monotonic() > deadline:
                return
            else:
                time.sleep(_WAIT_POLL_SECONDS)


class ForkServerProcess:
    """A fork server and its control socket. `start_process` receives the descriptor of the server's end."""

    def __init__(self, start_process: Callable[[int], subprocess.Popen[bytes] | ForkedProcess]) -> None:
        self.socket, peer_socket = protocol.create_socket_pair()
        self.is_loaded = False  # set by the owner once the server has acknowledged its stages
        self._owner_pid = os.getpid()
        with peer_socket:
            try:
                self._process = start_process(peer_socket.fileno())
            except OSError:
                self.socket.close()
                raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def terminate(self) -> int:
        """Stop the server and its workers, and return its exit code. The socket stays open until `close`."""
        process = self._process
        if process.returncode is None and os.getpid() == self._owner_pid:
            protocol.shutdown_socket(self.socket)
            if self.is_loaded:  # let it reap its workers, because not every init process reaps orphans
                with suppress(subprocess.TimeoutExpired):
                    process.wait(EXIT_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return process.returncode or 0

    def close(self) -> None:
        """Close the control socket."""
        self.socket.close()


def start_fork_server(preload_modules: list[str]) -> ForkServerProcess:
    """Start the engine's fork server, which imports `preload_modules` while it waits for the stages."""
    if sys.platform == "win32":
        raise OSError("worker processes are not supported on Windows: pass workers=0")
    return ForkServerProcess(
        partial(spawn_interpreter, "pipeline.workers.fork_server", preload_modules=preload_modules)
    )


class ForkServerFactory:
    """Starts fork servers that import `preload_modules`.

    The first one starts at construction, so that its imports overlap with those of this process.
    """

    def __init__(self, preload_modules: list[str]) -> None:
        self._preload_modules = preload_modules
        self._unused_server: ForkServerProcess | None = None
        with suppress(OSError):  # `acquire_server` retries, and its caller reports the error
            self._unused_server = start_fork_server(preload_modules)

    def acquire_server(self) -> ForkServerProcess:
        """Return a new server, which the caller must terminate and close."""
        server = self._unused_server or start_fork_server(self._preload_modules)
        self._unused_server = None
        return server

    def close(self) -> None:
        """Stop the first server if it was never acquired."""
        if self._unused_server:
            self._unused_server.terminate()
            self._unused_server.close()
