"""Control flow analysis of a suspended generator's bytecode."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_NO_FALL_THROUGH_OPNAMES = frozenset(
    {
        "JUMP_FORWARD",
        "JUMP_BACKWARD",
        "JUMP_BACKWARD_NO_INTERRUPT",
        "RETURN_VALUE",
        "RAISE_VARARGS",
        "RERAISE",
    }
)
_LOAD_PREFIXES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_STORE_PREFIXES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")


class RemainingFlow(NamedTuple):
    """What a generator may do after the instruction at which it is suspended."""

    live_names: frozenset[str]  # the variables that the generator may read before it assigns them
    assigned_names: frozenset[str]
    may_yield_again: bool  # a `yield` is reachable before an `async for` requests its next item
    may_flush: bool  # a `yield` follows the current loop, as for a final partial batch


@lru_cache(maxsize=256)
def analyze_remaining_flow(code: CodeType, offset: int) -> RemainingFlow:
    """Analyze the instructions of `code` that are reachable from `offset`, a frame's `f_lasti`."""
    graph = _FlowGraph(code, offset)
    reachable = list(graph.iter_reachable(lambda _: False))
    loaded_names = {name for instruction in reachable for name in _list_loaded_names(instruction)}
    assigned_names = {name for instruction in reachable for name in _list_stored_names(instruction)}
    before_next_item = graph.iter_reachable(lambda instruction: instruction.opname == "GET_ANEXT")
    return RemainingFlow(
        live_names=frozenset(filter(graph.is_live, loaded_names)),
        assigned_names=frozenset(assigned_names),
        may_yield_again=any(map(_is_yield, before_next_item)),
        may_flush=not all(map(graph.reaches_start, filter(_is_yield, reachable))),
    )


class _FlowGraph:
    def __init__(self, code: CodeType, start_offset: int) -> None:
        bytecode = dis.Bytecode(code)
        self._instructions = {instruction.offset: instruction for instruction in bytecode}
        self._start_offset = max(offset for offset in self._instructions if offset <= max(start_offset, 0))
        self._successors: dict[int, list[int]] = {offset: [] for offset in self._instructions}
        for offset, next_offset in pairwise(self._instructions):
            if self._instructions[offset].opname not in _NO_FALL_THROUGH_OPNAMES:
                self._successors[offset].append(next_offset)
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        for offset, instruction in self._instructions.items():
            if instruction.opcode in dis.hasjump and instruction.opname != "END_ASYNC_FOR":
                self._successors[offset].append(instruction.argval)
            self._successors[offset] += [
                handler.target for handler in handlers if handler.start <= offset < handler.end
            ]

    def iter_reachable(
        self, ends_path: Callable[[dis.Instruction], bool], start_offset: int | None = None
    ) -> Iterator[dis.Instruction]:
        """Yield each reachable instruction, without following those for which `ends_path` is true."""
        visited_offsets = set()
        offsets = [start_offset or self._start_offset]
        while offsets:
            offset = offsets.pop()
            if offset not in visited_offsets:
                visited_offsets.add(offset)
                yield self._instructions[offset]
                if not ends_path(self._instructions[offset]):
                    offsets += self._successors[offset]

    def reaches_start(self, instruction: dis.Instruction) -> bool:
        successors = self.iter_reachable(lambda _: False, instruction.offset)
        return any(successor.offset == self._start_offset for successor in successors)

    def is_live(self, name: str) -> bool:
        return any(
            name in _list_loaded_names(instruction) and name not in _list_stored_names(instruction)
            for instruction in self.iter_reachable(lambda successor: name in _list_stored_names(successor))
        )


def _is_yield(instruction: dis.Instruction) -> bool:
    # An `await` also has a YIELD_VALUE, but doesn't wrap its value.
    return instruction.argrepr == "INTRINSIC_ASYNC_GEN_WRAP"


def _list_loaded_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return _list_names(instruction)[1:]
    # A comprehension uses LOAD_FAST_AND_CLEAR to save a variable that it shadows.
    if instruction.opname.startswith(_LOAD_PREFIXES) and instruction.opname != "LOAD_FAST_AND_CLEAR":
        return _list_names(instruction)
    return ()


def _list_stored_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return _list_names(instruction)[:1]
    if instruction.opname.startswith(_STORE_PREFIXES):
        return _list_names(instruction)
    return ()


def _list_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if isinstance(instruction.argval, tuple):
        return instruction.argval
    return (instruction.argval,)
