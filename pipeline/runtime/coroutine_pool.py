"""Long-lived tasks on the user's event loop that call an async sample function."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import anyio

from pipeline.data.copying import copy_sample
from pipeline.data.keys import Keys
from pipeline.data.placeholder import Placeholder
from pipeline.metrics.epoch import Activity
from pipeline.ops.kernels import IteratorKernel, RowFunction, RowKernel
from pipeline.ops.kinds import FilterOp, SampleOp
from pipeline.runtime.call_results import CallResults, Rejection
from pipeline.runtime.context import RuntimeContext
from pipeline.runtime.portal import TaskHandle, is_task_interruption
from pipeline.runtime.timing import YIELD_INTERVAL_SECONDS
from pipeline.tasks.iterator_reader import IteratorReader
from pipeline.tasks.task import UnrecoverableError, choose_retry_delay
from pipeline.util.notifier import Notifier, yield_to_loop
from pipeline.util.running_clock import RunningClock, choose_tick_seconds

# (ordinal, sample, seed, attempt, keys, row), where `keys[row]` is the sample's key. `zip` makes a plain tuple
# several times faster than any class can be instantiated.
type AsyncCall = tuple[int, Any, int, int, Keys, int]

_DROPPED = Rejection()


class CoroutinePool:
    """Up to `concurrency` workers, each of which takes the next queued call as soon as it is free.

    The engine's thread submits calls and reads `results`. `aborted` is notified when `error` is set.
    The pool is also the stage's `SampleContext`.
    """

    def __init__(self, context: RuntimeContext, results: CallResults, aborted: Notifier) -> None:
        op = context.step.op
        assert isinstance(op, SampleOp)
        self.concurrency = op.options.concurrency or 1
        self.drained = Notifier()  # notified when `is_busy` becomes false
        self.error: Exception | None = None  # set if the event loop has stopped the workers
        self._context = context
        self._results = results
        self._aborted = aborted
        self._is_filter = isinstance(op, FilterOp)
        self._function = self._bind_kernel(op)
        self._retry_policy = op.options.retry_policy
        self._rate_limiter = context.get_rate_limiter()
        self._portal = context.get_portal()
        self._metrics = context.metrics
        self._metrics.executor_name = "async"
        self._metrics.parallelism = self.concurrency

        self._queue: deque[AsyncCall] = deque()
        self._retry_delay_seconds: dict[int, float] = {}  # by the ordinal of each queued retry
        self._call_queued = Notifier()
        self._workers: set[TaskHandle] = set()
        self._running: dict[TaskHandle, tuple[float, AsyncCall]] = {}  # with each call's start time
        self._latest_worker: TaskHandle | None = None  # the last one to start running queued calls
        self._current_seed = 0
        self._is_closed = False
        # Deadlines are on a clock that stops while the loop is blocked, and are in ascending order.
        self._timeout_clock = RunningClock()
        self._deadlines: dict[TaskHandle, tuple[float, AsyncCall]] = {}
        self._deadline_added = Notifier()
        self._watchdog: TaskHandle | None = None

    def start_watchdog(self) -> None:
        if self._retry_policy.timeout:
            self._watchdog = self._portal.start_task(self._enforce_timeouts, self._abort)

    def _bind_kernel(self, op: SampleOp) -> RowFunction:
        kernel = op.make_kernel(self)
        if isinstance(kernel, IteratorKernel):
            return IteratorReader(kernel.factory, {}).read_sample_async
        assert isinstance(kernel, RowKernel)
        return kernel.function

    def get_seed(self) -> int:
        """Return the seed of the call that is starting. A kernel must ask before its first `await`."""
        return self._current_seed

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._running)

    def submit_calls(self, calls: Iterable[AsyncCall]) -> None:
        self._queue.extend(calls)
        if not self._portal.call_soon(self._start_workers):
            self._abort(RuntimeError("the event loop that this epoch started on is closed"))

    def get_oldest_activity(self) -> Activity | None:
        running = list(self._running.values())
        if not running:
            return None
        start_time, (*_, keys, row) = min(running, key=lambda entry: entry[0])
        return self._context.make_activity(start_time, self._context.format_item(keys[row]))

    def close(self) -> None:
        self._is_closed = True
        self._queue.clear()
        for worker in self._workers.copy():
            worker.cancel()
        if self._watchdog:
            self._watchdog.cancel()

    def _abort(self, error: Exception) -> None:
        self.error = error
        self._aborted.notify()

    def _start_workers(self) -> None:
        """Wake or start a worker for each queued call, up to `concurrency`."""
        queued_count = len(self._queue)
        idle_count = len(self._call_queued.waiters)
        self._call_queued.notify(queued_count)
        for _ in range(min(queued_count - idle_count, self.concurrency - len(self._workers))):
            self._workers.add(self._context.start_user_task(self._run_worker, self._abort))

    async def _run_worker(self, worker: TaskHandle) -> None:
        while not (worker.is_cancelled or self._is_closed):
            if self._queue:
                self._latest_worker = worker
                start_time = time.perf_counter()
                try:
                    await self._run_queued_calls(worker)
                finally:  # a timeout cancels the worker
                    self._metrics.latencies.record(time.perf_counter() - start_time)
            if not self.is_busy:
                self.drained.notify()
            if not self._queue:
                await self._call_queued.wait_until(
                    lambda: self._queue or self._is_closed or worker.is_cancelled
                )
            elif self._latest_worker is worker:  # otherwise its calls have yielded to the loop already
                await yield_to_loop()

    async def _run_queued_calls(self, worker: TaskHandle) -> None:
        """Run calls until the queue is empty or it is time to yield to the event loop."""
        timeout = self._retry_policy.timeout
        retry_count = self._retry_policy.retries
        get_tracer = self._context.epoch.metrics.get_tracer
        end_time = time.perf_counter()
        yield_time = end_time + YIELD_INTERVAL_SECONDS
        while end_time <= yield_time and not worker.is_cancelled:
            try:
                call = self._queue.popleft()
            except IndexError:
                return
            ordinal, sample, seed, attempt, _, _ = call
            if type(sample) is Placeholder:
                self._results.add_outcome(ordinal, sample if sample.passes_filters else _DROPPED, True)
                continue
            if attempt or self._rate_limiter:
                await self._wait_for_permit(ordinal, attempt)
            if timeout:
                self._deadlines[worker] = (self._timeout_clock.seconds + timeout, call)
                self._deadline_added.notify()
            start_time = time.perf_counter()
            self._running[worker] = (start_time, call)
            try:
                self._current_seed = seed
                if attempt < retry_count:
                    sample = copy_sample(sample)  # a failed attempt may modify its argument
                outcome = await self._function(sample)
                if self._is_filter:
                    outcome = sample if outcome else _DROPPED
                if not worker.is_cancelled:
                    self._results.add_outcome(ordinal, outcome, self._is_filter)
            except BaseException as error:
                if is_task_interruption(error):
                    raise
                if not worker.is_cancelled:
                    self._fail_attempt(call, error)
            finally:
                del self._running[worker]
                end_time = time.perf_counter()
                self._metrics.busy_seconds += end_time - start_time
            if tracer := get_tracer():
                tracer.record_concurrent_call(self._context.step.op.name, start_time, end_time)
            if timeout:
                self._deadlines.pop(worker, None)

    async def _wait_for_permit(self, ordinal: int, attempt: int) -> None:
        if attempt:
            await anyio.sleep(self._retry_delay_seconds.pop(ordinal))
        while self._rate_limiter:
            delay_seconds = self._rate_limiter.try_acquire()
            if not delay_seconds:
                return
            await anyio.sleep(delay_seconds)

    def _fail_attempt(self, call: AsyncCall, error: BaseException) -> None:
        ordinal, sample, seed, attempt, keys, row = call
        try:
            delay_seconds = choose_retry_delay(self._retry_policy, attempt, error)
        except UnrecoverableError as callback_error:
            delay_seconds = None
            error = callback_error
        if delay_seconds is not None:
            self._retry_delay_seconds[ordinal] = delay_seconds
            self._metrics.retry_count += 1
            self._queue.appendleft((ordinal, sample, seed, attempt + 1, keys, row))
        else:
            self._results.add_outcome(ordinal, Rejection(error, sample), is_copy=True)

    async def _enforce_timeouts(self, handle: TaskHandle) -> None:
        assert self._retry_policy.timeout
        tick_seconds = choose_tick_seconds(self._retry_policy.timeout)
        while True:
            await self._deadline_added.wait_until(lambda: self._deadlines)
            self._timeout_clock.advance_time(0.0)  # the idle time before this call does not count
            await anyio.sleep(tick_seconds)
            self._timeout_clock.advance_time(tick_seconds)
            # A call that began between two ticks is timed from the later one.
            self._expire_calls(self._timeout_clock.seconds - tick_seconds)

    def _expire_calls(self, now: float) -> None:
        """Fail the calls whose deadline is before `now`, and replace their workers."""
        for worker in list(takewhile(lambda worker: self._deadlines[worker][0] < now, self._deadlines)):
            _, call = self._deadlines.pop(worker)
            self._workers.discard(worker)
            worker.cancel()
            self._fail_attempt(call, self._retry_policy.make_timeout_error())
            self._start_workers()
