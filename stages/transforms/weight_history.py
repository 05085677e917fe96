"""The weights of a `mix` during a pass, when `strict=False` has accepted other weights in mid-epoch.

The earlier weights apply up to each change's mark, because a later stage may replay that output.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pipeline.extension import PlanContext, compare_pass
from stages.transforms.weights import FloatArray


class _Period(NamedTuple):
    weights: FloatArray
    end_mark: Any  # the state entry of the mix at which the next period begins; None for the last


class WeightHistory:
    """The weights in the pass of `context`, the last of which are usually `current_weights`."""

    def __init__(self, current_weights: FloatArray, context: PlanContext) -> None:
        self._periods: list[_Period] = []
        for change in context.list_setting_changes():
            earlier_weights = np.array(change["settings"]["weights"])
            order = compare_pass(change, dict(context.request.pass_path))
            if order < 0:
                current_weights = earlier_weights
                break
            if order == 0 and change["mark"] is not None:
                self._periods.append(_Period(earlier_weights, change["mark"]))
        self._periods.append(_Period(current_weights, None))
        self._end_times: list[float] | None = None

    def get_draw_weights(self, draw_number: int) -> tuple[FloatArray, float]:
        """For a mix by count, return the weights of that draw, and the number of draws that they still apply to."""
        for weights, end_mark in self._periods[:-1]:
            if draw_number < end_mark:
                return weights, end_mark - draw_number
        return self._periods[-1].weights, math.inf

    def compute_virtual_times(self, input_index: int, sizes: FloatArray) -> FloatArray:
        """For a mix by size, return the virtual times at which an input reaches the cumulative `sizes`.

        The time is continuous at each change, so no input makes up for its earlier share.
        """
        if self._end_times is None:
            self._end_times = []
            for _, end_sizes in self._periods[:-1]:
                times = [self._convert_sizes(index, np.array(size)) for index, size in enumerate(end_sizes)]
                self._end_times.append(float(max(times)))
        return self._convert_sizes(input_index, sizes)

    def _convert_sizes(self, input_index: int, sizes: FloatArray) -> FloatArray:
        weights = [period.weights[input_index] for period in self._periods]
        times: FloatArray = sizes / weights[0]
        for index, end_time in enumerate(self._end_times or []):
            rescaled = end_time + (times - end_time) * weights[index] / weights[index + 1]
            times = np.where(times > end_time, rescaled, times)
        return times
