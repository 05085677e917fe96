"""Random access to a remote file, with concurrent range requests that read ahead."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from tempfile import SpooledTemporaryFile
from typing import Any

from stages.storage.remote.client import Client
from stages.storage.remote.remote_file import RemoteFile, join_parts
from stages.storage.remote.selection import Block, RangeSelection

MAX_READ_AHEAD_BYTES = 32 * 2**20
_MIN_BLOCK_BYTES = 2**16
_MAX_WINDOW_BLOCKS = 8
_WINDOW_BLOCKS_AFTER_SEEK = 2
_MAX_FILE_BYTES = 2**63


class Download:
    """Downloads a file in blocks, and buffers about `max_buffer_bytes`. It runs on a `Session`'s event loop.

    The read-ahead window starts at the block being read. It shrinks after a seek to an unbuffered block,
    and doubles with each read of a buffered one. Unless `reads_whole_file` is set, blocks are small and
    there is no read-ahead, until `select_ranges` says what will be read.
    """

    def __init__(self, client: Client, url: str, max_buffer_bytes: int, reads_whole_file: bool) -> None:
        self._file = RemoteFile(client, url)
        window_bytes = min(max_buffer_bytes, MAX_READ_AHEAD_BYTES)
        self._block_bytes = max(window_bytes // _MAX_WINDOW_BLOCKS, _MIN_BLOCK_BYTES)
        self._max_window_blocks = max(min(max_buffer_bytes // self._block_bytes, _MAX_WINDOW_BLOCKS), 1)
        self._window_blocks = self._max_window_blocks
        self._window_bytes = self._max_window_blocks * self._block_bytes
        self._max_request_bytes = self._block_bytes
        self._reads_whole_file = reads_whole_file
        if not reads_whole_file:
            self._block_bytes = _MIN_BLOCK_BYTES
            self._max_window_blocks = self._window_bytes // _MIN_BLOCK_BYTES
            self._window_blocks = 1
        self._blocks: dict[int, asyncio.Task[bytes]] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._first_request: asyncio.Task[None] | None = None
        self._spool: _Spool | None = None
        self._is_closed = False

    def ensure_started(self) -> asyncio.Task[None]:
        """Send the first request if it hasn't been sent. The task ends when its first bytes arrive."""
        if self._first_request is None:
            self._first_request = self._start_task(self._send_first_request())
        return self._first_request

    async def get_size(self) -> int:
        """Return the file's size. If the server doesn't report it, this downloads the whole file."""
        await self.ensure_started()
        if self._spool and self._file.size is None:
            return await self._start_task(self._spool.fill_to(_MAX_FILE_BYTES))
        return self._file.size or 0

    async def read_block(self, offset: int, requested_bytes: int) -> tuple[int, bytes]:
        """Return the start and data of a block that contains `offset`. The data is empty past the end.

        `requested_bytes` is the size of the caller's read, which the window grows to cover.
        """
        await self.ensure_started()
        if self._spool:
            return offset, await self._start_task(self._spool.read_block(offset))
        if offset >= (self._file.size or 0):
            return offset, b""
        block_index = offset // self._block_bytes
        self._resize_window(offset, requested_bytes)
        self._move_window(block_index)
        return block_index * self._block_bytes, await self._blocks[block_index]

    async def select_ranges(self, ranges: list[range]) -> RangeSelection | None:
        """Return a reader that prefetches only `ranges`, or None if the server doesn't support ranges."""
        await self.ensure_started()
        if self._spool:
            return None
        size = self._file.size or 0
        blocks = []
        for block_index, task in sorted(self._blocks.items()):
            start = block_index * self._block_bytes
            blocks.append(Block(start, min(start + self._block_bytes, size), task))
        self._blocks.clear()
        return RangeSelection(
            ranges, blocks, self._request_range, self._max_request_bytes, self._window_bytes
        )

    def close(self) -> None:
        self._is_closed = True
        self._blocks.clear()
        for task in self._tasks:
            task.cancel()

    async def _send_first_request(self) -> None:
        parts = self._file.read_range(0, self._block_bytes)
        first_part = await anext(parts, b"")
        if self._file.supports_ranges:
            self._blocks[0] = self._start_task(join_parts(parts, first_part))
            self._move_window(0)
        else:
            self._spool = _Spool(parts, first_part, self._max_request_bytes)
            self._start_task(self._spool.close_on_cancel())

    def _resize_window(self, offset: int, requested_bytes: int) -> None:
        block_index = offset // self._block_bytes
        window_blocks = (offset + requested_bytes - 1) // self._block_bytes - block_index + 1
        if self._reads_whole_file:
            window_blocks = max(window_blocks, _WINDOW_BLOCKS_AFTER_SEEK)
            if block_index in self._blocks:
                window_blocks = max(window_blocks, 2 * self._window_blocks)
        self._window_blocks = min(window_blocks, self._max_window_blocks)

    def _move_window(self, first_index: int) -> None:
        """Request the window's missing blocks, and evict the oldest other blocks if there are too many."""
        block_count = ((self._file.size or 0) + self._block_bytes - 1) // self._block_bytes
        window = range(first_index, min(first_index + self._window_blocks, block_count))
        for block_index in window:
            if block_index not in self._blocks:
                start = block_index * self._block_bytes
                self._blocks[block_index] = self._request_range(start, start + self._block_bytes)
        evictable_indices = [block_index for block_index in self._blocks if block_index not in window]
        excess_count = max(len(self._blocks) - self._max_window_blocks - 1, 0)
        for block_index in evictable_indices[:excess_count]:
            self._blocks.pop(block_index).cancel()

    def _request_range(self, start: int, stop: int) -> asyncio.Task[bytes]:
        return self._start_task(join_parts(self._file.read_range(start, stop)))

    def _start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # With an eager start, the coroutine's `finally` blocks run even if it is cancelled immediately.
        task = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)
        if self._is_closed:
            task.cancel()
        return task

    def _discard_task(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # stops asyncio from logging the error of a block that is never read


class _Spool:
    """A temporary file with the bytes received so far, for seeking on a server without range support."""

    def __init__(self, parts: AsyncGenerator[bytes], first_part: bytes, block_bytes: int) -> None:
        self._parts = parts
        self._block_bytes = block_bytes
        self._file = SpooledTemporaryFile(block_bytes)  # noqa: SIM115
        self._size = self._file.write(first_part)
        self._lock = asyncio.Lock()
        self._error: Exception | None = None

    async def close_on_cancel(self) -> None:
        try:
            await asyncio.Future()
        finally:
            async with self._lock:
                self._file.close()
                await self._parts.aclose()

    async def fill_to(self, target_size: int) -> int:
        """Download until the spool has `target_size` bytes or the file ends. Return the spool's size."""
        async with self._lock:
            self._file.seek(self._size)
            while self._size < target_size:
                # The generator is exhausted after an error, which would look like the end of the file.
                if self._error:
                    raise self._error
                try:
                    part = await anext(self._parts, b"")
                    if not part:
                        break
                    self._size += self._file.write(part)
                except Exception as error:
                    self._error = error
        return self._size

    async def read_block(self, offset: int) -> bytes:
        await self.fill_to(offset + 1)
        self._file.seek(offset)
        return self._file.read(self._block_bytes)
