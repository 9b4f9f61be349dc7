"""Progress bars on standard error, if that is a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from irl_core.utils.progress import ProgressCallback, ProgressEvent, ignore_progress

_BAR_WIDTH = 20


@contextmanager
def open_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that shows one bar for each stage."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(_BAR_WIDTH),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
    )

    def complete_last_bar() -> None:
        if bars.tasks:
            bars.update(bars.tasks[-1].id, total=1, completed=1, status="")

    def show_event(event: ProgressEvent) -> None:
        if not bars.tasks or bars.tasks[-1].description != event.stage:
            complete_last_bar()
            bars.add_task(event.stage, total=None, status="")
        bars.update(bars.tasks[-1].id, completed=event.done, total=event.total, status=event.status)

    with bars:
        yield show_event
        complete_last_bar()
