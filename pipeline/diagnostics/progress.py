"""`progress=True`: a bar in a terminal or a notebook, and periodic lines in a log file."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from time import perf_counter
from typing import Any

from pipeline.util.optional_imports import import_optional

LOG_INTERVAL_SECONDS = 30.0
_BAR_INTERVAL_SECONDS = 0.2


class ProgressDisplay:
    """Polls one epoch's position from its own thread, so that it costs the consumer nothing."""

    def __init__(self, epoch: int, total: int | None, get_position: Callable[[], int]) -> None:
        self._title = f"epoch {epoch}"
        self._total = total
        self._get_position = get_position
        self._start_position = get_position()
        self._start_time = perf_counter()
        self._stop_requested = threading.Event()
        self._bar: _ProgressBar | None = None
        if _is_in_notebook() or sys.stderr.isatty():
            self._bar = _ProgressBar()
            self._show_position()
        self._thread = threading.Thread(target=self._poll_position, name="headrace-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_requested.set()
        # Garbage collection may end an epoch on any thread, including the polling thread.
        if self._thread is not threading.current_thread():
            self._thread.join()
        with suppress(OSError, ValueError):
            self._show_position(is_final=True)
            if self._bar:
                self._bar.close()

    def _poll_position(self) -> None:
        interval_seconds = _BAR_INTERVAL_SECONDS if self._bar else LOG_INTERVAL_SECONDS
        with suppress(OSError, ValueError):  # stderr was closed
            while not self._stop_requested.wait(interval_seconds):
                self._show_position()

    def _show_position(self, *, is_final: bool = False) -> None:
        position = self._get_position()
        elapsed_seconds = perf_counter() - self._start_time
        rate = (position - self._start_position) / elapsed_seconds
        total = self._total
        text = f"{position:,}"
        if total:
            text += f"/{total:,}"
        text += f" batches, {rate:,.1f} a second"
        if is_final:
            text += f", in {timedelta(seconds=round(elapsed_seconds))}"
            total = total or position
        elif total and rate:
            text += f", {timedelta(seconds=round(max(total - position, 0) / rate))} left"
        if self._bar:
            self._bar.show_progress(self._title, position, total or None, text)
        else:
            print(f"{self._title}: {text}", file=sys.stderr, flush=True)


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules and bool(getattr(sys.modules["IPython"].get_ipython(), "kernel", None))


class _ProgressBar:
    def __init__(self) -> None:
        import_optional("rich", "ui")
        from rich.console import Console
        from rich.live import Live

        # A notebook's own display updates in place, whereas rich's would need ipywidgets.
        self._notebook_handle: Any = None
        self._live: Live | None = None
        if not _is_in_notebook():
            self._live = Live(
                console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start()

    def show_progress(self, title: str, position: int, total: int | None, text: str) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 1))
        row.add_row(title, ProgressBar(total, position, width=24), text)
        if self._live:
            self._live.update(row, refresh=True)
        elif self._notebook_handle:
            self._notebook_handle.update(row)
        else:
            self._notebook_handle = sys.modules["IPython.display"].display(row, display_id=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
