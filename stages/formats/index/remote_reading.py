"""Reading the records of remote files with concurrent range requests."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import batched
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from stages.formats.base import CorruptRecord
from stages.formats.index.range_reading import ReadPlan, ReadResult, Span
from stages.formats.index.source_index import SourceIndex

if TYPE_CHECKING:
    from stages.storage.remote.range_reader import RemoteRangeReader

# Records with a local copy share a thread's call, which costs more than reading one. A slow disk needs several threads.
_MAX_COPIED_RUN_RECORDS = 16

type _Run = dict[asyncio.Future[ReadResult], int]  # the global position of each requested record
type _ReadSpans = Callable[[list[Span]], Awaitable[list[bytes | Exception]]]


class RemoteRecordReader:
    """Reads records on the running event loop. Adjacent records that are requested together share a request."""

    def __init__(
        self, index: SourceIndex, range_reader: RemoteRangeReader, on_close: Callable[[], object]
    ) -> None:
        self._index = index
        self._range_reader = range_reader
        self._waiting: _Run = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._on_close = on_close
        self._cleanup_task = asyncio.Task(
            self._close_on_cancel(), loop=asyncio.get_running_loop(), eager_start=True
        )

    async def read_record(self, position: int) -> ReadResult:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._start_reads)
        future: asyncio.Future[ReadResult] = loop.create_future()
        self._waiting[future] = position
        return await future

    def _start_reads(self) -> None:
        """Start a task for each run of consecutive positions, so that a slow request delays no other run."""
        waiting = sorted(self._waiting.items(), key=itemgetter(1))
        self._waiting = {}
        file_indices = self._index.find_files(np.array([position for _, position in waiting])).tolist()
        copied_records = []
        run: _Run = {}
        previous_position = None
        for (future, position), file_index in zip(waiting, file_indices, strict=True):
            if file_index in self._range_reader.copied_file_indices:
                copied_records.append((future, position))
                continue
            if previous_position is None or position > previous_position + 1:
                run = {}  # the loop fills it before the task starts
                self._start_run(run, self._request_spans)
            run[future] = position
            previous_position = position
        for records in batched(copied_records, _MAX_COPIED_RUN_RECORDS, strict=False):
            self._start_run(dict(records), self._read_copied_spans)

    def _start_run(self, run: _Run, read_spans: _ReadSpans) -> None:
        task = asyncio.create_task(self._read_run(run, read_spans))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _read_run(self, run: _Run, read_spans: _ReadSpans) -> None:
        records: list[ReadResult]
        try:
            plan = ReadPlan(self._index, np.array(list(run.values())))
            records = plan.make_records(await read_spans(plan.spans))
        except Exception as error:
            records = [CorruptRecord(error)] * len(run)
        for future, record in zip(run, records, strict=True):
            if not future.cancelled():
                future.set_result(record)

    async def _read_copied_spans(self, spans: list[Span]) -> list[bytes | Exception]:
        contents = await asyncio.to_thread(self._range_reader.read_copies, [span[:3] for span in spans])
        if contents is None:
            return await self._request_spans(spans)
        return list(contents)

    async def _request_spans(self, spans: list[Span]) -> list[bytes | Exception]:
        return await asyncio.gather(*map(self._read_span, spans))

    async def _read_span(self, span: Span) -> bytes | Exception:
        try:
            return await self._range_reader.read_range(span.file_index, span.start, span.stop)
        except Exception as error:
            return error.with_traceback(None)

    async def _close_on_cancel(self) -> None:
        """Wait until the loader shuts down its private event loop, which cancels this task."""
        try:
            await asyncio.Future()
        finally:
            self._on_close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._range_reader.close()
