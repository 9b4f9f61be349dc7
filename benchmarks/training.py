"""Time the whole `train` command, against what Valhalla needs only to match the same trips."""

import os
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from paths import DATA_DIRECTORY, PORTO_MAP, PORTO_TRAINING_TRIPS
from peer_matching import time_peer_matching
from processes import measure_command
from result_tables import Row, Table

from irl_core.network.readers.load import load_network
from irl_core.utils.threads import get_core_count

REPEAT_COUNT = 3
YEAR_TRAINING_TRIPS = DATA_DIRECTORY / "porto-year" / "train.csv.gz"


def time_train_command(trips_path: Path) -> tuple[float, float]:
    """Return the seconds and the peak MB of training on Porto's map, in a new store."""
    with tempfile.TemporaryDirectory() as directory:
        return measure_command(
            "train", "--map", PORTO_MAP, "--trips", trips_path, "--store", directory
        )


def time_released_train_command(trips_path: Path, released_directory: str) -> tuple[float, float]:
    """Return `time_train_command` of the release in `released_directory`."""
    released_root = Path(released_directory).resolve()
    python_path = os.pathsep.join([str(released_root), str(released_root / "app")])
    with chdir(released_root), patch.dict(os.environ, PYTHONPATH=python_path):
        return time_train_command(trips_path)


def time_valhalla(peer_python: str) -> tuple[float, float]:
    """Return the seconds and the peak MB of building Porto's tiles and matching its trips."""
    matching_seconds, valhalla = time_peer_matching(
        peer_python, "valhalla", load_network(PORTO_MAP), get_core_count()
    )
    return valhalla["setup_seconds"] + matching_seconds, valhalla["peak_mb"]


def compare_training(
    task: str, trips_path: Path, baseline: str, time_baseline: Callable[[], tuple[float, float]]
) -> Row:
    """Alternate `train` and the baseline, and return their medians."""
    runs = [(*time_train_command(trips_path), *time_baseline()) for _ in range(REPEAT_COUNT)]
    seconds, peaks_mb, baseline_seconds, baseline_peaks_mb = zip(*runs, strict=True)
    return Row(
        task,
        baseline,
        seconds,
        median(baseline_seconds),
        median(peaks_mb),
        median(baseline_peaks_mb),
    )


def measure_year_training(released_directory: str) -> list[Row]:
    """Train on `porto-year`, with this checkout and with the release in `released_directory`."""
    time_release = partial(time_released_train_command, YEAR_TRAINING_TRIPS, released_directory)
    task = "`train` on `porto-year`"
    row = compare_training(task, YEAR_TRAINING_TRIPS, "commit 5b3bac5", time_release)
    return [row._replace(table=Table.ABSOLUTE)]


def measure_training(peer_python: str) -> list[Row]:
    """Train on Porto from the OSM file and the raw trips."""
    baseline = "Valhalla's tile build, and its matching on one core"
    time_baseline = partial(time_valhalla, peer_python)
    return [compare_training("`train` on Porto", PORTO_TRAINING_TRIPS, baseline, time_baseline)]
