"""Which inputs of a filter had an output, for a later buffer to resume without calling the filter again.

A buffer's state numbers its inputs, which are the filter's outputs. So a checkpoint also has one bit for each
input of the filter that will be read again. The entry is optional: without it, the filter runs on all of them.
A stage that skips failures counts as a filter here. Merges and `flat_map` log their own flags in the same way.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.chunk import Chunk
from pipeline.data.keys import BoolArray, IntArray
from pipeline.data.state import State

_MIN_BLOCK_BYTES = 65536


@dataclass(eq=False, slots=True)
class _Block:
    """Part of a log. It links only forward, so it is freed once no state function refers to it or an earlier one."""

    start_index: int
    # For each input from `start_index`: 1 if it had an output.
    flags: bytearray = field(default_factory=bytearray)
    next_block: _Block | None = None

    @property
    def stop_index(self) -> int:
        return self.start_index + len(self.flags)


class DropLog:
    """One pass of a filter. Input indices count from where this run started the pass."""

    def __init__(self, entry_key: str) -> None:
        self._entry_key = entry_key
        self._block = _Block(0)

    def add_flags(self, flags: NDArray[np.uint8]) -> Callable[[int], State]:
        """Log `flags`. Return a function that makes the state entry for an offset in them."""
        block = self._block
        logged_count = block.stop_index
        if len(block.flags) >= _MIN_BLOCK_BYTES:
            block = _Block(logged_count)
            self._block.next_block = block
            self._block = block
        block.flags += flags.tobytes()
        return lambda offset: {self._entry_key: DropMark(self, block, logged_count + offset)}

    def add_outputs(self, outputs: Chunk, first_index: int, input_indices: IntArray) -> Chunk:
        """Log `outputs`, which were made from `input_indices`, and return them with a `DropMark` in each state.

        The state at offset 0 precedes the input `first_index`.
        """
        logged_count = self._block.stop_index
        flags = np.zeros(input_indices[-1] + 1 - logged_count, np.uint8)
        flags[input_indices - logged_count] = 1
        make_entry = self.add_flags(flags)
        get_state_at = outputs.get_state_at

        def get_marked_state_at(offset: int) -> State:
            input_count = int(input_indices[offset - 1]) + 1 if offset else first_index
            return get_state_at(offset) | make_entry(input_count - logged_count)

        return outputs.with_state_fn(get_marked_state_at)


class DropMark(NamedTuple):
    """A filter's entry in a state. It is replaced by the flags when the state is saved."""

    log: DropLog
    block: _Block
    input_count: int

    def export_flags(self, later_marks: Sequence[DropMark]) -> dict[str, Any]:
        """Return the JSON entry for the inputs up to the last of `later_marks`, which may be in a later pass."""
        parts = []
        block: _Block | None = self.block
        while block:
            parts.append(bytes(block.flags))
            block = block.next_block
        flags = np.frombuffer(b"".join(parts), np.uint8)[self.input_count - self.block.start_index :]
        if all(mark.log is self.log for mark in later_marks):
            stop = max(mark.input_count for mark in [self, *later_marks])
            flags = flags[: stop - self.input_count]
        return {"count": len(flags), "bits": b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()}


def decode_flags(entry: dict[str, Any]) -> BoolArray:
    """Return the flags in the result of `DropMark.export_flags`."""
    packed = np.frombuffer(zlib.decompress(b64decode(entry["bits"])), np.uint8)
    return np.unpackbits(packed, count=entry["count"]).astype(bool)
