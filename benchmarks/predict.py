"""Time `routecast predict` on partial trips, in CPU seconds, against the released version."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
from common import read_peak_mb
from paths import PORTO_TEST_TRIPS, PORTO_TRAINING_TRIPS
from processes import run_in_new_process
from result_tables import Row, Table

TRIP_COUNT = 2000
WARM_UP_TRIP_COUNT = 20  # these compile the kernels, and build the model's cache
REPEAT_COUNT = 3
MIN_FIX_COUNT = 6


def write_partial_trips(path: Path, trip_count: int) -> None:
    """Write the first half of each of Porto's test trips, and then of its training trips."""
    sources = [
        pl.read_csv(file, infer_schema=False) for file in (PORTO_TEST_TRIPS, PORTO_TRAINING_TRIPS)
    ]
    trips = pl.concat(sources).filter(pl.col("POLYLINE").str.count_matches(r"\[") > MIN_FIX_COUNT)
    trips = trips.head(trip_count)
    halves = [json.dumps(fixes[: len(fixes) // 2]) for fixes in map(json.loads, trips["POLYLINE"])]
    trips.with_columns(POLYLINE=pl.Series(halves)).write_csv(path)


def run_predict(source_directory: Path, store: str, trips_path: Path) -> tuple[float, float]:
    """Return the CPU seconds and peak MB of the checkout's command. Call it in a new process."""
    root = source_directory.resolve()
    import_paths = [str(root), str(root / "app"), os.environ.get("PYTHONPATH", "")]
    arguments = "--store", Path(store).resolve(), "--trips", trips_path
    output_path = trips_path.with_suffix(".parquet")
    subprocess.run(
        [sys.executable, "-m", "routecast", "predict", *arguments, "-o", output_path],
        check=True,
        stdout=subprocess.DEVNULL,
        cwd=root,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_paths))},
    )
    output_path.unlink()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, read_peak_mb()


def measure_predict(
    store: str, released_directory: str, released_store: str, trip_count: int = TRIP_COUNT
) -> list[Row]:
    """Measure each version on the store that it trained, including the command's startup."""
    current = Path(__file__).resolve().parents[1], store
    released = Path(released_directory), released_store
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trips.csv")
        write_partial_trips(path, WARM_UP_TRIP_COUNT)
        for version in (current, released):
            run_in_new_process(run_predict, *version, path)
        write_partial_trips(path, trip_count)
        runs = [run_in_new_process(run_predict, *current, path) for _ in range(REPEAT_COUNT)]
        released_seconds, released_peak_mb = run_in_new_process(run_predict, *released, path)
    row = Row(
        task=f"`predict` on {trip_count:,} partial trips, CPU time",
        baseline="5b3bac5",
        seconds=[seconds for seconds, _ in runs],
        baseline_seconds=released_seconds,
        peak_mb=max(peak_mb for _, peak_mb in runs),
        baseline_peak_mb=released_peak_mb,
        table=Table.ABSOLUTE,
    )
    return [row]
