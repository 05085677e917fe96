"""Deciding which output of an `@stage` generator completes each queue item that it has read.

At each `yield`, an input stays pending if the generator may have buffered it: if a live variable refers
to it, or to a value that may have been computed from it. If the epoch ends early, pending inputs go back
to the queue. A completed input counts as delivered once the outputs that may depend on it are.

A buffer may also be in storage that can't be inspected, such as a file. So if the generator has a `yield` after
its loop, the latest inputs stay pending too, as many as its outputs lag behind.
"""

import math
import sys
from collections import Counter
from collections.abc import AsyncIterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from pipeline.data.copying import is_tensor
from pipeline.data.delivery_tracker import GeneratorLog, Span
from pipeline.runtime.generator_state import ATOMIC_TYPES, GeneratorState, UserGenerator

# If the generator's variables hold more objects than this, they are inspected less often than at each output.
# That only keeps inputs pending for longer.
_MAX_VISITS_PER_OUTPUT = 256
# The outputs needed to classify a generator as a filter. A single output may be identical to the latest input
# by chance, because small integers are shared objects.
_MIN_FILTER_OUTPUT_COUNT = 2


class _Input(NamedTuple):
    sample: object
    spans: list[Span]
    first_output_number: int  # of the outputs that may depend on it


class _Provenance(NamedTuple):
    value: object  # the reference keeps its id unique
    input_numbers: range  # the inputs that it may have been computed from


