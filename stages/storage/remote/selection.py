"""Prefetching selected byte ranges of a remote file, for a reader that reads each byte at most once."""

import asyncio
from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

_MAX_PREFETCHED_BLOCK_COUNT = 64
_GET_START = attrgetter("start")


@dataclass
class Block:
    """The request for the bytes from `start` to `stop`. `task` is None until it is sent."""

    start: int
    stop: int
    task: asyncio.Task[bytes] | None = None
    unread_bytes: int = 0  # the selected bytes that haven't been read


class RangeSelection:
    """Prefetches `ranges` in file order, and frees each block once it is read. It runs on a `Session`'s event loop.

    A read beyond the prefetched blocks requests exactly its own bytes, so no byte is requested twice.
    """

    def __init__(
        self,
        ranges: list[range],
        requested_blocks: list[Block],
        request_range: Callable[[int, int], asyncio.Task[bytes]],
        max_request_bytes: int,
        max_buffer_bytes: int,
    ) -> None:
        self._request_range = request_range
        self._max_request_bytes = max_request_bytes
        self._max_buffer_bytes = max_buffer_bytes
        self._blocks = requested_blocks  # sorted, and disjoint
        for selected_range in _merge_ranges(ranges):
            for block in self._cover_range(selected_range.start, selected_range.stop):
                block.unread_bytes += len(_get_overlap(block, selected_range.start, selected_range.stop))
        self._blocks = [block for block in self._blocks if block.unread_bytes]
        self._prefetch_blocks()

    async def read_range(self, start: int, stop: int) -> list[memoryview]:
        """Return the parts of the bytes from `start` to `stop`."""
        self._split_unrequested_block(start)
        self._split_unrequested_block(stop)
        blocks = self._cover_range(start, stop)
        tasks = [self._ensure_requested(block) for block in blocks]
        parts = []
        for block, task in zip(blocks, tasks, strict=True):
            overlap = _get_overlap(block, start, stop)
            parts.append(memoryview(await task)[overlap.start - block.start : overlap.stop - block.start])
            block.unread_bytes -= len(overlap)
            if block.unread_bytes <= 0:
                del self._blocks[self._find_index(block.start)]
                self._prefetch_blocks()
        return parts

    def _find_index(self, offset: int) -> int:
        """Return the index of the first block that ends after `offset`."""
        return bisect_right(self._blocks, offset, key=attrgetter("stop"))

    def _cover_range(self, start: int, stop: int) -> list[Block]:
        """Return the blocks that overlap the range, adding new ones where there are none."""
        blocks = []
        while start < stop:
            index = self._find_index(start)
            next_start = self._blocks[index].start if index < len(self._blocks) else stop
            if next_start > start:
                block_stop = min(start + self._max_request_bytes, next_start, stop)
                self._blocks.insert(index, Block(start, block_stop))
            blocks.append(self._blocks[index])
            start = blocks[-1].stop
        return blocks

    def _split_unrequested_block(self, offset: int) -> None:
        index = self._find_index(offset)
        if index == len(self._blocks):
            return
        block = self._blocks[index]
        if block.task is None and block.start < offset:
            insort(self._blocks, Block(offset, block.stop, None, block.stop - offset), key=_GET_START)
            block.stop = offset
            block.unread_bytes = offset - block.start

    def _prefetch_blocks(self) -> None:
        buffered_bytes = 0
        for block in self._blocks[:_MAX_PREFETCHED_BLOCK_COUNT]:
            buffered_bytes += block.stop - block.start
            if buffered_bytes > self._max_buffer_bytes:
                return
            self._ensure_requested(block)

    def _ensure_requested(self, block: Block) -> asyncio.Task[bytes]:
        if block.task is None:
            block.task = self._request_range(block.start, block.stop)
        return block.task


def _get_overlap(block: Block, start: int, stop: int) -> range:
    return range(max(block.start, start), min(block.stop, stop))


def _merge_ranges(ranges: list[range]) -> list[range]:
    """Return `ranges` sorted, with those that touch or overlap merged."""
    merged_ranges: list[range] = []
    for next_range in sorted(ranges, key=_GET_START):
        if merged_ranges and next_range.start <= merged_ranges[-1].stop:
            last_range = merged_ranges[-1]
            merged_ranges[-1] = range(last_range.start, max(last_range.stop, next_range.stop))
        else:
            merged_ranges.append(next_range)
    return merged_ranges
