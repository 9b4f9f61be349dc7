"""Running a command on a cron schedule."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime, tzinfo

from cronsim import CronSim, CronSimError

from irl_core.errors import InputError

_MAX_SLEEP_S = 30.0  # so that a machine that was suspended notices the time
_TERMINATION_TIMEOUT_S = 20.0


def compute_next_time(expression: str, after: datetime) -> datetime:
    """Return the first instant after `after` that the cron `expression` names, in its time zone.

    Raises:
        InputError: `expression` is invalid, or names no date that exists.
    """
    try:
        # In the second pass through the repeated autumn hour, CronSim yields times of the first
        # pass. Datetimes of one zone compare by wall clock, so timestamps are compared instead.
        candidates = CronSim(expression, after)
        return next(due for due in candidates if due.timestamp() > after.timestamp())
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"--cron {expression!r}: {str(error).lower() or 'never comes'}; "
            "give minute, hour, day, month and weekday, such as '0 3 * * *'"
        ) from None


def run_on_schedule(
    command: list[str], expression: str, time_zone: tzinfo, *, run_immediately: bool
) -> None:
    """Run `command` until SIGINT or SIGTERM. Each run is a process, so a crash ends only that."""
    due = compute_next_time(expression, datetime.now(time_zone))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            if not run_immediately:
                print(f"The next run is at {due.isoformat()}", file=sys.stderr, flush=True)
                _sleep_until(due.timestamp())
            _run_process(command)
            run_immediately = False
            due = compute_next_time(expression, datetime.now(time_zone))


def _sleep_until(timestamp: float) -> None:
    while time.time() < timestamp:
        time.sleep(max(min(timestamp - time.time(), _MAX_SLEEP_S), 0))


def _run_process(command: list[str]) -> None:
    """On an interrupt, send SIGTERM before SIGKILL, so that the run deletes its temporary files."""
    with subprocess.Popen(command) as process:
        try:
            process.wait()
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TERMINATION_TIMEOUT_S)
            process.kill()