class PendingInputs:
    """The inputs that `generator` has read from `samples`, and may not have finished with."""

    def __init__(self, generator: UserGenerator, samples: AsyncIterator[object], log: GeneratorLog) -> None:
        self._state = GeneratorState(generator, samples)
        self._log = log
        self._inputs: dict[int, _Input] = {}
        self._input_count = 0
        self._is_one_to_one = True  # inputs and outputs have alternated
        self._is_filter = True  # each output has been the latest input
        self._min_element_count = sys.maxsize
        self._provenance_by_id: dict[int, _Provenance] = {}
        self._constant_numbers_by_id: dict[int, range] = {}
        self._yielded_by_id: dict[int, object] = {}  # completed inputs that the generator may still refer to
        self._uninspected_numbers = range(0)  # the inputs since the previous inspection
        self._next_inspection_number = 0
        self._has_buffered = False  # an inspection has found a buffered input
        self._run_length = 0  # the number of inputs since the latest output
        self._max_run_length = 0

    def add_input(self, sample: object, spans: list[Span]) -> None:
        """Record `sample`, before the generator receives it."""
        if not self._input_count:
            initial_values = self._state.record_initial_state()
            self._provenance_by_id = {id(value): _Provenance(value, range(0)) for value in initial_values}
        self._inputs[self._input_count] = _Input(sample, spans, self._log.output_count)
        self._input_count += 1
        self._run_length += 1
        self._min_element_count = min(self._min_element_count, _count_elements(sample))

    def add_output(self, output: object) -> None:
        """Record `output`, while the generator is suspended at its `yield`."""
        self._log.append_output()
        latest_input = self._inputs.get(self._input_count - 1)
        self._is_one_to_one &= self._input_count == self._log.output_count
        self._is_filter &= latest_input is not None and latest_input.sample is output
        if self._log.output_count == 1 < self._input_count:
            self._state.reclassify_changed_tables()
        lag = self._end_input_run()
        if not self._inputs:
            return
        is_last_part = not self._state.may_yield_again()
        may_flush = self._state.may_flush()
        is_only_output = is_last_part and not may_flush
        if self._is_one_to_one and self._input_count == 1 and self._is_from_prefilled_buffer(output):
            self._is_one_to_one = False
        if is_only_output and self._is_one_to_one:
            self._uninspected_numbers = range(self._input_count, self._input_count)
            self.complete_all()
            return
        is_filter = is_only_output and self._is_filter and self._log.output_count >= _MIN_FILTER_OUTPUT_COUNT
        is_inspection_due = self._log.output_count >= self._next_inspection_number
        # Without this, a filter that uses a large model would repeat the outputs since the latest inspection.
        is_unbuffered = is_only_output and not is_inspection_due and not self._has_buffered
        if latest_input is not None and (is_filter or is_unbuffered):
            self._complete_input(self._input_count - 1)
        if not is_inspection_due:
            return
        if is_last_part:
            self._complete_yielded_inputs(output)
        buffered_numbers = self._find_buffered_inputs(is_filter)
        self._has_buffered |= not buffered_numbers.isdisjoint(self._inputs)
        if may_flush:
            buffered_numbers.update(range(self._input_count - lag, self._input_count))
        for number in self._inputs.keys() - buffered_numbers:
            self._complete_input(number)

    def complete_all(self) -> None:
        for number in list(self._inputs):
            self._complete_input(number)

    def _end_input_run(self) -> int:
        """Return how many of the latest inputs a first-in, first-out buffer would hold at this output.

        The longest run of inputs without an output fills the buffer. A batching generator has only such runs.
        """
        lag = self._max_run_length - self._run_length
        if self._log.output_count == 1:
            lag = self._run_length
        self._max_run_length = max(self._max_run_length, self._run_length)
        self._run_length = 0
        return min(lag, self._input_count - self._log.output_count)

    def _is_from_prefilled_buffer(self, output: object) -> bool:
        """Return whether the first `output` is older than the first input, which the generator has stored."""
        sample = self._inputs[0].sample
        if output is sample or not self._state.is_initial_value(output):
            return False
        retained = self._state.find_changed_values({id(sample)}, skips_counters=False)
        return any(value is sample for value in retained.values)

    def _complete_input(self, number: int) -> None:
        completed = self._inputs.pop(number)
        self._log.add_input(completed.spans, completed.first_output_number)

    def _complete_yielded_inputs(self, output: object) -> None:
        """Complete the inputs that are `output` or its elements, even if the generator keeps them."""
        parts = [output]
        if isinstance(output, list | tuple):
            parts += output
        part_counts = Counter(id(part) for part in parts if type(part) not in ATOMIC_TYPES)
        if not part_counts:
            return
        for number, (sample, _, _) in list(self._inputs.items()):
            if part_counts[id(sample)]:
                part_counts[id(sample)] -= 1
                self._yielded_by_id[id(sample)] = sample
                self._complete_input(number)

    def _find_buffered_inputs(self, is_filter: bool) -> set[int]:
        """Return the numbers of the inputs that the generator's variables may depend on."""
        input_ids = {id(each.sample) for each in self._inputs.values()} | self._yielded_by_id.keys()
        retained = self._state.find_changed_values(input_ids, skips_counters=is_filter)
        self._next_inspection_number = self._log.output_count + retained.visit_count // _MAX_VISITS_PER_OUTPUT
        self._uninspected_numbers = range(self._uninspected_numbers.stop, self._input_count)
        reference_counts = Counter(map(id, retained.values))
        self._yielded_by_id = {
            key: each for key, each in self._yielded_by_id.items() if key in reference_counts
        }
        if not is_filter:  # a filter's sets hold the keys that it has seen
            reference_counts.update(map(id, retained.set_members))
        numbers = self._find_referenced_inputs(reference_counts)
        # A number or string that is also an input may be a computed value that is equal to it.
        computed_values = [
            value
            for value in retained.values
            if value is not None and (id(value) not in input_ids or type(value) in ATOMIC_TYPES)
        ]
        are_inputs = len(computed_values) <= len(numbers) and input_ids.issuperset(map(id, computed_values))
        if are_inputs and next(reversed(self._inputs), None) in numbers:
            computed_values.clear()
        return numbers | self._find_source_inputs(computed_values, retained.new_atom_ids)

    def _find_referenced_inputs(self, reference_counts: Counter[int]) -> set[int]:
        numbers = set()
        for number, (sample, _, _) in reversed(self._inputs.items()):
            if reference_counts[id(sample)]:
                reference_counts[id(sample)] -= 1
                numbers.add(number)
        return numbers

    def _find_source_inputs(self, values: list[object], new_atom_ids: set[int]) -> set[int]:
        """Return the numbers of the inputs that `values` may have been computed from."""
        new_numbers = self._uninspected_numbers or range(self._input_count - 1, self._input_count)
        self._provenance_by_id = {
            id(value): self._provenance_by_id.get(id(value)) or _Provenance(value, new_numbers)
            for value in values
        }
        number_ranges = {each.input_numbers for each in self._provenance_by_id.values()}
        # A computed number or string may be the same object as a constant, which comes from no input.
        self._constant_numbers_by_id = {
            key: self._constant_numbers_by_id.get(key, new_numbers)
            for key, each in self._provenance_by_id.items()
            if key in new_atom_ids and not each.input_numbers
        }
        number_ranges.update(self._constant_numbers_by_id.values())
        numbers = {number for number_range in number_ranges for number in number_range}
        # Equal values may be one object, and one string or array may hold the contents of many inputs.
        capacity = sum(math.ceil(_count_elements(value) / self._min_element_count) for value in values)
        return numbers.union(islice(reversed(self._inputs), capacity))


def _count_elements(value: object) -> int:
    """Return the number of characters or numbers in `value`, which is at least 1."""
    count = 1
    if isinstance(value, str | bytes | bytearray):
        count = len(value)
    elif isinstance(value, np.ndarray):
        count = value.size
    elif is_tensor(value):
        count = value.numel()  # type: ignore[attr-defined]
    elif isinstance(value, dict):
        count = max(map(_count_elements, value.values()), default=1)
    return max(count, 1)
