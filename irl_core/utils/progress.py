"""Progress events, which long operations pass to a callback."""

from collections.abc import Callable
from typing import Self


class ProgressEvent(str):
    """One step of a long operation.

    It is also the text of a log line, so `print` or a file's `write` can be the callback.
    """

    stage: str  # consecutive events of one stage share this name
    done: int | None  # the number of items that the stage has completed, if it counts them
    total: int | None  # the number of items in the stage, if that is known
    status: str  # the counts and any further detail as text, such as "3 of 10"

    def __new__(
        cls, stage: str, done: int | None = None, total: int | None = None, detail: str = ""
    ) -> Self:
        parts = []
        if done is not None:
            parts.append(f"{done:,} done" if total is None else f"{done:,} of {total:,}")
        if detail:
            parts.append(detail)
        status = ", ".join(parts)
        event = super().__new__(cls, f"{stage}: {status}" if status else stage)
        event.stage = stage
        event.done = done
        event.total = total
        event.status = status
        return event


ProgressCallback = Callable[[ProgressEvent], None]


def ignore_progress(event: ProgressEvent) -> None:
    """The default `ProgressCallback`, which does nothing."""
