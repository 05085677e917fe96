"""A thread pool whose threads never delay interpreter exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from pipeline.util.errors import PipelineError


class ThreadStartError(PipelineError, RuntimeError):
    """The system refused to start a thread."""


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise ThreadStartError(
            f"the loader could not start a thread ({error}), with {threading.active_count()} running: "
            "raise the limit on processes or memory (ulimit -u, ulimit -d, pids.max), or lower concurrency"
        ) from error


class DaemonThreadPool:
    """Runs functions in submission order on at most `max_threads` daemon threads, started on demand.

    Unlike `ThreadPoolExecutor`, it accepts work after the main thread has ended, and a function that
    never returns does not block exit. It takes no lock, so a finalizer may close it. Submit from one
    thread at a time.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self.max_threads = max_threads
        self._name = name
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        # One entry for each thread that has no job. A list, because `append` and `pop` are atomic.
        self._idle_tokens: list[None] = []
        self._is_closed = False

    def submit[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> Future[T]:
        """Call `function(*args)` on a pool thread. Cancelling the future skips a call that has not started."""
        future: Future[T] = Future()
        self.start_soon(partial(_run_into_future, future, function, args))
        return future

    def start_soon(self, job: Callable[[], object]) -> None:
        """Call `job` on a pool thread, without the cost of a future. `job` must not raise.

        Raises:
            RuntimeError: The pool is closed, or the system refused to start a thread.
        """
        if self._is_closed:
            raise RuntimeError(f"Thread pool {self._name!r} is closed and accepts no more jobs.")
        if len(self._threads) < self.max_threads:
            if self._idle_tokens:
                self._idle_tokens.pop()
            else:
                self._start_thread()
        self._jobs.put(job)

    def replace_thread(self, thread: threading.Thread) -> None:
        """Start a substitute for `thread`, which is blocked in a job. It exits if that job returns."""
        if thread in self._threads and not self._is_closed:
            self._start_thread()  # first, so that a concurrent `start_soon` starts no second substitute
            self._threads.discard(thread)

    def close(self, *, wait: bool = False) -> list[threading.Thread]:
        """Let the threads exit after the submitted jobs, and return them. With `wait`, also join them."""
        self._is_closed = True
        threads = list(self._threads)
        for _ in threads:
            self._jobs.put(None)
        if wait:
            for thread in threads:
                if thread is not threading.current_thread():
                    thread.join()
        return threads

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_jobs, name=self._name, daemon=True)
        self._threads.add(thread)
        try:
            start_thread(thread)
        except ThreadStartError:
            self._threads.discard(thread)
            raise

    def _run_jobs(self) -> None:
        thread = threading.current_thread()
        while thread in self._threads and self._run_next_job():
            if len(self._threads) < self.max_threads:
                self._idle_tokens.append(None)

    def _run_next_job(self) -> bool:
        """Run one job, in its own scope so that an idle thread holds no result. Return False once closed."""
        job = self._jobs.get()
        if job is None:
            return False
        job()
        return True


def _run_into_future[*Args, T](future: Future[T], function: Callable[[*Args], T], args: tuple[*Args]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)
        del future  # the traceback holds this frame, which would form a cycle with the future
