"""Train on simulated trips with a Dask scheduler and two workers, and compare with one machine.

It prints the peak memory of the coordinating process for each number of trips. For the first
number, it also trains on one machine and with a worker killed, and compares the models.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import read_process_peak_mb, time_call
from distributed import Client, LocalCluster
from processes import run_in_new_process

import routecast
from irl_core.utils.progress import ProgressEvent
from routecast.workflows.simulate import get_demo_map_path

# Drawing a route is slow, so each is driven many times, with other noise, times and drivers.
ROUTE_COUNT = 10_000
DRIVER_COUNT = 1000
NOISE_DEGREES = 5e-5  # about 5 m
FIX_INTERVAL_S = 30.0
TRIP_DISTANCE_RANGE_KM = 0.5, 2.0
KILL_STAGE = "Scoring held-out trips"  # by then, the worker holds routes in several forms


def write_trip_files(fixes: pl.DataFrame, trip_count: int, directory: Path) -> None:
    """Write `trip_count` noisy copies of the trips in `fixes`, in a file for each week."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    route_index = pl.col("trip_id").rle_id().cast(pl.Int64)
    for week, start in enumerate(range(0, trip_count, ROUTE_COUNT)):
        lat_noise, lon_noise = rng.normal(0, NOISE_DEGREES, (2, len(fixes)))
        drivers = pl.Series(rng.integers(DRIVER_COUNT, size=ROUTE_COUNT))
        copies = fixes.with_columns(
            trip_id=start + route_index,
            driver=pl.lit(drivers).gather(route_index),
            lat=pl.col("lat") + pl.Series(lat_noise),
            lon=pl.col("lon") + pl.Series(lon_noise),
            time=pl.col("time") + pl.duration(weeks=week),
        )
        copies.filter(pl.col("trip_id") < trip_count).write_parquet(
            directory / f"week-{week:03}.parquet"
        )


def measure_training(
    map_path: str, trips: Path, store: Path, scheduler: str | None, victim_process_id: int | None
) -> tuple[float, float]:
    """Return the seconds and the peak MB of `train`. It kills the victim at `KILL_STAGE`."""

    def kill_victim(event: ProgressEvent) -> None:
        if victim_process_id and event.stage == KILL_STAGE:
            os.kill(victim_process_id, signal.SIGKILL)

    _, seconds = time_call(
        routecast.train, map_path, trips, store, scheduler=scheduler, progress=kill_victim
    )
    return seconds, read_process_peak_mb()


def compare_models(store: Path, expected_store: Path) -> str:
    """Describe the largest difference of two models' arrays, relative to the largest value."""
    with np.load(store / "v1.model") as model, np.load(expected_store / "v1.model") as expected:
        differences = {}
        for name in set(expected.files) - {"manifest.json"}:
            values = model[name]
            expected_values = expected[name]
            if np.array_equal(values, expected_values, equal_nan=values.dtype.kind == "f"):
                differences[name] = 0.0
            elif values.shape != expected_values.shape or values.dtype.kind != "f":
                differences[name] = np.inf
            else:
                errors = np.abs(values - expected_values)
                differences[name] = float(errors.max() / np.abs(expected_values).max())
    equal_count = sum(difference == 0 for difference in differences.values())
    if equal_count == len(differences):
        return f"all {equal_count} arrays equal one machine's"
    name, difference = max(differences.items(), key=lambda item: item[1])
    return (
        f"{equal_count} of {len(differences)} arrays equal one machine's; "
        f"the largest relative difference is {difference:.1e}, in {name}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--map", default=str(get_demo_map_path()), help="by default the demo town")
    parser.add_argument("--trip-counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--memory-only", action="store_true", help="compare no models")
    arguments = parser.parse_args()
    route_count = min(ROUTE_COUNT, max(arguments.trip_counts))
    fixes = routecast.simulate(
        arguments.map, route_count, noise=0, interval=FIX_INTERVAL_S, km=TRIP_DISTANCE_RANGE_KM
    ).to_polars()
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=0,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):

        def run_training(
            name: str, trips: Path, scheduler: str | None, victim_process_id: int | None = None
        ) -> float:
            store = Path(directory, name)
            seconds, peak_mb = run_in_new_process(
                measure_training, arguments.map, trips, store, scheduler, victim_process_id
            )
            print(f"{name}: {seconds:.0f} s, {peak_mb:,.0f} MB", flush=True)
            return peak_mb

        address = cluster.scheduler_address
        peaks_mb = []
        for trip_count in arguments.trip_counts:
            trips = Path(directory, f"trips-{trip_count}")
            write_trip_files(fixes, trip_count, trips)
            peaks_mb.append(run_training(f"{trip_count:,} trips", trips, address))
        print(f"The coordinator's peak changed by {peaks_mb[-1] / peaks_mb[0] - 1:+.1%}")
        process_ids = client.run(os.getpid)
        for process_id in process_ids.values():
            print(f"A worker's peak: {read_process_peak_mb(process_id):,.0f} MB", flush=True)
        if arguments.memory_only:
            return

        trip_count = arguments.trip_counts[0]
        trips = Path(directory, f"trips-{trip_count}")
        run_training("One machine", trips, None)
        # The first worker also holds the catalog and the trips' endpoints.
        run_training("Worker killed", trips, address, process_ids[min(process_ids)])
        for name in (f"{trip_count:,} trips", "Worker killed"):
            print(f"{name}:", compare_models(Path(directory, name), Path(directory, "One machine")))


if __name__ == "__main__":
    main()
