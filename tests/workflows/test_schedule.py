import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from irl_core.errors import InputError
from routecast.workflows.retrain.schedule import compute_next_time
from tests.support.service_process import wait_until

LISBON = ZoneInfo("Europe/Lisbon")

# The first run fails. The second keeps a temporary directory until it is terminated.
JOB = """
import pathlib, sys, time
from routecast.storage.temporary import create_temporary_directory
marker = pathlib.Path(sys.argv[1])
if not marker.exists():
    marker.touch()
    sys.exit(1)
directory = create_temporary_directory()
pathlib.Path(directory.name, "trips.csv").touch()
time.sleep(600)
"""
SCHEDULER = """
import datetime, sys
from routecast.workflows.retrain.schedule import run_on_schedule
command = [sys.executable, "-c", *sys.argv[1:]]
run_on_schedule(command, "* * * * * *", datetime.UTC, run_immediately=True)
"""


def test_a_schedule_follows_the_local_clock():
    now = datetime(2024, 3, 30, 12, tzinfo=LISBON)
    assert compute_next_time("0 3 * * *", now) == datetime(2024, 3, 31, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("30 1 * * *", datetime(2024, 10, 28, 1, 30, tzinfo=UTC)),
        ("30 * * * *", datetime(2024, 10, 27, 1, 30, tzinfo=UTC)),
    ],
)
def test_the_repeated_autumn_hour_repeats_no_daily_run(expression, expected):
    now = datetime(2024, 10, 27, 1, 10, fold=1, tzinfo=LISBON)
    assert compute_next_time(expression, now).timestamp() == expected.timestamp()


@pytest.mark.parametrize("expression", ["nightly", "0 3 31 2 *"])
def test_an_invalid_expression_is_named(expression):
    with pytest.raises(InputError, match="--cron"):
        compute_next_time(expression, datetime.now(UTC))


def test_a_schedule_outlives_a_failed_run_and_lets_a_terminated_one_clean_up(tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    process = subprocess.Popen(
        [sys.executable, "-c", SCHEDULER, JOB, tmp_path / "marker"],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
    )
    try:
        wait_until(lambda: any(temporary_directory.glob("*/trips.csv")))
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert list(temporary_directory.iterdir()) == []
