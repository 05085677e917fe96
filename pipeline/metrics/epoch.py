"""The metrics of one epoch."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from pipeline.metrics.counters import Gauge, StageMetrics
from pipeline.metrics.histogram import DurationHistogram
from pipeline.metrics.tracer import Tracer
from pipeline.ops.stage_id import StageId


class Activity(NamedTuple):
    """A call in progress."""

    start_time: float
    description: str  # names the stage and the sample


type StallProbe = Callable[[], Awaitable[Activity | None]]


class EpochMetrics:
    """The consumer's thread writes the fields about the consumer, and the engine's thread all others."""

    def __init__(self, tracers: Sequence[Tracer] = ()) -> None:
        self.stages: defaultdict[StageId, StageMetrics] = defaultdict(StageMetrics)
        self.start_time = perf_counter()
        self.first_batch_time: float | None = None
        self.end_time: float | None = None
        self.consumer_wait_seconds = 0.0  # after the first batch
        self.consumer_waiting_since: float | None = None
        self.consumer_waits = DurationHistogram()  # for each chunk after the first
        self._last_chunk_wait_seconds = 0.0  # `consumer_wait_seconds` at the latest `record_delivery`
        self.consumer_occupancy = Gauge()
        self.stall_probes: set[StallProbe] = set()
        self.nested_cpu_seconds = 0.0  # of upstream stages, within the coroutine step being measured
        self._tracers = tracers  # the loader's list, which changes as `trace` blocks are entered and left

    def get_tracer(self) -> Tracer | None:
        return next(reversed(self._tracers), None)

    @contextmanager
    def measure_consumer_wait(self) -> Iterator[None]:
        start_time = perf_counter()
        self.consumer_waiting_since = start_time
        try:
            yield
        finally:
            end_time = perf_counter()
            self.consumer_waiting_since = None
            if self.first_batch_time:
                self.consumer_wait_seconds += end_time - start_time
            if tracer := self.get_tracer():
                tracer.record_consumer_wait(start_time, end_time)

    def record_delivery(self) -> None:
        """Record the consumer's total wait for the chunk that it has received, which is not the first."""
        self.consumer_waits.record(self.consumer_wait_seconds - self._last_chunk_wait_seconds)
        self._last_chunk_wait_seconds = self.consumer_wait_seconds

    @contextmanager
    def register_stall_probe(self, probe: StallProbe) -> Iterator[None]:
        """Until the block ends, let the warning about a long consumer wait ask `probe` what is running."""
        self.stall_probes.add(probe)
        try:
            yield
        finally:
            self.stall_probes.discard(probe)
