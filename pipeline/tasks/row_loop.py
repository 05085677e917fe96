"""The loop that takes each sample (row) through all per-sample functions of a task.

Its source code is generated for each sequence of maps and filters. One shared inner loop would keep the
interpreter from specialising the calls, and costs more than a cheap function does. No text from
the user goes into the source.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from pipeline.data.copying import SCALAR_TYPES, SampleCopier
from pipeline.data.placeholder import Placeholder
from pipeline.data.specialized_copy import SampleStructure, generate_copy_lines, infer_structure
from pipeline.ops.kernels import RowFunction


@dataclass(slots=True)
class RowCursor:
    """The sample and the call that a loop is at. Any thread may read it."""

    sample_index: int = -1
    call_index: int | None = None  # None outside the loop


@dataclass(slots=True)
class RowCall:
    """One function in the loop, and what the loop records about it."""

    stage_index: int
    function: RowFunction
    is_filter: bool = False
    copier: SampleCopier | None = None  # set if `function` is its `copy_sample`
    timed_seconds: float = 0.0
    dropped_indices: list[int] = field(default_factory=list)


@dataclass(slots=True)
class TimeLimit:
    """The loop calls `on_expiry` after each output that it yields later than `deadline` (`perf_counter`)."""

    deadline: float
    on_expiry: Callable[[], None]


class _LoopKey(NamedTuple):
    """Everything that the source code of a loop depends on."""

    filter_flags: tuple[bool, ...]
    copied_structures: tuple[SampleStructure | None, ...]  # for each call, if its copy is inlined
    has_time_limit: bool
    appends_scalars: bool


# Receives the error and the input of the call at the cursor, and returns whether to stop.
type FailureHandler = Callable[[BaseException, Any], bool]
type CompiledLoop = Callable[..., Generator[Any]]

_LOOP_TEMPLATE = """
def run_loop(timed_inputs, inputs, calls, cursor, handle_failure, time_limit, scalar_outputs):{setup}
    for cursor.sample_index, sample in timed_inputs:
        start_time = perf_counter(){timed_calls}{emit}
    for cursor.sample_index, sample in inputs:{calls}{emit}
"""
_SETUP_TEMPLATE = """
    function_{index} = calls[{index}].function
    dropped_{index} = calls[{index}].dropped_indices"""
_COPIER_SETUP_TEMPLATE = """
    copier_{index} = calls[{index}].copier"""
_STATEMENT_LINE_SEPARATOR = "\n" + 12 * " "
_CALL_TEMPLATE = """
        try:
            cursor.call_index = {index}
            {statement}
        except BaseException as error:
            if handle_failure(error, sample):
                return
            continue"""
_TIMER_TEMPLATE = """
        finally:
            end_time = perf_counter()
            calls[{index}].timed_seconds += end_time - start_time
            start_time = end_time"""
_YIELD_STATEMENT = """
        yield sample"""
_APPEND_SCALAR_STATEMENT = """
        if type(sample) in SCALAR_TYPES:
            scalar_outputs.append(sample)
            continue"""
_TIME_LIMIT_STATEMENT = """
        if perf_counter() > time_limit.deadline:
            time_limit.on_expiry()"""
_MAP_TEMPLATE = "sample = function_{index}(sample)"
_FILTER_TEMPLATE = """if not function_{index}(sample):
                dropped_{index}.append(cursor.sample_index)
                continue"""


class RowLoops:
    """The compiled loops of one group of fused stages. They are not shared, so CPython specialises each."""

    def __init__(self) -> None:
        self._loops: dict[_LoopKey, CompiledLoop] = {}
        # By stage index: the structure of the first sample that was copied before that stage.
        self._structures: dict[int, SampleStructure | None] = {}

    def iter_outputs(
        self,
        inputs: Iterator[Any],
        calls: Sequence[RowCall],
        cursor: RowCursor,
        handle_failure: FailureHandler,
        timed_count: int | None,
        time_limit: TimeLimit | None = None,
        scalar_outputs: list[Any] | None = None,
    ) -> Generator[Any]:
        """Yield the outputs for `inputs` on demand. Calls are timed on the first `timed_count`, or on all.

        If `scalar_outputs` is given, scalars are appended to it instead, which is faster than a yield.
        Otherwise the `nbytes` of a call's `copier` may be too low.
        """
        key = _LoopKey(
            filter_flags=tuple(call.is_filter for call in calls),
            copied_structures=tuple(
                self._structures.get(call.stage_index) if call.copier else None for call in calls
            ),
            has_time_limit=time_limit is not None,
            appends_scalars=scalar_outputs is not None,
        )
        if key not in self._loops:
            self._loops[key] = _compile_loop(key)
        for call in calls:
            if call.copier and call.stage_index not in self._structures:
                call.function = partial(self._inspect_and_copy, call.stage_index, call.copier)
        numbered_inputs = enumerate(inputs)
        timed_inputs = islice(numbered_inputs, timed_count)
        return self._loops[key](
            timed_inputs, numbered_inputs, calls, cursor, handle_failure, time_limit, scalar_outputs
        )

    def _inspect_and_copy(self, stage_index: int, copier: SampleCopier, sample: Any) -> Any:
        """Copy `sample`, and record its structure for the loops of later tasks if it is the first."""
        if stage_index not in self._structures:
            self._structures[stage_index] = infer_structure(sample)
        return copier.copy_sample(sample)


def _compile_loop(key: _LoopKey) -> CompiledLoop:
    namespace: dict[str, Any] = {"perf_counter": perf_counter, "SCALAR_TYPES": SCALAR_TYPES | {Placeholder}}
    setup = ""
    calls = ""
    timed_calls = ""
    for index, is_filter in enumerate(key.filter_flags):
        statement_template = _FILTER_TEMPLATE if is_filter else _MAP_TEMPLATE
        statement = statement_template.format(index=index)
        setup += _SETUP_TEMPLATE.format(index=index)
        if structure := key.copied_structures[index]:
            setup += _COPIER_SETUP_TEMPLATE.format(index=index)
            lines = generate_copy_lines(
                structure, f"copier_{index}", namespace, counts_bytes=key.appends_scalars
            )
            statement = _STATEMENT_LINE_SEPARATOR.join(lines)
        call = _CALL_TEMPLATE.format(index=index, statement=statement)
        calls += call
        timed_calls += call + _TIMER_TEMPLATE.format(index=index)
    emit = _YIELD_STATEMENT
    if key.appends_scalars:
        emit = _APPEND_SCALAR_STATEMENT + emit
    if key.has_time_limit:
        emit += _TIME_LIMIT_STATEMENT
    source = _LOOP_TEMPLATE.format(emit=emit, setup=setup, calls=calls, timed_calls=timed_calls)
    exec(compile(source, "<fused stages>", "exec"), namespace)
    loop: CompiledLoop = namespace.pop("run_loop")
    return loop
