"""The order of `mix(size=...)` with constant weights: samples are sorted by virtual time.

A sample's virtual time is its input's cumulative size at a random point within the sample, divided by
the input's weight.
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.extension import IntArray, MergeInput, State, StateFn, draw_uniform, hash_keys
from stages.transforms.tagged_rows import get_tags
from stages.transforms.weights import FloatArray

_MAX_LOOKAHEAD_SAMPLES = 4096


class Lookahead(NamedTuple):
    """The samples that one input of `mix(size=...)` has ready."""

    cumulative_sizes: FloatArray  # before each sample, and after the last
    virtual_times: FloatArray  # of each sample

    def skip_samples(self, count: int) -> Lookahead:
        return Lookahead(self.cumulative_sizes[count:], self.virtual_times[count:])


def compute_lookahead(
    merge_input: MergeInput,
    total_size: float,
    compute_virtual_times: Callable[[FloatArray], FloatArray],
    seed: int,
) -> Lookahead:
    chunk = merge_input.peek_samples(_MAX_LOOKAHEAD_SAMPLES)
    assert chunk.items is not None
    sizes = np.fromiter(chain([total_size], get_tags(chunk.items)), np.float64, len(chunk) + 1)
    cumulative_sizes = sizes.cumsum()
    random_points = cumulative_sizes[:-1] + sizes[1:] * draw_uniform(hash_keys(chunk.keys), seed)
    return Lookahead(cumulative_sizes, compute_virtual_times(random_points))


def choose_by_virtual_time(lookaheads: dict[int, Lookahead]) -> IntArray:
    """Return the input index of each sample whose order is already determined."""
    virtual_times = [lookahead.virtual_times for lookahead in lookaheads.values()]
    sample_counts = list(map(len, virtual_times))
    order = np.concatenate(virtual_times).argsort(kind="stable")
    is_last_of_input = np.zeros(len(order), bool)
    is_last_of_input[np.cumsum(sample_counts) - 1] = True
    # After an input's last available sample, its next one might precede the remaining samples.
    stop = int(is_last_of_input[order].argmax()) + 1
    input_indices: IntArray = np.repeat(list(lookaheads), sample_counts)
    return input_indices[order[:stop]]


def make_sizes_state_fn(
    state_key: str, start_sizes: list[float], lookaheads: dict[int, Lookahead], choices: IntArray
) -> StateFn:
    def get_state_at(offset: int) -> State:
        used_counts = np.bincount(choices[:offset], minlength=len(start_sizes))
        total_sizes = list(start_sizes)
        for index, lookahead in lookaheads.items():
            total_sizes[index] = float(lookahead.cumulative_sizes[used_counts[index]])
        return {state_key: total_sizes}

    return get_state_at
