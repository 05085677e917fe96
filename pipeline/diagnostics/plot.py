"""The bar chart of `Stats.plot`."""

import os
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.util.optional_imports import import_optional

_BAR_COLORS = {False: "#4878a8", True: "#c8452d"}


class Bar(NamedTuple):
    label: str
    fraction: float
    is_highlighted: bool


def save_bar_chart(bars: Sequence[Bar], title: str, axis_label: str, path: str | os.PathLike[str]) -> None:
    # A bare Figure, because pyplot would keep a reference to it and choose a GUI backend.
    figure_class = import_optional("matplotlib.figure", "ui").Figure
    figure = figure_class((8, 1.7 + 0.34 * len(bars)), dpi=120, layout="constrained")
    axes = figure.subplots()
    rows = range(len(bars))
    percentages = [100 * bar.fraction for bar in bars]
    colors = [_BAR_COLORS[bar.is_highlighted] for bar in bars]
    axes.bar_label(axes.barh(rows, percentages, color=colors), fmt="%.0f%%", padding=3)
    axes.set_yticks(rows, [bar.label for bar in bars], parse_math=False)
    axes.set(xlim=(0, 108), ylim=(len(bars) - 0.4, -0.6), xticks=range(0, 101, 25))
    axes.set_xlabel(axis_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(title, 100), x=0.01, ha="left", fontsize=10, parse_math=False)
    figure.savefig(path)
