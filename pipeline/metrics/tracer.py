"""Writes a timeline in the Trace Event format, which Perfetto and Chrome open."""

import json
import os
import threading
from itertools import count
from time import perf_counter

from pipeline.metrics.counters import TaskMetrics

type Event = dict[str, object]


class Tracer:
    """Streams events from any thread to a file. Workers share this machine's monotonic clock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "w", encoding="utf-8")  # noqa: SIM115
        self._lock = threading.Lock()
        self._call_ids = count()
        self._start_time = perf_counter()
        self._process_id = os.getpid()
        self._named_threads: set[tuple[int, int]] = set()
        self._write_error: OSError | None = None
        first_event = _make_name_event("process", self._process_id, 0, "your process")
        self._file.write('{"traceEvents": [\n' + json.dumps(first_event))

    def record_consumer_wait(self, start_time: float, end_time: float) -> None:
        track = self._get_track(self._process_id, threading.get_native_id(), "consumer")
        self._write_events(track | self._make_span("waiting for a batch", start_time, end_time, {}))

    def record_task(self, stage_names: list[str], metrics: TaskMetrics, sample_count: int) -> None:
        """Record one span. Fused stages alternate on each sample, so their times are listed as arguments."""
        arguments: Event = {"samples": sample_count}
        for number, (name, seconds) in enumerate(zip(stage_names, metrics.busy_seconds, strict=True), 1):
            arguments[f"{number}. {name}, ms"] = 1e3 * seconds
        track = self._get_track(metrics.process_id, metrics.thread_id, "tasks")
        end_time = metrics.start_time + metrics.wall_seconds
        self._write_events(
            track | self._make_span(" | ".join(stage_names), metrics.start_time, end_time, arguments)
        )

    def record_concurrent_call(self, name: str, start_time: float, end_time: float) -> None:
        """Record a call that may overlap other calls of its stage."""
        event: Event = {
            "name": name,
            "cat": "calls",
            "id": next(self._call_ids),
            "pid": self._process_id,
            "tid": 0,
        }
        begin_event = event | {"ph": "b", "ts": self._to_microseconds(start_time)}
        end_event = event | {"ph": "e", "ts": self._to_microseconds(end_time)}
        self._write_events(begin_event, end_event)

    def close(self) -> None:
        with self._lock, self._file:
            if self._write_error:
                raise self._write_error
            self._file.write("\n]}\n")

    def _get_track(self, process_id: int, thread_id: int, thread_name: str) -> Event:
        """Return the fields that put an event on a thread's track, which is named on first use."""
        if (process_id, thread_id) not in self._named_threads:
            self._named_threads.add((process_id, thread_id))
            self._write_events(_make_name_event("thread", process_id, thread_id, thread_name))
            if process_id != self._process_id:
                self._write_events(_make_name_event("process", process_id, thread_id, "worker"))
        return {"pid": process_id, "tid": thread_id}

    def _make_span(self, name: str, start_time: float, end_time: float, arguments: Event) -> Event:
        start = self._to_microseconds(start_time)
        duration = self._to_microseconds(end_time) - start
        return {"name": name, "ph": "X", "ts": start, "dur": duration, "args": arguments}

    def _to_microseconds(self, time: float) -> float:
        return round(max(time - self._start_time, 0.0) * 1e6, 1)

    def _write_events(self, *events: Event) -> None:
        with self._lock:
            try:
                if not (self._file.closed or self._write_error):
                    self._file.write("".join(f",\n{json.dumps(event)}" for event in events))
            except OSError as error:  # raised by `close`, and not into whichever stage was running
                self._write_error = error


def _make_name_event(kind: str, process_id: int, thread_id: int, name: str) -> Event:
    return {"name": f"{kind}_name", "ph": "M", "pid": process_id, "tid": thread_id, "args": {"name": name}}
